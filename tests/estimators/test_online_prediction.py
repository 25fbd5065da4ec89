"""Test that every container of the same rows gets the same predictions."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import mlprune
from mlprune.model import predict_encoded_rows

pytestmark = pytest.mark.filterwarnings("ignore::mlprune.ExtrapolationWarning")


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "size": np.where(rng.random(300) < 0.1, np.nan, rng.normal(size=300)),
            "count": rng.integers(0, 50, 300),
            "color": rng.choice(np.array(["red", "green", "blue", None]), 300),
            "is_new": rng.random(300) < 0.5,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 99, 300), "D"),
        }
    )


@pytest.fixture(scope="module")
def estimator(frame):
    y = frame["count"] + 20 * (frame["color"] == "red")
    return mlprune.MLPRegressor((8,), max_iter=3, random_state=0).fit(frame, y)


CONVERTERS = {
    "pandas": lambda X: X,
    "reordered": lambda X: X.assign(extra=1).iloc[:, ::-1],
    "objects": lambda X: X.astype(object),
    "categories": lambda X: X.astype({"color": "category"}),
    "nullable": lambda X: X.convert_dtypes(),
    "arrow": lambda X: X.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "polars categories": lambda X: pl.from_pandas(X).cast({"color": pl.Categorical}),
    "records": lambda X: X.to_dict("records"),
}


# A column of up to 32 rows is listed, and a longer one is factorized.
@pytest.mark.parametrize("row_count", [1, 32, 33, 300])
@pytest.mark.parametrize("container", CONVERTERS)
def test_container_matches_the_encoded_matrix(container, row_count, frame, estimator):
    X = frame.copy()
    X.loc[[0, 5, 9], "color"] = [" RED", "purple", "NA"]
    clean_frame = frame.astype({"color": object})
    clean_frame.loc[[0, 5, 9], "color"] = ["red", "unknown", None]
    encoded = estimator.model_.encoding.encode(clean_frame[:row_count])
    expected = predict_encoded_rows(estimator.model_, encoded, 1)[:, 0]
    assert_array_equal(estimator.predict(CONVERTERS[container](X[:row_count])), expected)


def test_dict_is_one_row(frame, estimator):
    row = {"day": "2024-02-03", "is_new": True, "color": "blue", "count": 7, "size": None, "id": 1}
    X = pd.DataFrame([row]).astype({"day": "datetime64[s]", "size": float})
    assert_array_equal(estimator.predict(row), estimator.predict(X), strict=True)
    with pytest.warns(mlprune.ExtrapolationWarning, match="count"):
        estimator.predict(row | {"count": 5000})


@pytest.mark.parametrize(
    ("make_rows", "message"),
    [
        (lambda row: {"size": 1.0}, "lacks columns.*'count'"),
        (lambda row: row | {"count": "many"}, "non-number 'many'.*column 'count'"),
        (lambda row: row | {"count": np.inf}, "infinity.*column 'count'"),
        (lambda row: {name: [cell] for name, cell in row.items()}, "A dict is one row"),
        (lambda row: [row, row | {"other": 1}], "rows 0 and 1 has the key 'other'"),
    ],
)
def test_invalid_records_raise(make_rows, message, frame, estimator):
    with pytest.raises(ValueError, match=message):
        estimator.predict(make_rows(frame.iloc[0].to_dict()))
