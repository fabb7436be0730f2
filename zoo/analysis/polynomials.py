"""A network's first output as a polynomial in its first input, computed from the weights."""

from collections import Counter
from itertools import combinations_with_replacement
from typing import TypeAlias

import numpy as np
from jaxtyping import Float

from zoo._typing import typed
from zoo.analysis.contract import Finding, NotApplicable, Subject
from zoo.analysis.weights import attention_weights, gated_weights, task_attention
from zoo.errors import ZooError
from zoo.model import SequenceModel
from zoo.models import LinearAttention

Polynomial: TypeAlias = dict[tuple[int, ...], Float[np.ndarray, " out"]]

MAX_INPUTS = 32


@typed
def polynomial_coefficients(model: SequenceModel) -> Polynomial:
    """The exact polynomial that maps a model's first input to its first output.

    Args:
        model: A one-layer gated RNN, which has degree 4, or linear attention, which has degree 3.

    Returns:
        Each output's coefficient for every monomial up to degree 4. A monomial is a sorted tuple
            of input indices: `(0, 0, 3)` is `x₀² x₃`, and `()` is the constant.
    """
    size = getattr(model, "in_size", 0)
    if size > MAX_INPUTS:
        raise NotApplicable(
            f"polynomials are limited to {MAX_INPUTS} inputs, and this model has {size}."
        )
    tensor = _quartic_form(model)
    indices = np.sort(np.indices(tensor.shape[1:]).reshape(4, -1), axis=0)
    sums = np.zeros((*tensor.shape[1:], len(tensor)))
    np.add.at(sums, tuple(indices), tensor.reshape(len(tensor), -1).T)
    return {
        tuple(index for index in term if index < size): sums[term]
        for term in combinations_with_replacement(range(size + 1), 4)
    }


@typed
def polynomial_distance(model: SequenceModel, attention: LinearAttention) -> float:
    """`‖c_model - c_attention‖ / ‖c_attention‖`, averaged over outputs.

    Here `c` is an output's `polynomial_coefficients`. These do not depend on the decays λ.

    Args:
        model: A one-layer gated RNN, or linear attention.
        attention: The layer to compare it with.
    """
    return _distance(polynomial_coefficients(model), polynomial_coefficients(attention))


def polynomial(subject: Subject) -> Finding:
    """Compare the polynomial of the model's first step with that of the task's attention layer."""
    learned = polynomial_coefficients(subject.model)
    exact = polynomial_coefficients(task_attention(subject.task))
    # The leading terms are those of output 1: as many as the attention layer has, up to 8.
    count = np.clip(np.count_nonzero([coefficients[0] for coefficients in exact.values()]), 1, 8)
    ranked = sorted(learned, key=lambda monomial: -abs(learned[monomial][0]))
    names = subject.task.input_names or [f"x{i + 1}" for i in range(subject.task.in_size)]
    terms = [
        {"term": _format(m, names), "coefficient": learned[m][0], "reference": exact[m][0]}
        for m in sorted(ranked[:count])
    ]
    rest = float(np.linalg.norm([learned[m][0] for m in ranked[count:]]))
    distance = _distance(learned, exact)
    return Finding({"polynomial_distance": distance, "leading_terms": terms, "rest_norm": rest})


def _quartic_form(model: SequenceModel) -> Float[np.ndarray, "out n n n n"]:
    """The tensor that gives the outputs when contracted four times with `[x; 1]`."""
    if isinstance(model, LinearAttention):
        layer = attention_weights(model)
        cubic = np.einsum("hoi,hjk->oijk", layer.value, layer.key_query)
        return np.pad(cubic[..., None], [(0, 0), (0, 1), (0, 1), (0, 1), (model.in_size, 0)])
    rnn = gated_weights(model)
    forms = rnn.input_forms()
    if rnn.side:
        gates = rnn.out_gate[:, :, None] * np.eye(forms.shape[1])[-1]
    else:
        gates = np.tensordot(rnn.out_gate, forms, 1)
    values = np.tensordot(rnn.out_value, forms, 1)
    return np.einsum("og,gab,gcd->oabcd", rnn.readout, gates, values, optimize=True)


def _distance(learned: Polynomial, exact: Polynomial) -> float:
    actual, expected = np.array(list(learned.values())), np.array(list(exact.values()))
    if actual.shape != expected.shape:
        raise ZooError("the model and the attention layer differ in input or output size.")
    norms = np.linalg.norm(expected, axis=0)
    norms = np.where(norms > 0, norms, norms.max() or 1.0)
    return float((np.linalg.norm(actual - expected, axis=0) / norms).mean())


def _format(monomial: tuple[int, ...], names: list[str]) -> str:
    """`(0, 0, 3)` as `x1^2 y1`, given the inputs' names."""
    powers = Counter(monomial).items()
    return " ".join(f"{names[i]}^{n}" if n > 1 else names[i] for i, n in powers) or "1"
