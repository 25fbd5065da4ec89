import numpy as np
import pytest
import torch
from twins import (
    HIDDEN_ACTIVATIONS,
    TOLERANCE,
    assert_close,
    compute_reference_jacobian,
    compute_reference_values,
    make_random_case,
    make_random_network,
    to_tensor,
    to_torch_function,
)

import mlprune
from mlprune import _kernels
from mlprune.analysis import compute_jacobian_gram, compute_node_covariance

parametrize_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def compute_measures(jacobian):
    """Return the sensitivity measures of per-row Jacobians, by name."""
    return {
        "msa": np.sqrt((jacobian**2).mean(0)),
        "mean_abs": np.abs(jacobian).mean(0),
        "max_abs": np.abs(jacobian).max(0),
        "mean": jacobian.mean(0),
        "std": jacobian.std(0),
    }


def assert_measures_match(result, jacobian, tolerance):
    atol = tolerance * np.abs(jacobian).max()
    for name, expected in compute_measures(jacobian).items():
        np.testing.assert_allclose(getattr(result, name), expected, rtol=0, atol=atol)


@parametrize_dtype
@pytest.mark.parametrize("seed", range(40))
def test_random_networks_match_autograd(seed, dtype):
    network, X = make_random_case(seed, dtype)
    tolerance = TOLERANCE[dtype]
    assert network.predict(X).dtype == network.jacobian(X).dtype == dtype
    assert_close(network.predict(X), compute_reference_values(network, X), tolerance)
    assert_close(network.jacobian(X), compute_reference_jacobian(network, X), tolerance)
    for layer in range(len(network.weights)):
        result = mlprune.sensitivity(network, X, output="response", layer=layer)
        assert_measures_match(result, compute_reference_jacobian(network, X, layer), tolerance)


@parametrize_dtype
@pytest.mark.parametrize("sizes", [(700, 300, 7), (3, 290, 270, 9), (600, 2)])
def test_wide_networks_match_autograd(sizes, dtype):
    network = make_random_network(sizes, "tanh", dtype=dtype)
    X = np.random.default_rng(0).normal(size=(150, sizes[0])).astype(dtype)
    assert_close(network.predict(X), compute_reference_values(network, X), TOLERANCE[dtype])
    result = mlprune.sensitivity(network, X)
    for name, expected in compute_measures(compute_reference_jacobian(network, X)).items():
        if len(sizes) > 2 or name != "std":
            assert_close(getattr(result, name), expected, TOLERANCE[dtype])


@parametrize_dtype
@pytest.mark.parametrize("seed", range(24))
def test_relu_lookup_tables_match_autograd(seed, dtype):
    rng = np.random.default_rng(seed)
    layer_count = rng.integers(2, 5)
    sizes = [*rng.integers(1, 150, layer_count), rng.integers(1, 5)]
    network = make_random_network(sizes, "relu", dtype=dtype, seed=seed)
    row_count = rng.choice([1, 7, 64, 131])
    X = rng.normal(size=(row_count, sizes[0])).astype(dtype)
    for layer in range(len(sizes) - 2):
        result = mlprune.sensitivity(network, X, layer=layer)
        assert_measures_match(
            result, compute_reference_jacobian(network, X, layer), TOLERANCE[dtype]
        )


@parametrize_dtype
@pytest.mark.parametrize("row_count", [1, 63, 300, 512, 513, 5003, 70_001])
def test_active_pairs_are_counted_exactly(row_count, dtype):
    rng = np.random.default_rng(row_count)
    # With integer products and biases of 0.5, no pre-activation is within rounding error of zero.
    X = rng.integers(-4, 5, (row_count, 6))
    hidden_weights = rng.integers(-3, 4, (6, 37))
    weights = [hidden_weights, np.ones((37, 2))]
    biases = [np.full(37, 0.5), np.zeros(2)]
    network = mlprune.Network(weights, biases, ["relu", "identity"]).astype(dtype)
    is_active = (X @ hidden_weights >= 0).astype(float)
    _, counts = network.run_kernel(_kernels.count_active_pairs, X.astype(dtype), None)
    np.testing.assert_array_equal(counts, is_active.T @ is_active)


