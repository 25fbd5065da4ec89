"""Tests of integrated-gradient attributions."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.compose import TransformedTargetRegressor
from sklearn.neural_network import MLPRegressor
from twins import make_random_network

import mlprune


def reconstruct_outputs(result):
    """Return the base value plus the sum of the attributions, for each row and output."""
    return result.values.sum(axis=2) + result.base


def test_attributions_match_captum(rng):
    from captum.attr import IntegratedGradients

    network = make_random_network((6, 16, 8, 2), "gelu")
    X = rng.normal(size=(20, 6))
    captum_explainer = IntegratedGradients(mlprune.to_torch(network))
    expected = captum_explainer.attribute(torch.tensor(X), baselines=torch.tensor(X[:1]), target=1)
    result = mlprune.attributions(network, X, background=X[0])
    assert np.allclose(result.values[:, 1], expected, atol=1e-3)


def test_encoded_features_are_summed_by_raw_column(sales_estimator, sales_features):
    result = mlprune.attributions(sales_estimator, sales_features)
    predictions = sales_estimator.predict(sales_features)
    assert result.input_names == tuple(sales_estimator.model_.columns)
    assert len(sales_estimator.input_columns_) > 6
    assert np.allclose(reconstruct_outputs(result)[:, 0], predictions, atol=1e-3)
    assert result.base[0] == pytest.approx(predictions.mean(), abs=0.05)

    colour_attributions = pd.Series(result.values[:, 0, result.input_names.index("colour")])
    level_means = colour_attributions.groupby(sales_features.colour).mean()
    assert level_means["red"] - level_means["blue"] == pytest.approx(4, abs=0.3)


def test_csv_file_matches_data_frame(sales_estimator, sales_features, tmp_path):
    csv_path = tmp_path / "rows.csv"
    sales_features.to_csv(csv_path, index=False)
    expected = mlprune.attributions(sales_estimator, sales_features)
    result = mlprune.attributions(sales_estimator, csv_path)
    assert np.allclose(result.values, expected.values, atol=1e-6)


def test_single_row_table_includes_raw_values(sales_estimator, sales_features):
    result = mlprune.attributions(sales_estimator, sales_features[1:2], background=sales_features)
    table = result.to_frame().set_index("column")
    assert table.value["colour"] == sales_features.colour[1]


def test_row_equal_to_background_has_zero_attributions(sales_estimator, sales_features):
    background = sales_features.iloc[1]
    result = mlprune.attributions(sales_estimator, sales_features[1:2], background)
    assert np.allclose(result.values, 0)


def test_single_row_requires_background_if_none_is_stored():
    network = mlprune.Network([np.ones((2, 1))], [np.zeros(1)], ["identity"])
    with pytest.raises(ValueError, match="pass background"):
        mlprune.attributions(network, np.ones((1, 2)))


def test_single_row_sensitivity_recommends_attributions(sales_estimator, sales_features):
    text = repr(mlprune.sensitivity(sales_estimator, sales_features[1:2]))
    assert "use attributions" in text
    assert "importance  " not in text


def test_all_missing_row_has_nan_attributions(sales_estimator, sales_features):
    # The label -1 is not in the index, so the first row is entirely missing.
    X = sales_features.reindex([-1, 1])
    result = mlprune.attributions(sales_estimator, X, background=sales_features)
    assert np.isnan(result.values[0]).all()


@pytest.mark.filterwarnings("ignore:Stochastic")
def test_transformed_target_is_attributed_on_original_scale(rng):
    X = rng.normal(size=(200, 3))
    regressor = MLPRegressor(hidden_layer_sizes=(8,), random_state=0)
    estimator = TransformedTargetRegressor(regressor, func=np.log, inverse_func=np.exp)
    estimator.fit(X, np.exp(X[:, 0]))
    result = mlprune.attributions(estimator, X, background=X[:4])
    assert np.allclose(reconstruct_outputs(result)[:, 0], estimator.predict(X))


@pytest.mark.parametrize(("output_count", "activation"), [(1, "logistic"), (3, "softmax")])
def test_classifier_attributions_sum_to_logits_or_probabilities(output_count, activation, rng):
    network = make_random_network((4, 8, output_count), output=activation)
    X = rng.normal(size=(30, 4))
    for output, reference_network in (("auto", network.with_logits()), ("response", network)):
        result = mlprune.attributions(network, X, output=output)
        assert np.allclose(reconstruct_outputs(result), reference_network.predict(X))


def test_to_shap_is_additive_and_supports_shap_plots(sales_estimator, sales_features, rng):
    import shap
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    X = sales_features[:50]
    single_output = mlprune.attributions(sales_estimator, X).to_shap()
    reconstructed = single_output.values.sum(axis=1) + single_output.base_values
    assert np.allclose(reconstructed, sales_estimator.predict(X), atol=1e-3)

    network = make_random_network((4, 8, 3))
    multi_output = mlprune.attributions(network, rng.normal(size=(9, 4))).to_shap()
    for explanation in (single_output, multi_output[:, :, 2]):
        shap.plots.beeswarm(explanation, show=False)
        shap.plots.waterfall(explanation[1], show=False)
    pyplot.close("all")
