"""Imputation, winsorization and one-hot encoding of columns."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from mlprune.data import Table, TableSchema
from mlprune.encoding import MissingIndicator, fit_encoding
from mlprune.encoding._outliers import compute_winsorization_bounds
from mlprune.preparation import RawData


def fit_test_encoding(X, thread_count=2):
    """Fit an encoding to `X`, with a constant target."""
    raw_data = RawData.read(X, None, None, 0)
    targets = np.zeros((len(X), 1))
    encoding, _, _ = fit_encoding(raw_data.table, raw_data.weights, targets, thread_count)
    return encoding


def collect_attribute(encoding, attribute_name):
    return np.array([getattr(feature, attribute_name) for feature in encoding.inputs])


def make_dirty_matrix(rng, row_count, dtype):
    """Make seven columns with missing cells. Column 2 is constant; 1 and 6 have outliers."""
    X = rng.normal(size=(row_count, 7))
    X[:, 2] = 5
    missing_fractions = [0.2, 0, 0, 0.001, 0.5, 0, 0.1]
    outlier_fractions = [0, 0.005, 0, 0, 0, 0, 0.005]
    X[rng.random(X.shape) < missing_fractions] = np.nan
    X[rng.random(X.shape) < outlier_fractions] = 1e6
    return X.astype(dtype)


def make_object_array(columns):
    return pd.DataFrame(columns).to_numpy()


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("row_count", [1, 511, 20_001])
def test_imputation_and_clipping_match_numpy_reference(row_count, dtype, order, rng):
    missing_code = -9.9
    exempt_column = 5
    marker = {"value": missing_code, "except": [f"x{exempt_column}"]}
    encoding = fit_test_encoding(make_dirty_matrix(rng, 2000, dtype))
    encoding = replace(encoding, schema=TableSchema(missing_markers=(marker,)))
    fill = collect_attribute(encoding, "fill")
    low = collect_attribute(encoding, "low")
    high = collect_attribute(encoding, "high")
    is_indicator = np.array([isinstance(feature, MissingIndicator) for feature in encoding.inputs])
    assert is_indicator.sum() == 3
    assert np.isfinite(high[~is_indicator]).sum() == 2

    X = np.array(3 * make_dirty_matrix(rng, row_count, dtype), order=order)
    X[rng.random(X.shape) < 0.05] = missing_code
    X[7::50] = np.nan
    encoded = encoding.encode(Table(X), 2)

    is_missing_code = (dtype(missing_code) == X) & (np.arange(7) != exempt_column)
    is_missing_cell = np.isnan(X) | is_missing_code
    raw_inputs = X[:, encoding.input_columns]
    is_missing_input = is_missing_cell[:, encoding.input_columns]
    clipped_inputs = np.where(is_missing_input, fill, raw_inputs).clip(low, high)
    expected_inputs = np.where(is_indicator, is_missing_input, clipped_inputs).astype(dtype)
    assert_array_equal(encoded.inputs, expected_inputs)

    expected_all_missing = is_missing_cell.all(axis=1)
    if expected_all_missing.any():
        assert_array_equal(encoded.all_missing_mask, expected_all_missing)
    else:
        assert encoded.all_missing_mask is None

    training_min = collect_attribute(encoding, "training_min")
    training_max = collect_attribute(encoding, "training_max")
    margin = training_max - training_min
    is_out_of_range = (raw_inputs < training_min - margin) | (raw_inputs > training_max + margin)
    is_out_of_range &= ~is_missing_input & (margin > 0) & ~is_indicator
    expected_rows = {
        f"x{column_index}": np.flatnonzero(row_mask).tolist()
        for column_index, row_mask in zip(encoding.input_columns, is_out_of_range.T, strict=True)
        if row_mask.any()
    }
    actual_rows = {name: rows.tolist() for name, rows in encoded.out_of_range_rows.items()}
    assert actual_rows == expected_rows


@pytest.mark.parametrize("sentinel_fraction", [0.002, 0.03, 0.2])
def test_frequent_sentinel_value_is_winsorized(sentinel_fraction, rng):
    is_sentinel = rng.random((3000, 1)) < sentinel_fraction
    X = np.where(is_sentinel, -999, rng.normal(size=(3000, 1)))
    (feature,) = fit_test_encoding(X).inputs
    assert -8 < feature.low < -4


@pytest.mark.parametrize("column_index", [1, 2])
def test_infinity_is_reported_in_clipped_and_constant_columns(column_index, rng):
    X = make_dirty_matrix(rng, 2000, float)
    encoding = fit_test_encoding(X)
    X[1500, column_index] = -np.inf
    message = f"infinity at row index 1500, column {column_index}"
    with pytest.raises(ValueError, match=message):
        fit_test_encoding(X)
    with pytest.raises(ValueError, match=message):
        encoding.encode(Table(X), 2)


def test_fitted_encoding_is_independent_of_thread_count(rng):
    X = make_dirty_matrix(rng, 25_000, np.float32)
    assert fit_test_encoding(X, thread_count=1) == fit_test_encoding(X, thread_count=3)


@pytest.mark.parametrize("make_table", [pd.DataFrame, pl.DataFrame, make_object_array])
@pytest.mark.parametrize(
    ("missing_count", "expected_names", "expected_inputs"),
    [
        (0, ["k=a", "k=b"], [[0, 1], [0.6, 0.4], [0.6, 0.4], [1, 0]]),
        (20, ["k=a", "k=b", "k is missing"], [[0, 1, 0], [0.6, 0.2, 0], [0, 0, 1], [1, 0, 0]]),
    ],
)
def test_one_hot_encoding_of_known_unknown_and_missing_levels(
    make_table, missing_count, expected_names, expected_inputs
):
    training_values = ["a"] * 60 + ["b"] * (40 - missing_count) + [None] * missing_count
    encoding = fit_test_encoding(make_table({"kind": training_values}))
    assert [feature.format_name("k") for feature in encoding.inputs] == expected_names

    encoded = encoding.encode(Table(make_table({"kind": ["b", "new", None, "a"]})), 1)
    assert_allclose(encoded.inputs, expected_inputs)
    assert encoded.all_missing_mask.tolist() == [False, False, True, False]


@pytest.mark.parametrize("make_table", [pd.DataFrame, pl.DataFrame])
def test_mixed_numeric_dtypes_convert_without_precision_loss(make_table):
    columns = {"a": np.float32([0.1, 2]), "b": np.int32([2**24 + 1, 3]), "c": np.uint8([255, 0])}
    expected = np.column_stack([values.astype(float) for values in columns.values()])
    column_indices = [2, 0, 1]
    matrix = Table(make_table(columns)).to_numeric(column_indices)
    assert_array_equal(matrix, expected[:, column_indices])


@pytest.mark.parametrize(
    ("target_function", "is_winsorized"), [(np.sqrt, False), (np.abs, False), (np.cos, True)]
)
def test_long_tail_is_winsorized_unless_it_predicts_the_target(target_function, is_winsorized, rng):
    x = rng.lognormal(0, 2, size=3000)
    y = target_function(x) + 0.3 * rng.normal(size=3000)
    _, high = compute_winsorization_bounds(x, y[:, None] - y.mean())
    assert np.isfinite(high) == is_winsorized


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("target_function", [np.abs, lambda x: np.maximum(np.abs(x) - 20, 0)])
@pytest.mark.parametrize("outlier_count", [6, 30])
def test_tails_that_the_target_follows_are_not_winsorized(outlier_count, target_function, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=2000)
    x[:outlier_count] = np.linspace(-70, 70, outlier_count)
    y = target_function(x) + 0.1 * rng.normal(size=2000)
    assert compute_winsorization_bounds(x, y[:, None]) == (-np.inf, np.inf)


def test_sentinel_is_winsorized_while_the_opposite_tail_is_kept(rng):
    x = rng.lognormal(0, 1.5, size=3000)
    y = x + rng.normal(size=3000)
    x[::100] = -9999
    low, high = compute_winsorization_bounds(x, y[:, None])
    assert -50 < low < 0
    assert high == np.inf