@parametrize_dtype
@pytest.mark.parametrize("activation", HIDDEN_ACTIVATIONS, ids=str)
def test_activations_are_accurate_over_a_wide_range(activation, dtype):
    network = mlprune.Network([np.ones((1, 1), dtype)], [np.zeros(1, dtype)], [activation])
    magnitudes = np.concatenate([np.geomspace(1e-6, 1e6, 500), np.linspace(0.01, 30, 1500)])
    X = np.concatenate([-magnitudes, magnitudes]).astype(dtype)[:, None]
    tolerance = 20 * np.finfo(dtype).eps
    np.testing.assert_allclose(
        network.predict(X), compute_reference_values(network, X), rtol=tolerance, atol=tolerance
    )
    np.testing.assert_allclose(
        network.jacobian(X),
        compute_reference_jacobian(network, X),
        rtol=tolerance,
        atol=5 * tolerance,
    )


@parametrize_dtype
@pytest.mark.parametrize("seed", range(15))
def test_node_covariance_and_jacobian_gram_match_autograd(seed, dtype):
    network, X = make_random_case(seed, dtype)
    network = network.replace(input_scale=None, output_scale=None)
    for layer in range(len(network.weights)):
        nodes = compute_reference_values(network, X, layer)
        centered = nodes - nodes.mean(0)
        mean, covariance = compute_node_covariance(network, X, layer, None)
        assert_close(mean, nodes.mean(0), TOLERANCE[dtype])
        assert_close(covariance, centered.T @ centered / len(X), TOLERANCE[dtype])

        jacobian = compute_reference_jacobian(network, X, layer)
        expected = np.einsum("nki,nkj->ij", jacobian, jacobian) / len(X)
        assert_close(compute_jacobian_gram(network, X, layer, None), expected, TOLERANCE[dtype])


@parametrize_dtype
@pytest.mark.parametrize("seed", range(26))
def test_second_derivatives_match_autograd(seed, dtype):
    network, X = make_random_case(seed, dtype, width_limit=9)
    if network.activations[-1] == "softmax":
        network = network.replace(activations=[*network.activations[:-1], "gelu"])
    compute_hessian = torch.func.jacrev(torch.func.jacrev(to_torch_function(network)))
    hessians = torch.func.vmap(compute_hessian)(to_tensor(X)).numpy()
    result = mlprune.interactions(network, X, step=None, task="regression")
    assert_close(result.mean, hessians.mean(0), 10 * TOLERANCE[dtype])
    assert_close(result.rms, np.sqrt((hessians**2).mean(0)), TOLERANCE[dtype])


@pytest.mark.parametrize("output", ["identity", "softmax"])
def test_interactions_with_a_step_are_central_differences_of_the_jacobian(output):
    network = make_random_network((4, 9, 3), "relu", output, scaled=True)
    X = np.random.default_rng(1).normal(size=(90, 4))
    steps = np.array([0.2, 0.3, 0.4, 0.5])
    hessian_rows = []
    for step, offset in zip(steps, np.diag(steps), strict=True):
        difference = compute_reference_jacobian(network, X + offset) - compute_reference_jacobian(
            network, X - offset
        )
        hessian_rows.append(difference / (2 * step))
    mean = np.stack(hessian_rows, axis=2).mean(0)
    result = mlprune.interactions(network, X, step=steps, task="regression")
    assert_close(result.mean, (mean + mean.swapaxes(1, 2)) / 2)


@parametrize_dtype
@pytest.mark.parametrize("sizes", [(5, 12, 2), (2, 12, 7)])
def test_alpha_curves_are_power_means(sizes, dtype):
    network = make_random_network(sizes, dtype=dtype, scaled=True)
    X = np.random.default_rng(2).normal(size=(301, sizes[0])).astype(dtype)
    magnitudes = np.abs(compute_reference_jacobian(network, X))
    alphas = (1, 2, 3.5, 7, 64)
    power_means = [(magnitudes**alpha).mean(0) ** (1 / alpha) for alpha in alphas]
    expected = np.dstack([*power_means, magnitudes.max(0)])
    for rows in X, [X[:100], X[100:]]:
        result = mlprune.alpha_curves(network, rows, alphas=alphas)
        assert_close(result.values, expected, TOLERANCE[dtype])


