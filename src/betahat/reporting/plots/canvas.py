"""The shared plot style: colours, axes, labels and legends. Text is never parsed as mathtext."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
lazy from matplotlib import pyplot

from betahat.errors import BetahatError, escape_control_characters

BLUE = "#0072B2"
RED = "#D55E00"
GREEN = "#009E73"
PURPLE = "#CC79A7"
PALETTE = (BLUE, RED, GREEN, PURPLE, "#E69F00", "#56B4E9")
"""The Okabe-Ito palette, which is distinguishable under the common colour vision deficiencies."""
GREY = "#777777"
MARKERS = "osD^vPX"
LITERAL_TEXT_STYLE: dict[str, Any] = {"parse_math": False, "usetex": False}
_LEGEND_STYLE: dict[str, Any] = {
    "frameon": False,
    "fontsize": "small",
    "handlelength": 1.6,
    "columnspacing": 1.4,
    "borderaxespad": 0.2,
}
CHARACTERS_PER_INCH = 16
DEFAULT_FIGURE_SIZE = (6.4, 4.2)
FigureSize = tuple[float, float]


@dataclass(frozen=True)
class OffscreenTarget:
    """Passed as `ax` to create a figure that is only saved, without pyplot or its backend."""

    width: float | None = None
    """The figure width in inches. If set, the height-to-width ratio is at least that of `DEFAULT_FIGURE_SIZE`."""


def resolve_axes(ax: Any, size: FigureSize = DEFAULT_FIGURE_SIZE) -> Axes:
    """Return `ax` unchanged if it is an Axes; otherwise create styled axes in a figure of `size` inches."""
    if isinstance(ax, Axes):
        return ax
    return _apply_axes_style(create_figure(ax, size).add_subplot())


def resolve_panel_axes(ax: Any, shape: tuple[int, int], size: FigureSize, **gridspec_options: Any) -> list[Axes]:
    """Return the axes of a grid of `shape`: those listed in `ax`, a subdivision of the one Axes `ax`, or new ones."""
    panel_count = prod(shape)
    if isinstance(ax, list | tuple | np.ndarray):
        panels = [*np.ravel(ax)]
        if len(panels) != panel_count or not all(isinstance(panel, Axes) for panel in panels):
            raise BetahatError(f"This plot has {panel_count} panels. Pass ax= {panel_count} Axes, or one to be split.")
        return panels
    if not isinstance(ax, Axes):
        grid = create_figure(ax, size).subplots(*shape, squeeze=False, gridspec_kw=gridspec_options)
        return [*map(_apply_axes_style, grid.flat)]
    subplot_spec = ax.get_subplotspec()
    if subplot_spec is None:
        raise BetahatError(
            f"This plot has {panel_count} panels, and ax= is not a subplot to split. Pass {panel_count} Axes."
        )
    gridspec = subplot_spec.subgridspec(*shape, **gridspec_options)
    ax.set_subplotspec(gridspec[0])
    return [ax, *(ax.figure.add_subplot(gridspec[index]) for index in range(1, panel_count))]


def create_figure(ax: Any, size: FigureSize) -> Figure:
    layout = ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.08)
    if isinstance(ax, OffscreenTarget):
        if ax.width:
            aspect_ratio = max(height / width for width, height in (size, DEFAULT_FIGURE_SIZE))
            size = (ax.width, ax.width * aspect_ratio)
        return Figure(size, layout=layout)
    if ax is not None:
        raise BetahatError(f"ax takes matplotlib's Axes, as from plt.subplots(), not {type(ax).__name__}.")
    return pyplot.figure(figsize=size, layout=layout)


def set_axis_labels(ax: Axes, x: str = "", y: str = "") -> Axes:
    for axis, text, axis_pixels in zip((ax.xaxis, ax.yaxis), (x, y), ax.bbox.size, strict=True):
        line_length = max(int(0.72 * CHARACTERS_PER_INCH * axis_pixels / ax.figure.dpi), 24)
        words = (truncate_label(word, line_length) for word in truncate_label(text, 3 * line_length).split(" "))
        axis.set_label_text(fill(" ".join(words), line_length + 4), **LITERAL_TEXT_STYLE)
    return ax


def set_axes_title(ax: Axes, title: str) -> None:
    """Set the title, padded to clear the legend if there is one."""
    legend = ax.get_legend()
    pad = 6 + (legend.get_window_extent().height * 72 / ax.figure.dpi if legend else 0)
    ax.set_title(
        fill(truncate_label(title, 200), 70), pad=pad, fontsize="medium", fontweight="bold", **LITERAL_TEXT_STYLE
    )


def format_date_axis(ax: Axes) -> None:
    ax.xaxis.set_major_locator(locator := AutoDateLocator())  # type: ignore[no-untyped-call]
    ax.xaxis.set_major_formatter(ConciseDateFormatter(locator, usetex=False))  # type: ignore[no-untyped-call]


def set_tick_labels(axis: Any, positions: Any, labels: Sequence[str], **style: Any) -> None:
    axis.set_ticks(positions, [*map(truncate_label, labels)], **LITERAL_TEXT_STYLE, **style)


def add_legend(ax: Axes, entries: Sequence[tuple[Artist, str]]) -> None:
    """Add a legend of (handle, label) `entries` above the axes, with as many columns as fit."""
    handles = [handle for handle, _ in entries]
    labels = [truncate_label(label, 48) for _, label in entries]
    line_length = estimate_characters_per_line(ax)
    entry_lengths = np.array([len(label) + 6 for label in labels])
    column_count = max(len(labels), 1)
    while column_count > 1 and sum(map(max, np.array_split(entry_lengths, column_count))) > line_length:
        column_count -= 1
    formatter = ax.yaxis.get_major_formatter()
    formatter.set_locs(ax.get_yticks().tolist())
    position: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1)}
    if ax.axison and formatter.get_offset():  # offset text, such as 1e6, occupies the left corner
        position = {"loc": "lower right", "bbox_to_anchor": (1, 1)}
    legend = ax.legend(handles, labels, ncols=column_count, **(position | _LEGEND_STYLE))
    for text in legend.get_texts():
        text.set(**LITERAL_TEXT_STYLE)


def estimate_characters_per_line(ax: Axes) -> float:
    """Estimate the number of characters of small text that fit the width of `ax`."""
    return CHARACTERS_PER_INCH * ax.bbox.width / ax.figure.dpi


def annotate_point(
    ax: Axes, text: str, point: tuple[float, float], offset: tuple[float, float] = (5, 5), **style: Any
) -> None:
    """Label `point` with small text on a translucent background. `offset` is in typographic points."""
    x_offset, y_offset = offset
    alignment = {"ha": "left" if x_offset >= 0 else "right", "va": "bottom" if y_offset >= 0 else "top"}
    background = {"facecolor": ax.get_facecolor(), "edgecolor": "none", "alpha": 0.75, "pad": 1}
    style = {"fontsize": "small", "bbox": background} | alignment | LITERAL_TEXT_STYLE | style
    ax.annotate(text, point, offset, textcoords="offset points", **style).set_in_layout(False)


def draw_zero_line(ax: Axes, *, vertical: bool = False) -> None:
    (ax.axvline if vertical else ax.axhline)(0, color=GREY, linewidth=0.8, zorder=1.5)


def truncate_label(text: str, max_length: int = 36) -> str:
    """Shorten `text` by eliding its middle, since term names often differ only at their ends."""
    text = escape_control_characters(str(text))
    return text if len(text) <= max_length else f"{text[: max_length // 2]}…{text[1 - max_length // 2 :]}"


def use_unicode_minus(text: str) -> str:
    """Replace a leading hyphen with U+2212, as in matplotlib's tick labels."""
    return "−" + text[1:] if text.startswith("-") else text


def _apply_axes_style(ax: Axes) -> Axes:
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(GREY)
    ax.locator_params(steps=[1, 2, 5, 10], nbins=8)
    ax.tick_params(color=GREY, labelsize="small", length=3)
    return ax
