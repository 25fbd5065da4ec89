"""Fitting of the encoding, and of the input and target scaling, to the training rows."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np

from mlprune._utils import MAX_LAYER_WIDTH, Diagnostic, check_limit, create_diagnostic
from mlprune.data import CATEGORICAL, DATE, Table, compute_cell_weights, require_finite
from mlprune.encoding._categorical import fit_one_hot_features
from mlprune.encoding._encoding import Encoding, generate_column_names
from mlprune.encoding._features import (
    MissingIndicator,
    NumericFeature,
    ScaledFeature,
    needs_missing_indicator,
)
from mlprune.encoding._identifiers import detect_identifier_column
from mlprune.encoding._outliers import compute_winsorization_bounds

MAX_ONE_HOT_LEVELS = 256
# With feature expansion, more indicators than this add time to target encoding, but no accuracy.
MAX_EXPANDED_ONE_HOT_LEVELS = 24
# A column is examined for outliers if an extreme is this many standard deviations from the mean,
# which reveals a few outliers, or this many times as far as the other extreme, which reveals many.
_OUTLIER_Z_SCORE = 6
_OUTLIER_TAIL_RATIO = 3
# A column whose relative range is at most this is a constant with rounding errors.
_CONSTANT_RELATIVE_RANGE = 4e-16
_IDENTIFIER_SCREENING_ROW_COUNT = 2000
_MIN_PARALLEL_ROW_COUNT = 20_000


def fit_encoding(
    table: Table,
    weights: np.ndarray | None,
    targets: np.ndarray,
    thread_count: int,
    required_columns: Collection[int] = (),
    excluded_columns: dict[int, Diagnostic] | None = None,
    max_level_count: int = MAX_ONE_HOT_LEVELS,
) -> tuple[Encoding, np.ndarray, dict[int, Diagnostic]]:
    """Fit the encoding of the columns of `table`.

    Dates and identifiers are excluded unless they are in `required_columns`. The
    `excluded_columns` always are.

    Returns
    -------
    encoding : the fitted encoding.
    scaling : the offsets (row 0) and the scales (row 1) that standardize the inputs.
    exclusion_reasons : by column index, why each excluded column is not used.
    """
    column_kinds = table.infer_column_kinds()
    exclusion_reasons = dict(excluded_columns or {})
    for column_index, kind in enumerate(column_kinds):
        if column_index in required_columns or column_index in exclusion_reasons:
            continue
        reason = _find_exclusion_reason(table, column_index, kind, targets)
        if reason is not None:
            exclusion_reasons[column_index] = reason

    used_columns = [index for index in range(table.column_count) if index not in exclusion_reasons]
    numeric_columns = [index for index in used_columns if column_kinds[index] != CATEGORICAL]
    categorical_columns = [index for index in used_columns if column_kinds[index] == CATEGORICAL]

    scaled_features = _fit_numeric_columns(table, numeric_columns, targets, weights, thread_count)
    levels = {}
    for column_index in categorical_columns:
        indicators, levels[column_index] = fit_one_hot_features(
            table, column_index, weights, max_level_count
        )
        scaled_features += indicators
    check_limit(len(scaled_features), MAX_LAYER_WIDTH, "network inputs from these columns")
    scaled_features.sort(key=lambda scaled: scaled.feature.column_index)

    encoding = Encoding(
        column_names=table.column_names or generate_column_names(table.column_count),
        has_column_names=table.column_names is not None,
        column_kinds=tuple(column_kinds),
        inputs=tuple(scaled.feature for scaled in scaled_features),
        levels=levels,
        requires_observed_value=True,
    )
    offsets = [scaled.offset for scaled in scaled_features]
    scales = [scaled.scale for scaled in scaled_features]
    return encoding, np.array([offsets, scales], float), exclusion_reasons


def _find_exclusion_reason(
    table: Table, column_index: int, kind: str, targets: np.ndarray
) -> Diagnostic | None:
    """Return the reason to exclude a date or an identifier, or None for any other column."""
    if kind == DATE:
        return create_diagnostic("datetime_column")
    if table.column_names is None or not _is_identifier_candidate(table, column_index, kind):
        return None
    values = table.get_column_values(column_index)
    return detect_identifier_column(table.column_names[column_index], values, targets)


def _is_identifier_candidate(table: Table, column_index: int, kind: str) -> bool:
    """Return whether a column's first rows are integers or mostly distinct labels.

    This cheap screening spares most columns the full identifier detection.
    """
    first_values = table.get_column_values(column_index, slice(_IDENTIFIER_SCREENING_ROW_COUNT))
    if kind == CATEGORICAL:
        distinct_count = len(set(first_values.tolist()))
        return 2 * distinct_count > len(first_values)
    if first_values.dtype.kind == "f":
        return not (first_values > np.floor(first_values)).any()
    return first_values.dtype.kind in "iu"


def _fit_numeric_columns(
    table: Table,
    column_indices: list[int],
    targets: np.ndarray,
    weights: np.ndarray | None,
    thread_count: int,
) -> list[ScaledFeature]:
    """Fit a value feature for each numeric column, and a missing indicator where one is needed."""
    matrix = table.to_numeric(column_indices)
    # The summary is unweighted, and is None if any cell is not finite.
    summary = None
    if weights is None and column_indices:
        summary = table.summarize_numeric(thread_count)
    column_statistics = None if summary is None else np.column_stack(summary).tolist()

    def fit_column(matrix_index: int) -> list[ScaledFeature]:
        column_index = column_indices[matrix_index]
        if column_statistics is not None:
            mean, std, minimum, maximum = column_statistics[matrix_index]
            if _has_moderate_tails(mean, std, minimum, maximum):
                feature = NumericFeature(
                    column_index=column_index, fill=mean, training_min=minimum, training_max=maximum
                )
                return [ScaledFeature(feature=feature, offset=mean, scale=std)]

        values = matrix[:, matrix_index].astype(np.float64)
        missing_mask = np.isnan(values)
        column_label = table.get_column_label(column_index)
        require_finite(np.where(missing_mask, 0, values)[:, None], [column_label])
        features = [fit_numeric_feature(column_index, values, ~missing_mask, targets, weights)]
        if needs_missing_indicator(int(np.count_nonzero(missing_mask)), len(values)):
            indicator = MissingIndicator(column_index=column_index)
            missing_fraction = np.average(missing_mask, weights=weights)
            features.append(ScaledFeature(feature=indicator, offset=missing_fraction))
        return features

    matrix_indices = range(len(column_indices))
    if table.row_count < _MIN_PARALLEL_ROW_COUNT or thread_count == 1:
        return list(chain.from_iterable(map(fit_column, matrix_indices)))
    with ThreadPoolExecutor(thread_count) as executor:
        return list(chain.from_iterable(executor.map(fit_column, matrix_indices)))


def _has_moderate_tails(mean: float, std: float, minimum: float, maximum: float) -> bool:
    """Return whether a column varies, and its summary statistics show no sign of outliers."""
    shorter_tail, longer_tail = sorted([maximum - mean, mean - minimum])
    max_tail = min(_OUTLIER_Z_SCORE * std, _OUTLIER_TAIL_RATIO * shorter_tail)
    return 0 < longer_tail < max_tail < np.inf


def fit_numeric_feature(
    column_index: int,
    values: np.ndarray,
    observed_mask: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray | None,
) -> ScaledFeature:
    """Fit a column's winsorization, mean imputation and scaling. `values` may be overwritten."""
    if not observed_mask.all():
        values = values[observed_mask]
        targets = targets.compress(observed_mask, axis=0)
        if weights is not None:
            weights = weights[observed_mask]
    minimum = values.min() if len(values) else 0.0
    maximum = values.max() if len(values) else 0.0
    if maximum - minimum <= _CONSTANT_RELATIVE_RANGE * max(abs(minimum), abs(maximum)):
        constant_feature = NumericFeature(
            column_index=column_index, fill=minimum, training_min=minimum, training_max=minimum
        )
        return ScaledFeature(feature=constant_feature, offset=minimum, scale=1)

    low, high = compute_winsorization_bounds(values, targets)
    np.clip(values, low, high, out=values)
    mean, std = _compute_mean_and_std(values, weights)
    feature = NumericFeature(
        column_index=column_index,
        fill=mean,
        low=low,
        high=high,
        training_min=minimum,
        training_max=maximum,
    )
    return ScaledFeature(feature=feature, offset=mean, scale=std)


