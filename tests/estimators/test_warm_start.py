"""Tests of `warm_start`, which continues to train a fitted or loaded estimator."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import mlprune

ESTIMATOR_CLASSES = [mlprune.MLPRegressor, mlprune.PrunedMLPRegressor]


def draw_table(rng, row_count, shift=0.0):
    X = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["a", "b", "noise"])
    X["kind"] = rng.choice(["u", "v"], row_count)
    y = np.abs(X.a) + X.b + (X.kind == "v") + shift + rng.normal(0, 0.1, row_count)
    return X, y.rename("y")


def fit_estimator(estimator_class, rng):
    return estimator_class((12,), max_iter=40, random_state=0, n_jobs=1).fit(*draw_table(rng, 1500))


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_loaded_estimator_adapts_and_keeps_its_structure(estimator_class, rng, tmp_path):
    source = fit_estimator(estimator_class, rng)
    mlprune.save(source, tmp_path / "m.npz")
    estimator = mlprune.load(tmp_path / "m.npz").set_params(warm_start=True)
    X, y = draw_table(rng, 600, shift=1)
    estimator.fit(X[X.columns[::-1]], y)
    assert sorted(estimator.model_.columns) == sorted(source.model_.columns)
    assert estimator.network_.layer_sizes == source.network_.layer_sizes
    X_test, y_test = draw_table(rng, 500, shift=1)
    assert source.score(X_test, y_test) < 0.6
    assert estimator.score(X_test, y_test) > 0.9
    assert mlprune.detect_drift(estimator, X_test).drifted == []


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_few_new_rows_do_not_erase_what_was_learned(estimator_class, rng):
    estimator = fit_estimator(estimator_class, rng)
    X_test, y_test = draw_table(rng, 500)
    previous_score = estimator.score(X_test, y_test)
    estimator.set_params(warm_start=True).fit(*draw_table(rng, 30))
    assert estimator.score(X_test, y_test) > previous_score - 0.03


@pytest.mark.parametrize("estimator_class", [mlprune.MLPClassifier, mlprune.PrunedMLPClassifier])
def test_classes_persist_and_an_unknown_one_leaves_the_model_unchanged(estimator_class, rng):
    X, y = draw_table(rng, 400)
    labels = np.array(["low", "mid", "top"])[pd.qcut(y, 3, labels=False)]
    estimator = estimator_class((6,), max_iter=10, warm_start=True, random_state=0).fit(X, labels)
    estimator.fit(X[labels != "mid"], labels[labels != "mid"])
    assert estimator.classes_.tolist() == ["low", "mid", "top"]
    model = estimator.model_
    with pytest.raises(ValueError, match="new"):
        estimator.fit(X, np.where(labels == "mid", "new", labels))
    assert estimator.model_ is model


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_loss_exposure_and_constraint_persist(estimator_class, rng):
    X = pd.DataFrame({"age": rng.normal(size=800), "years": rng.uniform(0.1, 1, 800)})
    options = {"loss": "poisson", "exposure": "years", "monotonic_cst": {"age": 1}}
    estimator = estimator_class((4,), max_iter=20, warm_start=True, random_state=0, **options)
    estimator.fit(X, rng.poisson(X.years * np.exp(X.age)))
    y = rng.poisson(2 * X.years * np.exp(np.abs(X.age)))
    estimator.fit(X, y)
    assert estimator.predict(X).sum() == pytest.approx(y.sum(), rel=0.01)
    sweep = pd.DataFrame({"age": np.linspace(-3, 3, 50), "years": 1.0})
    assert np.diff(estimator.predict(sweep)).min() >= -1e-9


def test_structure_cannot_change_but_a_clone_starts_anew(rng):
    X, y = draw_table(rng, 200)
    estimator = mlprune.MLPRegressor((4,), max_iter=2, warm_start=True).fit(X, y)
    estimator.set_params(hidden_layer_sizes=(5,))
    with pytest.raises(ValueError, match="hidden_layer_sizes cannot change"):
        estimator.fit(X, y)
    assert clone(estimator).fit(X, y).network_.layer_sizes[1] == 5
