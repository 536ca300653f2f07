"""Quotes, spaces and line terminators that can merge rows or shift cells."""

import csv
import io
import random

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from support import assert_same_fit

import betahat as bh
from betahat.io.formats.quotes import convert_backslash_escapes

SHORT_AND_DIRECTLY_PARSED = [300, 70_000]


def build_frame(row_count, labels):
    """The labels are in rows 120 and 250, beyond the sample for type inference."""
    index = pl.int_range(row_count, eager=True)
    item = pl.Series(["salad"] * row_count).scatter([119, 249], labels)
    return pl.DataFrame({"item": item, "x": index % 17 + 0.5, "y": index * 7 % 23 + 0.25})


def write_lines(path, frame, separator, format_label=str):
    lines = [separator.join([format_label(item), str(x), str(y)]) for item, x, y in frame.rows()]
    path.write_text("\n".join([separator.join(frame.columns), *lines, ""]))
    return path


def escape_like_r(label):
    return '"' + label.replace('"', '\\"') + '"'


@pytest.mark.parametrize(("separator", "row_count"), [(" ", 300), (",", 300), ("\t", 70_000)])
@pytest.mark.parametrize("labels", [['12" pizza', '14", thin'], ['pizza 12"', 'pizza 14"'], ['a "b, c" d', 'e"\nf']])
def test_backslash_escapes_are_quotes(tmp_path, separator, row_count, labels):
    expected = build_frame(row_count, labels)
    path = write_lines(tmp_path / "menu.txt", expected, separator, escape_like_r)
    assert_frame_equal(bh.read(path), expected)
    assert [bh.ols("y ~ x", path, stream=stream).nobs for stream in (False, True)] == [row_count] * 2


def test_only_backslash_escaped_lines_are_converted():
    generator = random.Random(0)
    for _ in range(3000):
        cells = ["".join(generator.choices('a ,"\\', k=generator.randint(0, 5))) for _ in range(3)]
        csv.writer(output := io.StringIO(), quoting=generator.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])).writerow(
            cells
        )
        assert convert_backslash_escapes(line := output.getvalue().encode()) == line
        cells = [cell.replace("\\", "") for cell in cells]
        escaped_line = ",".join(map(escape_like_r, cells)).encode()
        assert list(csv.reader([convert_backslash_escapes(escaped_line).decode()])) == [cells]


@pytest.mark.parametrize("row_count", SHORT_AND_DIRECTLY_PARSED)
@pytest.mark.parametrize("labels", [['"Great but', 'fits 15" laptop'], ['"Great but', 'fits 15"'], ['"', '"']])
def test_unpaired_quotes_do_not_merge_rows(tmp_path, row_count, labels):
    path = write_lines(tmp_path / "reviews.tsv", build_frame(row_count, labels), "\t")
    for stream in (False, True):
        with pytest.raises(bh.BetahatError, match=r"quote in line 121 .* not closed until line 251"):
            bh.ols("y ~ x", path, stream=stream)


@pytest.mark.parametrize(
    ("rows", "last_line"), [(['2,",4', '3,",5'], 4), (['2,"Smith, John,3', "3,Ann,1", "4,Lee,2", '5,"Bob",5'], 6)]
)
def test_unpaired_quotes_in_nearby_rows_are_rejected(tmp_path, rows, last_line):
    (path := tmp_path / "names.csv").write_text("\n".join(["y,name,x", "1,Eve,7", *rows, *["8,Max,2"] * 9, ""]))
    with pytest.raises(bh.BetahatError, match=rf"quote in line 3 .* not closed until line {last_line}"):
        bh.read(path)


def test_an_escape_in_an_unused_column_does_not_shift_cells(tmp_path):
    frame = build_frame(70_000, ['the "Smith, 3" fund', "b"]).with_columns(z=None)
    lines = [f"{escape_like_r(item)},{x},{y}," for item, x, y, _ in frame.rows()]
    (path := tmp_path / "funds.csv").write_text("\n".join(["item,x,y,z", *lines, ""]))
    assert_same_fit(bh.ols("y ~ x", path), bh.ols("y ~ x", frame))


