"""Test the correlation, saliency and training profile of Zurada et al. (1997)."""

import numpy as np
import pytest

import mlprune


@pytest.fixture
def dataset():
    """Return three columns on different scales, and two targets."""
    X = np.random.default_rng(0).uniform(-1, 1, (60, 3)) * [1, 10, 100] + 5
    y = np.column_stack([X[:, 0] + 0.02 * X[:, 1], 7 * np.sin(X[:, 1] / 10)])
    return X, y


def test_correlation_is_the_absolute_pearson_correlation(dataset):
    X, y = dataset
    constant_column = np.full(len(X), 0.1)
    ranking = mlprune.correlation(np.column_stack([X, constant_column]), -y)
    correlations = np.corrcoef(y.T, X.T)[:2, 2:]
    expected = np.column_stack([np.abs(correlations), np.zeros(2)])
    np.testing.assert_allclose(ranking.matrix, expected, atol=1e-12)
    np.testing.assert_allclose(ranking.importance, expected.max(axis=0), atol=1e-12)


def test_correlation_accepts_text_labels(dataset):
    X, y = dataset
    is_high = y[:, 0] > 5
    text_ranking = mlprune.correlation(X, np.where(is_high, "high", "low"))
    numeric_ranking = mlprune.correlation(X, is_high.astype(float))
    np.testing.assert_allclose(text_ranking.matrix, numeric_ranking.matrix)


def test_correlation_rejects_mismatched_lengths_and_nan(dataset):
    X, y = dataset
    with pytest.raises(ValueError, match="60 and 59"):
        mlprune.correlation(X, y[1:])
    with pytest.raises(ValueError, match="NaN"):
        mlprune.correlation(np.where(X > 100, np.nan, X), y)


def test_saliency_averages_over_the_bounding_box_of_the_rows():
    network = mlprune.Network([[[1.0, -1.0], [0, 0]]], [[0.0, 0.0]], ["tanh"])
    X = np.array([[-3.0, 0], [3, 1], [3, 2]])
    # The mean derivative over an interval is the secant slope, which equation (14) scales to 1.
    ranking = mlprune.saliency(network, X, n_samples=200_000)
    np.testing.assert_allclose(ranking.matrix, [[1, 0], [1, 0]], atol=0.01)
    np.testing.assert_allclose(ranking.importance, [2, 0], atol=0.02)


def test_last_profile_entry_matches_the_fitted_model(dataset):
    X, y = dataset
    profile = mlprune.TrainingProfile(X, y)
    model = mlprune.MLPRegressor((4,), solver="adam", max_iter=6, callback=profile, random_state=0)
    model.fit(X, y)
    model.fit(X, y)  # A second fit must restart the profile.
    assert list(profile.iterations) == [1, 2, 3, 4, 5, 6]
    assert profile.input_names == ("x0", "x1", "x2")
    assert profile.msa.shape == (6, 2, 3)
    jacobians = model.network_.jacobian(X)
    np.testing.assert_allclose(profile.msa[-1], np.sqrt((jacobians**2).mean(axis=0)))
    np.testing.assert_allclose(profile.importance[-1], mlprune.sensitivity(model, X).importance())
    residuals = model.predict(X) - y
    assert profile.errors[-1] == pytest.approx(np.sqrt((residuals**2).sum() / len(X)))
    assert "importance of x2" in repr(profile)


def test_profile_error_of_a_classifier_is_measured_on_probabilities(dataset):
    X, y = dataset
    labels = np.array(["a", "b", "c"])[np.digitize(y[:, 0], [4.8, 5.4])]
    profile = mlprune.TrainingProfile(X, labels)
    model = mlprune.MLPClassifier((4,), max_iter=3, callback=profile, random_state=0).fit(X, labels)
    one_hot_labels = (labels[:, None] == model.classes_).astype(float)
    residuals = model.predict_proba(X) - one_hot_labels
    assert profile.errors[-1] == pytest.approx(np.sqrt((residuals**2).sum() / len(X)))


def test_profile_without_targets_has_no_errors(dataset):
    X, _ = dataset
    assert mlprune.TrainingProfile(X).errors is None
