"""Separators, number formats, encodings, titles and compression do not change the fit."""

import bz2
import gzip
import lzma
from compression import zstd
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st
from support import assert_allclose, assert_same_fit, run_cli_subprocess

import betahat as bh

pytestmark = pytest.mark.filterwarnings("ignore:Skipped:UserWarning", "ignore:Read sheet:UserWarning")

RNG = np.random.default_rng(4)
ROW_COUNT = 40
CLEAN = pl.DataFrame(
    {
        "y": (RNG.normal(size=ROW_COUNT) * 3000).round(2),
        "city": RNG.choice(["Köln", "São Paulo", "Zürich"], ROW_COUNT),
        "x": pl.Series(RNG.normal(size=ROW_COUNT).round(2)).scatter([3, 17], None),
        "day": [date(2020, 1, 1) + timedelta(int(days)) for days in RNG.permutation(ROW_COUNT)],
        "sales": RNG.integers(1, 3_000_000, ROW_COUNT),
    }
)
HEADER = CLEAN.columns
MODEL = {"formula": "y ~ x + sales + lag(sales) + city", "time": "day", "period": "day"}
EXPECTED = bh.ols(data=CLEAN, **MODEL)
SWAP_COMMA_AND_POINT = str.maketrans(",.", ".,")


def format_table(sep=",", number=str, day=str, missing="", cell=str, end="\n", above=(), below=(), middle=()):
    def format_field(value):
        formatter = day if isinstance(value, date) else str if isinstance(value, str) else number
        text = missing if value is None else formatter(value)
        return cell(f'"{text}"' if sep in text else text)

    rows = [sep.join(map(format_field, row)) for row in [HEADER, *CLEAN.iter_rows()]]
    return end.join([*above, *rows[:9], *middle, *rows[9:], *below]) + end


def format_table_with_dates(date_format):
    return format_table(day=lambda day: day.strftime(date_format))


TEXTS = {
    "clean": format_table(),
    "no last line end": format_table().rstrip(),
    "tabs": format_table("\t"),
    "bars": format_table("|"),
    "spaces": format_table(" ", missing="NA"),
    "Fortran's exponents": format_table(number=lambda x: f"{x:.9E}".replace("E", "D")),
    "semicolons": format_table(";"),
    "decimal commas": format_table(";", lambda x: str(x).translate(SWAP_COMMA_AND_POINT)),
    "quoted decimal commas": format_table(",", lambda x: str(x).translate(SWAP_COMMA_AND_POINT)),
    "tabs and decimal commas": format_table("\t", lambda x: str(x).translate(SWAP_COMMA_AND_POINT)),
    "thousands commas": format_table(number="{:,}".format),
    "thousands points": format_table(";", lambda x: f"{x:,}".translate(SWAP_COMMA_AND_POINT)),
    "thousands spaces": format_table(";", lambda x: f"{x:,}".replace(",", "\u202f").replace(".", ",")),
    "thousands apostrophes": format_table(";", lambda x: f"{x:,}".replace(",", "'")),
    "accounting": format_table(number=lambda x: f"(${-x:,})" if x < 0 else f"${x:,}"),
    "percent": format_table(number=lambda x: f"{x * 100:.0f}%"),
    "minus sign": format_table(number=lambda x: str(x).replace("-", "−")),
    "wide digits": format_table(number=lambda x: str(x).replace("3", "３")),
    "exponents": format_table(number="{:.9E}".format),
    "CRLF": format_table(end="\r\n"),
    "CR": format_table(end="\r"),
    "title": format_table(above=["Sales, by city", ""]),
    "padded title": format_table(above=["Sales by city,,,,", "Exported,2024-01-05,,,", ",,,,"]),
    "many titles": format_table(";", above=[f"# remark {index}, and more" for index in range(60)]),
    "group names": format_table(above=["outcome,place,place,,"]),
    "separator line": format_table(";", above=["sep=;"]),
    "blank rows": format_table(middle=["", ",,,,", "   "], below=["", ",,,,"]),
    "notes": format_table(below=["", "Source: the office, 2020", "All figures are provisional"]),
    "padded notes": format_table(below=["Provisional,,,,", ',"see the\nappendix",,,']),
    "padded cells": format_table(cell=" {} ".format),
    "quoted cells": format_table(cell='"{}"'.format),
    "spaces before quotes": format_table(cell=' "{}"'.format),
    "trailing separators": format_table(end=",\n"),
    "decomposed accents": format_table().replace("ö", "o\u0308", 3),
    **{
        f"missing as {text}": format_table(missing=text)
        for text in (".", "NA", "#N/A", "NaN", " n/a ", ".a", "#DIV/0!")
    },
    **{
        f"dates as {date_format}": format_table_with_dates(date_format)
        for date_format in ("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%Y/%m/%d", "%d%b%Y", "%B %d, %Y", "%d-%b-%y", "%Y%m%d")
    },
    "dates with times": format_table_with_dates("%m/%d/%Y 4:00 PM"),
    "dates with zones": format_table_with_dates("%Y-%m-%dT23:30:00-05:00"),
}
FILES = {name: text.encode() for name, text in TEXTS.items()}
FILES |= {
    encoding: format_table(end="\r\n").encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")
}
FILES |= {codec.__name__: codec.compress(FILES["notes"]) for codec in (gzip, bz2, lzma, zstd)}


