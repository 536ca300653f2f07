"""Render plots to files or bytes, without pyplot."""

from collections.abc import Callable, Iterable
from io import BytesIO
from typing import Any

import numpy as np

from betahat.io.output import PathLike, write_atomically
from betahat.reporting.options import validate_extension
from betahat.reporting.plots.canvas import OffscreenTarget

PLOT_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")
DrawFunction = Callable[[Any], Any]
"""Takes the `ax` argument of a plot function, and returns the axes drawn on."""


def save_plot(draw: DrawFunction, path: PathLike, inputs: Iterable[PathLike] = (), dpi: int = 200) -> None:
    content = render_plot_bytes(draw, resolve_plot_format(path), dpi)
    with write_atomically(path, inputs) as temporary_path:
        temporary_path.write_bytes(content)


def render_plot_bytes(draw: DrawFunction, file_format: str, dpi: int, width: float | None = None) -> bytes:
    buffer = BytesIO()
    figure = np.ravel(draw(OffscreenTarget(width)))[0].figure
    # With a layout engine set, savefig draws the figure twice, so compute the layout first and remove the engine.
    figure.set_dpi(dpi)
    figure.get_layout_engine().execute(figure)
    figure.set_layout_engine(None)
    figure.savefig(buffer, format=file_format, dpi=dpi)
    return buffer.getvalue()


def resolve_plot_format(path: PathLike) -> str:
    return validate_extension(path, PLOT_FORMATS, "plots")
