"""Compatibility with scikit-learn's estimator checks, selectors, pipelines and searches."""

import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.feature_selection import RFE, RFECV, SelectFromModel
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from mlprune import MLPClassifier, MLPRegressor, PrunedMLPClassifier, PrunedMLPRegressor

pytestmark = pytest.mark.filterwarnings(
    "ignore::mlprune.NoSignalWarning", "ignore::mlprune.ExtrapolationWarning"
)
FAST_OPTIONS = {"hidden_layer_sizes": (8,), "max_iter": 100, "cv": 2}
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "batches and validation rows are random"
}


@pytest.fixture(scope="module")
def regression_data():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(500, 5)), columns=list("abcde"))
    return X, X.b + np.abs(X.d) + rng.normal(0, 0.1, 500)


@parametrize_with_checks(
    [
        MLPRegressor(),
        MLPClassifier(),
        PrunedMLPRegressor(**FAST_OPTIONS),
        PrunedMLPClassifier(**FAST_OPTIONS),
    ],
    expected_failed_checks=lambda estimator: EXPECTED_FAILURES,
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs", "lm"])
@pytest.mark.parametrize("estimator_class", [MLPRegressor, MLPClassifier])
def test_sample_weights_equal_repeated_rows_with_full_batches(estimator_class, solver, rng):
    X = rng.normal(size=(60, 3))
    repeat_counts = rng.integers(0, 4, 60)
    y = np.digitize(X[:, 0] + X[:, 1] ** 2, [0, 1])
    model = estimator_class(
        hidden_layer_sizes=(5,),
        solver=solver,
        batch_size=1000,
        early_stopping=False,
        max_iter=8,
        alpha=0.1,
        random_state=0,
    )
    weighted_network = model.fit(X, y, sample_weight=repeat_counts).network_
    repeated_network = model.fit(X.repeat(repeat_counts, 0), y.repeat(repeat_counts)).network_
    np.testing.assert_allclose(weighted_network.predict(X), repeated_network.predict(X), atol=1e-7)


@pytest.mark.parametrize(
    "create_selector",
    [
        lambda model: RFE(model, n_features_to_select=2),
        lambda model: RFECV(model, min_features_to_select=2, cv=2),
        SelectFromModel,
    ],
)
def test_selectors_use_feature_importances(create_selector, regression_data):
    selector = create_selector(MLPRegressor(max_iter=40, random_state=0)).fit(*regression_data)
    assert selector.get_feature_names_out().tolist() == ["b", "d"]


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_grid_search_of_a_pipeline_transforms_and_pickles(library, regression_data, tmp_path):
    X, y = regression_data
    pipeline = make_pipeline(PrunedMLPRegressor(random_state=0, **FAST_OPTIONS), Ridge())
    pipeline.set_output(transform=library)
    search = GridSearchCV(pipeline, {"prunedmlpregressor__tolerance": [0.02, 0.1]}, cv=2).fit(X, y)
    X_selected = search.best_estimator_[0].transform(X)
    assert list(X_selected.columns) == ["b", "d"]
    assert type(X_selected).__module__.partition(".")[0] == library
    joblib.dump(search, tmp_path / "search")
    for restored_search in (joblib.load(tmp_path / "search"), pickle.loads(pickle.dumps(search))):
        np.testing.assert_array_equal(restored_search.predict(X), search.predict(X))
