"""The held-out predictions that a result stores, and the plots of them."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.metrics import confusion_matrix
from twins import make_random_network

import mlprune
from mlprune import plot
from mlprune.report import write_report


def sample_labels(probabilities, rng):
    """Draw one class index from each row of `probabilities`, by inverse transform sampling."""
    thresholds = rng.random((len(probabilities), 1))
    return np.count_nonzero(probabilities.cumsum(axis=1) < thresholds, axis=1)


def test_saved_predictions_reproduce_reported_rmse(estimator, dataset, tmp_path):
    _, y = dataset
    mlprune.save(estimator, tmp_path / "model.npz")
    result = mlprune.load(tmp_path / "model.npz").result_
    held_out = result.evaluation.held_out
    assert np.allclose(np.sort(held_out.actual[:, 0]), np.sort(y), atol=1e-5)
    rmse = np.sqrt(np.mean((held_out.actual - held_out.predicted) ** 2))
    assert rmse == pytest.approx(result.evaluation.scores["pruned"].rmse[0], rel=1e-3)
    assert [curve.name for curve in result.curves] == estimator.model_.columns
    with pytest.raises(ValueError, match="needs a classifier"):
        plot.calibration(result)


@pytest.mark.parametrize("class_count", [2, 4, 25])
def test_confusion_matrix_and_calibration_match_predictions(class_count, rng, tmp_path):
    network = make_random_network((3, class_count), output="softmax")
    network = network.replace(weights=[3 * network.weights[0]])
    X = rng.normal(size=(3000, 3))
    y = sample_labels(network.predict(X), rng)
    result = mlprune.prune(network, X, y, retrain=False, tolerance=0)

    held_out = result.evaluation.held_out
    assert held_out.confusion.sum() == 3000
    # Classes beyond the 20 most frequent are pooled into one.
    assert len(held_out.labels) == min(class_count, 21)
    if class_count < 20:
        expected_confusion = confusion_matrix(y, result.model.predict(X))
        assert abs(held_out.confusion - expected_confusion).sum() <= 2
    probabilities, frequencies, _ = held_out.calibration.T
    assert np.allclose(probabilities, frequencies, atol=0.12)
    write_report(result, tmp_path / "report.html")
    assert "Calibration" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("test_fraction", [0, 0.5])
def test_error_over_time_locates_increase_in_noise(test_fraction, rng):
    X = pd.DataFrame({"day": pd.date_range("2020", periods=900), "x": rng.normal(size=900)})
    noise_scale = np.where(X.day > "2022", 1, 0.1)
    y = X.x + noise_scale * rng.normal(size=900)
    permutation = rng.permutation(900)
    estimator = mlprune.PrunedMLPRegressor(
        (4,), max_iter=10, test_fraction=test_fraction, random_state=0
    )
    estimator.fit(X.iloc[permutation], y.iloc[permutation])

    ax = plot.error_over_time(estimator, ax=Figure().subplots())
    days, errors = ax.lines[0].get_data()
    is_noisy = days > np.datetime64("2022")
    assert np.median(errors[is_noisy]) > 4 * np.median(errors[~is_noisy])
