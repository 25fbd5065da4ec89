"""A data frame with every kind of column, and the source models that the tests fit on it."""

import warnings
from functools import cache

import numpy as np
import pandas as pd
import skorch
import torch
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    PowerTransformer,
    RobustScaler,
    StandardScaler,
    TargetEncoder,
)
from torch import nn

import mlprune

NUMERIC_COLUMNS = ["size", "age (years)"]
COMPLETE_NUMERIC_COLUMNS = ["size", "income", "noise"]


def make_shop_data(seed=0, row_count=300):
    """Return a frame of mixed column types with missing values, and a numeric target."""
    rng = np.random.default_rng(seed)
    sites = ["port", "hill", "é, */", "mall"]
    X = pd.DataFrame(
        {
            "id": [f"shop {index}" for index in range(row_count)],
            "site": rng.choice(sites, row_count, p=[0.5, 0.3, 0.18, 0.02]),
            "size": rng.normal(size=row_count),
            "floor": rng.choice([1, 2, 7], row_count),
            "age (years)": rng.normal(30, 9, row_count),
            "income": rng.lognormal(size=row_count),
            "open": rng.random(row_count) < 0.5,
            "rooms": rng.choice([-1.0, 2, 3, 4, 5], row_count),
            "noise": rng.normal(size=row_count),
        }
    )
    y = X["size"] + (X.site == "hill") + (X.floor == 2) + np.log(X.income) / 2 + X.open
    y += X["age (years)"] / 15 + X.rooms / 4 + 0.05 * rng.normal(size=row_count)
    X.loc[rng.random(row_count) < 0.1, "age (years)"] = np.nan
    X.loc[rng.random(row_count) < 0.1, "site"] = np.nan
    return X, y


def create_mlp(estimator_class=MLPRegressor, **options):
    """Create a small, unfitted scikit-learn MLP."""
    return estimator_class(
        hidden_layer_sizes=(6,),
        activation="tanh",
        solver="lbfgs",
        max_iter=60,
        random_state=0,
        **options,
    )


def create_mixed_preprocessor(encoder=None):
    """Create a transformer that imputes, scales, encodes and log-transforms the shop data."""
    if encoder is None:
        encoder = OneHotEncoder(handle_unknown="ignore")
    return make_column_transformer(
        (make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()), NUMERIC_COLUMNS),
        (encoder, ["site", "floor", "open"]),
        (make_pipeline(FunctionTransformer(np.log1p), RobustScaler()), ["income"]),
        (SimpleImputer(missing_values=-1, add_indicator=True), ["rooms"]),
    )


def create_scaling_preprocessor():
    """Create a transformer that only selects and scales complete numeric columns."""
    return make_column_transformer((StandardScaler(), COMPLETE_NUMERIC_COLUMNS))


def as_float32(X):
    return X.astype(np.float32)


