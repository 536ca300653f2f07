"""Detect a file's format from its first bytes, and reject a file whose suffix contradicts it."""

import re
from pathlib import PurePath

from betahat.errors import BetahatError
from betahat.io.formats.file_input import FileInput

_FORMATS = {
    "Parquet": (rb"PAR1", ".parquet .pq"),
    "Arrow": (rb"ARROW1", ".arrow .feather .ipc"),
    "Arrow stream": (rb"\xff\xff\xff\xff", ".arrows .arrow .ipc"),
    "Stata": (rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01", ".dta"),
    "SPSS": (rb"\$FL[23]@", ".sav .zsav"),
    "SAS": (rb"\0{12}\xc2\xea\x81\x60", ".sas7bdat"),
    "SAS transport": (rb"HEADER RECORD\*{7}", ".xpt"),
    "R": (
        rb"RD[XAB][23]\r?\n|X\n\0\0\0|B\n[\2\3]\0\0\0|A\r?\n[23]\r?\n[0-9]{6}\r?\n",
        ".rds .rdata .rda",
    ),
    "Excel": (rb"PK\x03\x04|\xd0\xcf\x11\xe0", ".xlsx .xlsm .xlsb .xls .ods"),
    "text": (rb"", ".csv .tsv .txt"),
}
"""The signature pattern and the suffixes of each format. Text matches any file, so it comes last."""
_UNSUPPORTED_SIGNATURES = {
    "a web page or XML": rb"(?i)(?:\xef\xbb\xbf)?\s*<(?:!doctype|html|\?xml|table|head)",
    "JSON": rb'\s*(?:\[\s*)?\{\s*"',
    "a PDF": rb"%PDF-",
    "a Git LFS pointer": rb"version https://git-lfs",
}


def get_suffix(path: str) -> str:
    """Return the suffix in lower case, ignoring a compression suffix."""
    return PurePath(re.sub(r"\.(gz|bz2|xz|zst)$", "", path.lower())).suffix


def has_data_suffix(path: str) -> bool:
    return any(get_suffix(path) in suffixes.split() for _, suffixes in _FORMATS.values())


def detect_file_format(file_input: FileInput) -> str:
    if not (head := file_input.leading_bytes):
        raise BetahatError(f"{file_input.name!r} is empty. Save or download it again.")
    suffix = get_suffix(file_input.name)
    if suffix == ".zip":
        raise BetahatError(f"{file_input.name!r} is a zip archive. Unpack it first.")
    for description, signature in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, head):
            raise BetahatError(
                f"{file_input.name!r} is {description}, which betahat does not read. Get the table as CSV."
            )
    detected_format = next(name for name, (signature, _) in _FORMATS.items() if re.match(signature, head))
    suffix_formats = [name for name, (_, suffixes) in _FORMATS.items() if suffix in suffixes.split()]
    if suffix_formats and detected_format not in suffix_formats:
        contents = "text or damaged data" if detected_format == "text" else f"{detected_format} data"
        _, expected_suffixes = _FORMATS[detected_format]
        raise BetahatError(
            f"{file_input.name!r} is named as {suffix_formats[0]}, but holds {contents}. "
            f"Rename it to end in {expected_suffixes.split()[0]}, or save it again."
        )
    return detected_format
