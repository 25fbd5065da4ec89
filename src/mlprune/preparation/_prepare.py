"""The preparation of the training data, which every entry point shares."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mlprune import _kernels
from mlprune._utils import ColumnKey, Diagnostic, LossOptions, Task, create_diagnostic
from mlprune.data import TableLike
from mlprune.encoding import MAX_ONE_HOT_LEVELS
from mlprune.model import Model
from mlprune.preparation._autocorrelation import has_autocorrelated_residuals
from mlprune.preparation._dataset import PreparedDataset
from mlprune.preparation._dependence import SampleDependence
from mlprune.preparation._raw_data import RawData
from mlprune.preparation._splitter import Splitter
from mlprune.preparation._standardization import standardize_model
from mlprune.preparation._target_outliers import diagnose_target_outliers, find_target_outliers


@dataclass(frozen=True, eq=False)
class PreparedData:
    """The result of `prepare_data`.

    `diagnostics` describes how the rows were read. Those of `dependence` describe the splits.
    """

    dataset: PreparedDataset
    dependence: SampleDependence
    diagnostics: list[Diagnostic]

    @cached_property
    def splitter(self) -> Splitter:
        """The splitter for the rows of `dataset`."""
        return Splitter.from_arrays(
            self.dataset.arrays,
            self.dependence.sample_groups,
            self.dependence.order_keys,
            self.dataset.raw_data,
        )

    @property
    def times(self) -> np.ndarray | None:
        """The date or the sort key of each row if the splits are contiguous, and otherwise None."""
        order_keys = self.dependence.order_keys
        if order_keys is None or self.dependence.sample_groups is not None:
            return None
        if self.dependence.is_ordered_by_date:
            return order_keys.astype("datetime64[s]")
        return order_keys


def prepare_data(
    X: TableLike,
    y: Any,
    *,
    task: Task,
    seed: int,
    source_model: Model | None = None,
    is_warm_start: bool = False,
    sample_weight: Any = None,
    class_weight: Any = None,
    loss_options: LossOptions | None = None,
    monotonic_cst: Any = None,
    groups: Any = None,
    group_by: ColumnKey | None = None,
    order_by: ColumnKey | None = "auto",
    always_keep: Sequence[ColumnKey] | None = None,
    selects_features: bool = True,
    splits_rows: bool = True,
    dtype: DTypeLike | None = np.float32,
    max_level_count: int = MAX_ONE_HOT_LEVELS,
    n_jobs: int | None = None,
) -> PreparedData:
    """Read, encode and scale the data, and find the dependence that its splits must respect.

    Parameters
    ----------
    seed
        Selects the sample of a stream.
    source_model
        A trained model whose encoding is used. Without it, an encoding is fitted, and `y` is
        required.
    is_warm_start
        Whether `source_model` will be trained further with all of its inputs.
    selects_features
        Whether validation errors will decide which columns are kept. If so, target outliers are
        excluded, and groups and a time order are detected, because each would bias those errors.
    splits_rows
        Whether the caller lets the splitter choose the validation rows. If not, no time order is
        detected.
    dtype
        The type of the training arrays, or None for the type that the data requires.
    """
    thread_count = _kernels.resolve_thread_count(n_jobs)
    if source_model is None:
        raw_data = RawData.read(X, y, sample_weight, seed)
        if raw_data.y is None:
            raise ValueError("fit requires y to be passed, but the target y is None.")
    else:
        raw_data = RawData.read_for_model(source_model, X, y, sample_weight, seed)
    required_columns = raw_data.table.resolve_columns(always_keep, "always_keep")
    # Without y, the targets are a model's outputs, which have no noise that could leak.
    detects_dependence = selects_features and raw_data.y is not None
    detects_order = detects_dependence and splits_rows

    def encode_rows(rows: RawData) -> PreparedData:
        dependence = SampleDependence.from_options(rows, groups, group_by, order_by)
        diagnostics = rows.diagnostics
        if source_model is None:
            if detects_dependence:
                dependence.detect_identifier_groups(rows.table, required_columns)
            for column_index in required_columns:
                dependence.excluded_columns.pop(column_index, None)
            dataset = PreparedDataset.fit(
                rows,
                task,
                thread_count,
                dtype=dtype,
                required_columns=required_columns,
                excluded_columns=dependence.excluded_columns,
                max_level_count=max_level_count,
                class_weight=class_weight,
                loss_options=loss_options,
                monotonic_cst=monotonic_cst,
            )
        else:
            dataset = standardize_model(
                source_model, rows, task, dtype, thread_count, diagnostics, is_warm_start
            )
            class_weights = dataset.model.targets.compute_class_weights(
                class_weight, dataset.encoded_targets, rows.weights
            )
            dataset.class_weights = class_weights
            dataset.arrays = dataset.arrays.apply_class_weights(class_weights)
            if detects_dependence:
                # An identifier that the model takes as an input is a feature.
                model_columns = dataset.model.encoding.used_columns.tolist()
                dependence.detect_identifier_groups(rows.table, [*required_columns, *model_columns])
        return PreparedData(dataset, dependence, diagnostics)

    with raw_data.locate_cell_errors():
        prepared = encode_rows(raw_data)
    # The other losses are meant for heavy tails.
    if detects_dependence and prepared.dataset.model.targets.loss_name == "squared_error":
        outlier_indices = find_target_outliers(prepared.dataset, source_model is not None)
        if len(outlier_indices):
            diagnostic = diagnose_target_outliers(prepared.dataset, outlier_indices)
            prepared = encode_rows(raw_data.exclude_rows(outlier_indices))
            prepared.diagnostics.append(diagnostic)
    if detects_order and order_by == "auto":
        _detect_time_order(prepared.dataset, prepared.dependence, source_model is not None)
    return prepared


def _detect_time_order(
    dataset: PreparedDataset, dependence: SampleDependence, is_pretrained: bool
) -> None:
    """Order rows that are otherwise independent by a date, or by index if autocorrelated."""
    if dependence.sample_groups is not None or dependence.order_keys is not None:
        return
    # The columns that a source model does not take may hold anything, such as lists.
    with suppress(ValueError):
        dependence.detect_date_order(dataset.raw_data.table)
    # A trained model may interpolate between sorted rows by design. Blocks would count that as
    # memorization, so residuals alone are too little evidence for them.
    if (
        dependence.order_keys is None
        and not is_pretrained
        and has_autocorrelated_residuals(dataset)
    ):
        dependence.order_keys = np.arange(len(dataset.arrays))
        dependence.diagnostics.append(create_diagnostic("split_by_autocorrelation"))
