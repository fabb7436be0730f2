"""Figures of an extracted machine."""

from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from zoo.analysis.machines import Machine
from zoo.report.style import COLOURS, new_figure

_MOST_STATES, _MOST_TOKENS = 12, 12
_CENTRED = {"ha": "center", "va": "center", "fontsize": 8}


def diagram(machine: Machine) -> Figure:
    """A small machine as a graph for each token, and a larger one as its table."""
    tokens = np.flatnonzero((machine.transitions >= 0).any(0))
    if len(machine) > _MOST_STATES or len(tokens) > _MOST_TOKENS:
        figure, (panel,) = new_figure(f"The extracted machine, of {len(machine)} states")
        table = np.where(machine.transitions < 0, np.nan, machine.transitions).T
        figure.colorbar(
            panel.imshow(table, aspect="auto", interpolation="none"), label="next state"
        )
        panel.set(xlabel="state", ylabel="token")
        panel.locator_params(integer=True)
        panel.grid(False)
        return figure
    rows = 1 + (len(tokens) > 6)
    columns = -(-len(tokens) // rows)
    title = "The extracted machine, which starts in the grey state. Numbers are its answers"
    figure, panels = new_figure(title, rows, columns, (max(2.2, 7 / columns), 3.0))
    for panel in panels:
        panel.axis("off")
    for panel, token in zip(panels, tokens.tolist(), strict=False):
        _graph(panel, machine, token)
    return figure


def _graph(panel: Any, machine: Machine, token: int) -> None:
    places = np.exp(1j * (np.pi - 2 * np.pi * np.arange(len(machine)) / len(machine)))
    arrow = {"arrowstyle": "-|>", "color": COLOURS[0], "shrinkA": 8, "shrinkB": 8}
    # An answer that all moves into a state share stands in the state, and any other on its move.
    entering = [
        set(machine.answers[machine.transitions == s].tolist()) for s in range(len(machine))
    ]
    for state, start in enumerate(places):
        face = "white" if state else "0.8"
        panel.plot(start.real, start.imag, "o", markersize=15, color="0.2", markerfacecolor=face)
        if len(entering[state]) == 1 and min(entering[state]) >= 0:
            panel.text(start.real, start.imag, min(entering[state]), **_CENTRED)
        if (target := machine.transitions[state, token]) < 0:
            continue
        end, answer = complex(places[target]), machine.answers[state, token]
        middle = 1.58 * start if target == state else (start + end) / 2 - 0.17j * (end - start)
        if target == state:
            centre = (1.22 * start.real, 1.22 * start.imag)
            panel.add_patch(Circle(centre, 0.2, fill=False, color=COLOURS[0], zorder=1))
        else:
            curved = arrow | {"connectionstyle": "arc3,rad=0.2"}
            panel.annotate("", (end.real, end.imag), (start.real, start.imag), arrowprops=curved)
        if answer >= 0 and len(entering[target]) > 1:
            panel.text(middle.real, middle.imag, answer, **_CENTRED)
    panel.set(xlim=(-1.65, 1.65), ylim=(-1.65, 1.65), aspect="equal")
    panel.set_title(f"token {token}", fontsize=10)


def keeping(kept: Float[np.ndarray, " length"], trained: int) -> Figure:
    title = "How far the network keeps to its machine, past the training length (shaded)"
    figure, (panel,) = new_figure(title, size=(7, 3.4))
    panel.axvspan(0, trained, color="0.9")
    panel.plot(np.arange(len(kept)) + 1, kept, color=COLOURS[0])
    panel.set(xlabel="length", ylabel="share of random inputs", xmargin=0, ylim=(-0.03, 1.03))
    return figure
