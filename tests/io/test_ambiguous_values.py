"""Ambiguous input raises an error that names the column, the row and the remedy, and never becomes a factor."""

from datetime import date

import pandas as pd
import polars as pl
import pytest
from support import assert_allclose, invoke_cli

import betahat as bh

pytestmark = pytest.mark.filterwarnings("ignore:Skipped:UserWarning", "ignore:Read sheet:UserWarning")


@pytest.fixture
def write_file(tmp_path):
    def write_content(text):
        (path := tmp_path / "data.csv").write_text(text, encoding="utf-8")
        return path

    return write_content


def build_csv(*fields, sep=","):
    return f"y{sep}x\n" + "".join(f"{index * index}{sep}{field}\n" for index, field in enumerate(fields))


@pytest.mark.parametrize(
    ("text", "message", "option", "expected"),
    [
        (
            build_csv("7", '"1,234"', '"2,500"'),
            r"'x' has '1,234' in row 2 \(line 3\).*decimal=",
            {"decimal": "."},
            [7, 1234, 2500],
        ),
        (build_csv("7", "1,234", "2,500", sep=";"), "'1,234' in row 2.*decimal=", {"decimal": ","}, [7, 1.234, 2.5]),
        (build_csv("7", "1.234", "2.500", sep=";"), "'1.234' in row 2.*decimal=", {"decimal": ","}, [7, 1234, 2500]),
        (
            build_csv(1, 2, "oops", 4),
            r"'x' has 'oops' in row 3 .*not a number.*missing=\['oops'\]",
            {"missing": "oops"},
            [1, 2, None, 4],
        ),
        (build_csv(1, 2, "-", 4), "'-' in row 3", {"missing": "-"}, [1, 2, None, 4]),
        (build_csv(1, 2, "oops"), "'oops' in row 3.*text=", {"text": "x"}, ["1", "2", "oops"]),
        (build_csv("1.5", "2,5", "3.5", sep="\t"), "'2,5' in row 2", {"strict": False}, ["1.5", "2,5", "3.5"]),
        (build_csv("$1", "$2", "€3"), None, {}, ["$1", "$2", "€3"]),
        (
            "y,x,x\n1,2,3\n4,5,6\n",
            "duplicate columns named 'x'.*row 1.*column_names=",
            {"column_names": ["y", "w", "x"]},
            [3, 6],
        ),
        ("y,x\n1,2\n3,1,234\n5,6\n", r"Row 2 \(line 3\).*has 3 cells", {"column_names": ["y", "x", "z"]}, [2, 1, 6]),
        ("n,y,x\na,1,2\nb,3,5\nTotal,4,7\n", "'Total'.*skip_footer=1", {"skip_footer": 1}, [2, 5]),
        *(
            (f"n,y,x\na,1,2\nb,3,5\n{label},4,7\n", "skip_footer=1", {"skip_footer": 1}, [2, 5])
            for label in ("All", "Gesamtergebnis", "Total général", "Totale complessivo", "Eindtotaal", "总计")
        ),
        ("y,x,z\n1,2,3\n4,5,6\n7,8", "cut off", {"skip_footer": 1}, [2, 5]),
        ("1.5,2\n2.5,3\n", "header_row=0", {"header_row": 0, "column_names": ["y", "x"]}, [2, 3]),
    ],
)
def test_ambiguous_input_is_refused_until_an_option_resolves_it(write_file, text, message, option, expected):
    path = write_file(text)
    for read in (bh.read, lambda path: bh.ols("y ~ x", path)) if message else ():
        with pytest.raises(bh.BetahatError, match=message):
            read(path)
    assert bh.read(path, **option)["x"].to_list() == expected


@pytest.mark.parametrize(
    "fields",
    [[1, 2, "3+"], ["1.5 kg", "2.5 kg", "4 kg"], ["<5", "<5", "<5", 7, 8], ["$1.5", "$2", "€3"], [1, 2, "12A"]],
)
def test_mostly_numeric_columns_require_an_explicit_factor(write_file, fields):
    path = write_file(build_csv(*fields))
    for data in (path, bh.read(path, strict=False)):
        with pytest.raises(bh.BetahatError, match=r"not a number.*factor\(x\)"):
            bh.ols("y ~ x", data)
        assert len(bh.ols("y ~ factor(x)", data).terms) == len(set(fields))


