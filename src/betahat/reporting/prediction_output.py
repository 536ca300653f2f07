"""Compute predictions in batches, together with identifying columns of the data, and write them to files."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, starmap
from pathlib import Path
from typing import Any, cast

import polars as pl
from polars.io.plugins import register_io_source

from betahat.design.spec import Names, build_column_request
from betahat.errors import BetahatError, suggest_choice
from betahat.estimators.pipeline import FitResult
from betahat.inference.new_data import load_prediction_sample
from betahat.inference.prediction import COLUMNS, PredictionOptions, build_in_sample_predictor, compute_predictions
from betahat.io.frames import InMemorySource
from betahat.io.output import PathLike, escape_csv_frame, validate_output_path, write_atomically
from betahat.io.source import ColumnRequest, Source, StreamSource
from betahat.io.streams import translate_row_numbers
from betahat.io.time_zones import convert_offsets_to_utc
from betahat.kernels.arrays import Floats
from betahat.reporting.frames import build_frame

type FrameBatches = Iterator[pl.DataFrame]
type PredictionBatches = Iterator[tuple[pl.DataFrame, Iterable[Floats]]]
"""Each batch is a frame with at least the kept columns, and the prediction columns for its rows."""


def write_predictions(
    result: FitResult, path: PathLike, source: Source | None, options: PredictionOptions, keep: Names
) -> None:
    """Write the frames of `iter_prediction_batches` atomically to a Parquet or CSV file."""
    output_path = validate_output_path(path)
    write_batches = {".parquet": _write_parquet, ".csv": _write_csv}.get(Path(output_path).suffix.lower())
    if write_batches is None:
        raise BetahatError(f"Cannot write predictions to {output_path!r}. Its extension must be .parquet or .csv.")
    input_paths = [*result.estimate.sample.source.paths, *(source.paths if source else ())]
    with write_atomically(path, input_paths) as temporary_path:
        write_batches(iter_prediction_batches(result, source, options, keep), temporary_path)


def iter_prediction_batches(
    result: FitResult, source: Source | None, options: PredictionOptions, keep: Names
) -> FrameBatches:
    """Return one or more frames with the columns in `keep`, followed by the predictions.

    If `source` is None, the rows are the fit's input, and the frames also have residuals.
    """
    kept_names = list(dict.fromkeys([keep] if isinstance(keep, str) else keep or ()))
    prediction_names = ["fitted"] if options.interval is None else list(COLUMNS)
    if source is None:
        prediction_names.append("residual")
        batches = _predict_in_sample(result, options, kept_names)
    else:
        batches = _predict_out_of_sample(result, source, options, kept_names)
    available_names = (source or result.estimate.sample.source).names
    for name in kept_names:
        if name not in available_names:
            raise BetahatError(f"There is no column {name!r} to keep. {suggest_choice(str(name), available_names)}")
        if name in prediction_names:
            raise BetahatError(f"{name!r} cannot be kept, since the predictions have that name. Rename the column.")

    def build_output_frame(data: pl.DataFrame, predictions: Iterable[Floats]) -> pl.DataFrame:
        kept_columns = {name: convert_offsets_to_utc(data[name]) for name in kept_names}
        return build_frame(kept_columns | dict(zip(prediction_names, predictions, strict=True)))

    return starmap(build_output_frame, batches)


def _predict_out_of_sample(
    result: FitResult, source: Source, options: PredictionOptions, kept_names: Sequence[str]
) -> PredictionBatches:
    if not source.is_streamed:
        yield _read_kept_columns(source, kept_names), compute_predictions(result, source, options).values()
        return
    spec = load_prediction_sample(result.estimate, source, options.interval).design.spec
    request: ColumnRequest = {**dict.fromkeys(kept_names, "key"), **build_column_request(spec)}
    row_offset = 0
    for batch in cast(StreamSource, source).iter_batches(request):
        with translate_row_numbers(row_offset, "the data"):
            predictions = compute_predictions(result, InMemorySource(batch, batch.columns), options)
        row_offset += batch.height
        yield batch, predictions.values()


def _predict_in_sample(result: FitResult, options: PredictionOptions, kept_names: Sequence[str]) -> PredictionBatches:
    predict_block = build_in_sample_predictor(result, options)
    sample = result.estimate.sample
    solution = result.estimate.solution
    if sample.source.is_streamed:
        yield from sample.iter_stream_results(predict_block, solution.shift, solution.is_double_double, kept_names)
    else:
        yield _read_kept_columns(sample.source, kept_names), result.estimate.scores.concatenate_blocks(predict_block)


def _read_kept_columns(source: Source, kept_names: Sequence[str]) -> pl.DataFrame:
    return source.read_frame(kept_names) if kept_names else pl.DataFrame()


def _write_csv(batches: FrameBatches, path: Path) -> None:
    with path.open("wb") as file:
        for index, batch in enumerate(batches):
            try:
                escape_csv_frame(batch).write_csv(file, include_header=index == 0)
            except pl.exceptions.ComputeError as error:
                raise BetahatError(f"A kept column cannot be written as CSV: {error}. Write to Parquet.") from error


def _write_parquet(batches: FrameBatches, path: Path) -> None:
    """Write `batches` with the schema of the first.

    Polars consumes them on another thread and would wrap their exceptions, so those are stored and raised afterwards.
    """
    first_batch = next(batches)
    error: BaseException | None = None

    def iter_cast_batches(*_: Any) -> FrameBatches:
        nonlocal error
        try:
            yield from (batch.cast(first_batch.schema) for batch in chain([first_batch], batches))
        except pl.exceptions.InvalidOperationError as cast_error:
            error = BetahatError(f"A kept column changes its type between batches: {cast_error}. Write to CSV.")
        except BaseException as batch_error:
            error = batch_error

    register_io_source(iter_cast_batches, schema=first_batch.schema).sink_parquet(path)
    if error is not None:
        raise error
