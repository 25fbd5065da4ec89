"""A dataset whose column names are hard to display, and a model that is fitted on it."""

import numpy as np
import pandas as pd
import pytest

import mlprune


@pytest.fixture(scope="session")
def column_names():
    """Return names that contain HTML, mathtext, a leading underscore, CJK text or many words."""
    return [
        "<script>document.title='x'</script>",
        "<img src=x onerror=f()>",
        "</svg>&amp;\"'",
        r"$x$ \$ char_freq_$",
        "_温度",
        "long " * 40,
    ]


@pytest.fixture(scope="session")
def dataset(column_names):
    """Return `(X, y)` for a regression that depends only on columns 0 and 3."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(400, len(column_names))), columns=column_names)
    y = X.iloc[:, 0] + 2 * np.tanh(X.iloc[:, 3]) + rng.normal(0, 0.1, 400)
    return X, y


@pytest.fixture(scope="session")
def estimator(dataset):
    """Return a pruned regressor that is fitted on `dataset`."""
    X, y = dataset
    return mlprune.PrunedMLPRegressor((8,), max_iter=10, random_state=0).fit(X, y)
