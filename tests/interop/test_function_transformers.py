"""Import of a FunctionTransformer by tracing its function."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, special
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sources import create_mlp

import mlprune

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def frame(rows):
    """A data frame with the positive columns a and b, and the signed columns c and d."""
    rows[:, :2] = np.exp(rows[:, :2])
    return pd.DataFrame(rows, columns=list("abcd"))


def log_one_column(X):
    X = X.copy()
    X["a"] = np.log(X["a"])
    X["b"] *= 2
    return X


def log_array_columns(X):
    X = to_array(X)
    X[:, :2] = np.log2(X[:, :2])
    return X


def to_array(X):
    return np.array(X, dtype=np.float64)


def replace_sentinel_if_present(X):
    if (X == -999).any(axis=None):
        return X.replace(-999, 0)
    return X


def suppress_errors(X):
    try:
        return X.mask(X < -100, 0)
    except Exception:
        return X


@pytest.mark.parametrize(
    "function",
    [
        np.asarray,
        np.float32,
        partial(np.asarray, dtype=np.float32),
        lambda X: np.asarray(X).astype(np.float32),
        lambda X: X.values.reshape(X.shape[0], -1),
        lambda X: X.toarray() if sparse.issparse(X) else X,
        lambda X: X.to_numpy() if isinstance(X, pd.DataFrame) else X,
        lambda X: pd.DataFrame(np.square(X), columns=X.columns, index=X.index),
        lambda X: (1 - X) / [1, 2, 3, 4],
        lambda X: X - pd.Series({"d": 4, "c": 3, "b": 2, "a": 1}),
        lambda X: X * X,
        lambda X: X**3,
        lambda X: special.boxcox1p(X[["b", "a"]], 0.15),
        lambda X: X.assign(log_a=np.log(X.a)).drop(columns="b"),
        lambda X: np.sqrt(np.maximum(X, 0)).clip(-1, 1),
        lambda X: X.clip(0, 1).clip(-1, 0.5),
        lambda X: X.fillna({"c": 0}),
        log_one_column,
        log_array_columns,
    ],
)
def test_traced_function_matches_the_pipeline(function, frame):
    pipeline = make_pipeline(FunctionTransformer(function), create_mlp()).fit(frame, frame.c)
    assert_allclose(mlprune.as_model(pipeline).predict(frame), pipeline.predict(frame), atol=1e-5)


def test_scaling_may_follow_a_projection(frame):
    step = FunctionTransformer(lambda X, gain: gain * X[:, ::-1] + 1, kw_args={"gain": 3})
    pipeline = make_pipeline(PCA(3), step, create_mlp()).fit(frame, frame.c)
    assert_allclose(mlprune.as_model(pipeline).predict(frame), pipeline.predict(frame))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (np.sin, "FunctionTransformer of sin, which uses sin"),
        (np.cbrt, "uses cbrt"),
        (np.exp, "uses exp"),
        (lambda X: np.log1p(np.abs(X)), "uses absolute"),
        (lambda X: X - X.mean(axis=0), "uses mean"),
        (lambda X: X / len(X), "reads individual values"),
        (lambda X: X.assign(a=X.a + X.b), "add of two columns"),
        (lambda X: X.replace(-999, 0), "uses replace"),
        (lambda X: np.where(np.asarray(X) == -999, 0, X), "uses equal"),
        (lambda X: np.log(X).fillna(0), "fill value after a logarithm"),
        (lambda X: X.astype(int), "cast to int"),
        (lambda X: X.clip(-999) if isinstance(X, pd.DataFrame) else X, "type of its input"),
        (replace_sentinel_if_present, "uses equal"),
        (suppress_errors, "uses mask"),
    ],
)
def test_error_names_the_untraceable_operation(function, message, frame):
    pipeline = make_pipeline(FunctionTransformer(function), create_mlp()).fit(frame, frame.c)
    with pytest.raises(ValueError, match=message):
        mlprune.as_model(pipeline)


def test_replaced_sentinel_is_imputed(frame):
    frame.loc[::3, "c"] = -999
    step = FunctionTransformer(lambda X: X.replace(-999, np.nan))
    pipeline = make_pipeline(step, SimpleImputer(), create_mlp()).fit(frame, frame.d)
    assert_allclose(mlprune.as_model(pipeline).predict(frame), pipeline.predict(frame))


def test_cast_to_text_is_rejected_if_it_renames_a_level():
    X = np.array([[1.0], [2.0]])
    step = FunctionTransformer(lambda X: X.astype(str))
    pipeline = make_pipeline(step, OneHotEncoder(), create_mlp()).fit(X, [0, 1])
    with pytest.raises(ValueError, match=r"cast to text that yields the category '1\.0'"):
        mlprune.as_model(pipeline)


def test_clipped_predictions_are_rejected(frame):
    regressor = TransformedTargetRegressor(
        create_mlp(), func=np.log, inverse_func=lambda y: np.minimum(np.exp(y), 1e9)
    )
    with pytest.raises(ValueError, match="clip on the predictions"):
        mlprune.as_model(regressor.fit(frame, frame.a))


def test_derivative_of_a_clipped_logarithm_matches_finite_differences(frame):
    step = FunctionTransformer(lambda X: np.log(X.clip(lower=0.5)))
    pipeline = make_pipeline(step, create_mlp()).fit(frame, frame.c)
    differences = pipeline.predict(frame.assign(c=frame.c + 1e-7)) - pipeline.predict(frame)
    mean_derivative = mlprune.sensitivity(pipeline, frame).mean[0, 2]
    assert mean_derivative == pytest.approx(differences.mean() / 1e-7, rel=1e-4)
