"""R's .rds, .RData and .rda files. rdata parses them; its conversion to pandas would lose NA and most classes."""

from collections.abc import Iterator
from typing import Any
from zoneinfo import available_timezones

import numpy as np
import polars as pl

from betahat.errors import BetahatError, format_list, import_extra, suggest_choice
from betahat.io.formats.base import DataFile, RequestedColumns, deduplicate_names
from betahat.io.formats.file_input import FileInput
from betahat.io.read_options import ReadOptions
from betahat.io.source import Labels

parser = import_extra("rdata.parser", "r")
RObject = Any
_ATOMIC_TYPES = ("LGL", "INT", "REAL", "STR")
_INTEGER64_NA = -(2**63)


class RDataFile(DataFile):
    options = ("dataset", "encoding")

    def __init__(self, file_input: FileInput, read_options: ReadOptions, file_format: str) -> None:
        super().__init__(file_input, read_options, file_format)
        with file_input.open_stream() as stream:
            content = stream.read()
        document = parser.parse_data(
            content,
            extension=".rda" if content.startswith(b"RD") else ".rds",
            altrep_constructor_dict={**parser.DEFAULT_ALTREP_MAP, b"deferred_string": _expand_deferred_strings},
        )
        encoding = read_options.get("encoding") or document.extra.encoding or "utf-8"
        converter = _RVectorConverter(encoding)
        frame = _select_frame(converter.find_frames(document.object), read_options.get("dataset"), file_input.name)
        names, self.duplicate_names = deduplicate_names(converter.get_names(frame))
        vectors = dict(zip(names, frame.value, strict=True))
        columns = {name: vector for name, vector in vectors.items() if converter.is_column(vector)}
        if skipped := [repr(name) for name in names if name not in columns]:
            self.notes = [f"Skipped list, matrix or complex columns of {file_input.name!r}: {format_list(skipped)}."]
        self._columns = {name: converter.convert_column(vector) for name, vector in columns.items()}
        self.names = [*columns]
        self.schema = {name: column.dtype for name, column in self._columns.items()}
        self.labels = Labels(
            {name: label for name, vector in columns.items() if (label := converter.get_label(vector))},
            {name: labels for name, vector in columns.items() if (labels := converter.get_value_labels(vector))},
        )

    def read_raw_columns(self, request: RequestedColumns) -> pl.DataFrame:
        return pl.DataFrame({name: self._columns[name] for name in request})