def create_skorch_steps(estimator_class, input_count, output_count, **options):
    """Create the final pipeline steps for skorch: a cast to float32, and the estimator."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(input_count, 6), nn.SiLU(), nn.Linear(6, output_count))
    estimator = estimator_class(
        module,
        lr=0.05,
        max_epochs=15,
        optimizer=torch.optim.Adam,
        train_split=None,
        verbose=0,
        **options,
    )
    return FunctionTransformer(as_float32), estimator


def create_mlprune_estimator(estimator_class=mlprune.MLPRegressor):
    """Create a small, unfitted mlprune estimator."""
    return estimator_class((6,), max_iter=40, random_state=0)


# Each function derives one kind of target from the numeric target.
TARGETS = {
    "number": lambda y: y,
    "positive": lambda y: np.exp(y / 2),
    "two": lambda y: np.column_stack([np.exp(y / 2), 3 - y]),
    "column": lambda y: y.to_numpy(np.float32)[:, None],
    "1 or 2": lambda y: (y > 4).map({False: 1, True: 2}),
    "boolean": lambda y: y > 4,
    "words": lambda y: np.array(["low", "mid", "top"])[np.digitize(y, [3, 4.5])],
    "indices": lambda y: np.digitize(y, [3, 4.5]),
    "multilabel": lambda y: np.column_stack([y > 3, y > 4.5]).astype(int),
}
INFREQUENT_OPTIONS = {"handle_unknown": "infrequent_if_exist", "min_frequency": 15}
ORDINAL_OPTIONS = {
    "handle_unknown": "use_encoded_value",
    "unknown_value": -1,
    "encoded_missing_value": -2,
}
# Each entry holds a key of TARGETS, and a function that creates the unfitted source model.
SOURCES = {
    "scaler": ("number", lambda: make_pipeline(create_scaling_preprocessor(), create_mlp())),
    "scaler, 1 or 2": (
        "1 or 2",
        lambda: make_pipeline(create_scaling_preprocessor(), create_mlp(MLPClassifier)),
    ),
    "usual": ("number", lambda: make_pipeline(create_mixed_preprocessor(), create_mlp())),
    "usual, words": (
        "words",
        lambda: make_pipeline(create_mixed_preprocessor(), create_mlp(MLPClassifier)),
    ),
    "usual, boolean": (
        "boolean",
        lambda: make_pipeline(create_mixed_preprocessor(), create_mlp(MLPClassifier)),
    ),
    "usual, multilabel": (
        "multilabel",
        lambda: make_pipeline(create_mixed_preprocessor(), create_mlp(MLPClassifier)),
    ),
    "dropped levels": (
        "number",
        lambda: make_pipeline(create_mixed_preprocessor(OneHotEncoder(drop="first")), create_mlp()),
    ),
    "infrequent levels": (
        "number",
        lambda: make_pipeline(
            create_mixed_preprocessor(OneHotEncoder(drop="if_binary", **INFREQUENT_OPTIONS)),
            create_mlp(),
        ),
    ),
    "ordinal": (
        "number",
        lambda: make_pipeline(
            create_mixed_preprocessor(OrdinalEncoder(**ORDINAL_OPTIONS)), create_mlp()
        ),
    ),
    "target encoder": (
        "words",
        lambda: make_pipeline(
            create_mixed_preprocessor(TargetEncoder()),
            StandardScaler(),
            create_mlp(MLPClassifier),
        ),
    ),
    "selection and PCA": (
        "number",
        lambda: make_pipeline(
            create_mixed_preprocessor(), SelectKBest(f_regression, k=11), PCA(8), create_mlp()
        ),
    ),
    "power": (
        "number",
        lambda: make_pipeline(create_mixed_preprocessor(), PowerTransformer(), create_mlp()),
    ),
    "log target": (
        "positive",
        lambda: TransformedTargetRegressor(
            make_pipeline(create_mixed_preprocessor(), create_mlp()),
            func=np.log,
            inverse_func=np.exp,
        ),
    ),
    "power targets": (
        "two",
        lambda: make_pipeline(
            create_mixed_preprocessor(),
            TransformedTargetRegressor(create_mlp(), transformer=PowerTransformer()),
        ),
    ),
    "skorch": (
        "column",
        lambda: make_pipeline(
            create_scaling_preprocessor(), *create_skorch_steps(skorch.NeuralNetRegressor, 3, 1)
        ),
    ),
    "skorch logits": (
        "indices",
        lambda: make_pipeline(
            create_mixed_preprocessor(),
            *create_skorch_steps(skorch.NeuralNetClassifier, 16, 3, criterion=nn.CrossEntropyLoss),
        ),
    ),
    "ours": ("number", create_mlprune_estimator),
    "ours, words": ("words", lambda: create_mlprune_estimator(mlprune.MLPClassifier)),
    "ours, pruned": ("1 or 2", lambda: create_mlprune_estimator(mlprune.PrunedMLPClassifier)),
    "ours with knots": ("number", lambda: mlprune.PrunedMLPRegressor(max_iter=20, random_state=0)),
    "knots in a pipeline": (
        "number",
        lambda: make_pipeline(
            create_scaling_preprocessor(),
            mlprune.PrunedMLPRegressor(tolerance=0, max_iter=20, random_state=0),
        ),
    ),
    "ours in a search": ("number", lambda: GridSearchCV(create_mlprune_estimator(), {}, cv=2)),
    "ours in a pipeline": (
        "number",
        lambda: make_pipeline(
            make_column_transformer((MinMaxScaler(), NUMERIC_COLUMNS), ("passthrough", ["site"])),
            create_mlprune_estimator(),
        ),
    ),
}


@cache
def fit_source(name):
    """Fit the source model `name`, and return it with its training frame and targets."""
    target_name, create_source = SOURCES[name]
    X, numeric_target = make_shop_data()
    y = TARGETS[target_name](numeric_target)
    with warnings.catch_warnings(action="ignore"):
        return create_source().fit(X, y), X, y
