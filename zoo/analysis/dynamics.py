"""The state over one sequence, and how far back the gradient reaches."""

from functools import partial

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from zoo.analysis.contract import Finding, Subject
from zoo.analysis.probes import gradient_flow, hidden_states
from zoo.analysis.state_parts import Part, state_parts
from zoo.model import spectral_radius
from zoo.report.style import literal, new_figure

_SHOWN_VALUES = 64


def states(subject: Subject) -> Finding:
    """The state over one sequence, and the spectral radius of any fixed recurrence."""
    values = {"spectral_radius": spectral_radius(subject.model)}
    if not (parts := state_parts(subject.model)):
        return Finding(values, lacks="the model has no floating-point state.")
    rows = np.asarray(hidden_states(subject.model, subject.batch.inputs[0]))
    return Finding(values, figures={"states": partial(_draw_states, rows, parts)})


def gradients(subject: Subject) -> Finding:
    """The norm of the last output's gradient, against distance in time."""
    norms = gradient_flow(subject.model, subject.batch.inputs[:32]).tolist()
    return Finding({"gradient_flow": norms}, figures={"gradient-flow": partial(_draw_flow, norms)})


def _draw_states(rows: Float[np.ndarray, "time state"], parts: list[Part]) -> Figure:
    title = f"The state over one sequence: the {_SHOWN_VALUES} values of each part that move most"
    figure, (panel,) = new_figure(title, size=(8.5, 2.6 + 0.4 * len(parts)))
    for index, part in enumerate(parts):
        own = rows[:, part.columns]
        own = own[:, np.sort(np.argsort(-own.std(0))[:_SHOWN_VALUES])]
        extent = (-0.5, len(rows) - 0.5, index + 0.46, index - 0.46)
        style = {"cmap": "RdBu_r", "vmin": -1, "vmax": 1, "aspect": "auto", "interpolation": "none"}
        panel.imshow((own / (abs(own).max(0) + 1e-30)).T, extent=extent, **style)
    figure.colorbar(panel.images[0], label="value / its largest")
    panel.set_yticks(range(len(parts)), [literal(part.name) for part in parts], fontsize=8)
    panel.set(xlabel="position", ylim=(len(parts) - 0.5, -0.5))
    panel.grid(False)
    return figure


def _draw_flow(norms: list[float]) -> Figure:
    figure, (panel,) = new_figure("Gradient flow")
    panel.plot(norms, "o-", markersize=3)
    panel.set(xlabel="distance back from the last position", ylabel="‖∂ last output / ∂ input‖")
    if max(norms) > 0:
        panel.set_yscale("log")
    return figure
