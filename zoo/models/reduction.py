"""Prune and merge a gated RNN's units without changing its outputs. Arithmetic is in float64."""

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Float, Int

Inputs: TypeAlias = Float[np.ndarray, "batch time in"]
States: TypeAlias = Float[np.ndarray, "batch time hidden"]

# How many units `collapse` tries to remove before it stops.
_TRIALS = 24


@dataclass(frozen=True)
class GatedWeights:
    """The weights of a one-layer, diagonal, bilinear gated RNN.

    Output unit `g` is `(out_gate[g] · r) (out_value[g] · h)`. In the paper's network `r` is the
    state `h`; with `side` it is `[x; 1]`, and `out_value` selects hidden unit `g`.
    """

    in_gate: Float[np.ndarray, "hidden extended"]
    in_value: Float[np.ndarray, "hidden extended"]
    nu: Float[np.ndarray, " hidden"]
    out_gate: Float[np.ndarray, "gates read"]
    out_value: Float[np.ndarray, "gates hidden"]
    readout: Float[np.ndarray, "out gates"]
    side: bool = False

    @property
    def decay(self) -> Float[np.ndarray, " hidden"]:
        return np.exp(-np.exp(np.minimum(self.nu, 20.0)))

    def input_forms(self) -> Float[np.ndarray, "hidden extended extended"]:
        """The symmetric quadratic form in `[x; 1]` that each hidden unit adds up."""
        forms = np.einsum("hi,hj->hij", self.in_gate, self.in_value)
        return (forms + forms.transpose(0, 2, 1)) / 2

    def states(self, inputs: Inputs) -> States:
        extended, decay = _extend(inputs), self.decay
        states = (extended @ self.in_gate.T) * (extended @ self.in_value.T)
        for t in range(1, states.shape[1]):
            states[:, t] += decay * states[:, t - 1]
        return states

    def gated(self, inputs: Inputs, states: States | None = None) -> Float[np.ndarray, "b t gates"]:
        """The output units' values."""
        states = self.states(inputs) if states is None else states
        read = _extend(inputs) if self.side else states
        return (read @ self.out_gate.T) * (states @ self.out_value.T)

    def outputs(self, inputs: Inputs, states: States | None = None) -> Float[np.ndarray, "b t out"]:
        return self.gated(inputs, states) @ self.readout.T

    def with_hidden(
        self, kept: Int[np.ndarray, " kept"], mix: Float[np.ndarray, "hidden kept"] | None = None
    ) -> "GatedWeights":
        """Only these hidden units, with the old state read as `mix @ new` (zero by default)."""
        mix = np.eye(len(self.nu))[:, kept] if mix is None else mix
        return replace(
            self,
            in_gate=self.in_gate[kept],
            in_value=self.in_value[kept],
            nu=self.nu[kept],
            out_gate=self.out_gate if self.side else self.out_gate @ mix,
            out_value=self.out_value @ mix,
        )

    def with_outputs(self, kept: Int[np.ndarray, " kept"]) -> "GatedWeights":
        """Only these output units."""
        return replace(
            self,
            out_gate=self.out_gate[kept],
            out_value=self.out_value[kept],
            readout=self.readout[:, kept],
        )


def _extend(inputs: Inputs) -> Float[np.ndarray, "batch time extended"]:
    return np.concatenate([inputs, np.ones((*inputs.shape[:2], 1))], axis=-1)


def relative_error(found: Float[np.ndarray, "..."], wanted: Float[np.ndarray, "..."]) -> float:
    """`‖found - wanted‖ / ‖wanted‖`."""
    return float(np.linalg.norm(found - wanted) / max(np.linalg.norm(wanted), 1e-300))


def _rms(x: Float[np.ndarray, "batch time units"]) -> Float[np.ndarray, " units"]:
    return np.sqrt(np.square(x).mean((0, 1)))


def without_dead_units(weights: GatedWeights, inputs: Inputs, tolerance: float) -> GatedWeights:
    """Drop each unit whose relative effect on the output is below `tolerance`.

    This catches a unit whose weights in or out vanish, however the network is scaled. At least
    one unit of each kind stays.
    """
    states = weights.states(inputs)
    gated = weights.gated(inputs, states)
    floor = tolerance * float(np.linalg.norm(_rms(gated @ weights.readout.T)))
    weights = weights.with_outputs(
        _above(_rms(gated) * np.linalg.norm(weights.readout, axis=0), floor)
    )
    return weights.with_hidden(_above(_ablation_effects(weights, inputs, states), floor))


def _ablation_effects(
    weights: GatedWeights, inputs: Inputs, states: States
) -> Float[np.ndarray, " hidden"]:
    """The change of the output when each hidden unit is zeroed. It is quadratic, so exact."""
    gates = (_extend(inputs) if weights.side else states) @ weights.out_gate.T
    values = states @ weights.out_value.T
    squares = np.zeros(len(weights.nu))
    for row in weights.readout:
        slopes = (gates * row) @ weights.out_value
        if not weights.side:
            slopes += (values * row) @ weights.out_gate
            slopes -= states * (row @ (weights.out_gate * weights.out_value))
        squares += np.square(states * slopes).mean((0, 1))
    return np.sqrt(squares)


