"""Prune a trained gated RNN, and reduce it to the smallest network found with the same outputs."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import scipy.linalg
from jaxtyping import ArrayLike, Float, Int
from matplotlib.figure import Figure

from zoo._typing import typed
from zoo.analysis.contract import Finding, NotApplicable, Subject
from zoo.analysis.weights import gated_weights, memory_and_forget_units
from zoo.models import GatedRNN
from zoo.models.reduction import (
    GatedWeights,
    Inputs,
    collapse,
    merge_outputs,
    relative_error,
    without_dead_units,
)
from zoo.report.style import new_figure

MAX_UNITS_TO_PRUNE = 512
MAX_UNITS_TO_REDUCE = 160
MAX_PRODUCTS = 1000


@typed
def prune(
    model: GatedRNN,
    inputs: Float[ArrayLike, "batch time in"] | None = None,
    *,
    tolerance: float = 1e-4,
) -> GatedRNN:
    """Remove a gated RNN's dead units, and sort the others by their decay λ.

    Args:
        model: A one-layer, diagonal gated RNN with bilinear or side gates.
        inputs: The sequences to measure the units on. They are Gaussian by default.
        tolerance: A unit is dead if removing it changes the output by less than this fraction.
    """
    return _rebuild(model, _prune(gated_weights(model), _or_gaussian(inputs, model), tolerance))


@typed
def minimal_network(
    model: GatedRNN,
    inputs: Float[ArrayLike, "batch time in"] | None = None,
    *,
    tolerance: float = 1e-4,
) -> GatedRNN:
    """`prune` a gated RNN, and also remove units that are linearly dependent or that cancel.

    No decay is rounded: each λ of the result is one that the model had.

    Args:
        model: A one-layer, diagonal gated RNN with bilinear or side gates.
        inputs: The sequences to measure the units on. They are Gaussian by default.
        tolerance: Each stage of the reduction may change the output by this fraction.
    """
    xs = _or_gaussian(inputs, model)
    return _rebuild(model, _reduce(_prune(gated_weights(model), xs, tolerance), xs, tolerance))


def pruning(subject: Subject) -> Finding:
    """Remove a gated RNN's dead and redundant units, and sort the others by their decay."""
    original = gated_weights(subject.model)
    pruned, tolerance = pruned_weights(subject)
    train, test = np.array_split(subject.inputs, 2)
    outputs = original.outputs(test)
    values = {
        "tolerance": tolerance,
        "pruning_error": relative_error(pruned.outputs(test), outputs),
        "decays": pruned.decay.tolist(),
        **_unit_counts(pruned, prefix="pruned_"),
    }
    figures = {
        "weights": partial(_draw_weights, pruned, "Pruned and sorted"),
        "decays": partial(_draw_decays, original, pruned),
    }
    try:
        minimal = _reduce(pruned, train, tolerance)
    except NotApplicable as reason:
        return Finding(values, figures=figures, lacks=str(reason))
    values["reduction_error"] = relative_error(minimal.outputs(test), outputs)
    figures["minimal"] = partial(_draw_weights, minimal, "Minimal network")
    return Finding(values | _unit_counts(minimal), figures=figures)


def pruned_weights(subject: Subject) -> tuple[GatedWeights, float]:
    """The model's weights, pruned on the first half of the batch, and the tolerance used."""
    weights = gated_weights(subject.model)
    # A change that is small beside the network's own error says nothing about what it computes.
    tolerance = float(np.clip(3 * subject.target_error(subject.outputs), 1e-5, 1e-3))
    return _prune(weights, np.array_split(subject.inputs, 2)[0], tolerance), tolerance


def _or_gaussian(inputs: Float[ArrayLike, "batch time in"] | None, model: GatedRNN) -> Inputs:
    if inputs is None:
        return np.random.default_rng(0).normal(size=(128, 32, model.in_size))
    return np.asarray(inputs, np.float64)


def _rebuild(model: GatedRNN, weights: GatedWeights) -> GatedRNN:
    assert model.readout is not None
    return GatedRNN.from_weights(weights, model.readout.weight.dtype)


def _unit_counts(weights: GatedWeights, prefix: str = "") -> dict[str, int]:
    memory, forget = memory_and_forget_units(weights)
    return {
        f"{prefix}hidden_units": len(weights.nu),
        f"{prefix}memory_units": int(memory.sum()),
        f"{prefix}forget_units": int(forget.sum()),
        f"{prefix}output_units": len(weights.out_gate),
    }