@pytest.mark.parametrize(
    "text", ["My reasons:\n1, price\n2, quality", 'say \\"\nmore', "C:\\data\\", "was\r12", "Sold for\n$1,250"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text_that_resembles_rows_or_escapes_is_one_cell(tmp_path, text, encoding):
    expected = pl.DataFrame({"y": range(9), "comment": ["ok"] * 7 + [text, "ok"]})
    (path := tmp_path / "survey.csv").write_text(expected.write_csv(), encoding, newline="")
    assert_frame_equal(bh.read(path), expected)


def test_paragraphs_with_as_many_commas_as_a_row_are_one_cell(tmp_path):
    expected = build_frame(300, ["\n".join(["Good, cheap, and quick."] * 8), "b"])
    expected.write_csv(path := tmp_path / "reviews.csv")
    assert_frame_equal(bh.read(path), expected)


def test_carriage_returns_before_separators_do_not_end_lines(tmp_path):
    (path := tmp_path / "pasted.csv").write_bytes(b"y,w\r,x\n1,2\r,3\n4,5\r,6\n")
    assert bh.read(path).rows(named=True) == [{"y": 1, "w": 2, "x": 3}, {"y": 4, "w": 5, "x": 6}]


@pytest.mark.parametrize(
    "content",
    [
        b"y,x\r1,a\r2,b\n3,c\n4,d\n5,e\n",
        b"y,x\r1,a\n2,b\n3,c\n4,d\n5,e\n",
        b'y,x\r1,"a\n\n\n\n\n\n\na"\r2,b\r3,c\r4,d\r5,e\r',
        b"y,x\r\r\n1,a\r\r\n2,b\r\r\ny,x\r\r\n3,c\r\r\n4,d\r\r\n5,e\r\r\n",
    ],
)
@pytest.mark.filterwarnings("ignore:Skipped")
def test_mixed_line_endings_keep_every_row(tmp_path, content):
    (path := tmp_path / "mixed.csv").write_bytes(content)
    assert bh.read(path)["y"].to_list() == [1, 2, 3, 4, 5]


def test_ids_that_resemble_exponents_are_text(tmp_path):
    (path := tmp_path / "bonds.csv").write_text("cusip,y\n68391610,1\n12345E10,2\n36720410,3\n")
    assert bh.read(path)["cusip"].to_list() == ["68391610", "12345E10", "36720410"]


@pytest.mark.parametrize("row_count", SHORT_AND_DIRECTLY_PARSED)
def test_cells_of_several_lines_are_read(tmp_path, row_count):
    expected = build_frame(row_count, ["prices" + "\nsoup,1,2" * 9, 'C:\\menus\\\n"new", 5'])
    expected.write_csv(path := tmp_path / "notes.csv")
    assert_frame_equal(bh.read(path), expected)


@pytest.mark.parametrize(
    ("lines", "expected_row"),
    [
        (["y x age", "1.5 2.5 30", "2.5  41", "3.5 1.5 52"], (2.5, None, 41)),
        (["y x age", "1.5 2.5 30", " 4.5 41", "3.5 1.5 52"], (None, 4.5, 41)),
        (["y x age", "1.5 2.5 30", "2.5 4.5 ", "3.5 1.5 52"], (2.5, 4.5, None)),
        (["    y     x  age", "  1.5   2.5   30", "  2.5   4.5", "  3.5   1.5   52"], (2.5, 4.5, None)),
        (["    y     x  age", "  1.5   2.5   30", "  2.5         41", "  3.5   1.5   52"], None),
        (["y    x    age", "1.5  2.5  30", "2.5  4.5", "3.5  1.5  52"], (2.5, 4.5, None)),
        (["y x age ", "1.5 2.5 30 ", "2.5 41 ", "3.5 1.5 52 "], None),
        (["y x age", "1.5 2.5 30", "2.5 41", "3.5 1.5 52"], None),
    ],
)
def test_an_empty_cell_between_spaces_does_not_shift_the_row(tmp_path, lines, expected_row):
    (path := tmp_path / "spaced.txt").write_text("\n".join([*lines, *lines[1::2] * 3, ""]))
    if expected_row is None:
        with pytest.raises(bh.BetahatError, match=r"Row 2 \(line 3\) .* 2 cells for 3 columns"):
            bh.read(path)
    else:
        assert bh.read(path).row(1) == expected_row


def test_doubled_carriage_returns_end_one_line(tmp_path):
    (path := tmp_path / "windows.csv").write_bytes(b"y,x\r\r\n1,2\r\r\n3,oops\r\r\n5,6\r\r\n7,8\r\r\n")
    with pytest.raises(bh.BetahatError, match=r"'oops' in row 2 \(line 3\)"):
        bh.ols("y ~ x", path)
    assert bh.read(path, missing="oops").rows() == [(1, 2), (3, None), (5, 6), (7, 8)]
