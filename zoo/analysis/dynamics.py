"""A model's hidden states, the eigenvalues of its transitions, and its gradients through time."""

import math
from collections.abc import Callable
from functools import partial
from itertools import count, cycle
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Complex, Float
from matplotlib.figure import Figure
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from zoo._typing import typed
from zoo.analysis.contract import (
    Finding,
    NotApplicable,
    Subject,
    map_in_batches,
    require_reverse_mode,
)
from zoo.hooks import Caching, Layered
from zoo.model import SequenceModel, State, spectral_radius, streams
from zoo.report.style import COLOURS, MARKERS, literal, new_figure
from zoo.task import has_ids

MAX_STATE_SIZE = 4096
MAX_TOKENS = 8
DRAWN_VALUES = 64

REAL_TOLERANCE = 0.02
"""Rounding splits a repeated eigenvalue, so smaller imaginary parts do not count as a rotation."""


class StatePart(NamedTuple):
    """One floating-point array of a state: its columns in `hidden_states`, and its leaf's index."""

    layer: str
    name: str
    columns: slice
    place: int

    @property
    def size(self) -> int:
        return self.columns.stop - self.columns.start


def state_parts(model: SequenceModel) -> list[StatePart]:
    """The arrays of the state, each named by its layer, its path and its shape."""
    _require_state(model)
    state = model.init_state()
    layers = [("", state)]
    if isinstance(model, Layered):
        layers = zip(model.layer_names(), state, strict=True)
    parts, start, places = [], 0, count()
    for layer, layer_state in layers:
        for path, leaf in jax.tree.leaves_with_path(layer_state):
            place = next(places)
            if eqx.is_inexact_array(leaf) and leaf.size:
                end = start + len(jax.eval_shape(_flatten, leaf))
                shape = "×".join(map(str, leaf.shape)) or "1"
                name = f"{layer} state{jax.tree_util.keystr(path)} ({shape})".lstrip()
                parts.append(StatePart(layer, name, slice(start, end), place))
                start = end
    return parts


def _require_state(model: SequenceModel) -> None:
    if not streams(model):
        raise NotApplicable("a layer reads whole sequences, and does not expose a state.")


def _flatten(state: State) -> Float[Array, " state"]:
    leaves = [leaf.ravel() for leaf in jax.tree.leaves(state) if eqx.is_inexact_array(leaf)]
    real = [jnp.append(x.real, x.imag) if jnp.iscomplexobj(x) else x for x in leaves]
    return jnp.concatenate([jnp.zeros(0, jnp.float32), *real])


@eqx.filter_jit
def scan_states(
    model: SequenceModel, xs: Float[Array, "time in"], select: Callable[[Array], Any] = jnp.asarray
) -> Any:
    """`select` of the flattened state after each input."""
    _require_state(model)

    def advance(state: State, x: Array) -> tuple[State, Any]:
        state, _ = model.step(state, x)
        return state, select(_flatten(state))

    # The first step may widen the state's dtypes, which a scan's carry must not do.
    state, first = advance(model.init_state(), xs[0])
    _, rest = jax.lax.scan(advance, state, xs[1:])
    return jax.tree.map(lambda x, more: jnp.concatenate([x[None], more]), first, rest)


@typed
def hidden_states(
    model: SequenceModel, xs: Float[ArrayLike, "time in"]
) -> Float[Array, "time state"]:
    """A model's state after each input, with its floating-point arrays flattened to one vector.

    A complex array gives its real parts, and then its imaginary parts.

    Args:
        model: Any model.
        xs: One sequence, with one-hot vectors in place of token ids.
    """
    return scan_states(model, jnp.asarray(xs))


def states(subject: Subject) -> Finding:
    """Plot the state over one sequence, and give the spectral radius of a fixed recurrence."""
    values = {"spectral_radius": spectral_radius(subject.model)}
    parts = state_parts(subject.model)
    if not parts:
        return Finding(values, lacks="the model has no floating-point state.")
    history = np.asarray(hidden_states(subject.model, subject.batch.inputs[0]))
    return Finding(values, figures={"states": partial(_draw_states, history, parts)})


