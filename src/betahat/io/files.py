"""Open one file of any supported format."""

from typing import Any

from betahat.errors import BetahatError
from betahat.forks import needs_polars_threads
from betahat.io.formats.base import DataFile
from betahat.io.formats.detection import detect_file_format, get_suffix
from betahat.io.formats.file_input import FileInput, resolve_file_input
from betahat.io.read_options import ReadOptions, check_applicable, validate_read_options
lazy from betahat.io.formats.columnar import ColumnarFile
lazy from betahat.io.formats.delimited import DelimitedFile
lazy from betahat.io.formats.excel import ExcelFile
lazy from betahat.io.formats.r_data import RDataFile
lazy from betahat.io.formats.statistical import StatisticalFile


def open_file(path: str, read_options: ReadOptions) -> DataFile:
    """Detect the format of the file at `path`, and read its header."""
    return _open_file_input(resolve_file_input(path), validate_read_options(read_options))


def is_parquet(path: str) -> bool:
    """Test the suffix, and then the magic number, because Athena and Hive write files without a suffix."""
    if get_suffix(path) in (".parquet", ".pq"):
        return True
    file_input = resolve_file_input(path)
    with file_input.guard_read():
        return file_input.leading_bytes.startswith(b"PAR1")


@needs_polars_threads
def _open_file_input(file_input: FileInput, read_options: ReadOptions) -> DataFile:
    with file_input.guard_read():
        file_format = detect_file_format(file_input)
    with file_input.guard_read(file_format):
        file_class = _get_file_class(file_format)
        check_applicable(read_options, file_class.options, f"the {file_format} file {file_input.name!r}")
        readable_input = file_input if file_format == "text" else file_input.decompress_to_memory()
        file: DataFile = file_class(readable_input, read_options, file_format)
    file.paths = file_input.paths
    if not file.names:
        raise BetahatError(f"{file_input.name!r} has no columns. Save or download it again.")
    return file


def _get_file_class(file_format: str) -> Any:
    """Return the `DataFile` subclass for `file_format`. A lookup table would import every reader."""
    if file_format == "text":
        return DelimitedFile
    if file_format == "Excel":
        return ExcelFile
    if file_format == "R":
        return RDataFile
    if file_format.startswith(("Parquet", "Arrow")):
        return ColumnarFile
    return StatisticalFile