def test_unused_columns_raise_no_error(write_file):
    fit = bh.ols(
        "y ~ x", write_file('y,x,z,z,w,d\n1,1,1,2,"1,234",01/02/2020\n2,2,5" wide,3,oops,02/01/2020\n4,3,1,2,3,\n')
    )
    assert_allclose(fit.coef["x"], 1.5)
    assert fit.augment().columns[:6] == ["y", "x", "z", "z_2", "w", "d"]


def test_ambiguous_dates_require_date_order(write_file):
    path = write_file(build_csv("03/04/2020", "04/04/2020", "05/04/2020", "06/04/2020"))
    for data in (path, pl.read_csv(path)):
        with pytest.raises(bh.BetahatError, match=r"'x' has '03/04/2020' in row 1.*date_order="):
            bh.ols("y ~ lag(y)", data, time="x", period="day")
        assert bh.ols("y ~ lag(y)", data, time="x", period="day", date_order="dmy").nobs == 3
        assert bh.ols("y ~ lag(y)", data, time="x", period="month", date_order="mdy").nobs == 3
    assert bh.read(path, date_order="mdy")["x"][0] == date(2020, 3, 4)


@pytest.mark.parametrize("invalid_date", ["2020-02-30", "soon"])
def test_the_error_names_an_invalid_date(write_file, invalid_date):
    with pytest.raises(bh.BetahatError, match=f"'{invalid_date}' in row 2.*not a date"):
        bh.ols("y ~ lag(y)", write_file(build_csv("2020-01-01", invalid_date, "2020-01-03")), time="x", period="day")


@pytest.mark.parametrize(
    ("period", "fields"),
    [
        ("quarter", ["2019Q4", "2020q1", "2020-Q2", "Q4 2020"]),
        ("month", ["2019-12", "2020m1", "Feb 2020", "Apr-20"]),
        ("year", ["31/12/98", "31/12/99", "31/12/00", "31/12/02"]),
    ],
)
def test_quarter_month_and_year_labels_define_lags(write_file, period, fields):
    fit = bh.ols("y ~ lag(y)", write_file(build_csv(*fields)), time="x", period=period)
    assert fit.nobs == 2
    assert_allclose(fit.coef["lag(y)"], 3)


@pytest.mark.parametrize(
    "ids",
    [["7", "07", "007"], ["1.1", "1.10", "2"], [str(10**20 + index) for index in range(3)], ["12345", "1234A", "9"]],
)
def test_ids_stay_distinct(write_file, ids):
    path = write_file(build_csv(*ids, *ids))
    assert len(bh.ols("y ~ factor(x)", path).terms) == 3
    assert "1.1" in ids or bh.read(path)["x"].to_list() == ids * 2


def test_padded_numbers_are_numbers_unless_that_merges_them(write_file):
    assert bh.ols("y ~ x", write_file(build_csv("01", "02", "10"))).terms == ["(Intercept)", "x"]
    with pytest.raises(bh.BetahatError, match=r"'7' in row 2.*factor\(x\)"):
        bh.ols("y ~ x", write_file(build_csv("007", "7", "10")))


def test_missing_markers_in_text_columns_depend_on_the_other_values(write_file):
    assert bh.read(write_file(build_csv("DE", "NA", "US", "")))["x"].to_list() == ["DE", "NA", "US", None]
    assert bh.read(write_file(build_csv("None", "NA", "Some", ".")))["x"].to_list() == ["None", None, "Some", None]
    assert bh.read(write_file(build_csv("TRUE", "NA", "false")))["x"].to_list() == [True, None, False]


