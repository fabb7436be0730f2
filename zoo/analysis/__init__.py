"""From attention to recurrent networks, and from a trained network to its algorithm."""

from zoo.analysis.applicability import NotApplicable
from zoo.analysis.approximations import approximate_attention
from zoo.analysis.attention_maps import attention_map
from zoo.analysis.automata import Extraction, extract_automaton
from zoo.analysis.constructions import attention_to_rnn
from zoo.analysis.contract import Finding, Subject
from zoo.analysis.minimal import minimal_network, prune
from zoo.analysis.polynomials import polynomial_coefficients, polynomial_distance
from zoo.analysis.probes import baseline_agreement, gradient_flow, hidden_states, linear_probes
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
