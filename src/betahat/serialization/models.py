"""Serialization of a sample without its rows: the formula, the options, the fitted encodings and the row counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, NoReturn

from betahat.design.group_means import GroupMeans
from betahat.design.layout import build_column_layout
from betahat.design.levels import FactorLevels
from betahat.design.partition import PanelSpec, Partition
from betahat.design.periods import STATA_PERIODS_PER_YEAR
from betahat.design.plan import build_term_plan
from betahat.design.row_filter import SampleStatistics
from betahat.design.sample import Design, Sample
from betahat.design.spec import ModelSpec, build_column_request
from betahat.design.transforms import OrthogonalPolynomials, WinsorBounds
from betahat.formula.model import parse_formula
from betahat.formula.nodes import Node
from betahat.formula.parser import parse_expression
from betahat.io.columns import ColumnTable
from betahat.io.read_options import ReadOptions, validate_read_options
from betahat.io.source import Labels, NoRowsError
from betahat.kernels.backend import NUMPY_BACKEND
from betahat.serialization.numbers import JsonObject, deserialize_array, deserialize_strings, serialize_array


@dataclass(frozen=True)
class MetadataOnlySource:
    """The source of a loaded fit. It implements `StreamSource`, and raises NoRowsError on every access to the rows."""

    labels: Labels
    notes: Sequence[str]
    read_options: ReadOptions
    paths = ()
    is_streamed = True
    """The rows are not in memory."""

    def build_streaming_error(self, operation: str) -> NoRowsError:
        return NoRowsError()

    @property
    def names(self) -> NoReturn:
        raise NoRowsError

    def load_table(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NoRowsError

    def read_frame(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NoRowsError

    def map_reduce(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NoRowsError

    def iter_batches(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NoRowsError


def serialize_sample(sample: Sample, statistics: SampleStatistics) -> JsonObject:
    design = sample.design
    spec = design.spec
    source = sample.source
    used_columns = build_column_request(spec._replace(keys=(), required=()))
    variable_labels = source.labels.variables
    weights_key = "frequency_weights" if spec.has_frequency_weights else "weights"
    return {
        "formula": spec.formula.text,
        "dot": list(spec.formula.dot_columns),
        "where": _serialize_optional_node(spec.where),
        weights_key: _serialize_optional_node(spec.weights),
        "offset": _serialize_optional_node(spec.offset),
        "unit": [node.code for node in spec.panel.unit],
        "time": _serialize_optional_node(spec.panel.time),
        "period": spec.panel.period,
        "time_unit": spec.panel.time_unit,
        "kinds": {name: kind for name, kind in design.plan.kinds if name in used_columns},
        "labels": {name: variable_labels[name] for name in used_columns if name in variable_labels},
        "reading": dict(source.read_options or {}),
        "reader_notes": list(source.notes),
        "encodings": {code: _serialize_encoding(encoding) for code, encoding in design.encodings.items()},
        "rows": {
            "given": statistics.row_count,
            "used": statistics.used_count,
            "nobs": statistics.nobs,
            "dropped": list(statistics.dropped.items()),
        },
    }


def deserialize_sample(fields: JsonObject) -> Sample:
    """Return a sample without rows, whose term plan and column layout are rebuilt from the formula and encodings."""
    spec = _deserialize_spec(fields)
    plan = build_term_plan(spec.formula, tuple(fields["kinds"].items()))
    encodings = {code: _deserialize_encoding(encoding) for code, encoding in fields["encodings"].items()}
    design = Design(spec, plan, NUMPY_BACKEND, encodings, build_column_layout(plan, encodings))
    source = MetadataOnlySource(
        labels=Labels({name: str(label) for name, label in fields["labels"].items()}),
        notes=deserialize_strings(fields["reader_notes"]),
        read_options=validate_read_options(fields["reading"]),
    )
    empty_partition = Partition(ColumnTable({}, 0), spec.panel)
    return Sample(design, source, empty_partition, _deserialize_sample_statistics(fields["rows"]))


def _deserialize_spec(fields: JsonObject) -> ModelSpec:
    has_frequency_weights = "frequency_weights" in fields
    weights_key = "frequency_weights" if has_frequency_weights else "weights"
    return ModelSpec(
        formula=parse_formula(fields["formula"], deserialize_strings(fields["dot"])),
        where=_deserialize_optional_node(fields["where"]),
        weights=_deserialize_optional_node(fields[weights_key]),
        has_frequency_weights=has_frequency_weights,
        panel=_deserialize_panel(fields),
        offset=_deserialize_optional_node(fields["offset"]),
    )


def _deserialize_panel(fields: JsonObject) -> PanelSpec:
    time_unit = fields.get("time_unit")  # files from earlier releases lack this key
    if time_unit is not None and time_unit not in STATA_PERIODS_PER_YEAR:
        raise ValueError(f"its time_unit {time_unit!r} is invalid")
    return PanelSpec(
        unit=tuple(map(parse_expression, fields["unit"])),
        time=_deserialize_optional_node(fields["time"]),
        period=fields["period"],
        time_unit=time_unit,
    )


def _deserialize_sample_statistics(fields: JsonObject) -> SampleStatistics:
    return SampleStatistics(
        checksum=0,
        row_count=int(fields["given"]),
        used_count=int(fields["used"]),
        nobs=int(fields["nobs"]),
        dropped={str(reason): int(count) for reason, count in fields["dropped"]},
    )


def _serialize_optional_node(node: Node | None) -> str | None:
    return None if node is None else node.code


def _deserialize_optional_node(code: str | None) -> Node | None:
    return None if code is None else parse_expression(code)


def _serialize_encoding(encoding: FactorLevels | WinsorBounds | GroupMeans | OrthogonalPolynomials) -> JsonObject:
    if isinstance(encoding, FactorLevels):
        return {
            "kind": "levels",
            "values": [_serialize_level(value) for value in encoding.values],
            "labels": encoding.labels,
            "reference": encoding.reference,
            **({"staggered": True} if encoding.is_staggered else {}),
        }
    if isinstance(encoding, GroupMeans):
        return {
            "kind": "means",
            "key": [node.code for node in encoding.key],
            "groups": [[_serialize_level(value) for value in values] for values in encoding.groups],
            "values": serialize_array(encoding.means),
        }
    if isinstance(encoding, WinsorBounds):
        return {"kind": "bounds", "values": serialize_array([encoding.lower, encoding.upper])}
    return {
        "kind": "polynomials",
        "count": serialize_array(encoding.count),
        "origin": serialize_array(encoding.origin),
        "centres": serialize_array(encoding.centres),
        "spreads": serialize_array(encoding.norms),
    }


def _deserialize_encoding(fields: JsonObject) -> FactorLevels | WinsorBounds | GroupMeans | OrthogonalPolynomials:
    if fields["kind"] == "levels":
        levels = tuple(map(_deserialize_level, fields["values"]))
        reference_index = range(len(levels))[fields["reference"]]  # raises IndexError if it is out of range
        return FactorLevels(
            levels, deserialize_strings(fields["labels"]), reference_index, bool(fields.get("staggered"))
        )
    if fields["kind"] == "means":
        groups = tuple([_deserialize_level(value) for value in values] for values in fields["groups"])
        means = deserialize_array(fields["values"], len(groups[0]) if groups else 1)
        return GroupMeans(tuple(map(parse_expression, fields["key"])), groups, means)
    if fields["kind"] == "bounds":
        lower_bound, upper_bound = deserialize_array(fields["values"], 2)
        return WinsorBounds(lower_bound, upper_bound)
    return OrthogonalPolynomials(
        origin=deserialize_array(fields["origin"]),
        centres=tuple(deserialize_array(fields["centres"], None)),
        norms=tuple(deserialize_array(fields["spreads"], None)),
        count=deserialize_array(fields["count"]),
    )


def _serialize_level(value: Any) -> Any:
    """Wrap an infinite level in an object, to distinguish it from a level that is the string "inf"."""
    return {"number": serialize_array(value)} if value in (inf, -inf) else value


def _deserialize_level(value: Any) -> Any:
    return float(value["number"]) if isinstance(value, dict) else value
