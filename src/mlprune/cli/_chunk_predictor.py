"""The output columns of `mlprune predict`, computed one chunk at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mlprune._utils import Diagnostic, create_diagnostic, track_progress
from mlprune.analysis import AttributionExplainer, DriftMonitor
from mlprune.cli._json_output import to_label_list
from mlprune.data import Chunk, Table, locate_cell_errors
from mlprune.data.files import Files, deduplicate_names
from mlprune.model import OUT_OF_RANGE_CODE, UNSEEN_LEVEL_CODE, Model, group_flagged_rows_by_code

# The model's diagnostics locate rows by index; these equivalents locate them in a file.
_FILE_ROW_CODES = {
    OUT_OF_RANGE_CODE: "out_of_range_file_rows",
    UNSEEN_LEVEL_CODE: "unseen_level_file_rows",
}
# A row's problems are the bits of an index into `_STATUS_TEXTS`.
_PROBLEMS = ("missing", "unseen level", "out of range")
_STATUS_BIT_BY_CODE = {UNSEEN_LEVEL_CODE: 2, OUT_OF_RANGE_CODE: 4}
_STATUS_TEXTS = [
    "; ".join(compress(_PROBLEMS, (bits & 1, bits & 2, bits & 4))) or "ok" for bits in range(8)
]


class _FlaggedRowCounter:
    """The number of rows that have one kind of problem, and the location of the first."""

    def __init__(self) -> None:
        self.row_count = 0
        self.first_location: dict[str, Any] = {}
        self.counts_by_column = Counter[str]()

    def add_rows(self, row_indices: np.ndarray, chunk: Chunk) -> None:
        """Count the rows of `chunk` at the sorted `row_indices`."""
        if len(row_indices) and self.row_count == 0:
            self.first_location = {
                "path": chunk.file,
                "first_row_number": chunk.start_row + row_indices[0] + 1,
            }
        self.row_count += len(row_indices)


class ChunkPredictor:
    """Converts chunks of input to frames of output, and counts the unreliable predictions."""

    def __init__(
        self,
        model: Model,
        *,
        key_names: Sequence[str],
        target_names: Sequence[str],
        include_probabilities: bool,
        include_status: bool,
        explainer: AttributionExplainer | None,
        monitor: DriftMonitor | None,
        n_jobs: int | None,
    ) -> None:
        self.row_count = 0
        self._model = model
        self._target_names = target_names
        self._include_probabilities = include_probabilities
        self._key_names = key_names
        self._include_status = include_status
        self._explainer = explainer
        self._observe = None if monitor is None else monitor.add_rows
        self._n_jobs = n_jobs
        self._empty_row_counter = _FlaggedRowCounter()
        self._counters_by_code = defaultdict[str, _FlaggedRowCounter](_FlaggedRowCounter)

    def iter_frames(self, files: Files) -> Iterator[pd.DataFrame]:
        """Yield the output columns for each chunk of `files`."""
        with track_progress(None, "Predicting") as advance_progress:
            for chunk in files.iter_chunks(self._key_names):
                outputs, status_bits = self._predict_chunk(chunk)
                columns = [
                    *zip(self._key_names, map(_to_key_column, chunk.raw_arrays), strict=True)
                ]
                for name, values in self._build_prediction_columns(outputs):
                    # The true target may be a key column.
                    columns.append(
                        (f"predicted {name}" if name in self._key_names else name, values)
                    )
                if self._include_status:
                    status_bits |= self._compute_missing_mask(chunk)
                    columns.append(("status", pd.array(_STATUS_TEXTS).take(status_bits)))
                if self._explainer is not None:
                    columns += _build_attribution_columns(self._explainer, chunk, self._n_jobs)
                # A target may be named like a generated column, such as "base value".
                names, values = zip(*columns, strict=True)
                yield pd.DataFrame(dict(zip(deduplicate_names(names), values, strict=True)))
                advance_progress(len(outputs), chunk.estimated_row_count)

    def iter_diagnostics(self) -> Iterator[Diagnostic]:
        """Yield a diagnostic for each kind of row whose prediction is unreliable or missing."""
        for code, counter in self._counters_by_code.items():
            yield create_diagnostic(
                _FILE_ROW_CODES[code],
                row_count=counter.row_count,
                total_row_count=self.row_count,
                columns=[name for name, _ in counter.counts_by_column.most_common()],
                **counter.first_location,
            )
        if self._empty_row_counter.row_count:
            yield create_diagnostic(
                "empty_file_rows",
                row_count=self._empty_row_counter.row_count,
                total_row_count=self.row_count,
                **self._empty_row_counter.first_location,
            )

    def _predict_chunk(self, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictions and the status bits for `chunk`, and update the counters."""
        with locate_cell_errors(chunk.start_row, chunk.file, chunk.missing_codes):
            outputs, flagged_rows = self._model.answer(
                chunk.table, np.asarray, self._n_jobs, observe=self._observe
            )
        status_bits = np.zeros(len(outputs), np.uint8)
        for code, (columns, row_indices) in group_flagged_rows_by_code(flagged_rows).items():
            status_bits[row_indices] |= _STATUS_BIT_BY_CODE[code]
            counter = self._counters_by_code[code]
            counter.add_rows(row_indices, chunk)
            for column in columns:
                counter.counts_by_column[column] += len(flagged_rows[code, column])
        empty_row_indices = np.flatnonzero(np.isnan(outputs[:, 0]))
        self._empty_row_counter.add_rows(empty_row_indices, chunk)
        self.row_count += len(outputs)
        return outputs, status_bits

    def _compute_missing_mask(self, chunk: Chunk) -> np.ndarray:
        """Return a mask of the rows in which a column that the model reads is missing."""
        encoding = self._model.encoding
        column_indices = encoding.locate_columns(Table(chunk.table))[encoding.required_columns]
        return chunk.table.iloc[:, column_indices].isna().any(axis=1).to_numpy()

    def _build_prediction_columns(self, outputs: np.ndarray) -> list[tuple[str, Any]]:
        """Return a column for each target and, if requested, for the probability of each class."""
        if self._model.task == "regression":
            return list(zip(self._target_names, outputs.T, strict=True))
        target_codec = self._model.targets
        classes, label_indices = target_codec.select_label_indices(outputs)
        labels = to_label_list(classes)
        # The index -1 marks a row without a prediction, which `allow_fill` converts to NA.
        columns = [
            (name, pd.array(labels).take(indices, allow_fill=True))
            for name, indices in zip(self._target_names, label_indices.T, strict=True)
        ]
        if self._include_probabilities:
            class_names = self._target_names if target_codec.is_multilabel else labels
            for name, probabilities in zip(class_names, outputs.T, strict=True):
                columns.append((f"P({name})", probabilities))
        return columns


def _to_key_column(array: pa.Array) -> pd.arrays.ArrowExtensionArray:
    """Wrap raw cells. A dictionary is decoded, since it differs from chunk to chunk."""
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    return pd.arrays.ArrowExtensionArray(array)


def _build_attribution_columns(
    explainer: AttributionExplainer, chunk: Chunk, n_jobs: int | None
) -> list[tuple[str, np.ndarray]]:
    """Return, for each output, a column for its base value and for each input's attribution."""
    metadata = explainer.metadata
    attributions, _ = explainer.explain_table(chunk.table, n_jobs)
    columns = []
    for output_index, output_name in enumerate(metadata.output_names):
        suffix = f" in {output_name}" if len(metadata.output_names) > 1 else ""
        base_value = explainer.base_values[output_index]
        columns.append((f"base value{suffix}", np.full(len(attributions), base_value)))
        attributions_by_input = attributions[:, output_index].T
        for input_name, values in zip(metadata.input_names, attributions_by_input, strict=True):
            columns.append((f"share of {input_name}{suffix}", values))
    return columns
