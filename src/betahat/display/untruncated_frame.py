"""The frame type of results that are read in full, such as `Fit.diagnostics()`."""

import polars as pl

from betahat.display import render_frame_html, render_frame_text
from betahat.display.html import wrap_html_fragments


class UntruncatedFrame(pl.DataFrame):
    """A Polars frame whose text and HTML show every row and untruncated strings, whatever `pl.Config` says."""

    def __str__(self) -> str:
        return render_frame_text(self)

    def __repr__(self) -> str:
        return render_frame_text(self)

    def _repr_html_(self, **options: object) -> str:
        return wrap_html_fragments([render_frame_html(self)])
