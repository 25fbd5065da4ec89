"""Import of scikit-learn MLPs, affine pipelines, meta-estimators and separate scalers."""

import pickle
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    PolynomialFeatures,
    RobustScaler,
    StandardScaler,
)

import mlprune
from mlprune.interop import class_labels, from_model

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def create_mlp(estimator_class=MLPRegressor):
    return estimator_class(hidden_layer_sizes=(5, 3), max_iter=3, random_state=0, activation="tanh")


def create_mlprune_regressor():
    return mlprune.MLPRegressor(hidden_layer_sizes=(3,), max_iter=2, random_state=0)


@pytest.fixture
def frame(rows):
    """A data frame whose columns have very different means and scales."""
    return pd.DataFrame(rows * [1, 10, 0.1, 1e3] + [0, 5, -2, 1e4], columns=list("abcd"))


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [StandardScaler()],
        [StandardScaler(with_mean=False)],
        [StandardScaler(with_std=False), MaxAbsScaler()],
        ["passthrough", MinMaxScaler((-1, 2))],
        [make_pipeline(RobustScaler(), FunctionTransformer())],
        [StandardScaler(), PCA(3, whiten=True), MinMaxScaler()],
        [SelectKBest(f_regression, k=2), StandardScaler()],
        [
            make_column_transformer(
                (StandardScaler(), ["d", "b"]),
                (MinMaxScaler(), ["b"]),
                ("drop", ["a"]),
                remainder="passthrough",
            )
        ],
    ],
    ids=lambda steps: re.sub(r"0x\w+", "", str(steps)),
)
def test_imported_pipeline_takes_raw_columns(steps, frame, rows):
    pipeline = make_pipeline(*steps, create_mlp()).fit(frame, rows[:, 0])
    original_pickle = pickle.dumps(pipeline)
    network = from_model(pipeline)
    assert pickle.dumps(pipeline) == original_pickle
    assert network.layer_sizes == (4, 5, 3, 1)
    assert network.input_names == tuple("abcd")
    reordered_frame = frame[list("dcba")]
    assert_allclose(network.predict(reordered_frame)[:, 0], pipeline.predict(frame), atol=1e-10)


def test_nested_meta_estimators_are_unwrapped(frame, rows):
    search = GridSearchCV(make_pipeline(StandardScaler(), create_mlp()), {}, cv=2)
    regressor = TransformedTargetRegressor(search, transformer=MinMaxScaler())
    pipeline = make_pipeline(MaxAbsScaler(), regressor).fit(frame, rows[:, :2] * 50 + 1000)
    assert_allclose(from_model(FrozenEstimator(pipeline)).predict(frame), pipeline.predict(frame))
    assert class_labels(pipeline) is None


def test_scalers_are_not_merged_into_float32_weights(rows):
    raw_rows = rows * 1e3 + 1e9
    x_scaler = StandardScaler().fit(raw_rows)
    y_scaler = StandardScaler().fit(raw_rows[:, :1])
    scaled_rows = x_scaler.transform(raw_rows)
    mlp = create_mlp().fit(scaled_rows.astype(np.float32), rows[:, 0].astype(np.float32))
    network = from_model(mlp, x_scaler=x_scaler, y_scaler=y_scaler)
    assert network.dtype == np.float32
    assert np.array_equal(network.weights[0], mlp.coefs_[0])
    assert np.array_equal(network.input_offset, x_scaler.mean_)
    expected = y_scaler.inverse_transform(mlp.predict(scaled_rows)[:, None])
    assert_allclose(network.predict(raw_rows), expected, rtol=0, atol=1e-4)

    x_pair = (x_scaler.mean_, x_scaler.scale_)
    y_pair = (y_scaler.mean_, y_scaler.scale_)
    assert from_model(mlp, x_scaler=x_pair, y_scaler=y_pair) == network


