"""Key types on a Dask cluster."""

import numpy as np
import polars as pl
from support import assert_same_fit

import betahat as bh


def test_late_text_key_repeats_the_pass_on_workers(client, tmp_path):
    codes = np.arange(4).repeat(20_000)
    x, y = np.random.default_rng(0).normal(size=(2, len(codes)))
    frame = pl.DataFrame({"y": y, "x": x, "key": pl.Series(["5", "6", "7", "007"]).gather(codes), "code": codes})
    frame.write_csv(path := tmp_path / "rows.csv")
    assert_same_fit(bh.ols("y ~ x", path, cluster="key", client=client), bh.ols("y ~ x", frame, cluster="code"))
