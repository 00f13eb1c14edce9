"""What all figures share: their colours, and legends that cover no data."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

COLORS = {
    "measured": "#1f77b4",
    "bound": "#d62728",
    "sharp_bound": "#ff7f0e",
    "rademacher_bound": "#2ca02c",
    "fast_bound": "#9467bd",
    "predicted": "#000000",
    "bias": "#393b79",
    "variance": "#bd7e1d",
    "reference": "#7f7f7f",
}
SERIES = (
    *("#8c564b", "#17becf", "#e377c2", "#bcbd22", "#00665e"),
    *("#f2c14e", "#7b1450", "#9fb8e8", "#4b5320", "#f4a6a0"),
)
_LETTER_WIDTH, _KEY_WIDTH = 0.52, 4
"""In units of the legend's font size."""
_NARROW = 200
"""The width in points of axes that fill a journal's column."""


def axes(ax: "Axes | None") -> "Axes":
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.grid(alpha=0.25)
    return ax


def legend(ax: "Axes", handles: Any = None, labels: Sequence[Any] | None = None) -> "Axes":
    """Put the legend below the axes, in as many columns as fit, with its labels as plain text.

    A figure with no layout engine gets the tight one, which makes room for the legend.
    """
    from matplotlib import font_manager, rcParams, transforms

    if handles is None:
        handles, labels = ax.get_legend_handles_labels()
    labels, figure = list(map(str, labels or [])), ax.figure.figure
    if figure.get_layout_engine() is None:
        figure.set_layout_engine("tight")

    def points(size: Any) -> float:
        return font_manager.FontProperties(size=size).get_size_in_points()

    width = ax.bbox.width * 72 / figure.dpi
    size = "small" if width > _NARROW else "x-small"
    entry = points(size) * (_KEY_WIDTH + _LETTER_WIDTH * max(map(len, labels), default=0))
    columns = max(1, min(int(width / entry), 4))
    lines = max((tick.get_text().count("\n") + 1 for tick in ax.get_xticklabels()), default=1)
    drop = 10 + 1.3 * (
        lines * points(rcParams["xtick.labelsize"]) + points(rcParams["axes.labelsize"])
    )
    below = ax.transAxes + transforms.ScaledTranslation(0, -drop / 72, figure.dpi_scale_trans)
    place: dict[str, Any] = {
        "loc": "upper center",
        "bbox_to_anchor": (0.5, 0),
        "bbox_transform": below,
    }
    style: dict[str, Any] = {
        "fontsize": size,
        "frameon": False,
        "labelspacing": 0.25,
        "borderpad": 0,
    }
    # matplotlib would typeset `$...$`, and hide a label that starts with `_`.
    box = ax.legend(handles, ["?"] * len(labels), ncols=columns, **place | style)
    for text, label in zip(box.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False, usetex=False)
    return ax
