"""Find out which algorithm a trained model runs, and build RNNs that compute attention."""

from zoo.analysis.attention_maps import attention_map
from zoo.analysis.automata import Extraction, extract_automaton
from zoo.analysis.comparison import baseline_agreement
from zoo.analysis.constructions import approximate_attention, attention_to_rnn
from zoo.analysis.contract import Finding, NotApplicable, Subject
from zoo.analysis.dynamics import gradient_flow, hidden_states
from zoo.analysis.polynomials import polynomial_coefficients, polynomial_distance
from zoo.analysis.probes import linear_probes
from zoo.analysis.pruning import minimal_network, prune
from zoo.analysis.recovery import Recovery, rnn_to_attention
from zoo.analysis.summary import Analysis, analyze

__all__ = [
    "Analysis",
    "Extraction",
    "Finding",
    "NotApplicable",
    "Recovery",
    "Subject",
    "analyze",
    "approximate_attention",
    "attention_map",
    "attention_to_rnn",
    "baseline_agreement",
    "extract_automaton",
    "gradient_flow",
    "hidden_states",
    "linear_probes",
    "minimal_network",
    "polynomial_coefficients",
    "polynomial_distance",
    "prune",
    "rnn_to_attention",
]