@pytest.mark.parametrize(
    ("labels", "output_count", "output_activation"),
    [
        (["no", "yes"], 1, "logistic"),
        ([7, 3, 5], 3, "softmax"),
        ([[1, 0], [1, 1], [0, 1]], 2, "logistic"),
    ],
)
def test_classifier_keeps_probabilities_and_labels(labels, output_count, output_activation, rows):
    y = np.array(labels)[np.arange(len(rows)) % len(labels)]
    pipeline = make_pipeline(StandardScaler(), create_mlp(MLPClassifier)).fit(rows, y)
    network = from_model(pipeline)
    assert network.n_outputs == output_count
    assert network.activations[-1] == output_activation
    assert_allclose(network.predict(rows), pipeline.predict_proba(rows)[:, -output_count:])
    assert np.array_equal(class_labels(pipeline), pipeline.classes_)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (make_pipeline(PolynomialFeatures(), create_mlp()), "PolynomialFeatures"),
        (make_pipeline(StandardScaler(), Ridge()), "Ridge"),
        (GridSearchCV(create_mlp(), {}, cv=2, refit=False), "refit=True"),
    ],
)
def test_error_names_the_unsupported_estimator(estimator, message, rows):
    estimator.fit(abs(rows), abs(rows[:, 0]))
    with pytest.raises(ValueError, match=message):
        from_model(estimator)


@pytest.mark.parametrize("wrapper_class", [FixedThresholdClassifier, TunedThresholdClassifierCV])
def test_decision_threshold_is_rejected(wrapper_class, rows):
    classifier = wrapper_class(create_mlp(MLPClassifier)).fit(rows, rows[:, 0] > 0)
    with pytest.raises(ValueError, match=f"decision threshold of a {wrapper_class.__name__}"):
        from_model(classifier)


def test_subclass_that_overrides_transform_is_rejected(rows):
    class SentinelScaler(StandardScaler):
        def transform(self, X):
            return super().transform(np.where(X == -999, 0, X))

    pipeline = make_pipeline(SentinelScaler(), create_mlp()).fit(rows, rows[:, 0])
    with pytest.raises(ValueError, match="SentinelScaler, which overrides transform"):
        from_model(pipeline)


def test_subclass_with_other_outputs_fails_verification(rows):
    class ShiftedRegressor(MLPRegressor):
        def _predict(self, X):
            return super()._predict(X) + 0.01

    estimator = create_mlp(ShiftedRegressor).fit(rows, rows[:, 0])
    with pytest.raises(ValueError, match="probe rows"):
        from_model(estimator)


@pytest.mark.parametrize(
    "estimator",
    [
        create_mlp(),
        make_pipeline(StandardScaler(), create_mlp()),
        GridSearchCV(create_mlp(), {}),
        TransformedTargetRegressor(create_mlp()),
    ],
)
def test_unfitted_estimator_is_rejected(estimator):
    with pytest.raises(ValueError, match="not fitted"):
        from_model(estimator)


def test_mlprune_estimator_is_imported_alone_and_in_a_pipeline(frame, rows):
    with pytest.raises(ValueError, match="not fitted"):
        from_model(create_mlprune_regressor())
    frame["b"] = 1.0
    pipeline = make_pipeline(MinMaxScaler(), create_mlprune_regressor()).fit(frame, rows[:, 0])
    assert from_model(pipeline[-1]) is pipeline[-1].network_
    assert_allclose(from_model(pipeline).predict(frame)[:, 0], pipeline.predict(frame))


def test_invalid_arguments_are_rejected(make_network, rows):
    network = make_network((4, 2), ["identity"])
    assert from_model(network) is network
    with pytest.raises(TypeError, match="Cannot import a dict"):
        from_model({})
    with pytest.raises(ValueError, match="yields 3 columns, but the model has 4 inputs"):
        from_model(network, x_scaler=StandardScaler().fit(rows[:, :3]))
    with pytest.raises(ValueError, match="2 columns by 4 values"):
        from_model(network, y_scaler=StandardScaler().fit(rows))
    with pytest.raises(ValueError, match="not fitted"):
        from_model(network, x_scaler=StandardScaler())


def test_importing_the_package_loads_no_framework():
    code = (
        "import sys\nimport mlprune.interop\nprint({'torch', 'onnx', 'sklearn'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.strip() == "set()"
