"""Tests of response curves and interaction surfaces, on networks with known functions."""

import numpy as np
import pytest
from twins import make_random_network

import mlprune
from mlprune import Network


def make_correlated_features(rng, column_count=3):
    return rng.normal(size=(3000, 1)) + 0.3 * rng.normal(size=(3000, column_count))


def create_product_network(input_count, first_index, second_index):
    """Return a network that approximates `x[first_index] * x[second_index] + x[0]`.

    The product comes from the curvature of softplus at 0.
    """
    hidden_weights = np.zeros((input_count, 6))
    hidden_weights[first_index, :4] = 0.01 * np.array([1, -1, 1, -1])
    hidden_weights[second_index, :4] = 0.01 * np.array([1, -1, -1, 1])
    hidden_weights[0, 4:] = (1, -1)
    output_weights = [[1e4], [1e4], [-1e4], [-1e4], [1], [-1]]
    return Network([hidden_weights, output_weights], [np.zeros(6), [0.0]], ["softplus", "identity"])


def test_additive_effects_are_recovered_from_correlated_columns(rng):
    network = Network(
        [np.eye(3), [[2.0], [-1.0], [0.0]]], [np.zeros(3), [5.0]], ["tanh", "identity"]
    )
    X = make_correlated_features(rng)
    result = mlprune.response_curves(network, X)
    for curve, column, coefficient in zip(result, X.T, (2, -1, 0), strict=True):
        expected = coefficient * (np.tanh(curve.grid) - np.tanh(column).mean())
        assert np.allclose(curve.effects[0], expected, atol=0.01)
        assert curve.shares.sum() == pytest.approx(1)
    assert not result.surfaces
    assert [curve.name for curve in result.ranked] == ["x0", "x1", "x2"]


def test_effects_ignore_regions_without_data(rng):
    """Partial dependence would include the steep region where `x0 - x1` exceeds 3."""
    weights = [[[1.0, 1.0], [0.0, -1.0]], [[1.0], [50.0]]]
    network = Network(weights, [[10.0, -3.0], [0.0]], ["relu", "identity"])
    X = make_correlated_features(rng, column_count=2)
    curve = mlprune.response_curves(network, X, n_bins=100)["x0"]
    assert np.allclose(np.diff(curve.effects[0]), np.diff(curve.grid))


@pytest.mark.parametrize("input_count", [4, 30])
def test_strongest_surface_recovers_product_term(input_count, rng):
    X = rng.uniform(-1, 1, (3000, input_count))
    last_index = input_count - 1
    network = create_product_network(input_count, 2, last_index)
    surface = mlprune.response_curves(network, X).surfaces[0]
    assert surface.names == ("x2", f"x{last_index}")
    assert surface.counts.sum() == 3000
    assert np.allclose(surface.effects[0], np.outer(*surface.grids), atol=0.06)


def test_effects_of_categorical_incomplete_and_date_columns(sales_estimator, sales_features):
    result = mlprune.response_curves(sales_estimator, sales_features)
    colour_curve = result["colour"]
    assert list(colour_curve.grid) == ["blue", "green", "red"]
    assert np.allclose(colour_curve.effects[0], [-2, 0, 2], atol=0.25)

    price_curve = result["price"]
    assert np.allclose(price_curve.effects[0], 2 * abs(price_curve.grid - 2) - 2, atol=0.5)

    hour_curve = result["when: hour"]
    hour_effects = hour_curve.effects[0][np.isin(hour_curve.grid, [6, 18])]
    assert np.allclose(hour_effects, [-1.5, 1.5], atol=0.3)

    assert len(result.to_frame()) == sum(len(curve.grid) for curve in result)
    assert "colour" in repr(result)


def test_constant_column_has_zero_strength(rng):
    X = rng.normal(size=(50, 3)) * [1, 0, 1]
    assert mlprune.response_curves(make_random_network((3, 5, 2)), X)[1].strength == 0


def test_columns_selects_by_index_and_rejects_unknown_names(rng):
    network = make_random_network((3, 5, 2))
    X = rng.normal(size=(50, 3)) * [1, 0, 1]
    assert [curve.name for curve in mlprune.response_curves(network, X, columns=[2])] == ["x2"]
    with pytest.raises(ValueError, match=r"columns contains \['age'\]"):
        mlprune.response_curves(network, X, columns=["age"])
