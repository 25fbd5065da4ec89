"""Feature expansion: calendar features, trends and target encoding."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mlprune._utils import Diagnostic, create_diagnostic
from mlprune.data import Table, take_rows
from mlprune.encoding import (
    ScaledFeature,
    fit_calendar_features,
    fit_target_encoding,
)
from mlprune.model import Model
from mlprune.preparation._dataset import PreparedDataset
from mlprune.preparation._dependence import find_date_columns
from mlprune.preparation._splitter import Split
from mlprune.preparation._trend import TrendAnalysis


def expand_features(
    dataset: PreparedDataset,
    row_indices: np.ndarray,
    cross_fitting_splits: Sequence[Split],
    datetime_columns: Sequence[int] = (),
) -> PreparedDataset:
    """Return `dataset` restricted to `row_indices`, with additional features fitted on those rows.

    Each of `datetime_columns` gets calendar features, and its trend if that predicts later rows.
    High-cardinality columns get target encoding, which is cross-fitted on the selected rows with
    the result of `Splitter.split_for_cross_fitting`.
    """
    table = dataset.raw_data.table
    arrays = dataset.arrays
    if len(row_indices) != len(arrays):
        table = Table(take_rows(table.data, row_indices))
        arrays = arrays.take_rows(row_indices)

    calendar_features: list[ScaledFeature] = []
    for column_index in datetime_columns:
        values = _extract_observed_values(table, column_index)
        calendar_features += fit_calendar_features(column_index, values)

    trend_features, trend_reasons = _fit_trends(
        replace(dataset, arrays=arrays), table, row_indices, datetime_columns, calendar_features
    )

    new_features = trend_features + calendar_features
    expanded_columns = {scaled.feature.column_index for scaled in new_features}
    skipped_columns = {
        column_index: reason
        for column_index, reason in dataset.skipped_columns.items()
        if column_index not in expanded_columns
    }
    dataset = replace(dataset, arrays=arrays, skipped_columns=skipped_columns | trend_reasons)
    dataset = _insert_features(dataset, new_features, row_indices)
    return _add_target_encoding(dataset, table, row_indices, cross_fitting_splits)


def _fit_trends(
    dataset: PreparedDataset,
    table: Table,
    row_indices: np.ndarray,
    datetime_columns: Sequence[int],
    calendar_features: list[ScaledFeature],
) -> tuple[list[ScaledFeature], dict[int, Diagnostic]]:
    """Return the features of the trends that predict later rows, and the reasons for the others."""
    # A date in `always_keep` is not skipped, and so is already an input.
    skipped_dates = [index for index in datetime_columns if index in dataset.skipped_columns]
    if not skipped_dates:
        return [], {}
    arrays = _insert_features(dataset, calendar_features, row_indices).arrays
    features = []
    reasons = {}
    for column_index in sorted(set(skipped_dates).intersection(find_date_columns(table))):
        timestamps = table.to_numeric([column_index])[:, 0].astype(np.float64)
        analysis = TrendAnalysis(column_index, timestamps, arrays)
        feature = analysis.fit_feature()
        if feature is not None:
            features.append(feature)
        elif explained_fraction := analysis.compute_explained_fraction():
            reasons[column_index] = create_diagnostic(
                "unstable_trend", r_squared=explained_fraction
            )
    return features, reasons


def _extract_observed_values(table: Table, column_index: int) -> np.ndarray:
    """Return the non-missing values of a column, as float64."""
    values = table.to_numeric([column_index])[:, 0].astype(np.float64)
    return values[~np.isnan(values)]


def _insert_features(
    dataset: PreparedDataset, new_features: list[ScaledFeature], row_indices: np.ndarray
) -> PreparedDataset:
    """Insert each of `new_features` after the other inputs of its column, and encode the rows."""
    if not new_features:
        return dataset
    model = dataset.model
    old_offsets, old_scales = model.network.get_scaling("input")
    old_features = map(ScaledFeature, model.encoding.inputs, old_offsets, old_scales, strict=True)
    scaled_features = [*old_features, *new_features]
    order = np.argsort([scaled.feature.column_index for scaled in scaled_features], kind="stable")
    features, offsets, scales = zip(*(scaled_features[index] for index in order), strict=True)

    encoding = replace(model.encoding, inputs=features, background=None)
    network = model.network.replace(
        weights=[np.zeros((len(features), model.network.n_outputs))],
        input_offset=offsets,
        input_scale=scales,
        input_names=encoding.input_names,
        **encoding.clip_bounds,
    )
    constant_mask = np.append(dataset.constant_mask, np.zeros(len(new_features), bool))
    dataset = replace(
        dataset,
        model=Model(encoding=encoding, network=network, targets=model.targets),
        constant_mask=constant_mask[order],
    )
    inputs = dataset.compute_scaled_inputs(row_indices)
    return replace(dataset, arrays=replace(dataset.arrays, inputs=inputs))


def _add_target_encoding(
    dataset: PreparedDataset, table: Table, row_indices: np.ndarray, splits: Sequence[Split]
) -> PreparedDataset:
    """Add target-encoded features for the high-cardinality columns of `table`."""
    encoding = dataset.model.encoding
    arrays = dataset.arrays
    levels_by_column = {}
    for column_index in encoding.high_cardinality_columns:
        lookup = encoding.level_lookups[column_index]
        level_indices = lookup.compute_level_indices(table, column_index)
        levels_by_column[column_index] = (encoding.levels[column_index], level_indices)
    if not levels_by_column:
        return dataset

    other_inputs = arrays.inputs[:, ~np.isin(encoding.input_columns, list(levels_by_column))]
    row_weights = np.ones(len(arrays)) if arrays.weights is None else arrays.weights.mean(axis=1)
    fitted_features = fit_target_encoding(
        levels_by_column, other_inputs, arrays.targets.astype(np.float64), row_weights, splits
    )
    dataset = _insert_features(dataset, [scaled for scaled, _ in fitted_features], row_indices)

    # The training rows get out-of-fold values, which prevents target leakage.
    index_by_id = {id(feature): i for i, feature in enumerate(dataset.model.encoding.inputs)}
    for scaled, out_of_fold_values in fitted_features:
        input_index = index_by_id[id(scaled.feature)]
        dataset.arrays.inputs[:, input_index] = out_of_fold_values / scaled.scale
    return dataset
