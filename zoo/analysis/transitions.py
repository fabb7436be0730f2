"""Each token's transition, linearised: the eigenvalues of `∂ next state / ∂ state`."""

from functools import partial
from itertools import cycle

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Complex, Float
from matplotlib.figure import Figure
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from zoo.analysis.applicability import NotApplicable, require_reverse_mode
from zoo.analysis.contract import Finding, Subject
from zoo.analysis.state_parts import flatten, state_parts, unflatten
from zoo.model import SequenceModel
from zoo.report.style import COLOURS, MARKERS, literal, new_figure
from zoo.task import has_ids

MAX_STATE, MAX_TOKENS = 4096, 8

# Smaller imaginary parts are rounding, which splits a repeated eigenvalue.
_REAL = 0.02

Spectra = dict[str, dict[str, Complex[np.ndarray, " _"]]]
"""By layer, then by token."""


@eqx.filter_jit
def _jacobian(
    model: SequenceModel, before: Float[Array, "time in"], x: Float[Array, " in"]
) -> Float[Array, "state state"]:
    state = model.scan(model.init_state(), before)[0]
    step = jax.jacrev(lambda row: flatten(model.step(unflatten(row, state), x)[0]))
    return step(flatten(state))


def _eigenvalues(matrix: Float[np.ndarray, "state state"]) -> Complex[np.ndarray, " state"]:
    """A transition is mostly zeros, and its eigenvalues are those of its small connected blocks."""
    count, blocks = connected_components(csr_array(matrix), connection="strong")
    members = (np.flatnonzero(blocks == block) for block in range(count))
    return np.concatenate([np.linalg.eigvals(matrix[np.ix_(x, x)]) for x in members]).astype(
        complex
    )


def transitions(subject: Subject) -> Finding:
    """The eigenvalues of each token's transition, by layer, halfway through one sequence."""
    parts, rows = state_parts(subject.model), subject.batch.inputs[0]
    if not 0 < (size := sum(part.size for part in parts)) <= MAX_STATE:
        raise NotApplicable(f"this takes a state of 1 to {MAX_STATE:,} values, not {size:,}.")
    require_reverse_mode("the model", subject.model, rows)
    before = rows[: max(1, len(rows) // 2)]
    spectra: Spectra = {part.layer: {} for part in parts}
    for token, x in _tokens(subject, len(before)).items():
        matrix = np.asarray(_jacobian(subject.model, before, x), np.float64)
        if not np.isfinite(matrix).all():
            raise NotApplicable("the model's transition is not finite.")
        for layer, by_token in spectra.items():
            own = [part.columns for part in parts if part.layer == layer]
            span = slice(own[0].start, own[-1].stop)
            by_token[token] = _eigenvalues(matrix[span, span])
    every = np.concatenate([x for by_token in spectra.values() for x in by_token.values()])
    values = {
        "largest_modulus": float(abs(every).max()),
        "least_real_part": float(np.real(every).min()),
        "largest_imaginary_part": float(np.imag(every).max()),
    }
    turns = "include complex ones, which rotate"
    if np.imag(every).max() < _REAL:
        turns = f"are all within {_REAL} of the real axis"
    words = (
        f"Its transitions' eigenvalues {turns}. The least real part is {np.real(every).min():.2f}, "
        f"and the largest modulus {abs(every).max():.2f}."
    )
    return Finding({"transitions": values}, words, {"transitions": partial(_draw, spectra)})


def _tokens(subject: Subject, start: int) -> dict[str, Array]:
    """The commonest tokens as rows or, in a task without ids, the inputs that come next."""
    if not has_ids(examples := subject.examples(32)):
        rows = subject.batch.inputs[0]
        return {
            f"input {i}": rows[i] for i in range(min(start, len(rows) - 1), len(rows))[:MAX_TOKENS]
        }
    tokens, counts = np.unique(np.asarray(examples.inputs), return_counts=True)
    common = np.sort(tokens[np.argsort(-counts, kind="stable")[:MAX_TOKENS]])
    return {f"token {token}": jax.nn.one_hot(token, subject.task.in_size) for token in common}


def _draw(spectra: Spectra) -> Figure:
    columns = min(len(spectra), 4)
    rows, size = -(-len(spectra) // columns), (max(4.0, 7 / columns), 4.3)
    figure, panels = new_figure("Each token's transition eigenvalues", rows, columns, size)
    circle = np.exp(2j * np.pi * np.linspace(0, 1, 200))
    for panel, (layer, by_token) in zip(panels, spectra.items(), strict=False):
        panel.plot(np.real(circle), np.imag(circle), color="0.6", linewidth=1)
        for (token, x), colour, marker in zip(by_token.items(), cycle(COLOURS), cycle(MARKERS)):
            style = {"color": colour, "markerfacecolor": "none", "markersize": 6}
            panel.plot(np.real(x), np.imag(x), marker, label=token, **style)
        panel.set_title(literal(layer), fontsize=10)
        panel.set(xlabel="real part", ylabel="imaginary part", aspect="equal")
    for panel in panels[len(spectra) :]:
        panel.remove()
    figure.legend(
        handles=panels[0].lines[1:], frameon=False, loc="outside right center", fontsize=8
    )
    return figure