def _require_at_most(limit: int, weights: GatedWeights, stage: str) -> None:
    units = max(weights.out_value.shape)
    if units > limit:
        raise NotApplicable(f"{stage} takes at most {limit} hidden or output units, not {units}.")


def _prune(weights: GatedWeights, inputs: Inputs, tolerance: float) -> GatedWeights:
    _require_at_most(MAX_UNITS_TO_PRUNE, weights, "pruning")
    return _sort_units(without_dead_units(weights, inputs, tolerance))


def _reduce(weights: GatedWeights, inputs: Inputs, tolerance: float) -> GatedWeights:
    """The smaller of two reductions: to a subset of the network's units, or to monomial units."""
    _require_at_most(MAX_UNITS_TO_REDUCE, weights, "the reduction after pruning")
    smallest = collapse(weights, inputs, tolerance)
    refitted = None if weights.side else _refit_on_monomials(weights, inputs, tolerance)
    if refitted is not None and len(refitted.nu) < len(smallest.nu):
        smallest = refitted
    return _sort_units(merge_outputs(smallest, inputs, tolerance))


def _sort_units(weights: GatedWeights) -> GatedWeights:
    """Order hidden units from memory to forget, and output units by the hidden units they read."""
    weights = weights.with_hidden(np.argsort(weights.nu, kind="stable"))
    if not weights.side:
        # The two factors of a product are interchangeable: let `value` be the one on memory.
        memory, _ = memory_and_forget_units(weights)
        gate, value = weights.out_gate, weights.out_value
        gate_share, value_share = (
            np.square(w[:, memory]).sum(1) / (np.square(w).sum(1) + 1e-300) for w in (gate, value)
        )
        swap = (gate_share > value_share)[:, None]
        weights = replace(
            weights, out_gate=np.where(swap, value, gate), out_value=np.where(swap, gate, value)
        )
    keys = (abs(weights.out_value).argmax(1), abs(weights.out_gate).argmax(1))
    return weights.with_outputs(np.lexsort(keys))


