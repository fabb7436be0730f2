"""From a trained gated RNN to the smallest network found that computes the same."""

from dataclasses import replace

import numpy as np
import scipy.linalg
from jaxtyping import ArrayLike, Bool, Float, Int

from zoo._typing import typed
from zoo.analysis.applicability import NotApplicable
from zoo.analysis.weights import gated_weights, gaussian_inputs
from zoo.models import GatedRNN, reduction
from zoo.models.reduction import GatedWeights, Inputs

TOLERANCE = 1e-4
MARGIN = 0.05
"""A unit is a memory unit if λ is this near to 1, and a forget unit if it is this near to 0."""

MAX_PRUNED, MAX_REDUCED = 512, 160
"""The most hidden or output units that are pruned, and the most that are then reduced."""

_MAX_PRODUCTS = 1000


def unit_kinds(weights: GatedWeights) -> tuple[Bool[np.ndarray, " hidden"], ...]:
    """Which units are memory units, and which forget units."""
    return weights.decay > 1 - MARGIN, weights.decay < MARGIN


def sort_units(weights: GatedWeights) -> GatedWeights:
    """Memory units, then others, then forget units; output units by what they read."""
    weights = weights.with_hidden(np.argsort(weights.nu, kind="stable"))
    if not weights.side:
        # The two branches of a product are interchangeable: let `value` be the one on memory.
        memory = unit_kinds(weights)[0]
        gate, value = weights.out_gate, weights.out_value
        shares = [
            np.square(w[:, memory]).sum(1) / (np.square(w).sum(1) + 1e-300) for w in (gate, value)
        ]
        swap = (shares[0] > shares[1])[:, None]
        weights = replace(
            weights, out_gate=np.where(swap, value, gate), out_value=np.where(swap, gate, value)
        )
    keys = (abs(weights.out_value).argmax(1), abs(weights.out_gate).argmax(1))
    return weights.with_outputs(np.lexsort(keys))


@typed
def prune(
    model: GatedRNN,
    inputs: Float[ArrayLike, "batch time in"] | None = None,
    *,
    tolerance: float = TOLERANCE,
) -> GatedRNN:
    """The network without its dead units, sorted by λ.

    A unit is dead if it moves the output on `inputs` (Gaussian by default) by less than
    `tolerance` of the output's size.
    """
    return _like(model, pruned(gated_weights(model), examples(model, inputs), tolerance))


@typed
def minimal_network(
    model: GatedRNN,
    inputs: Float[ArrayLike, "batch time in"] | None = None,
    *,
    tolerance: float = TOLERANCE,
) -> GatedRNN:
    """The network with dead, dependent and mutually cancelling units removed, sorted by λ.

    Each stage of the reduction may move the output on `inputs` (Gaussian by default) by
    `tolerance` of its size. No λ is rounded: each one left is one that the network had.
    """
    xs = examples(model, inputs)
    return _like(model, minimise(pruned(gated_weights(model), xs, tolerance), xs, tolerance))


def examples(model: GatedRNN, inputs: Float[ArrayLike, "batch time in"] | None) -> Inputs:
    return gaussian_inputs(model.in_size) if inputs is None else np.asarray(inputs, np.float64)


def _like(model: GatedRNN, weights: GatedWeights) -> GatedRNN:
    assert model.readout is not None
    return GatedRNN.from_weights(weights, model.readout.weight.dtype)


def _require_units(work: str, weights: GatedWeights, limit: int) -> None:
    if (units := max(weights.out_value.shape)) > limit:
        raise NotApplicable(f"{work} takes at most {limit} hidden or output units, not {units}.")


def pruned(weights: GatedWeights, inputs: Inputs, tolerance: float) -> GatedWeights:
    """Without the dead units, and sorted."""
    _require_units("pruning", weights, MAX_PRUNED)
    return sort_units(reduction.without_dead_units(weights, inputs, tolerance))


