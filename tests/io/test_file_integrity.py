"""Compression headers, display formats, truncated files, and the notes of a reader."""

import bz2
import io
import warnings
from compression import zstd

import polars as pl
import pyarrow as pa
import pyreadstat
import pytest

import betahat as bh

FRAME = pl.DataFrame({"y": [1.5 * index**2 for index in range(100)], "x": map(float, range(100)), "label": "abc"})
CSV = FRAME.write_csv().encode()


@pytest.mark.parametrize("level", range(1, 10))
def test_bz2_at_every_level(tmp_path, level):
    (path := tmp_path / "a.csv.bz2").write_bytes(bz2.compress(b"", level) * (level % 2) + bz2.compress(CSV, level))
    assert bh.read(path).equals(FRAME)


@pytest.mark.parametrize("first_byte", [0x50, 0x5A, 0x5F])
def test_zstd_with_skippable_frames(tmp_path, first_byte):
    skippable = bytes([first_byte]) + b"\x2a\x4d\x18\3\0\0\0abc"
    (path := tmp_path / "a.csv.zst").write_bytes(
        skippable + zstd.compress(CSV[:99]) + skippable + zstd.compress(CSV[99:])
    )
    assert bh.read(path).equals(FRAME)


@pytest.mark.parametrize(
    ("display_format", "expected"),
    [
        *((name, pl.Float64) for name in ["TIMEPT", "DATEGRP", "DATE2F", "TODAY", "DATETIMEF", "YYQGRP", "JULIANS"]),
        *((name, pl.Date) for name in ["DATE", "DATE9.", "YYMMDD10.", "MMDDYYS10.", "WEEKDATX", "E8601DA10."]),
        *((name, pl.Datetime) for name in ["DATETIME22.3", "E8601DT19.", "NLDATMAP"]),
        *((name, pl.Time) for name in ["TIME8.", "TIMEAMPM", "TOD"]),
    ],
)
def test_only_built_in_sas_formats_are_temporal(tmp_path, display_format, expected):
    pyreadstat.write_xport(FRAME, path := tmp_path / "a.xpt", variable_format={"x": display_format})
    assert bh.read(path).schema["x"] == expected


@pytest.mark.parametrize("version", [5, 8])
def test_a_transport_file_truncated_at_any_record(tmp_path, version):
    pyreadstat.write_xport(FRAME, path := tmp_path / "a.xpt", file_format_version=version)
    content = path.read_bytes()
    assert bh.read(path).equals(FRAME)
    rows_start = content.index(b"HEADER RECORD*******OBS") + 80
    for size in range(80, len(content), 80):
        if version == 8 or (size - rows_start) % 19:  # a row has 19 bytes, and version 5 has no row count
            path.write_bytes(content[:size])
            with pytest.raises(bh.BetahatError):
                bh.read(path)


def test_a_transport_file_with_two_data_sets_is_refused(tmp_path):
    pyreadstat.write_xport(FRAME, path := tmp_path / "a.xpt", file_format_version=5)
    content = path.read_bytes()
    path.write_bytes(content + content[content.index(b"HEADER RECORD*******MEMB") :])
    with pytest.raises(bh.BetahatError, match="several SAS data sets"):
        bh.read(path)


def test_an_arrow_stream_truncated_between_batches(tmp_path):
    table = FRAME.to_arrow()
    buffer = io.BytesIO()
    with pa.ipc.new_stream(buffer, table.schema) as writer:
        writer.write_table(table)
        (path := tmp_path / "a.arrows").write_bytes(buffer.getvalue())
    with pytest.raises(bh.BetahatError, match="end-of-stream"):
        bh.read(path)


@pytest.mark.skipif(pl.get_index_type() != pl.UInt32, reason="the 64-bit runtime has no such limit")
def test_a_parquet_file_beyond_the_row_limit(tmp_path):
    pl.DataFrame({"y": range(10_000)}).write_parquet(path := tmp_path / "a.parquet")
    content = path.read_bytes()
    footer_start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    # Thrift's zigzag varints for 10,000 and for 2^33 rows.
    footer = content[footer_start:-8].replace(b"\x16\xa0\x9c\x01", b"\x16\x80\x80\x80\x80\x40")
    path.write_bytes(content[:footer_start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")
    with pytest.raises(bh.BetahatError, match="more than 4,294,967,295 rows"):
        bh.ols("y ~ 1", path)


def test_reader_notes_reach_read_skim_and_moments(tmp_path):
    FRAME.write_parquet(tmp_path / "a.parquet")
    FRAME.write_csv(csv_path := tmp_path / "_clean.csv")
    with warnings.catch_warnings(action="error"):
        assert bh.read(csv_path).equals(FRAME)
        assert bh.read(tmp_path / "*.parquet").equals(FRAME)
    with pytest.warns(UserWarning, match="Skipped 1 file"):
        bh.read(tmp_path)
    assert "Skipped 1 file" in str(bh.skim(tmp_path))
    assert "Skipped 1 file" in str(bh.moments(tmp_path, ["y", "x"]))
