"""Figures of a gated RNN's weights, and of linear probes."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from zoo.analysis.minimal import unit_kinds
from zoo.analysis.probes import Probe
from zoo.models.reduction import GatedWeights
from zoo.report.style import new_figure


def matrices(weights: GatedWeights, title: str) -> Figure:
    """The five matrices of a sorted network, with memory, other and forget blocks marked."""
    memory, forget = (int(kind.sum()) for kind in unit_kinds(weights))
    hidden = {"memory\nλ≈1": memory, "other": len(weights.nu) - memory - forget}
    hidden["forget\nλ≈0"] = forget
    inputs = {"x": weights.in_gate.shape[1] - 1, "1": 1}
    gates = {"output units": len(weights.out_gate)}
    panels = [
        ("input gate $W_m$", weights.in_gate, hidden, inputs),
        ("input gate $W_x$", weights.in_value, hidden, inputs),
        ("output gate $U_x$", weights.out_value, gates, hidden),
        ("output gate $U_m$", weights.out_gate, gates, hidden),
        ("readout $D^T$", weights.readout.T, gates, {"y": len(weights.readout)}),
    ]
    if weights.side:
        panels[2] = ("hidden unit of each product", *panels[2][1:])
        panels[3] = ("side gate", weights.out_gate, gates, inputs)
    figure, axes = new_figure(title, 1, 5, size=(2.7, 4.6))
    for panel, (name, matrix, rows, columns) in zip(axes, panels, strict=True):
        scaled = matrix / (abs(matrix).max(1, keepdims=True) + 1e-300)
        image = panel.imshow(scaled, cmap="RdBu_r", vmin=-1, vmax=1, aspect="auto")
        panel.set_title(name, fontsize=10)
        _label_blocks(panel.yaxis, panel.axhline, rows)
        _label_blocks(panel.xaxis, panel.axvline, columns)
        panel.tick_params(axis="y", labelrotation=90)
        panel.spines[:].set_visible(True)
        panel.grid(False)
        if panel is axes[-1]:
            figure.colorbar(image, ax=axes, shrink=0.7, label="weight / largest in its row")
    return figure


def _label_blocks(axis: Any, line: Any, blocks: dict[str, int]) -> None:
    blocks = {name: size for name, size in blocks.items() if size}
    sizes = np.array([*blocks.values()])
    ends = sizes.cumsum() - 0.5
    axis.set_ticks(ends - sizes / 2, list(blocks), fontsize=8, va="center")
    axis.set_tick_params(length=0, pad=13)
    for end in ends[:-1]:
        line(end, color="black", linewidth=1)


def decays(original: GatedWeights, pruned: GatedWeights) -> Figure:
    figure, (plain, near) = new_figure("λ as learned", 1, 2, size=(5, 3.6))
    order = np.argsort(original.nu)
    decay, kept = original.decay[order], np.isin(original.nu[order], pruned.nu)
    gap = np.maximum(np.minimum(decay, -np.expm1(-np.exp(original.nu[order].clip(max=20)))), 1e-16)
    for panel, values in ((plain, decay), (near, gap)):
        for chosen, style in (
            (~kept, {"color": "0.75", "label": "pruned"}),
            (kept, {"label": "kept"}),
        ):
            if chosen.any():
                panel.plot(np.flatnonzero(chosen), values[chosen], "o", markersize=4, **style)
    plain.set(xlabel="hidden unit, sorted", ylabel="λ", ylim=(-0.05, 1.05))
    near.set(xlabel="hidden unit, sorted", ylabel="distance to 0 or 1 (floor 1e-16)", yscale="log")
    plain.legend(frameon=False)
    for panel in (plain, near):
        panel.locator_params(axis="x", integer=True)
    return figure


def fits(probes: dict[str, Probe]) -> Figure:
    figure, axes = new_figure("Linear probes on unseen sequences", 1, len(probes), (3.6, 3.9))
    for panel, (name, fit) in zip(axes, probes.items(), strict=True):
        shown = np.random.default_rng(0).integers(fit.wanted.size, size=1500)
        panel.axline((0, 0), slope=1, color="0.6", linewidth=1)
        panel.plot(fit.wanted.flat[shown], fit.predicted.flat[shown], ".", markersize=3, alpha=0.5)
        panel.set_title(f"{name}\n1 − R² = {fit.score:.2g}", fontsize=10)
        panel.set(xlabel="attention layer", ylabel="probe")
    return figure