def _draw_states(history: Float[np.ndarray, "time state"], parts: list[StatePart]) -> Figure:
    title = f"The state over one sequence: the {DRAWN_VALUES} values of each part that vary most"
    figure, (panel,) = new_figure(title, size=(8.5, 2.6 + 0.4 * len(parts)))
    style = {"cmap": "RdBu_r", "vmin": -1, "vmax": 1, "aspect": "auto", "interpolation": "none"}
    for index, part in enumerate(parts):
        values = history[:, part.columns]
        values = values[:, np.sort(np.argsort(-values.std(0))[:DRAWN_VALUES])]
        extent = (-0.5, len(history) - 0.5, index + 0.46, index - 0.46)
        panel.imshow((values / (abs(values).max(0) + 1e-30)).T, extent=extent, **style)
    figure.colorbar(panel.images[0], label="value / its largest")
    panel.set_yticks(range(len(parts)), [literal(part.name) for part in parts], fontsize=8)
    panel.set(xlabel="position", ylim=(len(parts) - 0.5, -0.5))
    panel.grid(False)
    return figure


@typed
def gradient_flow(
    model: SequenceModel, inputs: Float[ArrayLike, "batch time in"]
) -> Float[np.ndarray, " time"]:
    """The norm of `∂y_T / ∂x_{T-k}` for each distance `k` from the last position `T`.

    It is exact for up to 16 outputs. For more, it is estimated from 16 random directions.

    Args:
        model: Any model with reverse-mode derivatives.
        inputs: The sequences over which the root mean square is taken.
    """
    inputs = jnp.asarray(inputs)
    require_reverse_mode(model, inputs[0])

    def squared_norms(xs: Array) -> Array:
        y, backward = jax.vjp(lambda xs: model(xs)[-1], xs)
        if len(y) <= 16:
            directions = jnp.eye(len(y), dtype=y.dtype)
        else:
            directions = jax.random.rademacher(jax.random.key(0), (16, len(y)), y.dtype) / 4
        return jnp.square(jax.vmap(backward)(directions)[0]).sum((0, 2))

    squares = jax.jit(lambda xs: map_in_batches(squared_norms, xs, size=8))(inputs)
    return np.sqrt(np.asarray(squares, np.float64).mean(0))[::-1]


def gradients(subject: Subject) -> Finding:
    """Plot the norm of the last output's gradient against distance in time."""
    norms = gradient_flow(subject.model, subject.batch.inputs[:32]).tolist()
    return Finding({"gradient_flow": norms}, figures={"gradient-flow": partial(_draw_flow, norms)})


def _draw_flow(norms: list[float]) -> Figure:
    figure, (panel,) = new_figure("Gradient flow")
    panel.plot(norms, "o-", markersize=3)
    panel.set(xlabel="distance back from the last position", ylabel="‖∂ last output / ∂ input‖")
    if max(norms) > 0:
        panel.set_yscale("log")
    return figure


