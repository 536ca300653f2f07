"""Predictions use the weights of the new rows and the read options of the fit."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from support import assert_allclose, run_cli

import betahat as bh

ROWS = "x,y\n1,2\n2,3.5\n-99,4\n3,3\n5,7\n"


def make_weighted_data(row_count=50):
    generator = np.random.default_rng(0)
    x, noise = generator.normal(size=(2, row_count))
    weights = generator.integers(1, 900, row_count)
    return pl.DataFrame({"x": x, "y": x + noise / np.sqrt(weights), "w": weights})


def save_and_load_fit(fit, directory):
    fit.save(directory / "fit.json")
    return bh.load(directory / "fit.json")


def write_file(path, text, encoding="utf-8"):
    path.write_text(text, encoding=encoding)
    return path


@pytest.mark.parametrize("row_count", [50, 70_000])
def test_weighted_prediction_intervals_match_statsmodels_for_every_source(row_count, tmp_path):
    data = make_weighted_data(row_count)
    design = sm.add_constant(data["x"].to_numpy())
    weights = data["w"].to_numpy()
    reference = sm.WLS(data["y"].to_numpy(), design, weights).fit()
    expected = reference.get_prediction(design, weights=weights).conf_int(obs=True)
    fit = bh.ols("y ~ x", data, weights="w")
    streamed = bh.ols("y ~ x", data.lazy(), weights="w", stream=True)
    fit.write_predictions(tmp_path / "new.parquet", data.lazy(), interval="prediction", stream=True)
    streamed.write_predictions(tmp_path / "training.parquet", interval="prediction")
    for actual in (
        fit.predict(interval="prediction"),
        fit.predict(data.drop("y"), "prediction"),
        streamed.predict(data.lazy(), "prediction", stream=True),
        save_and_load_fit(fit, tmp_path).predict(data, "prediction"),
        pl.read_parquet(tmp_path / "new.parquet"),
        pl.read_parquet(tmp_path / "training.parquet"),
    ):
        assert_allclose(actual["conf_low", "conf_high"], expected, 1e-8, 1e-10)


def test_only_a_prediction_interval_needs_valid_weights():
    fit = bh.ols("y ~ x", make_weighted_data(), weights="w")
    assert fit.predict({"x": [1]}, "confidence")["conf_low"].is_not_null().all()
    with pytest.raises(bh.BetahatError, match=r"weights=w.*no column 'w'"):
        fit.predict({"x": [1]}, "prediction")
    with pytest.raises(bh.BetahatError, match="negative value -1"):
        fit.predict({"x": [1], "w": [-1]}, "prediction")
    actual = fit.predict({"x": 1, "w": [1, 0, None]}, "prediction")
    assert actual["fitted"].is_not_null().all()
    assert actual["conf_low"].is_null().to_list() == [False, True, True]


def test_frequency_weights_give_the_interval_of_the_expanded_data():
    data = make_weighted_data()
    expanded = data[np.repeat(np.arange(data.height), data["w"])]
    expected = bh.ols("y ~ x", expanded).predict({"x": [1]}, "prediction")
    assert_allclose(bh.ols("y ~ x", data, frequency_weights="w").predict({"x": [1]}, "prediction"), expected)


@pytest.mark.parametrize("is_saved", [False, True])
def test_missing_codes_apply_to_files_and_frames_unless_overridden(is_saved, tmp_path):
    path = write_file(tmp_path / "data.csv", ROWS)
    fit = bh.ols("y ~ x", path, missing=-99)
    fit = save_and_load_fit(fit, tmp_path) if is_saved else fit
    pl.read_csv(path).write_parquet(tmp_path / "data.parquet")
    for data in (path, tmp_path / "data.parquet", pl.read_csv(path), pl.scan_csv(path)):
        assert fit.predict(data)["fitted"].is_null().arg_true().to_list() == [2]
    assert fit.predict(path, stream=True)["fitted"].null_count() == 1
    assert fit.predict(path, missing=[])["fitted"].null_count() == 0


def test_predict_command_uses_the_saved_options(tmp_path):
    path = write_file(tmp_path / "data.csv", ROWS)
    run_cli("fit", "y ~ x", path, "--missing", "-99", "--save", tmp_path / "fit.json")
    assert run_cli("predict", tmp_path / "fit.json", path, "--format", "json").count("null") == 1


def test_decimal_date_order_and_text_apply_to_an_ambiguous_file(tmp_path):
    rows = [f"{day * day},5;{day:02}/0{day % 3 + 1}/2020;{day % 5};007" for day in range(1, 9)]
    path = write_file(tmp_path / "data.csv", "\n".join(["x;day;y;id", *rows]))
    fit = bh.ols("y ~ x + month(day)", path, decimal=",", date_order="dmy", text="id")
    new_path = write_file(tmp_path / "new.csv", "x;day\n1,500;01/02/2020\n")
    assert_allclose(fit.predict(new_path)["fitted"], [np.dot([1, 1.5, 2], [*fit.coef.values()])])


def test_layout_options_drop_no_rows_of_another_file(tmp_path):
    path = write_file(tmp_path / "data.csv", f"0,0\n0,0\n{ROWS}9,9\n")
    fit = bh.ols("b ~ a", path, header_row=3, skip_footer=1, column_names=["a", "b"], separator=",")
    assert fit.predict(path).height == 5
    assert fit.predict(write_file(tmp_path / "new.csv", ROWS.replace("x,y", "a,b").replace(",", ";"))).height == 5
    with pytest.raises(bh.BetahatError, match="no column 'a'"):
        fit.predict(write_file(tmp_path / "other.csv", ROWS))


def test_file_in_the_fitted_layout_is_read_with_its_options(tmp_path):
    text = "да,1\nнет,2\nда,4\nнет,3\n"
    options = {"header_row": 0, "column_names": ["g", "y"], "encoding": "cp1251"}
    fit = save_and_load_fit(bh.ols("y ~ g", write_file(tmp_path / "data.csv", text, "cp1251"), **options), tmp_path)
    assert_allclose(fit.predict(write_file(tmp_path / "new.csv", text + "да,9\n", "cp1251"))["fitted"], [2.5] * 5)