def _above(effects: Float[np.ndarray, " units"], floor: float) -> Int[np.ndarray, " kept"]:
    return np.flatnonzero((effects > floor) | (np.arange(len(effects)) == effects.argmax()))


def collapse(weights: GatedWeights, inputs: Inputs, tolerance: float) -> GatedWeights:
    """Remove hidden units whose states are combinations of those of units with the same λ.

    Units go one at a time, the cheapest first, while the output's relative error stays within
    `tolerance`. The output gates then read the combination instead.
    """
    states = weights.states(inputs)
    wanted = weights.outputs(inputs, states)
    while len(weights.nu) > 1:
        size = len(weights.nu)
        flat, decay = states.reshape(-1, size), weights.decay
        scale = np.linalg.norm(flat, axis=0) + 1e-300
        factor = np.asarray(np.linalg.qr(flat / scale, mode="r"))
        candidates = []
        for unit in range(size):
            alike = np.flatnonzero((abs(decay - decay[unit]) < 0.05) & (np.arange(size) != unit))
            fit = np.linalg.lstsq(factor[:, alike], factor[:, unit], rcond=1e-6)[0]
            residual = np.linalg.norm(factor[:, alike] @ fit - factor[:, unit])
            mix = np.eye(size)
            mix[unit, alike] = fit * scale[unit] / scale[alike]
            candidates.append((residual, unit, np.delete(mix, unit, axis=1)))
        best = None
        for _, unit, mix in sorted(candidates, key=lambda c: c[0])[:_TRIALS]:
            kept = np.delete(np.arange(size), unit)
            smaller = weights.with_hidden(kept, mix)
            error = relative_error(smaller.outputs(inputs, states[..., kept]), wanted)
            if error <= tolerance and (best is None or error < best[0]):
                best = (error, smaller, kept)
                if error < tolerance / 1000:
                    break
        if best is None:
            break
        _, weights, kept = best
        states = states[..., kept]
    return weights


def merge_outputs(weights: GatedWeights, inputs: Inputs, tolerance: float) -> GatedWeights:
    """Merge output units, while the output's relative error stays within `tolerance`.

    A unit whose value is a combination of the others' goes. Then two units that feed the outputs
    in the same direction become one if their summed forms are a single product.
    """
    import scipy.linalg  # Slow to import, and every model's module imports this one.

    states = weights.states(inputs)
    wanted = weights.outputs(inputs, states)
    gated = weights.gated(inputs, states).reshape(-1, len(weights.out_gate))
    scale = np.linalg.norm(gated, axis=0) + 1e-300
    factors: Any = scipy.linalg.qr(gated / scale, mode="economic", pivoting=True)
    q, r, order = factors
    flat = wanted.reshape(len(gated), -1)
    shares = q.T @ flat
    lost = np.sqrt(np.cumsum(np.square(shares[::-1]).sum(1))[::-1])
    count = max(1, int((lost > tolerance / 2 * np.linalg.norm(flat)).sum()))
    if count < len(order):
        readout = np.linalg.lstsq(r[:count, :count], shares[:count])[0].T / scale[order[:count]]
        weights = replace(weights.with_outputs(order[:count]), readout=readout)
    unit = 0
    while unit < len(weights.out_gate):
        for merged in _merged_pairs(weights, unit, _rms(states) + 1e-300):
            if relative_error(merged.outputs(inputs, states), wanted) <= tolerance:
                weights = merged
                break
        else:
            unit += 1
    return weights


def _merged_pairs(
    weights: GatedWeights, unit: int, scale: Float[np.ndarray, " hidden"]
) -> list[GatedWeights]:
    """The networks in which `unit` absorbs a later one that writes in the same direction."""
    directions = weights.readout / (np.linalg.norm(weights.readout, axis=0) + 1e-300)
    read_scale = 1.0 if weights.side else scale
    networks = []
    for other in np.flatnonzero(abs(directions[:, unit] @ directions) > 0.999):
        if other <= unit:
            continue
        pair = [unit, other]
        gains = directions[:, unit] @ weights.readout[:, pair]
        form = (weights.out_gate[pair] * read_scale).T * gains @ (weights.out_value[pair] * scale)
        gate, value = _nearest_product(form, symmetric=not weights.side)
        gates, values = weights.out_gate.copy(), weights.out_value.copy()
        readout = weights.readout.copy()
        gates[unit], values[unit] = gate / read_scale, value / scale
        readout[:, unit] = directions[:, unit]
        merged = replace(weights, out_gate=gates, out_value=values, readout=readout)
        networks.append(merged.with_outputs(np.delete(np.arange(len(gates)), other)))
    return networks


def _nearest_product(
    form: Float[np.ndarray, "a b"], *, symmetric: bool
) -> tuple[Float[np.ndarray, " a"], Float[np.ndarray, " b"]]:
    """Two vectors whose outer product is nearest to the form, or to its symmetric part."""
    if not symmetric:
        u, s, vt = np.linalg.svd(form)
        return u[:, 0] * s[0], vt[0]
    values, vectors = np.linalg.eigh((form + form.T) / 2)
    plus = vectors[:, -1] * np.sqrt(max(values[-1], 0))
    minus = vectors[:, 0] * np.sqrt(max(-values[0], 0))
    return plus + minus, plus - minus
