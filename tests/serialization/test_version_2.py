"""Version 2 of the saved format, and the migration from version 1.

The files in fixtures/saved-2 were written from `fit_case`. Never rewrite them: a later version of the format gets its
own directory.
"""

import json
import threading
from datetime import UTC, datetime
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from saved_cases import SAVED_CASES, get_version_1_path, load_case_data
from support import REPOSITORY_ROOT

import betahat as bh

FIXTURE_DIRECTORY = REPOSITORY_ROOT / "tests" / "fixtures" / "saved-2"
CASES = {name: SAVED_CASES[name] for name in ("plain", "encodings", "effects", "lags", "cr2", "webb", "kinds")} | {
    "wide_ids": ("keys", "lwage ~ hours | wide_id", {}),
    "time_zones": ("keys", "lwage ~ hours | timestamp", {}),
    "single_cluster": ("keys", "lwage ~ hours + treated | nr", {"cluster": "nr"}),
}
CSV_TEXT = "Survey of 2020\n\nx;y\n1,5;2\n2,5;3,5\n-99;4\n3;3\n5;7\n"
CSV_OPTIONS = {"missing": -99, "decimal": ",", "header_row": 3}


def load_rows(dataset):
    if dataset != "keys":
        return load_case_data(dataset)
    start = pl.lit(datetime(2020, 10, 24, 22, tzinfo=UTC))  # the hours include the end of summer time
    return load_case_data("wagepan")[:160].with_columns(
        wide_id=pl.col("nr").cast(pl.Int128) + 2**70,
        timestamp=(start + pl.duration(hours=pl.col("year") - 1980)).dt.convert_time_zone("Europe/Berlin"),
        treated=(pl.col("nr") == 13) & (pl.col("year") > 1983),
    )


def fit_case(name):
    dataset, formula, options = CASES[name]
    return bh.ols(formula, load_rows(dataset), **options)


@pytest.mark.parametrize("name", CASES)
def test_a_version_2_file_matches_a_new_fit(name):
    loaded = bh.load(FIXTURE_DIRECTORY / f"{name}.json")
    fit = fit_case(name)
    rows = load_rows(CASES[name][0]).filter(fit.fitted.is_not_null())
    assert_frame_equal(loaded.tidy(), fit.tidy(), rel_tol=1e-7)
    assert_frame_equal(loaded.predict(rows), fit.predict(rows), rel_tol=1e-7)


def test_a_version_2_file_keeps_the_read_options():
    loaded = bh.load(FIXTURE_DIRECTORY / "reading.json")
    assert loaded.predict({"x": [1, -99]})["fitted"].is_null().to_list() == [False, True]


def test_saving_keeps_the_notes_of_the_reader(tmp_path):
    (tmp_path / "survey.csv").write_text(CSV_TEXT, encoding="utf-8")
    fit = bh.ols("y ~ x", tmp_path / "survey.csv", missing=-99)
    fit.save(tmp_path / "fit.json")
    assert json.loads((tmp_path / "fit.json").read_bytes())["fit"]["reader_notes"]
    assert bh.load(tmp_path / "fit.json").notes == fit.notes


def test_a_saved_fit_loads_from_a_url():
    handler = partial(SimpleHTTPRequestHandler, directory=FIXTURE_DIRECTORY)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            loaded = bh.load(f"http://127.0.0.1:{server.server_port}/plain.json")
        finally:
            server.shutdown()
    assert_frame_equal(loaded.tidy(), fit_case("plain").tidy(), rel_tol=1e-7)


@pytest.mark.parametrize("name", SAVED_CASES)
def test_migration_keeps_every_field_of_version_1(name, tmp_path):
    original = bh.load(get_version_1_path(name))
    original.save(tmp_path / "fit.json")
    before, after = (json.loads(path.read_bytes()) for path in (get_version_1_path(name), tmp_path / "fit.json"))
    assert after["version"] == 3
    assert {field: after["fit"][field] for field in before["fit"]} == before["fit"]
    assert_frame_equal(bh.load(tmp_path / "fit.json").tidy(), original.tidy(), check_exact=True)
