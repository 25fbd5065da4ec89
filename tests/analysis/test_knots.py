"""The analyses of networks whose inputs are repeated and have piecewise-linear functions."""

from dataclasses import replace

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from twins import (
    TOLERANCE,
    add_random_knots,
    assert_close,
    compute_reference_jacobian,
    compute_reference_values,
    make_random_network,
    to_tensor,
    to_torch_function,
)

import mlprune
from mlprune.analysis import compute_jacobian_gram, compute_node_covariance, compute_row_derivatives

# The column of each input of `make_repeated_network`.
INPUT_COLUMNS = np.array([0, 0, 0, 1, 2, 2])
COLUMN_MATRIX = np.eye(3)[INPUT_COLUMNS]


def make_repeated_network(rng, hidden="tanh", output="identity", dtype=np.float64):
    """Return a network whose named inputs are `INPUT_COLUMNS`, with scales of both signs."""
    network = make_random_network((6, 9, 5, 2), hidden, output, dtype, scaled=True)
    return add_random_knots(network, rng).replace(input_names=list("aaabcc"))


def make_linear_network(positions, values, **options):
    return mlprune.Network(
        [[[1.0]]],
        [[0.0]],
        ["identity"],
        knot_positions=[positions],
        knot_values=[values],
        **options,
    )


def assert_measures_match(result, derivatives, tolerance=1e-10):
    assert_close(result.msa, np.sqrt(np.mean(derivatives**2, axis=0)), tolerance)
    assert_close(result.mean_abs, np.abs(derivatives).mean(axis=0), tolerance)
    assert_close(result.max_abs, np.abs(derivatives).max(axis=0), tolerance)
    assert_close(result.mean, derivatives.mean(axis=0), tolerance)
    assert_close(result.std, derivatives.std(axis=0), tolerance)


@pytest.fixture
def X(rng):
    return rng.normal(size=(200, 3))


@pytest.fixture(scope="module")
def table_case():
    """A model with knots on every kind of input, and rows with outliers and missing cells."""
    rng = np.random.default_rng(1)
    X = pd.DataFrame(rng.normal(size=(300, 2)), columns=["tail", "gaps"])
    X["kind"] = rng.choice(list("abc"), 300)
    y = X["tail"] + X["gaps"]
    X.loc[:1, "tail"] = [1e4, -1e4]
    X.loc[::9, "gaps"] = np.nan
    source = mlprune.MLPRegressor((), max_iter=2, random_state=0).fit(X, y).model_
    assert source.encoding.clipped_features
    repeat_counts = [3 if feature.is_plain_numeric else 1 for feature in source.encoding.inputs]
    input_indices = np.repeat(np.arange(len(repeat_counts)), repeat_counts)
    layers = add_random_knots(make_random_network((len(input_indices), 7, 1)), rng)
    model = source.with_layers(layers, input_indices)
    assert model.network.knot_counts[-3:].any()
    return model, X


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("hidden", ["tanh", "relu"])
def test_derivatives_match_autograd(hidden, dtype, X, rng):
    network = make_repeated_network(rng, hidden, dtype=dtype)
    X = X.astype(dtype)
    inputs = X[:, INPUT_COLUMNS]
    tolerance = TOLERANCE[dtype]
    input_jacobian = compute_reference_jacobian(network, inputs)
    assert_close(network.jacobian(inputs), input_jacobian, tolerance)
    unnamed_result = mlprune.sensitivity(network.replace(input_names=None), inputs)
    assert_measures_match(unnamed_result, input_jacobian, tolerance)

    derivatives = input_jacobian @ COLUMN_MATRIX
    result = mlprune.sensitivity(network, X)
    assert result.input_names == ("a", "b", "c")
    assert_measures_match(result, derivatives, tolerance)
    assert_close(result.inputs.std, X.std(axis=0), tolerance)
    assert_close(result.inputs.min, X.min(axis=0), tolerance)
    assert_close(compute_row_derivatives(mlprune.as_model(network), X), derivatives, tolerance)
    cubic_means = np.mean(np.abs(derivatives) ** 3, axis=0) ** (1 / 3)
    assert_close(
        mlprune.alpha_curves(network, X, alphas=[3]).values[..., 0], cubic_means, tolerance
    )

    hidden_result = mlprune.sensitivity(network, X, layer=1)
    assert_measures_match(hidden_result, compute_reference_jacobian(network, inputs, 1), tolerance)


