"""Validation of dependent, weighted and contaminated rows, and the errors that are reported."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import average_precision_score, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import GroupKFold, RepeatedKFold, cross_val_predict

import mlprune
from mlprune import NoSignalWarning, PrunedMLPClassifier, PrunedMLPRegressor


def create_fast_estimator(estimator_class=PrunedMLPRegressor, **options):
    return estimator_class(max_iter=30, random_state=0, **options)


def test_group_level_noise_is_not_mistaken_for_signal(rng):
    patient_ids = np.repeat(np.arange(40), 30)
    X = rng.normal(size=(40, 12))[patient_ids] + 0.3 * rng.normal(size=(1200, 12))
    y = rng.normal(size=40)[patient_ids]
    with pytest.warns(NoSignalWarning):
        model = create_fast_estimator().fit(X, y, groups=patient_ids)
    assert not model.get_support().any()
    assert model.evaluation_.scores["pruned"].standard_error > 0.06


def test_duplicate_rows_do_not_lower_the_reported_error(rng):
    X = np.tile(rng.normal(size=(200, 5)), (4, 1))
    y = X[:, 0] + np.tile(rng.normal(size=200), 4)
    model = create_fast_estimator().fit(X, y)
    assert model.evaluation_.scores["pruned"].rmse[0] > 0.85


@pytest.fixture
def patient_data(rng):
    """A regression with an intercept for each patient, whose identifier is a column."""
    patient_ids = rng.integers(30, size=600)
    labels = [f"p{patient_id}" for patient_id in patient_ids]
    X = pd.DataFrame({"dose": rng.normal(size=600), "patient_id": labels})
    return X, X.dose + rng.normal(size=30)[patient_ids]


def test_repeating_identifier_groups_the_rows(patient_data):
    model = create_fast_estimator().fit(*patient_data)
    assert model.model_.columns == ["dose"]
    assert model.evaluation_.split == "groups"
    assert model.evaluation_.scores["pruned"].rmse[0] >= 0.3


def test_repeating_identifier_in_always_keep_is_a_feature(patient_data):
    model = create_fast_estimator(always_keep=["patient_id"]).fit(*patient_data)
    assert model.model_.columns == ["dose", "patient_id"]
    assert model.evaluation_.split == "random"
    assert model.evaluation_.scores["pruned"].rmse[0] < 0.3


def test_target_outlier_is_excluded_and_reported(rng):
    X = rng.normal(size=(600, 3))
    y = 100 + 10 * X[:, 0] + rng.normal(size=600)
    y[17] = 9999
    model = create_fast_estimator().fit(X, y, sample_weight=np.arange(600) > 2)
    assert model.model_.columns == [0]
    assert model.n_rows_ == 596
    assert "9999 at row index 17" in " ".join(model.result_.notes)


def test_large_target_that_a_column_explains_is_kept(rng):
    X = np.c_[rng.normal(size=1000), np.arange(1000) % 125 == 0]
    model = create_fast_estimator().fit(X, X[:, 0] + 500 * X[:, 1])
    assert model.n_rows_ == 1000
    assert model.predict([[0, 1]]) == pytest.approx([500], rel=0.1)


@pytest.mark.parametrize("options", [{}, {"hidden_layer_sizes": (32,)}])
def test_missing_value_code_does_not_degrade_the_fit(options, rng):
    X = rng.normal(size=(1200, 3))
    y = 2 * X[:, 0] + X[:, 1] + 0.1 * rng.normal(size=1200)
    X[:600:33, 0] = -999
    model = create_fast_estimator(**options).fit(X[:600], y[:600])
    assert root_mean_squared_error(y[600:], model.predict(X[600:])) < 0.35


def test_dropped_column_reports_its_error_increase(rng):
    X = rng.normal(size=(6000, 3))
    y = X[:, 0] + 0.25 * X[:, 1] + rng.normal(size=6000)
    model = create_fast_estimator(tolerance=0.2).fit(X, y)
    strong_verdict, weak_verdict, noise_verdict = model.result_.columns
    assert strong_verdict.cost is None
    assert weak_verdict.reason == "small effect"
    assert noise_verdict.reason == "no effect"
    expected_increase = (np.sqrt(1.0625) - 1) / np.sqrt(2.0625)
    assert weak_verdict.cost == pytest.approx(expected_increase, abs=4 * weak_verdict.cost_error)
    assert 0 < weak_verdict.cost_error < expected_increase / 5
    assert abs(noise_verdict.cost) < 0.002
    assert f"{weak_verdict.cost:+.3f} ± {weak_verdict.cost_error:.3f}" in model.reasons_["x1"]


def test_reported_scores_are_those_of_validation_data(rng):
    X = rng.normal(size=(1500, 3))
    y = X[:, 0] + rng.normal(size=1500) > 1.5
    X_validation = X[1000:]
    y_validation = y[1000:]
    model = create_fast_estimator(PrunedMLPClassifier)
    model.fit(X[:1000], y[:1000], validation_data=(X_validation, y_validation))
    assert model.evaluation_.split == "given"
    assert model.evaluation_.n_rows == 500
    score = model.evaluation_.scores["pruned"]
    probabilities = model.predict_proba(X_validation)[:, 1]
    assert score.auc == pytest.approx(roc_auc_score(y_validation, probabilities), abs=1e-3)
    expected_precision = average_precision_score(y_validation, probabilities)
    assert score.average_precision == pytest.approx(expected_precision, abs=1e-3)
    with pytest.raises(ValueError, match="cv or validation_data"):
        create_fast_estimator(cv=3).fit(X, y, validation_data=(X, y))


def test_validation_data_controls_early_stopping(rng):
    X = rng.normal(size=(300, 2))
    y = X[:, 0]
    model = mlprune.MLPRegressor(random_state=0).fit(X, y, validation_data=(X, -y))
    assert min(model.validation_errors_) > 1
    assert root_mean_squared_error(y, model.predict(X)) > 0.5


@pytest.mark.parametrize("estimator_class", [PrunedMLPClassifier, mlprune.MLPClassifier])
@pytest.mark.parametrize("class_weight", ["balanced", {"rare": 9}])
def test_class_weight_shifts_the_class_prior(estimator_class, class_weight, rng):
    y = np.where(np.arange(3000) % 10 == 0, "rare", "usual")
    X = rng.normal(size=(3000, 1)) + np.where(y == "rare", 2, 0)[:, None]
    model = create_fast_estimator(estimator_class, class_weight=class_weight).fit(X, y)
    assert model.predict_proba([[1.0]])[0, 0] == pytest.approx(0.5, abs=0.13)


@pytest.mark.parametrize("class_weight", ["even", {"c": 2}, {"a": -1}])
def test_invalid_class_weight_is_rejected(class_weight):
    with pytest.raises(ValueError, match="class_weight"):
        mlprune.MLPClassifier(class_weight=class_weight).fit([[0], [1]], ["a", "b"])


@pytest.mark.parametrize(("shift", "expected_prefix"), [(0, "Kept"), (2, "The test error")])
def test_distribution_shift_warning_is_printed_first(shift, expected_prefix, rng):
    X = rng.normal(size=(800, 2))
    y = X[:, 0] + 0.3 * rng.normal(size=800)
    y[640:] += shift
    model = create_fast_estimator(order_by="rows", test_fraction=0.2).fit(X, y)
    assert repr(model.result_).startswith(expected_prefix)


def test_target_encoding_does_not_leak_across_custom_splits(rng):
    stores = rng.integers(400, size=1600)
    X = pd.DataFrame({"store": [f"store {store}" for store in stores], "x": rng.normal(size=1600)})
    y = 3 * rng.normal(size=400)[stores] + X["x"]
    splits = list(GroupKFold(3).split(X, groups=stores))
    model = PrunedMLPRegressor(cv=splits, max_iter=10, random_state=0).fit(X, y)
    # For a new store, nine tenths of the variance cannot be predicted.
    assert model.evaluation_.scores["pruned"].error > 0.85


def test_repeated_folds_do_not_count_as_independent_rows(rng):
    X = rng.normal(size=(200, 2))
    y = 2 * X[:, 0] + rng.normal(size=200)
    splitter = RepeatedKFold(n_splits=2, n_repeats=5, random_state=0)
    model = PrunedMLPRegressor(cv=splitter, max_iter=5, random_state=0).fit(X, y)
    score = model.evaluation_.scores["pruned"]
    assert score.standard_error == pytest.approx(score.error / np.sqrt(2 * 200), rel=0.3)


def test_linear_baseline_matches_least_squares_for_many_targets(rng):
    X = rng.normal(size=(200, 5))
    y = X @ rng.normal(size=(5, 80)) + 0.02 * rng.normal(size=(200, 80))
    residuals = (cross_val_predict(LinearRegression(), X, y) - y) / y.std(axis=0)
    model = PrunedMLPRegressor(max_iter=2, random_state=0).fit(X, y)
    expected_error = np.sqrt(np.mean(residuals**2))
    assert model.evaluation_.scores["linear"].error == pytest.approx(expected_error, rel=0.1)
