"""Compare the piecewise-linear functions of a network's inputs with `numpy.interp`."""

import numpy as np
import pytest
from twins import (
    TOLERANCE,
    add_random_knots,
    assert_close,
    compute_reference_values,
    make_random_case,
    make_random_network,
)

from mlprune import Network


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(12))
def test_predictions_match_interpolated_inputs(seed, dtype, rng):
    plain_network, X = make_random_case(seed, dtype)
    network = add_random_knots(plain_network, rng)
    offset, scale = network.get_scaling("input")
    inputs = (X - offset) / scale
    for index, count in enumerate(network.knot_counts):
        if count:
            positions = network.knot_positions[index, :count]
            inputs[:, index] = np.interp(
                inputs[:, index], positions, network.knot_values[index, :count]
            )
    expected = compute_reference_values(plain_network, inputs * scale + offset)
    assert_close(network.predict(X), expected, TOLERANCE[dtype])
    assert_close(compute_reference_values(network, X), expected)


def test_a_row_gives_the_same_bits_alone_and_in_a_batch(rng):
    network = add_random_knots(make_random_network((30, 20, 2), dtype=np.float32), rng)
    X = rng.normal(size=(100, 30)).astype(np.float32)
    assert np.array_equal(network.predict(X), np.vstack([network.predict(row[None]) for row in X]))


@pytest.mark.parametrize("row_count", [1, 100])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_non_finite_input_is_rejected(value, row_count, rng):
    network = add_random_knots(make_random_network((30, 20, 2)), rng)
    X = rng.normal(size=(row_count, 30))
    X[0, 0] = value
    with pytest.raises(ValueError, match="row index 0"):
        network.predict(X)


@pytest.mark.parametrize(
    ("positions", "values"),
    [
        ([[0, 0]], [[1, 2]]),
        ([[0, np.nan]], [[1, np.nan]]),
        ([[0, np.nan, 1]], [[1, np.nan, 2]]),
        ([[0, 1]], [[1, np.inf]]),
        ([[0, 1]], None),
        ([0, 1], [0, 1]),
    ],
)
def test_invalid_knots_are_rejected(positions, values):
    with pytest.raises(ValueError, match="knot_positions"):
        Network([[[1.0]]], [[0.0]], ["identity"], knot_positions=positions, knot_values=values)


def test_each_knot_counts_as_two_parameters():
    knots = [[0, 1, 2], [np.nan] * 3]
    network = Network([[[1], [1]]], [[0]], ["identity"], knot_positions=knots, knot_values=knots)
    assert network.n_parameters == 3 + 6
    assert network.select_inputs(np.array([1])).knot_positions is None