@parametrize_dtype
def test_predictions_are_independent_of_memory_layout(dtype):
    network = make_random_network((37, 20, 3), dtype=dtype, scaled=True)
    X = np.random.default_rng(3).normal(size=(500, 37)).astype(dtype)
    strided = np.zeros((1000, 74), dtype)[::2, ::2]
    strided[:] = X
    negative_strides = X[::-1, ::-1].copy()[::-1, ::-1]
    negative_row_stride = X[::-1].copy()[::-1]
    padded = np.hstack([X, X])[:, :37]
    for view in np.asfortranarray(X), strided, negative_strides, padded, negative_row_stride:
        view.flags.writeable = False
        np.testing.assert_array_equal(network.predict(view), network.predict(X))


@parametrize_dtype
@pytest.mark.parametrize("seed", range(20))
def test_predictions_are_independent_of_batch_size(seed, dtype):
    network, _ = make_random_case(seed, dtype, width_limit=200)
    X = np.random.default_rng(4).normal(size=(100, network.n_inputs)).astype(dtype)
    for count in range(1, 20):
        np.testing.assert_array_equal(network.predict(X[:count]), network.predict(X)[:count])


@parametrize_dtype
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("sizes", [(420, 12, 3), (150, 8, 2), (90, 24, 70, 1)])
def test_row_major_layers_match_the_reference_and_detect_infinity(sizes, scaled, dtype, rng):
    network = make_random_network(sizes, dtype=dtype, scaled=scaled)
    X = rng.normal(size=(331, sizes[0])).astype(dtype)
    assert_close(network.predict(X), compute_reference_values(network, X), TOLERANCE[dtype])
    np.testing.assert_array_equal(network.predict(X), network.predict(np.asfortranarray(X)))
    X[200, -1] = np.inf
    with pytest.raises(ValueError, match="200"):
        network.predict(X)


@parametrize_dtype
def test_results_are_independent_of_thread_count(dtype):
    network = make_random_network((13, 50, 21, 3), dtype=dtype)
    X = np.random.default_rng(5).normal(size=(40_001, 13)).astype(dtype)

    def compute_results(n_jobs):
        sensitivity = mlprune.sensitivity(network, X, n_jobs=n_jobs)
        ranks = mlprune.hidden_rank(network, X, n_jobs=n_jobs)
        return [
            *(getattr(sensitivity, name) for name in sensitivity.measures),
            *(layer.singular_values for layer in ranks),
            network.predict(X, n_jobs=n_jobs),
            compute_jacobian_gram(network, X, 0, n_jobs),
        ]

    for n_jobs in 2, 3, 7:
        for actual, expected in zip(compute_results(n_jobs), compute_results(1), strict=True):
            np.testing.assert_array_equal(actual, expected)


def test_mixed_dtypes_are_computed_in_float64():
    network = make_random_network((6, 9, 2), dtype=np.float32)
    X = np.random.default_rng(6).normal(size=(70, 6))
    assert_close(network.predict(X), compute_reference_values(network, X))
    X = X.astype(np.float32)
    assert_close(network.astype(np.float64).predict(X), compute_reference_values(network, X))


@parametrize_dtype
@pytest.mark.parametrize(("value", "description"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_error_reports_the_position_of_a_non_finite_value(value, description, dtype):
    network = make_random_network((21, 4, 1), "relu", dtype=dtype)
    X = np.zeros((5001, 21), dtype)
    X[5000, 19] = value
    for function in mlprune.sensitivity, mlprune.hidden_rank, mlprune.Network.predict:
        with pytest.raises(ValueError, match=f"{description} at row index 5000, column 19"):
            function(network, X)
        with pytest.raises(ValueError, match=f"{description} at row index 1, column 19"):
            function(network, X[-2:])


def test_flush_to_zero_mode_is_restored_for_the_caller():
    mlprune.sensitivity(make_random_network((3, 4, 1)), np.ones((100_000, 3)))
    assert np.float32(1e-38) * np.float32(0.01) > 0
