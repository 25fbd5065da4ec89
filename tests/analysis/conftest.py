import numpy as np
import pandas as pd
import pytest

import mlprune


@pytest.fixture(scope="session")
def sales_data():
    """Features and sales, which are V-shaped in the price and depend on the colour and the hour."""
    row_count = 1500
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"price": rng.uniform(0, 4, row_count), "noise": rng.normal(size=row_count)})
    X["colour"] = rng.choice(["red", "green", "blue"], row_count)
    X["when"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(row_count) * 7, "h")
    y = 2 * abs(X.price - 2) + X.colour.map({"red": 2, "green": 0, "blue": -2})
    y += np.where(X.when.dt.hour >= 12, 3, 0) + rng.normal(0, 0.2, row_count)
    X.loc[::50, "price"] = np.nan
    return X, y


@pytest.fixture(scope="session")
def sales_features(sales_data):
    X, _ = sales_data
    return X


@pytest.fixture(scope="session")
def sales_estimator(sales_data):
    return mlprune.PrunedMLPRegressor(max_iter=20, random_state=0).fit(*sales_data)