def _refit_on_monomials(
    weights: GatedWeights, inputs: Inputs, tolerance: float
) -> GatedWeights | None:
    """Refit the outputs on hidden units that each sum one monomial `x_i x_j`, and drop what can go.

    This finds redundancy that no subset of the network's own units shows: parts of their inputs
    that cancel only at the output.
    """
    kinds = memory_and_forget_units(weights)
    medians = [np.quantile(weights.nu[kind], 0.5, method="lower") for kind in kinds if kind.any()]
    identity = np.eye(weights.in_gate.shape[1])
    left, right = (identity[np.tile(i, len(medians))] for i in np.triu_indices(len(identity)))
    size = len(left)
    if not medians or size * (size + 1) // 2 > min(MAX_PRODUCTS, inputs[..., 0].size // 2):
        return None
    nu = np.repeat(medians, size // len(medians))
    no_outputs = np.zeros((0, size))
    monomials = GatedWeights(left, right, nu, no_outputs, no_outputs, np.zeros((0, 0)))
    states = monomials.states(inputs).reshape(-1, size)
    scale = np.sqrt(np.square(states).mean(0)) + 1e-300
    outputs = weights.outputs(inputs).reshape(len(states), -1)
    first, second = np.triu_indices(size)
    products = (states / scale)[:, first] * (states / scale)[:, second]
    # After one QR factorisation, the cost of a fit no longer grows with the number of positions.
    triangular = np.linalg.qr(np.concatenate([products, outputs], axis=1), mode="r")
    design, target = np.split(triangular, [len(first)], axis=1)

    def fit(units: Int[np.ndarray, " kept"]) -> Float[np.ndarray, "out kept kept"] | None:
        """Each output as a quadratic form in these units, if that is within the tolerance."""
        used = np.isin(first, units) & np.isin(second, units)
        solution = scipy.linalg.lstsq(design[:, used], target, 1e-9, lapack_driver="gelsy")[0]  # pyright: ignore[reportOptionalSubscript]
        if relative_error(design[:, used] @ solution, target) > tolerance:
            return None
        forms = np.zeros((outputs.shape[1], size, size))
        forms[:, first[used], second[used]] = solution.T
        return (forms + forms.mT)[:, units[:, None], units] / 2

    kept = np.arange(size)
    forms = fit(kept)
    if forms is None:
        return None
    for unit in np.argsort(np.square(forms).sum((0, 1))):
        fewer = fit(kept[kept != unit]) if len(kept) > 1 else None
        if fewer is not None:
            kept, forms = kept[kept != unit], fewer
    # Write each form as a sum of products, pairing its eigenvalues by a² - b² = (a + b)(a - b).
    eigenvalues, eigenvectors = np.linalg.eigh(forms)
    a = (eigenvectors.mT * np.sqrt(np.maximum(eigenvalues, 0))[..., None])[:, ::-1]
    b = eigenvectors.mT * np.sqrt(np.maximum(-eigenvalues, 0))[..., None]
    refitted = replace(
        monomials.with_hidden(kept),
        out_gate=np.concatenate(a + b) / scale[kept],
        out_value=np.concatenate(a - b) / scale[kept],
        readout=np.repeat(np.eye(len(forms)), len(kept), axis=1),
    )
    return without_dead_units(refitted, inputs, tolerance / 10)


def _draw_weights(weights: GatedWeights, title: str) -> Figure:
    memory, forget = (int(kind.sum()) for kind in memory_and_forget_units(weights))
    other = len(weights.nu) - memory - forget
    hidden = {"memory\nλ≈1": memory, "other": other, "forget\nλ≈0": forget}
    inputs = {"x": weights.in_gate.shape[1] - 1, "1": 1}
    gates = {"output units": len(weights.out_gate)}
    matrices = [
        ("input gate $W_m$", weights.in_gate, hidden, inputs),
        ("input gate $W_x$", weights.in_value, hidden, inputs),
        ("output gate $U_x$", weights.out_value, gates, hidden),
        ("output gate $U_m$", weights.out_gate, gates, hidden),
        ("readout $D^T$", weights.readout.T, gates, {"y": len(weights.readout)}),
    ]
    if weights.side:
        matrices[2] = ("hidden unit of each product", weights.out_value, gates, hidden)
        matrices[3] = ("side gate", weights.out_gate, gates, inputs)
    figure, panels = new_figure(title, columns=5, size=(2.7, 4.6))
    for panel, (name, matrix, rows, columns) in zip(panels, matrices, strict=True):
        scaled = matrix / (abs(matrix).max(1, keepdims=True) + 1e-300)
        panel.imshow(scaled, cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
        panel.set_title(name, fontsize=10)
        _label_blocks(panel.yaxis, panel.axhline, rows)
        _label_blocks(panel.xaxis, panel.axvline, columns)
        panel.tick_params(axis="y", labelrotation=90)
        panel.spines[:].set_visible(True)
        panel.grid(False)
    figure.colorbar(panels[0].images[0], ax=panels, shrink=0.7, label="weight / largest in its row")
    return figure


def _label_blocks(axis: Any, draw_line: Any, blocks: dict[str, int]) -> None:
    blocks = {name: size for name, size in blocks.items() if size}
    sizes = np.array(list(blocks.values()))
    ends = sizes.cumsum() - 0.5
    axis.set_ticks(ends - sizes / 2, list(blocks), fontsize=8, va="center")
    axis.set_tick_params(length=0, pad=13)
    for end in ends[:-1]:
        draw_line(end, color="black", linewidth=1)


def _draw_decays(original: GatedWeights, pruned: GatedWeights) -> Figure:
    figure, (linear, logarithmic) = new_figure("λ as learned", columns=2, size=(5, 3.6))
    order = np.argsort(original.nu)
    nu, decay = original.nu[order], original.decay[order]
    kept = np.isin(nu, pruned.nu)
    gap = np.maximum(np.minimum(decay, -np.expm1(-np.exp(nu.clip(max=20)))), 1e-16)
    for panel, values in ((linear, decay), (logarithmic, gap)):
        for label, units, colour in (("pruned", ~kept, "0.75"), ("kept", kept, "C0")):
            if units.any():
                indices = np.flatnonzero(units)
                panel.plot(indices, values[units], "o", markersize=4, color=colour, label=label)
        panel.set_xlabel("hidden unit, sorted")
        panel.locator_params(axis="x", integer=True)
    linear.set(ylabel="λ", ylim=(-0.05, 1.05))
    linear.legend(frameon=False)
    logarithmic.set(ylabel="distance to 0 or 1 (floor 1e-16)", yscale="log")
    return figure
