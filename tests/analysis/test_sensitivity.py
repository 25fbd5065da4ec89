"""Tests of derivative summaries of bare networks: values, merging, precision and validation."""

import pickle

import numpy as np
import pandas as pd
import pytest
from twins import (
    TOLERANCE,
    assert_close,
    compute_reference_jacobian,
    compute_reference_values,
    make_random_case,
    make_random_network,
)

import mlprune
from mlprune.analysis._derivative_gram import compute_msa_from_gram


def compute_reference_msa(network, X):
    return np.sqrt((compute_reference_jacobian(network, X) ** 2).mean(axis=0))


@pytest.mark.parametrize("seed", range(12))
def test_random_chunks_merge_to_full_result(seed):
    network, _ = make_random_case(seed)
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(400, network.n_inputs))
    chunks = np.split(X, np.unique(rng.integers(1, 400, 4)))
    expected = mlprune.sensitivity(network, X)
    merged = mlprune.sensitivity(network, chunks[0])
    for chunk in chunks[1:]:
        serialized = pickle.dumps(mlprune.sensitivity(network, chunk))
        merged = merged.merge(pickle.loads(serialized))
    for result in (merged, mlprune.sensitivity(network, iter(chunks))):
        assert result.n_rows == 400
        for measure in expected.measures:
            assert_close(getattr(result, measure), getattr(expected, measure))
        for scale in ("std", "range"):
            assert_close(result.importance(scale=scale), expected.importance(scale=scale))


def test_merging_results_of_different_networks_raises(rng):
    X = rng.normal(size=(9, 3))
    first_result = mlprune.sensitivity(make_random_network((3, 4, 1), seed=0), X)
    second_result = mlprune.sensitivity(make_random_network((3, 4, 1), seed=1), X)
    with pytest.raises(ValueError, match="same network"):
        first_result.merge(second_result)


@pytest.mark.parametrize(("scale", "scale_function"), [("std", np.std), ("range", np.ptp)])
def test_importance_is_maximum_of_scaled_msa(scale, scale_function, rng):
    network = make_random_network((5, 7, 3), scaled=True)
    X = rng.normal(size=(200, 5)) * [1, 2, 3, 4, 0]
    input_scales = scale_function(X, axis=0)
    output_scales = scale_function(compute_reference_values(network, X), axis=0)
    scaled_msa = compute_reference_msa(network, X) * input_scales / output_scales[:, None]
    importance = mlprune.sensitivity(network, X).importance(scale=scale)
    assert_close(importance, scaled_msa.max(axis=0))
    assert importance[4] == 0


def test_classifier_derivatives_use_centered_logits_by_default(rng):
    network = make_random_network((4, 6, 3), output="softmax")
    X = rng.normal(size=(50, 4))
    logit_network = network.replace(activations=["tanh", "identity"])
    jacobian = compute_reference_jacobian(logit_network, X)
    expected = (jacobian - jacobian.mean(axis=1, keepdims=True)).mean(axis=0)
    for result in (
        mlprune.sensitivity(network, X),
        mlprune.sensitivity(logit_network, X, task="classification"),
    ):
        assert result.task == "classification"
        assert result.output == "logit"
        assert_close(result.mean, expected)
    result = mlprune.sensitivity(logit_network, X, task="classification", output="response")
    assert_close(result.mean, compute_reference_jacobian(network, X).mean(axis=0))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_gram_msa_matches_jacobian_msa(activation, dtype, rng):
    network = make_random_network((60, 30, 9), activation, dtype=dtype, scaled=True)
    X = rng.normal(size=(3000, 60)).astype(dtype)
    assert compute_msa_from_gram(network, X, n_jobs=None) is not None
    gram_result = mlprune.sensitivity(network, X, measures=("msa",))
    jacobian_result = mlprune.sensitivity(network, X)
    assert gram_result.measures == ("msa",)
    np.testing.assert_allclose(gram_result.msa, jacobian_result.msa, rtol=TOLERANCE[dtype])
    assert_close(gram_result.importance(), jacobian_result.importance(), TOLERANCE[dtype])