def test_msa_alone_includes_slopes_where_gram_would_be_faster(rng):
    network = add_random_knots(make_random_network((20, 30, 10), "relu"), rng)
    X = rng.normal(size=(5000, 20))
    # Small blocks find their segments by another method than large ones.
    jacobian = np.vstack([network.jacobian(block) for block in np.split(X, 5)])
    expected = np.sqrt(np.mean(jacobian**2, axis=0))
    assert_close(mlprune.sensitivity(network, X, measures="msa").msa, expected)


@pytest.mark.parametrize("scale", [0.7, -0.7])
def test_slopes_are_averaged_at_rounded_knots_except_at_clipping_bounds(scale):
    stride = 1 if scale > 0 else -1
    positions = ((np.array([1, 2, 3]) - 0.3) / scale).astype(np.float32)
    network = make_linear_network(
        positions[::stride], [0, 2, 8][::stride], input_offset=[0.3], input_scale=[scale]
    )
    X = np.arange(5.0)[:, None]
    assert_allclose(network.jacobian(X).ravel(), [0, 1, 4, 3, 0], rtol=1e-6)

    model = mlprune.as_model(network)
    feature = model.encoding.inputs[0].with_default_range(1, 3)
    model = replace(model, encoding=replace(model.encoding, inputs=(feature,)))
    assert_allclose(compute_row_derivatives(model, X[1:4]).ravel(), [2, 4, 6], rtol=1e-6)
    clipped_network = network.replace(input_low=[1], input_high=[2.5])
    assert_allclose(clipped_network.jacobian(X).ravel(), [0, 2, 4, 0, 0], rtol=1e-6)


@pytest.mark.filterwarnings("ignore::mlprune.ExtrapolationWarning")
def test_table_derivatives_match_finite_differences(table_case):
    model, X = table_case
    X = X.fillna(0.1)
    step = 1e-7
    differences = [
        model.predict(X.assign(**{name: X[name] + step}))
        - model.predict(X.assign(**{name: X[name] - step}))
        for name in ("tail", "gaps")
    ]
    expected = np.column_stack(differences) / (2 * step)
    assert_close(compute_row_derivatives(model, X)[:, 0, :2], expected, 1e-6)
    result = mlprune.sensitivity(model, X)
    assert_close(result.mean[0, :2], expected.mean(axis=0), 1e-6)
    assert_close(result.msa[0, :2], np.sqrt(np.mean(expected**2, axis=0)), 1e-6)
    assert_allclose(result.inputs.std[:2], model.encode(X)[:, [0, 3]].std(axis=0))


def test_level_swaps_pass_through_knots(table_case):
    model, X = table_case
    X = X.dropna()[2:60]
    # The first-order change is exact without hidden nonlinearities.
    model = replace(model, network=model.network.replace(activations=["identity"] * 2))
    predictions = model.predict(X)
    swap_effects = np.array(
        [model.predict(X.assign(kind=kind)) - predictions for kind in X["kind"]]
    )
    assert_allclose(mlprune.sensitivity(model, X).msa[0, 2], np.sqrt(np.mean(swap_effects**2)))
    rolled_predictions = model.predict(X.assign(kind=np.roll(X["kind"], 1)))
    assert_close(compute_row_derivatives(model, X)[:, 0, 2], rolled_predictions - predictions)


@pytest.mark.parametrize(
    "analysis", [mlprune.sensitivity, mlprune.alpha_curves, mlprune.interactions]
)
def test_streams_match_in_memory_rows(analysis, table_case, X, rng):
    model, table = table_case
    actual = analysis(model, [table[:100], table[100:]]).to_frame()
    pd.testing.assert_frame_equal(actual, analysis(model, table).to_frame())
    network = make_repeated_network(rng)
    actual = analysis(network, da.from_array(X, chunks=(70, 3))).to_frame()
    pd.testing.assert_frame_equal(actual, analysis(network, X).to_frame())


def test_results_of_different_knots_do_not_merge():
    first = mlprune.sensitivity(make_linear_network([0, 1], [0, 1]), [[0.5]])
    second = mlprune.sensitivity(make_linear_network([0, 1], [0, 2]), [[0.5]])
    with pytest.raises(ValueError, match="same network"):
        first.merge(second)


