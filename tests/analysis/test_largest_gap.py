"""Tests of the largest-gap selection rule."""

import numpy as np
import pytest

import mlprune


@pytest.mark.parametrize(
    ("importance", "drops_inputs", "expected_indices"),
    [
        ([0.01, 1.0, 0.9, 0.012], True, [1, 2]),
        ([1.0, 0.5, 0.25, 0.125], False, [0, 1, 2, 3]),
        ([1.0, 0.001], False, [0, 1]),
        ([1.0, 0.0, 0.001], True, [0, 2]),
        ([0.0, 1.0, 0.9, 0.8, 0.01], True, [1, 2, 3]),
        ([0.0, 0.0], False, [0, 1]),
        ([[1, 0.9, 0.01, 0.01], [0.01, 1, 0.9, 0.01]], True, [0, 1, 2]),
    ],
)
def test_inputs_above_largest_gap_are_kept(importance, drops_inputs, expected_indices):
    result = mlprune.largest_gap(importance)
    assert result.found == drops_inputs
    assert result.keep.tolist() == expected_indices


@pytest.mark.parametrize("importance", [[], [1, np.nan], [1, -1]])
def test_invalid_importance_raises(importance):
    with pytest.raises(ValueError, match="importance must"):
        mlprune.largest_gap(importance)