def test_text_columns_of_frames_get_type_inference():
    y = [0, 1, 4, 9]
    assert_allclose(bh.ols("y ~ x", pd.DataFrame({"y": y, "x": ["0.5", "1.0", ".", "5.0"]})).nobs, 3)
    assert bh.ols("y ~ x", {"y": y, "x": ["1", "2", "1", "2"]}).terms == ["(Intercept)", "x[2]"]
    assert bh.ols("y ~ x", {"y": y, "x": [1, 2, -99, 5]}, missing=-99).nobs == 3
    with pytest.raises(bh.BetahatError, match="'x' has 'oops' in row 3"):
        bh.ols("y ~ x", pd.DataFrame({"y": y, "x": [1.5, 2, "oops", 4]}))


@pytest.mark.parametrize(
    ("text", "names", "row_count"),
    [
        (",a,b\n0,1.5,2\n1,2.5,3\n", ["column_1", "a", "b"], 2),
        ("GDP\ncountry,1990,1991\nChad,1.5,2\nPeru,2.5,3\n", ["country", "1990", "1991"], 2),
        ("Title\n\na,b\nx,y\nz,w\n", ["a", "b"], 2),
        ("Exported,2024-01-05\n\ny,x\n1,2\n3,4\n", ["y", "x"], 2),
        ("name,x\nAl,1\nBo,2\nNew York,\n", ["name", "x"], 3),
        ('"wage\n(hourly)",^x$,*\n1,2,3\n', ["wage (hourly)", "^x$", "*"], 1),
        ("Wages, by education\ny,x\n1,2\n3,4\n* p < 0.05, two-sided\n", ["y", "x"], 2),
        ("y,x\n1,2\n3,4\n5,6\n\n1) preliminary, 2020\nDownloaded,2020-01-01\n", ["y", "x"], 3),
        ("n,y,x\na,1,2\nb,3,4\nData as of March 3, 2020\nNote that y, x, and n are made up\n", ["n", "y", "x"], 2),
        ("Source,WDI,\n\nName,Code,1960,1961,\nChad,TCD,3.5,4,\nPeru,PER,,,\n", ["Name", "Code", "1960", "1961"], 2),
        ("a,b\n", ["a", "b"], 0),
        ("a\n1\n2\n", ["a"], 2),
    ],
)
def test_the_header_and_footer_are_detected(write_file, text, names, row_count):
    frame = bh.read(write_file(text))
    assert (frame.columns, frame.height) == (names, row_count)


@pytest.mark.parametrize(
    "options",
    [{"sheet": 1}, {"decimal": ";"}, {"encoding": "zip"}, {"header_row": -1}, {"header_row": 9}, {"separator": ", "},
     {"text": "z"}, {"column_names": ["a"]}, {"sep": ";"}],
)  # fmt: skip
def test_invalid_read_options_are_refused(write_file, options):
    with pytest.raises(bh.BetahatError, match=r"(?i)sheet=|decimal|encoding|header_row|separator|column"):
        bh.read(write_file(build_csv(1, 2)), **options)


def test_the_command_line_accepts_read_options(write_file):
    path = write_file(build_csv("1,000", "2,000", "?!", "5,000", sep=";"))
    failure = invoke_cli("fit", "y ~ x", path)
    assert failure.exit_code == 2
    assert "Traceback" not in failure.stderr
    result = invoke_cli("fit", "y ~ x", path, "--decimal", ",", "--missing", "?!", "--format", "csv")
    assert_allclose(pl.read_csv(result.stdout.encode())["estimate"][1], 183 / 78)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ({0: 1.0, 1: 5.0, 2: 2.0}, "'x' is a dict"),
        (pd.Series([5.0, 1.0, 2.0]).sort_values(), "'y' and 'x' have different indexes"),
    ],
)
def test_columns_whose_rows_would_be_misread_are_refused(x, message):
    with pytest.raises(bh.BetahatError, match=message):
        bh.ols("y ~ x", {"y": pd.Series([1.0, 2.0, 4.0]), "x": x})


def test_a_single_column_is_not_split_at_spaces(write_file):
    assert bh.read(write_file("Net sales\n1 234\n2 345\n")).to_dict(as_series=False) == {"Net sales": [1234, 2345]}


def test_a_long_integer_among_floats_is_not_an_id(write_file):
    assert bh.read(write_file(build_csv("1e-12", 10**20, 7)))["x"].to_list() == [1e-12, 1e20, 7]