def minimise(weights: GatedWeights, inputs: Inputs, tolerance: float) -> GatedWeights:
    """The smaller of two reductions: to some of the network's own units, or to monomial units."""
    _require_units("the reduction after pruning", weights, MAX_REDUCED)
    smallest = reduction.collapse(weights, inputs, tolerance)
    rebased = None if weights.side else _in_monomials(weights, inputs, tolerance)
    if rebased is not None and len(rebased.nu) < len(smallest.nu):
        smallest = rebased
    return sort_units(reduction.merge_outputs(smallest, inputs, tolerance))


def _in_monomials(weights: GatedWeights, inputs: Inputs, tolerance: float) -> GatedWeights | None:
    """Rewrite the network over units that each add up one monomial, and keep those it needs.

    Units that share a λ span part of what such units span. This finds the redundancy that no
    subset of the network's own units shows: parts of their inputs that cancel at the output.
    """
    kinds = unit_kinds(weights)
    rates = [np.quantile(weights.nu[kind], 0.5, method="lower") for kind in kinds if kind.any()]
    identity = np.eye(weights.in_gate.shape[1])
    rows, columns = (np.tile(index, len(rates)) for index in np.triu_indices(len(identity)))
    size = len(rows)
    if not rates or size * (size + 1) // 2 > min(_MAX_PRODUCTS, inputs[..., 0].size // 2):
        return None
    nu = np.repeat(rates, size // len(rates))
    unread = np.zeros((1, size))
    basis = GatedWeights(identity[rows], identity[columns], nu, unread, unread, np.zeros((1, 1)))
    states = basis.states(inputs).reshape(-1, size)
    scale = np.sqrt(np.square(states).mean(0)) + 1e-300
    first, second = np.triu_indices(size)
    wanted = weights.outputs(inputs).reshape(len(states), -1)
    products = (states / scale)[:, first] * (states / scale)[:, second]
    factor = np.linalg.qr(np.concatenate([products, wanted], axis=1), mode="r")
    design, target = np.split(factor, [len(first)], axis=1)

    def fit(units: Int[np.ndarray, " kept"]) -> Float[np.ndarray, "out kept kept"] | None:
        """Each output as a quadratic form in these units, if that is within tolerance."""
        used = np.isin(first, units) & np.isin(second, units)
        solution = scipy.linalg.lstsq(design[:, used], target, 1e-9, lapack_driver="gelsy")[0]  # pyright: ignore[reportOptionalSubscript]
        if reduction.relative_error(design[:, used] @ solution, target) > tolerance:
            return None
        forms = np.zeros((wanted.shape[1], size, size))
        forms[:, first[used], second[used]] = solution.T
        return (forms + forms.transpose(0, 2, 1))[:, units[:, None], units] / 2

    kept = np.arange(size)
    if (forms := fit(kept)) is None:
        return None
    for unit in np.argsort(np.square(forms).sum((0, 1))):
        if len(kept) > 1 and (fewer := fit(kept[kept != unit])) is not None:
            kept, forms = kept[kept != unit], fewer
    gate, value = (np.concatenate(branch) / scale[kept] for branch in zip(*map(_products, forms)))  # noqa: B905
    readout = np.repeat(np.eye(len(forms)), len(kept), axis=1)
    rebased = GatedWeights(
        identity[rows[kept]], identity[columns[kept]], nu[kept], gate, value, readout
    )
    return reduction.without_dead_units(rebased, inputs, tolerance / 10)


def _products(form: Float[np.ndarray, "n n"]) -> tuple[Float[np.ndarray, "n n"], ...]:
    """A quadratic form as few products: `a² - b² = (a + b)(a - b)` pairs off its eigenvalues."""
    values, vectors = np.linalg.eigh(form)
    plus = (vectors * np.sqrt(np.maximum(values, 0))).T[::-1]
    minus = (vectors * np.sqrt(np.maximum(-values, 0))).T
    return plus + minus, plus - minus
