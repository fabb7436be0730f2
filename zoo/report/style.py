"""What all figures share. Nothing here touches pyplot or Matplotlib's global settings."""

import io
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure

from zoo.runs.files import write_atomically

_TABLE = colormaps["tab20"]
COLOURS = [_TABLE(i) for i in (*range(0, 20, 2), *range(1, 20, 2))]
MARKERS = "osD^vP<>X*"
DASHES = ("--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 3)))


def literal(text: Any) -> str:
    """Text that Matplotlib shows as it is: not as mathematics, and not hidden from a legend."""
    text = str(text).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def new_figure(
    title: str, rows: int = 1, columns: int = 1, size: tuple[float, float] = (7.5, 4.4)
) -> tuple[Figure, list[Any]]:
    """A titled figure and its axes, flat. `size` is that of one panel."""
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    figure.suptitle(literal(title), fontsize=10, wrap=True)
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    return figure, axes


def side_legend(axes: Any) -> None:
    """A legend beside the panel, if anything in it has a label."""
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=8)


def render(figure: Figure, kind: str = "png") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=120)
    return buffer.getvalue()


def save(figure: Figure, path: Path) -> None:
    write_atomically(path, render(figure, path.suffix[1:]))
