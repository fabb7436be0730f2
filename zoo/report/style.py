"""What all figures share. Nothing here uses pyplot or leaves a Matplotlib setting changed."""

import io
import textwrap
from collections import Counter
from collections.abc import Hashable, Sequence, Sized
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font

from zoo.runs.files import write_atomically

# Okabe and Ito's palette, with Paul Tol's indigo and wine for its yellow, which is faint on white.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#332288", "#56B4E9", "#882255")
# Their count shares no factor with the others', so 440 lines pass before a style comes again.
MARKERS = "osD^vP<X>ph"
DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (3, 1, 1, 1, 1, 1)))
GREY = "0.35"

Style = dict[str, Any]
"""Keywords of `Axes.plot`."""


def line_styles(families: Sequence[Hashable]) -> list[Style]:
    """A style for each line. If there are enough, a family has a colour and each member a dash."""
    sizes, seen, found = Counter(families), Counter[Hashable](), []
    order = {family: index for index, family in enumerate(sizes)}
    by_family = 1 < len(sizes) <= len(COLOURS) and max(sizes.values()) <= len(DASHES)
    for index, family in enumerate(families):
        dash, colour = (seen[family], order[family]) if by_family else divmod(index, len(COLOURS))
        seen[family] += 1
        found.append(
            {
                "color": COLOURS[colour],
                "linestyle": DASHES[dash % len(DASHES)],
                "marker": MARKERS[(dash * len(COLOURS) + colour) % len(MARKERS)],
                "markerfacecolor": "white" if dash % 2 else COLOURS[colour],
                "markersize": 5 if is_sparse(families) else 4,
                "linewidth": 1.5 if is_sparse(families) else 1.0,
            }
        )
    return found


def is_sparse(lines: Sized) -> bool:
    """Whether there are few enough lines to show the seeds around each."""
    return len(lines) <= len(COLOURS)


def literal(text: Any, width: int | None = None) -> str:
    """Text that Matplotlib shows as it is: not as mathematics, and not hidden from a legend."""
    text = _drawable(str(text))
    if width:
        lines = (textwrap.fill(line, width, break_on_hyphens=False) for line in text.splitlines())
        text = "\n".join(lines)
    text = text.replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def _drawable(text: str) -> str:
    """With an escape, such as `\\u30ab`, for each character that no font in `font.family` has."""
    if text.isascii():
        return text
    families = (FontProperties(family=[name]) for name in matplotlib.rcParams["font.family"])
    fonts = [get_font(findfont(family)) for family in families]
    return "".join(
        character
        if character.isascii() or any(font.get_char_index(ord(character)) for font in fonts)
        else character.encode("unicode_escape").decode()
        for character in text
    )


def new_figure(
    title: str, rows: int = 1, columns: int = 1, size: tuple[float, float] = (7.5, 4.4)
) -> tuple[Figure, list[Any]]:
    """A titled figure and its axes, flat. `size` is that of one panel."""
    size = (size[0] * columns, size[1] * rows)
    figure = Figure(figsize=size, dpi=120, layout="constrained")
    figure.suptitle(literal(title), fontsize=10, wrap=True)
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in axes:
        style_panel(panel)
    return figure, axes


def style_panel(panel: Any) -> None:
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(color="0.92")
    panel.set_axisbelow(True)


def render(figure: Figure, kind: str = "png") -> bytes:
    buffer = io.BytesIO()
    # Publishers refuse the Type 3 fonts that Matplotlib embeds by default.
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(buffer, format=kind, dpi=max(figure.dpi, 120))
    return buffer.getvalue()


def save(figure: Figure, path: Path) -> None:
    write_atomically(path, render(figure, path.suffix[1:]))