def fit_target_scaling(
    targets: np.ndarray,
    weights: np.ndarray | None,
    target_names: Sequence[str] | None,
    allow_constant: bool = False,
) -> dict[str, np.ndarray]:
    """Return the keyword arguments with which a `Network` standardizes regression targets."""
    cell_weights = compute_cell_weights(targets, weights)
    offsets = []
    scales = []
    for target_index, column in enumerate(targets.T):
        observed_mask = ~np.isnan(column)
        values = column[observed_mask]
        if len(values) and values.min() < values.max():
            row_weights = None
            if cell_weights is not None:
                row_weights = cell_weights[observed_mask, target_index]
            offset, scale = _compute_mean_and_std(values, row_weights)
        elif allow_constant:
            offset = values[0]
            scale = 1.0
        else:
            subject = _describe_target(target_index, targets.shape[1], target_names)
            problem = "constant" if len(values) else "missing (NaN) in every row"
            raise ValueError(f"{subject} is {problem}, so there is nothing to learn.")
        offsets.append(offset)
        scales.append(scale)
    output_offset, output_scale = np.array([offsets, scales])
    return {"output_offset": output_offset, "output_scale": output_scale}


def fit_log_link_scaling(
    targets: np.ndarray, weights: np.ndarray | None, target_names: Sequence[str] | None
) -> dict[str, np.ndarray]:
    """Return the arguments with which a `Network`'s output of 0 predicts the mean target."""
    means = fit_target_scaling(targets, weights, target_names)["output_offset"]
    return {"output_offset": np.log(means), "output_scale": np.ones_like(means)}


def _describe_target(
    target_index: int, target_count: int, target_names: Sequence[str] | None
) -> str:
    """Return the phrase that identifies a target at the start of an error message."""
    if target_names:
        return f"The target {target_names[target_index]!r}"
    if target_count > 1:
        return f"The target {target_index}"
    return "The target"


def _compute_mean_and_std(values: np.ndarray, weights: np.ndarray | None) -> tuple[float, float]:
    """Compute the weighted mean and standard deviation of `values`, which must not be constant."""
    mean = np.average(values, weights=weights)
    # Dividing by the range keeps the squares from overflowing or underflowing.
    value_range = values.max() - values.min()
    squared_deviations = values - mean
    squared_deviations /= value_range
    squared_deviations *= squared_deviations
    return mean, value_range * np.sqrt(np.average(squared_deviations, weights=weights))
