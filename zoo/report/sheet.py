"""A figure that grows around its panels, so that no text is clipped and no legend squeezes one."""

from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox, ScaledTranslation

from zoo.report.style import dress, literal

_MARGIN = 0.1
_MOST_BESIDE = 14
_PAGE_WIDTH = 7.0
_LEGEND = {"frameon": False, "fontsize": 8, "handlelength": 3.2, "borderaxespad": 0}


class Sheet:
    """Rows of panels, each row with a title and one legend. Lengths are in inches."""

    def __init__(self) -> None:
        self.figure = Figure(dpi=160)
        self._renderer = FigureCanvasAgg(self.figure).get_renderer()
        self._rows: list[tuple[list[Any], tuple[float, float]]] = []

    def row(self, title: str, panels: int = 1, height: float | None = None) -> list[Any]:
        size = (4.8, height or 3.3) if panels == 1 else (3.3, height or 2.8)
        # Ticks depend on a panel's size, so it has its final one from the start.
        across, down = self.figure.get_size_inches()
        box = (0, 0, size[0] / across, size[1] / down)
        axes = [self.figure.add_axes(box) for _ in range(panels)]
        for panel in axes:
            dress(panel)
            panel.tick_params(labelsize=9)
        # A given `y` spares Matplotlib a search for the title's place at every draw.
        axes[0].set_title(
            literal(title, 70 if panels == 1 else 100), size=9, loc="left", y=1, pad=8
        )
        self._rows.append((axes, size))
        return axes

    def finish(self) -> Figure:
        """Add the legends, and lay the rows out from the top."""
        places, top, width = [], _MARGIN, 0.0
        for axes, (across, down) in self._rows:
            # Each box is measured from its own panel's lower left corner.
            boxes = [self._measure(panel) for panel in axes]
            lefts = [0.0]
            for box in boxes[1:]:
                lefts.append(lefts[-1] + across + 0.3 - box.x0)
            extent = Bbox.union([b.translated(x, 0) for b, x in zip(boxes, lefts, strict=True)])
            if legend := self._legend(axes, extent, lefts[-1] + across, down):
                extent = Bbox.union([extent, legend])
            for panel, left in zip(axes, lefts, strict=True):
                places.append((panel, _MARGIN - extent.x0 + left, top + extent.y1, across, down))
            top, width = top + extent.height + 2 * _MARGIN, max(width, extent.width + 2 * _MARGIN)
        self.figure.set_size_inches(width, height := top - _MARGIN)
        for panel, left, bottom, across, down in places:
            panel.set_position((left / width, 1 - bottom / height, across / width, down / height))
        return self.figure

    def _measure(self, artist: Any) -> Bbox:
        inches = self.figure.dpi_scale_trans.inverted()
        return artist.get_tightbbox(self._renderer).transformed(inches)

    def _legend(self, axes: list[Any], extent: Bbox, right: float, top: float) -> Bbox | None:
        """Beside one panel if it is short; otherwise below, in as many columns as fit."""
        entries = {}
        for panel in axes:
            for handle, label in zip(*panel.get_legend_handles_labels(), strict=True):
                entries.setdefault(label, handle)
        if not entries:
            return None

        def place(x: float, y: float, columns: int) -> Bbox:
            corner = axes[0].transAxes + ScaledTranslation(x, y, self.figure.dpi_scale_trans)
            legend = axes[0].legend(
                entries.values(),
                entries.keys(),
                loc="upper left",
                bbox_to_anchor=(0, 0),
                bbox_transform=corner,
                ncols=columns,
                columnspacing=1.2,
                labelspacing=0.35,
                **_LEGEND,
            )
            return self._measure(legend)

        single = place(right + 0.15, top, 1)
        if len(axes) == 1 and len(entries) <= _MOST_BESIDE:
            return single
        room = max(extent.width, _PAGE_WIDTH if len(entries) > _MOST_BESIDE else 0)
        columns = min(max(int(room / single.width), 1), len(entries))
        spill = max(columns * single.width - extent.width, 0)
        return place(extent.x0 - spill / 2, extent.y0 - 0.08, columns)