@pytest.mark.parametrize(("hidden", "output"), [("tanh", "identity"), ("relu", "tanh")])
def test_exact_interactions_match_autograd(hidden, output, X, rng):
    network = make_repeated_network(rng, hidden, output)
    function = to_torch_function(network)
    compute_hessian = torch.func.jacrev(torch.func.jacrev(lambda row: function(row[INPUT_COLUMNS])))
    hessians = torch.func.vmap(compute_hessian)(to_tensor(X)).numpy()
    result = mlprune.interactions(network, X, step=None)
    assert_close(result.mean, hessians.mean(axis=0), 1e-5)
    assert_close(result.rms, np.sqrt(np.mean(hessians**2, axis=0)), 1e-5)


def test_interactions_with_a_step_are_central_differences_by_column(X, rng):
    network = make_repeated_network(rng)
    steps = X.std(axis=0) / 2
    differences = [
        compute_reference_jacobian(network, (X + shift)[:, INPUT_COLUMNS])
        - compute_reference_jacobian(network, (X - shift)[:, INPUT_COLUMNS])
        for shift in np.diag(steps)
    ]
    hessians = np.stack(differences, axis=2) @ COLUMN_MATRIX / (2 * steps[:, None])
    squares = np.mean(hessians**2, axis=0)
    result = mlprune.interactions(network, X, step=steps)
    assert_close(result.step, steps)
    assert_close(result.inputs.std, X.std(axis=0))
    assert_close(result.rms, np.sqrt((squares + squares.swapaxes(1, 2)) / 2))
    with pytest.raises(ValueError, match="3 distinct inputs"):
        mlprune.interactions(network, X, step=np.ones(6))


@pytest.mark.parametrize("output", ["identity", "softmax"])
def test_attributions_sum_to_output_change(output, X, rng):
    network = make_repeated_network(rng, output=output)
    network = network.replace(output_offset=None, output_scale=None)
    outputs = compute_reference_values(network, X[:, INPUT_COLUMNS])
    result = mlprune.attributions(network, X[:20], X[20:25], n_steps=4, output="response")
    assert_close(result.values.sum(axis=2), outputs[:20] - outputs[20:25].mean(axis=0))


def test_attributions_and_curves_of_additive_model_are_its_functions(X, rng):
    network = make_repeated_network(rng, hidden="identity")

    def predict_column_effect(column_index, values):
        rows = np.zeros((len(values), 3))
        rows[:, column_index] = values
        return compute_reference_values(network, rows[:, INPUT_COLUMNS])

    result = mlprune.attributions(network, X, X[:1])
    for index, curve in enumerate(mlprune.response_curves(network, X)):
        effects = predict_column_effect(index, X[:, index])
        assert_close(result.values[..., index], effects - effects[0])
        expected = predict_column_effect(index, curve.grid).T
        assert_close(np.diff(curve.effects), np.diff(expected))


def test_layer_moments_use_interpolated_nodes(rng):
    network = add_random_knots(make_random_network((4, 6, 2), scaled=True), rng)
    X = rng.normal(size=(600, 4))
    nodes = compute_reference_values(network, X, stop=0)
    assert_close(compute_node_covariance(network, X, 0, 1)[1], np.cov(nodes.T, bias=True))
    layers = mlprune.Network(network.weights, network.biases, network.activations)
    jacobians = compute_reference_jacobian(layers, nodes).reshape(-1, 4)
    assert_close(compute_jacobian_gram(network, X, 0, 1), jacobians.T @ jacobians / len(X))

    units = compute_reference_values(network, X, stop=1)
    singular_values = np.linalg.svd(units - units.mean(axis=0), compute_uv=False)
    assert_close(mlprune.hidden_rank(network, X)[0].singular_values, singular_values)


@pytest.mark.parametrize("method", ["olden", "garson"])
def test_connection_weights_of_linear_functions_equal_those_of_plain_network(method):
    plain_network = make_random_network((2, 4, 2))
    first, second = plain_network.weights[0]
    knots = np.array([[np.nan] * 3, [-1, 0.5, 2], [-3, 1, np.nan]])
    network = plain_network.replace(
        weights=[[2 * first, -first / 5, second / -2], plain_network.weights[1]],
        knot_positions=knots,
        knot_values=knots * [[1], [5], [-2]],
        input_names=["a", "a", "b"],
    )
    expected = mlprune.connection_weights(plain_network, method).matrix
    assert_close(mlprune.connection_weights(network, method).matrix, expected)