def transitions(subject: Subject) -> Finding:
    """Plot the eigenvalues of ∂ next state / ∂ state, for each token and layer."""
    layers = _recurrent_layers(subject.model)
    sizes = [sum(part.size for part in parts) for parts in layers.values()]
    if not 0 < max(sizes, default=0) <= MAX_STATE_SIZE:
        raise NotApplicable(
            f"this takes layers whose state, without any cache, has 1 to {MAX_STATE_SIZE:,} "
            f"values, not {max(sizes, default=0):,}."
        )
    xs = subject.batch.inputs[0]
    require_reverse_mode(subject.model, xs)
    prefix = xs[: max(1, len(xs) // 2)]
    places = tuple(tuple(part.place for part in parts) for parts in layers.values())
    spectra = {layer: {} for layer in layers}
    for token, x in _next_inputs(subject, len(prefix)).items():
        matrices = _state_jacobians(subject.model, prefix, x, places)
        for by_token, matrix in zip(spectra.values(), matrices, strict=True):
            if not np.isfinite(matrix).all():
                raise NotApplicable("the model's transition is not finite.")
            by_token[token] = _eigenvalues(np.asarray(matrix, np.float64))
    every = np.concatenate([x for by_token in spectra.values() for x in by_token.values()])
    values = {
        "largest_modulus": float(abs(every).max()),
        "least_real_part": float(np.real(every).min()),
        "largest_imaginary_part": float(np.imag(every).max()),
    }
    kind = "include complex ones, which rotate the state"
    if values["largest_imaginary_part"] < REAL_TOLERANCE:
        kind = f"are all within {REAL_TOLERANCE} of the real axis"
    words = (
        f"Its transitions' eigenvalues {kind}. The least real part is "
        f"{values['least_real_part']:.2f}, and the largest modulus {values['largest_modulus']:.2f}."
    )
    return Finding({"transitions": values}, words, {"transitions": partial(_draw_spectra, spectra)})


def _recurrent_layers(model: SequenceModel) -> dict[str, list[StatePart]]:
    """The parts of each layer's state, less any cache, which only stores what it is given."""
    every = state_parts(model)

    def without_state(node: Any) -> Any:
        return _Stateless() if isinstance(node, Caching) else node

    bare = jax.tree.map(without_state, model, is_leaf=lambda node: isinstance(node, Caching))
    kept = {path for path, _ in jax.tree.leaves_with_path(bare.init_state())}
    paths = [path for path, _ in jax.tree.leaves_with_path(model.init_state())]
    layers = {}
    for part in every:
        if paths[part.place] in kept:
            layers.setdefault(part.layer, []).append(part)
    return layers


class _Stateless(eqx.Module):
    def init_state(self) -> None:
        return None


def _next_inputs(subject: Subject, start: int) -> dict[str, Array]:
    """The most frequent tokens or, for a task without tokens, the inputs from `start` on."""
    examples = subject.examples(32)
    if not has_ids(examples):
        positions = range(min(start, subject.length - 1), subject.length)
        return {f"input {i}": subject.batch.inputs[0, i] for i in positions[:MAX_TOKENS]}
    tokens, counts = np.unique(np.asarray(examples.inputs), return_counts=True)
    frequent = np.sort(tokens[np.argsort(-counts, kind="stable")[:MAX_TOKENS]])
    return {f"token {token}": jax.nn.one_hot(token, subject.task.in_size) for token in frequent}


@eqx.filter_jit
def _state_jacobians(
    model: SequenceModel,
    prefix: Float[Array, "time in"],
    x: Float[Array, " in"],
    layers: tuple[tuple[int, ...], ...],
) -> list[Array]:
    """For each layer, given as places among the state's leaves, the Jacobian of those arrays."""
    leaves, structure = jax.tree.flatten(model.scan(model.init_state(), prefix)[0])

    def jacobian(places: tuple[int, ...]) -> Array:
        def advance(own: dict[int, Array]) -> Array:
            state = structure.unflatten(own.get(place, leaf) for place, leaf in enumerate(leaves))
            after = jax.tree.leaves(model.step(state, x)[0])
            return _flatten([after[place] for place in places])

        rows = jax.jacrev(advance)({place: jnp.asarray(leaves[place]) for place in places})
        # For a complex input, JAX gives ∂/∂real - i ∂/∂imaginary.
        return jax.vmap(_flatten)(jax.tree.map(jnp.conj, rows))

    return [jacobian(places) for places in layers]


def _eigenvalues(matrix: Float[np.ndarray, "state state"]) -> Complex[np.ndarray, " state"]:
    """A transition is sparse, and its eigenvalues are those of its strongly connected blocks."""
    found, labels = connected_components(csr_array(matrix), connection="strong")
    blocks = (np.flatnonzero(labels == label) for label in range(found))
    return np.concatenate([np.linalg.eigvals(matrix[np.ix_(x, x)]) for x in blocks], dtype=complex)


def _draw_spectra(spectra: dict[str, dict[str, Complex[np.ndarray, " _"]]]) -> Figure:
    columns = min(len(spectra), 4)
    rows = math.ceil(len(spectra) / columns)
    size = (max(4.0, 7 / columns), 4.3)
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
    handles = panels[0].lines[1:]
    figure.legend(handles=handles, frameon=False, loc="outside right center", fontsize=8)
    return figure