@pytest.mark.parametrize("variant", FILES)
def test_each_text_variant_gives_the_same_fit(variant, tmp_path):
    path = tmp_path / "DATA.CSV"
    path.write_bytes(FILES[variant])
    assert_same_fit(fit := bh.ols(data=path, **MODEL), EXPECTED)
    assert_allclose(fit.augment()[".residual"], EXPECTED.residuals)
    assert_same_fit(bh.ols(data=bh.read(path), **MODEL), EXPECTED)


@given(
    st.sampled_from(",;\t"),
    st.sampled_from([str, "{:,}".format, lambda x: f"{x:,}".translate(SWAP_COMMA_AND_POINT)]),
    st.sampled_from(["", ".", "NA"]),
    st.sampled_from(["\n", "\r\n"]),
    st.lists(st.sampled_from(["", "Table 1", "Sales, costs; and more"]), max_size=3),
    st.lists(st.sampled_from(["", "Note: see page 2, top", "Preliminary"]), max_size=3),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_combined_variants_read_identically(tmp_path_factory, sep, number, missing, end, above, below, encoding):
    path = tmp_path_factory.mktemp("forms") / "data.txt"
    path.write_bytes(format_table(sep, number, missing=missing, end=end, above=above, below=below).encode(encoding))
    assert bh.read(path).equals(CLEAN)


def test_standard_input_is_parsed_like_a_file():
    result = run_cli_subprocess("fit", "y ~ x", "-", "--format", "csv", input=TEXTS["decimal commas"])
    assert_allclose(pl.read_csv(result.stdout.encode())["estimate"], bh.ols("y ~ x", CLEAN).tidy()["estimate"])


def test_a_sheet_with_a_title_and_footer_keeps_full_precision(tmp_path):
    rescaled = CLEAN.with_columns(pl.col("x") / 3e12)
    with xlsxwriter.Workbook(path := tmp_path / "BOOK.XLSX", {"default_date_format": "dd/mm/yy"}) as workbook:
        workbook.add_worksheet("About")
        sheet = workbook.add_worksheet("Data")
        for index, row in enumerate([["Sales by city"], [], HEADER, *rescaled.iter_rows(), [], ["Source: the office"]]):
            sheet.write_row(index + 1, 1, row)
        sheet.write(7, 3, "NA")
    for name in ("Data", "data", 2, "2", None):
        assert_same_fit(bh.ols(data=path, sheet=name, **MODEL), bh.ols(data=rescaled, **MODEL), 1e-12)
    with pytest.raises(bh.BetahatError, match=r"'About'.*is empty.*sheet=.*'Data'"):
        bh.read(path, sheet=1)
    with pytest.raises(bh.BetahatError, match="Did you mean 'Data'"):
        bh.read(path, sheet="Date")


@pytest.mark.parametrize("cell", [None, "NA", ".", "oops", "NULL"])
def test_missing_and_invalid_values_in_a_sheet_are_detected(cell, tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx", {"default_date_format": "dd/mm/yy"}) as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate([HEADER, *CLEAN[:9].iter_rows(), [], *CLEAN[9:].iter_rows()]):
            sheet.write_row(index, 0, row)
        sheet.write(4, 2, cell)
    if cell == "oops":
        with pytest.raises(bh.BetahatError, match=r"'x' has 'oops' in row 4 \(line 5\)"):
            bh.read(path)
    frame = bh.read(path, missing="oops")
    assert (frame.schema, frame.rows()) == (CLEAN.schema, CLEAN.rows())


def test_numbers_stored_as_text_in_a_sheet_are_parsed(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate([["a", "b"], ["1.093,72", "6.931"], [2.5, 6.931]]):
            sheet.write_row(index, 0, row)
    assert bh.read(path).rows() == [(1093.72, 6931), (2.5, 6.931)]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.PARQUET", pl.DataFrame.write_parquet),
        ("a [1].arrow", pl.DataFrame.write_ipc),
        ("a.arrows", pl.DataFrame.write_ipc_stream),
        ("no extension", pl.DataFrame.write_parquet),
        ("CEOSAL1.DTA", lambda frame, path: frame.to_pandas().to_stata(path, convert_dates={"day": "td"}, version=118)),
    ],
)
def test_binary_formats_give_the_same_fit(name, write, tmp_path):
    write(CLEAN, tmp_path / name)
    assert_same_fit(bh.ols(data=tmp_path / name, **MODEL), EXPECTED)


@pytest.mark.parametrize(
    ("options", "content"),
    [
        ({"encoding": "cp437"}, format_table().replace("ã", "a").encode("cp437")),
        ({"separator": " "}, format_table(" ", missing=".").encode()),
        ({"missing": [-99, "refused"]}, format_table(missing="-99.0").replace("-99.0", "refused", 1).encode()),
        ({"header_row": 0, "column_names": HEADER}, format_table().partition("\n")[2].encode()),
        ({"header_row": 2}, format_table(above=["a,b,c,d,e"]).encode()),
        ({"skip_footer": 1}, format_table(below=["1,Total,2,2021-01-01,3", ""]).encode()),
    ],
)
def test_read_options_give_the_same_fit(options, content, tmp_path):
    (path := tmp_path / "data.csv").write_bytes(content)
    assert_allclose(bh.ols(data=path, **MODEL, **options).tidy()["estimate"], EXPECTED.tidy()["estimate"])