class _RVectorConverter:
    def __init__(self, encoding: str) -> None:
        # Strings that R has not marked are in the writer's locale. In the C locale, they are UTF-8 in practice.
        self._encoding = "utf-8" if encoding in ("ANSI_X3.4-1968", "US-ASCII", "ASCII") else encoding

    def find_frames(self, root: RObject) -> dict[str, RObject]:
        """Return `root` itself, or the data frames among the objects of a workspace or the elements of a list."""
        if self._is_frame(root):
            return {"": root}
        if root.info.type.name == "VEC":
            objects = dict(zip(self.get_names(root), root.value, strict=True))
        else:
            objects = dict(self._iter_pairs(root))
        return {name: item for name, item in objects.items() if self._is_frame(item)}

    def get_names(self, vector: RObject) -> list[str]:
        """An element without a name is V1, V2 and so on, as in as.data.frame."""
        names = self._get_attribute(vector, "names") or [None] * len(vector.value)
        return [name or f"V{position}" for position, name in enumerate(names, 1)]

    def is_column(self, vector: RObject) -> bool:
        """A matrix with one column, as scale() returns, counts as a vector."""
        if vector.info.type.name not in _ATOMIC_TYPES:
            return False
        dimensions = self._get_attribute(vector, "dim")
        return not dimensions or dimensions[0] == len(vector.value)

    def get_label(self, vector: RObject) -> str:
        return " ".join(map(str, self._get_attribute(vector, "label")))

    def get_value_labels(self, vector: RObject) -> dict[float, str]:
        if (labels := dict(self._iter_pairs(vector.attributes)).get("labels")) is None:
            return {}
        if labels.info.type.name not in ("INT", "REAL"):
            return {}
        pairs = zip(self._convert_vector(labels), self.get_names(labels), strict=True)
        return {code: label for code, label in pairs if code is not None}

    def convert_column(self, vector: RObject) -> pl.Series:
        classes = self._get_attribute(vector, "class")
        if "integer64" in classes:  # bit64 stores the integer's bits in a double
            integers = pl.Series(vector.value.view(np.int64))
            return integers.set(integers == _INTEGER64_NA, None)
        values = self._convert_vector(vector)
        if "factor" in classes:
            levels = ["<NA>" if level is None else level for level in self._get_attribute(vector, "levels")]
            return pl.Series(levels, dtype=pl.Enum([*dict.fromkeys(levels)])).gather(values - 1)
        if "Date" in classes:
            return values.floor().cast(pl.Int32, strict=False).cast(pl.Date)
        if "POSIXct" in classes:
            zone = next(iter(self._get_attribute(vector, "tzone")), "")
            microseconds = (values * 1_000_000).round().cast(pl.Int64, strict=False)
            instants = microseconds.cast(pl.Datetime("us", "UTC"))
            return instants.dt.convert_time_zone(zone) if zone in available_timezones() else instants
        if "haven_labelled_spss" in classes:
            is_missing = values.is_in(pl.Series(self._get_attribute(vector, "na_values"), dtype=values.dtype).implode())
            if bounds := self._get_attribute(vector, "na_range"):
                lower, upper = bounds
                is_missing |= (values >= lower) & (values <= upper)
            return values.set(is_missing.fill_null(False), None)
        return values

    def _convert_vector(self, vector: RObject) -> pl.Series:
        """NA and NaN become null. Integers are widened, so that arithmetic on the frame cannot overflow."""
        if vector.info.type.name == "STR":
            return pl.Series([*map(self._decode_string, vector.value)], dtype=pl.String)
        if vector.info.type.name == "REAL":
            return pl.Series(vector.value, nan_to_null=True)
        values = pl.Series(np.ma.getdata(vector.value)).set(pl.Series(np.ma.getmaskarray(vector.value)), None)
        return values.cast(pl.Int64) if vector.info.type.name == "INT" else values

    def _is_frame(self, item: RObject) -> bool:
        return item.info.type.name == "VEC" and "data.frame" in self._get_attribute(item, "class")

    def _get_attribute(self, item: RObject, name: str) -> list[Any]:
        """Empty if the attribute is absent or is not an atomic vector."""
        vector = dict(self._iter_pairs(item.attributes)).get(name)
        is_atomic = vector is not None and vector.info.type.name in _ATOMIC_TYPES
        return self._convert_vector(vector).to_list() if is_atomic else []

    def _iter_pairs(self, pairlist: RObject) -> Iterator[tuple[str, RObject]]:
        while pairlist is not None and pairlist.info.type.name == "LIST" and pairlist.tag is not None:
            symbol = pairlist.tag.referenced_object or pairlist.tag
            value, pairlist = pairlist.value
            yield self._decode_string(symbol.value) or "", value

    def _decode_string(self, string: RObject) -> str | None:
        content: bytes | None = string.value
        if content is None:
            return None
        if string.info.gp & parser.CharFlags.LATIN1:
            return content.decode("cp1252")  # which is what R means by latin1
        return content.decode("utf-8" if string.info.gp & parser.CharFlags.UTF8 else self._encoding)


def _select_frame(frames: dict[str, RObject], dataset: str | None, file_name: str) -> RObject:
    if not frames:
        raise BetahatError(f"{file_name!r} holds no data frame. In R, convert it with as.data.frame and save it again.")
    if dataset is None and len(frames) > 1:
        choices = format_list(map(repr, frames), 12)
        raise BetahatError(f"{file_name!r} holds the data frames {choices}. Choose one with dataset= (--dataset).")
    if dataset is None:
        return next(iter(frames.values()))
    if dataset not in frames:
        advice = (
            "It holds one unnamed data frame: omit dataset=." if "" in frames else suggest_choice(str(dataset), frames)
        )
        raise BetahatError(f"{file_name!r} has no data frame {dataset!r}. {advice}")
    return frames[dataset]


def _expand_deferred_strings(state: RObject) -> tuple[Any, list[RObject]]:
    """R stores as.character(numbers) as the numbers. rdata's expansion turns NA into "nan"."""
    numbers, scipen = state.value
    is_integer = numbers.info.type.name == "INT"

    def format_number(number: float | None) -> bytes | None:
        if number is None or np.isnan(number):
            return None
        number = number if abs(number) >= 1e15 else float(f"{number:.15g}")
        fixed = np.format_float_positional(number, trim="-")
        scientific = np.format_float_scientific(float(f"{number:.15g}"), trim="-")
        is_fixed = is_integer or len(fixed) <= len(scientific) + scipen.value[0]
        return (fixed if is_fixed else scientific).replace("inf", "Inf").encode()

    def build_type_info(name: str) -> Any:
        return parser.RObjectInfo(parser.RObjectType[name], False, False, False, 0, 0)

    info = build_type_info("CHAR")
    return build_type_info("STR"), [
        parser.RObject(info, format_number(number), None) for number in numbers.value.tolist()
    ]