def test_msa_is_accurate_under_catastrophic_cancellation(rng):
    base_network = make_random_network((60, 15, 9), dtype=np.float32)
    hidden_weights, output_weights = base_network.weights
    hidden_biases, output_biases = base_network.biases
    # Each hidden unit gets a duplicate that cancels 99.9% of its contribution.
    network = base_network.replace(
        weights=[
            np.hstack([hidden_weights, hidden_weights]),
            np.vstack([output_weights, -0.999 * output_weights]),
        ],
        biases=[np.tile(hidden_biases, 2), output_biases],
    )
    X = rng.normal(size=(3000, 60)).astype(np.float32)
    result = mlprune.sensitivity(network, X, measures="msa")
    np.testing.assert_allclose(result.msa, compute_reference_msa(network, X), rtol=1e-3)


def test_msa_is_accurate_when_squared_weights_overflow(rng):
    hidden_weights = rng.normal(size=(40, 16))
    output_weights = rng.normal(size=(16, 12))
    network = mlprune.Network(
        [hidden_weights, output_weights], [np.zeros(16), np.zeros(12)], ["relu", "identity"]
    )
    rescaled_network = network.replace(weights=[hidden_weights * 1e160, output_weights / 1e160])
    X = rng.normal(size=(5000, 40))
    result = mlprune.sensitivity(rescaled_network, X, measures="msa")
    np.testing.assert_allclose(result.msa, mlprune.sensitivity(network, X).msa)


def test_large_offsets_keep_precision_in_float32(rng):
    network = make_random_network((2, 8, 1), dtype=np.float32).replace(
        input_offset=[1e9, 0], input_scale=[1e3, 1], output_offset=[1e9], output_scale=[1.0]
    )
    X = (rng.normal(size=(500, 2)) * [1e3, 1] + [1e9, 0]).astype(np.float32)
    assert_close(network.predict(X) - 1e9, compute_reference_values(network, X) - 1e9, 1e-5)
    assert_close(mlprune.sensitivity(network, X).inputs.std, X.astype(float).std(axis=0), 1e-6)


def test_linear_network_has_exactly_constant_derivatives_in_float32(rng):
    network = make_random_network((5, 3), dtype=np.float32)
    result = mlprune.sensitivity(network, rng.normal(size=(100_000, 5)).astype(np.float32))
    np.testing.assert_array_equal(result.std, 0)
    np.testing.assert_array_equal(result.mean, network.weights[0].T)


def test_data_frame_column_names_are_used_and_escaped_in_html(rng):
    X = pd.DataFrame(rng.normal(size=(30, 2)), columns=["<b>", "plain"])
    result = mlprune.sensitivity(make_random_network((2, 3, 1)), X)
    assert set(result.to_frame()["input"]) == {"<b>", "plain"}
    assert "<b>" in repr(result)
    assert "&lt;b&gt;" in result._repr_html_()


def test_interactions_detect_product_term_in_relu_network(rng):
    X = rng.normal(size=(2000, 4))
    y = X[:, 1] * X[:, 3] + X[:, 0] ** 2
    estimator = mlprune.MLPRegressor(max_iter=30, random_state=0).fit(X, y)
    pairs = mlprune.interactions(estimator, X).to_frame()
    assert pairs["first"][0] == "x1"
    assert pairs["second"][0] == "x3"
    assert pairs["strength"][0] > 3 * pairs["strength"][1]


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (np.zeros((0, 3)), {}, "no rows"),
        (np.zeros((4, 2)), {}, "2 columns.*3 inputs"),
        (np.zeros(3), {}, "2D"),
        (np.zeros((4, 3)), {"measures": ["median"]}, "measures must be"),
        (np.zeros((4, 3)), {"layer": 2}, "layer must be"),
        (np.zeros((4, 3)), {"n_jobs": 0}, "n_jobs"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(X, options, message):
    with pytest.raises(ValueError, match=message):
        mlprune.sensitivity(make_random_network((3, 4, 1)), X, **options)
