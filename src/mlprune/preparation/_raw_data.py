"""The data passed to `fit` or `prune`: an in-memory table, or a sample of a stream."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mlprune._utils import Diagnostic, create_diagnostic
from mlprune.data import (
    BadValueError,
    Table,
    TableLike,
    as_frame,
    compute_labelled_mask,
    fill_masked_with_nan,
    find_classes,
    is_stream,
    locate_row_in_files,
    open_source,
    reduce_labelled_rows,
    resolve_target_names,
    sample_rows,
    split_target,
    take_rows,
    to_target_table,
    validate_sample_weight,
)
from mlprune.model import Model

MAX_SAMPLE_ROWS = 100_000  # sampled from a stream, to fit the encoding and to validate
_MIN_ROW_COUNT = 2


@dataclass(frozen=True, eq=False)
class RawData:
    """The in-memory rows that have a target and a positive weight, before encoding.

    Attributes
    ----------
    weights : the sample weights, times the exposures once `with_exposures` has been called.
    row_indices : the index of each row among the `total_row_count` rows that the user passed.
    stream : equal to `source` if the rows are only a sample of it, and otherwise None.
    all_weights : the sample weights of all `total_row_count` rows, or None.
    source : the opened stream and its `y`, or None if the data was passed in memory.
    """

    table: Table
    y: Any
    weights: np.ndarray | None
    row_indices: np.ndarray
    total_row_count: int
    stream: tuple[Any, Any] | None
    all_weights: np.ndarray | None
    source: tuple[Any, Any] | None
    skipped_row_diagnostics: tuple[Diagnostic, ...] = ()

    @classmethod
    def read(
        cls,
        X: TableLike,
        y: Any,
        sample_weight: ArrayLike | None,
        seed: int,
        column_count: int | None = None,
    ) -> RawData:
        """Validate the data, sample it if it is a stream, and drop the unusable rows.

        Rows of zero weight are dropped. So are rows without a target, if `y` names columns of `X`,
        is a masked array or has several columns. `column_count` is the expected width of `X`.
        """
        X = as_frame(X)
        y = as_frame(y)
        target_names = resolve_target_names(X, y)
        can_lack_targets = target_names is not None or np.ma.is_masked(y)
        source = None
        sample = None
        if is_stream(X):
            reader = open_source(X, y)
            if target_names and hasattr(reader, "reject_informative_codes"):
                reader.reject_informative_codes(target_names)
            source = (reader, y)
            sample = sample_rows(reader, y, MAX_SAMPLE_ROWS, seed)
            X = sample.X
            y = sample.y
        elif target_names is not None:
            X, y = split_target(X, y)

        table = Table(X, column_count)
        if y is not None:
            target_table = to_target_table(y)[0]
            if target_table.row_count != table.row_count:
                raise ValueError(
                    f"X has {table.row_count} rows, but y has {target_table.row_count}."
                )
            if target_table.column_count > 1:
                can_lack_targets = True
        if table.column_count == 0:
            # scikit-learn's estimator checks match this wording.
            raise ValueError(
                f"X has 0 feature(s) (shape={table.data.shape}) while a minimum of 1 is required."
            )
        row_indices = np.arange(table.row_count) if sample is None else sample.row_indices
        total_row_count = table.row_count if sample is None else sample.total_row_count
        stream = source if total_row_count > len(row_indices) else None

        all_weights = validate_sample_weight(sample_weight, total_row_count)
        usable_mask = np.ones(len(row_indices), bool)
        if all_weights is not None:
            usable_mask = all_weights[row_indices] > 0
        skipped_counts = {"zero_weight_rows": np.count_nonzero(~usable_mask)}
        if y is not None and can_lack_targets:
            unlabelled_mask = usable_mask & ~compute_labelled_mask(y)
            skipped_counts["missing_target_rows"] = unlabelled_mask.sum()
            usable_mask = usable_mask & ~unlabelled_mask
        scope = "sample" if stream else "dataset"
        diagnostics = tuple(
            create_diagnostic(code, row_count=count, total_row_count=len(row_indices), scope=scope)
            for code, count in skipped_counts.items()
            if count
        )

        if not usable_mask.all():
            usable_rows = np.flatnonzero(usable_mask)
            table = Table(take_rows(table.data, usable_rows))
            row_indices = row_indices[usable_rows]
            y = take_rows(y, usable_rows)
            if isinstance(y, np.ma.MaskedArray):
                # Unmasking after the masked rows are dropped preserves the dtype of the labels.
                y = fill_masked_with_nan(y)
        if len(row_indices) < _MIN_ROW_COUNT:
            raise ValueError(
                f"X has too few usable rows: got {len(row_indices)} sample(s), "
                f"but at least {_MIN_ROW_COUNT} are required."
            )
        return cls(
            table=table,
            y=y,
            weights=None if all_weights is None else all_weights[row_indices],
            row_indices=row_indices,
            total_row_count=total_row_count,
            stream=stream,
            all_weights=all_weights,
            source=source,
            skipped_row_diagnostics=diagnostics,
        )

    @classmethod
    def read_for_model(
        cls, model: Model, X: TableLike, y: Any, sample_weight: ArrayLike | None, seed: int
    ) -> RawData:
        """Read data for a trained `model`.

        Files are parsed with the model's column types, and keep the columns that it does not use.
        """
        files = model.opened(X)
        if files is not X:
            X = files.select_all()
        return cls.read(X, y, sample_weight, seed, len(model.encoding.column_names))

    @property
    def sample_weights(self) -> np.ndarray | None:
        """The weights that the user gave to the rows of `table`, or None."""
        return take_rows(self.all_weights, self.row_indices)

    def with_exposures(self, exposures: np.ndarray | None) -> RawData:
        """Return a copy whose weights suit targets per unit of exposure."""
        if exposures is None:
            return self
        return replace(self, weights=exposures * (1 if self.weights is None else self.weights))

    def exclude_rows(self, excluded_rows: np.ndarray) -> RawData:
        """Return a copy without `excluded_rows`, indices into `table`, as if they had weight 0."""
        kept_rows = np.setdiff1d(np.arange(len(self.row_indices)), excluded_rows)
        if self.all_weights is None:
            all_weights = np.ones(self.total_row_count)
        else:
            all_weights = self.all_weights.copy()
        all_weights[self.row_indices[excluded_rows]] = 0
        return replace(
            self,
            table=Table(take_rows(self.table.data, kept_rows)),
            y=take_rows(self.y, kept_rows),
            weights=take_rows(self.weights, kept_rows),
            row_indices=self.row_indices[kept_rows],
            all_weights=all_weights,
        )

    @contextmanager
    def locate_cell_errors(self) -> Iterator[None]:
        """Re-raise a `BadValueError` with the row's index in the source instead of in `table`."""
        try:
            yield
        except BadValueError as error:
            row_index = int(self.row_indices[error.row_index])
            file = None
            if self.source is not None and not isinstance(self.source[0], Iterator):
                row_index, file = locate_row_in_files(self.source[0], row_index)
            raise BadValueError(error.description, row_index, error.column, file) from None

    def align_row_values(self, values: ArrayLike, parameter_name: str) -> np.ndarray:
        """Return the entries for the rows of `table`, from a vector with one per original row."""
        if np.shape(values) != (self.total_row_count,):
            raise ValueError(
                f"{parameter_name} needs one label for each of the {self.total_row_count} rows, "
                f"but has shape {np.shape(values)}."
            )
        return np.asarray(values)[self.row_indices]

    def collect_labels(self) -> Any:
        """Return labels that cover every class: `y`, or the distinct labels of a whole stream.

        A stream is read again because its sample may lack a rare class.
        """
        labels = self.y
        if to_target_table(labels)[0].column_count > 1:
            return labels
        if self.stream is not None:
            labels = reduce_labelled_rows(*self.stream, _find_chunk_classes, np.union1d, columns=[])
        if self.files is None:
            return labels
        # The file readers parse every number as a float, including integer class labels.
        classes = find_classes(labels)
        if classes.dtype.kind == "f" and not (classes % 1).any():
            return classes.astype(np.int64)
        return classes

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """The assumptions made in reading the files, and the cells and rows that were skipped."""
        file_diagnostics = self.files.diagnostics if self.files else ()
        return [*file_diagnostics, *self.skipped_row_diagnostics]

    @property
    def files(self) -> Any:
        """The `Files` from which the rows were read, or None."""
        if self.source and hasattr(self.source[0], "paths"):
            return self.source[0]
        return None


def _find_chunk_classes(X: TableLike, y: Any, n_jobs: int | None) -> np.ndarray:
    """Return the distinct non-missing labels in one chunk of a stream."""
    labelled_rows = np.flatnonzero(compute_labelled_mask(y))
    if len(labelled_rows) == 0:
        return np.asarray(y).ravel()[:0]
    return find_classes(take_rows(y, labelled_rows))
