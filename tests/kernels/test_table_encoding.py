"""Test the kernels that read and encode the columns of a table."""

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from twins import add_random_knots, make_random_network

from mlprune import _kernels

MISSING_CODE = -9
# The fill value, the period, the clipping bounds, the reported range, and the missing-value code.
NUMERIC_RULES = np.array(
    [
        [0.5, 0, -1, 2, -5, 5, MISSING_CODE],
        [0.5, 0, -1, 2, -5, 5, MISSING_CODE],
        [1.5, 3, 0, 2.5, -99, 99, np.nan],
    ]
)
COLUMN_MAP = np.array([[0, 0], [0, 1], [1, 4]])
# Two known levels, an unknown level and a missing cell.
LEVEL_ENTRIES = [[(2, 1.0)], [(2, -1.0), (3, 0.25)], [], [(3, 7.0)]]
LEVEL_INPUTS = np.array([[1, 0], [-1, 0.25], [0, 0], [0, 7]])


@pytest.mark.parametrize("row_count", [0, 1, 63, 65, 30_000])
@pytest.mark.parametrize("column_dtype", ["f4", "f8", ">f8", "i8", "i2"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_encoder_matches_numpy(row_count, column_dtype, dtype, rng):
    first, second = rng.integers(-9, 8, (row_count, 2)).astype(column_dtype).T
    levels = rng.integers(0, 4, row_count)
    rules = _kernels.EncodingRules(5, COLUMN_MAP, NUMERIC_RULES, [LEVEL_ENTRIES])
    clipped = np.where(first == MISSING_CODE, 0.5, first.clip(-1, 2))
    periodic = (second % 3).clip(0, 2.5)
    expected = np.column_stack([clipped, clipped, LEVEL_INPUTS[levels], periodic]).astype(dtype)
    expected_flags = {0: (abs(first) > 5) & (first != MISSING_CODE), 2: levels == 2}

    def create_encoder():
        return _kernels.TableEncoder(rules, [first, second], [levels], row_count, dtype)

    encoder = create_encoder()
    assert_array_equal(encoder.encode(2), expected, strict=True)
    flags = encoder.get_flags()
    assert list(flags) == [position for position, mask in expected_flags.items() if mask.any()]
    for position, column_flags in flags.items():
        assert_array_equal(column_flags, expected_flags[position])

    network = add_random_knots(make_random_network((5, 7, 2), dtype=dtype, scaled=True), rng)
    outputs = network.run_kernel(_kernels.predict_table, create_encoder(), 2)
    assert_array_equal(outputs, network.predict(expected), strict=True)


def test_missing_cell_without_a_fill_value_is_flagged_and_not_predicted():
    rule = np.array([[np.nan, 0, -np.inf, np.inf, -9, 9]])
    rules = _kernels.EncodingRules(1, np.array([[0, 0]]), rule, [])
    encoder = _kernels.TableEncoder(rules, [np.array([1, np.nan, 2])], [], 3, np.float64)
    network = make_random_network((1, 1))
    assert network.run_kernel(_kernels.predict_table, encoder, 1) is None
    assert encoder.get_flags()[0].tolist() == [0, _kernels.CellFlag.UNFILLED, 0]
    assert encoder.observed_mask.tolist() == [True, False, True]


@pytest.mark.parametrize("distinct_count", [3, 40_000])
@pytest.mark.parametrize("library", ["arrow", "polars"])
def test_strings_are_factorized_across_sliced_chunks(distinct_count, library, rng):
    prefixes = ["", "é", "seven__", "a prefix of over twelve bytes"]
    distinct_cells = [None, ""] + [
        f"{prefixes[index % 4]}{index}" for index in range(distinct_count)
    ]
    cells = rng.choice(np.array(distinct_cells, object), 50_000).tolist()
    if library == "arrow":
        array = pa.array(cells, pa.large_string())
        column = pa.chunked_array([array[3:20], array[20:20], array[20:]])
    else:
        series = pl.Series(cells)
        column = pl.concat([series[3:20], series[20:]], rechunk=False)
    codes, strings = _kernels.factorize_arrow_strings(column, len(cells) - 3)
    assert np.array([*strings, None], object)[codes].tolist() == cells[3:]
    assert len(strings) < 3 * distinct_count + 9


def test_other_arrow_types_are_not_factorized():
    assert _kernels.factorize_arrow_strings(pa.chunked_array([[1, 2]]), 2) is None
