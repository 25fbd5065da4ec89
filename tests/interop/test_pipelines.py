"""Import and export of pipelines with non-affine steps, beyond those in `sources`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from exports import EXPORT_RUNNERS, run_onnx
from numpy.testing import assert_allclose
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest, VarianceThreshold, f_regression
from sklearn.impute import KNNImputer, MissingIndicator, SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline, make_pipeline, make_union
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    PowerTransformer,
    QuantileTransformer,
    StandardScaler,
)
from sources import create_mlp, make_shop_data

import mlprune

pytestmark = pytest.mark.filterwarnings("ignore")

AGE_COLUMN = "age (years)"


def create_one_hot_encoder(**options):
    """Create a one-hot encoder that ignores unknown levels."""
    return OneHotEncoder(handle_unknown="ignore", **options)


def transform_columns(columns, *steps):
    """Create a transformer that applies `steps` to `columns`, and passes "size" through."""
    return make_column_transformer((make_pipeline(*steps), columns), ("passthrough", ["size"]))


PREPROCESSORS = {
    "mode imputation": transform_columns(
        ["site", "floor"], SimpleImputer(strategy="most_frequent"), create_one_hot_encoder()
    ),
    "constant imputation": transform_columns(
        ["site"], SimpleImputer(strategy="constant", fill_value="?"), create_one_hot_encoder()
    ),
    "encoded missing indicator": transform_columns(
        ["site"],
        SimpleImputer(strategy="most_frequent", add_indicator=True),
        create_one_hot_encoder(),
    ),
    "text missing code": transform_columns(
        ["floor_name"],
        SimpleImputer(missing_values="one", strategy="most_frequent", add_indicator=True),
        create_one_hot_encoder(),
    ),
    "numeric missing code": transform_columns(
        ["rooms"], SimpleImputer(missing_values=-1, strategy="median"), create_one_hot_encoder()
    ),
    "None as a category": transform_columns(["site_with_none"], create_one_hot_encoder()),
    "categorical dtype": transform_columns(
        ["floor_category"], create_one_hot_encoder(max_categories=2)
    ),
    "explicit categories": transform_columns(
        ["site"], create_one_hot_encoder(categories=[["mall", "moon", "hill"]])
    ),
    "column without outputs": transform_columns(
        ["constant", "floor_name"], OneHotEncoder(drop="first")
    ),
    "ordinal, then imputation": transform_columns(
        ["site"], OrdinalEncoder(), SimpleImputer(), FunctionTransformer(np.log1p)
    ),
    "ordinal, then one-hot": transform_columns(
        ["floor_name", "floor"], OrdinalEncoder(), OneHotEncoder()
    ),
    "log, then imputation": transform_columns(
        [AGE_COLUMN],
        FunctionTransformer(np.log),
        StandardScaler(),
        SimpleImputer(add_indicator=True),
    ),
    "imputation, then Box-Cox": transform_columns(
        [AGE_COLUMN], SimpleImputer(), PowerTransformer("box-cox")
    ),
    "two power transforms": transform_columns(
        ["income"], FunctionTransformer(np.sqrt), PowerTransformer(standardize=False)
    ),
    "shifted log": transform_columns(["income"], FunctionTransformer(lambda x: np.log10(x + 1e-3))),
    "square": transform_columns(["noise"], FunctionTransformer(np.square)),
    "reciprocal": transform_columns(["income"], FunctionTransformer(lambda x: 2 / (1 + x))),
    "function of a data frame": transform_columns(
        ["income"], FunctionTransformer(lambda x: x.apply(np.log).to_numpy())
    ),
    "sparse to dense": transform_columns(
        ["site"], create_one_hot_encoder(), FunctionTransformer(lambda x: x.toarray())
    ),
    "clipped log": transform_columns(
        ["noise"], FunctionTransformer(lambda x: np.log(np.clip(x, 1e-3, None)))
    ),
    "fill outside the clip bounds": transform_columns(
        [AGE_COLUMN], FunctionTransformer(lambda x: x.clip(upper=40).fillna(50))
    ),
    "replaced code": transform_columns(
        ["rooms"],
        FunctionTransformer(lambda x: x.replace(-1, np.nan)),
        SimpleImputer(add_indicator=True),
    ),
    "replaced text": transform_columns(
        ["site"], FunctionTransformer(lambda x: x.replace("hill", np.nan)), OneHotEncoder()
    ),
    "cast to text": transform_columns(
        ["floor", "open"], FunctionTransformer(lambda x: x.astype(str)), OneHotEncoder()
    ),
    "None after an imputer of NaN": transform_columns(
        ["site_with_none"], SimpleImputer(strategy="constant"), create_one_hot_encoder()
    ),
    "two imputers of text": transform_columns(
        ["site"],
        SimpleImputer(strategy="most_frequent", add_indicator=True),
        SimpleImputer(strategy="constant", fill_value="missing"),
        create_one_hot_encoder(),
    ),
    "two encoders of one column": make_column_transformer(
        (OneHotEncoder(), ["floor_name"]),
        (
            OrdinalEncoder(
                categories=[["one"]], handle_unknown="use_encoded_value", unknown_value=3
            ),
            ["floor_name"],
        ),
    ),
    "clipping": transform_columns(["noise", "income"], MinMaxScaler(clip=True)),
    "PCA in a branch": transform_columns(["noise", "income"], StandardScaler(), PCA(1)),
    "feature union": transform_columns(
        [AGE_COLUMN, "noise"], make_union(SimpleImputer(), MissingIndicator(features="all"))
    ),
    "empty column": transform_columns(["empty", "noise"], SimpleImputer()),
    "column both encoded and scaled": make_column_transformer(
        (create_one_hot_encoder(), ["floor"]), (StandardScaler(), ["floor", "size"])
    ),
    "encoded column dropped by a selector": make_pipeline(
        transform_columns(["floor_name"], OneHotEncoder()), SelectKBest(f_regression, k=1)
    ),
    "pandas output": transform_columns(
        ["site"], create_one_hot_encoder(sparse_output=False), VarianceThreshold(0.1)
    ).set_output(transform="pandas"),
}


def make_extended_shop_data(seed):
    """Return the shop data with further text, categorical, constant and empty columns."""
    X, y = make_shop_data(seed)
    floor_names = X.floor.map({1: "one", 2: "two", 7: "seven"})
    X = X.assign(
        floor_name=floor_names,
        site_with_none=X.site.astype(object).where(X.site.notna(), None),
        floor_category=floor_names.astype("category"),
        constant="k",
        empty=np.nan,
    )
    return X, y


@pytest.mark.parametrize("name", PREPROCESSORS)
def test_imported_model_and_exports_match_the_pipeline(name, tmp_path):
    X_train, y_train = make_extended_shop_data(seed=0)
    X_test, _ = make_extended_shop_data(seed=1)
    pipeline = make_pipeline(PREPROCESSORS[name], create_mlp()).fit(X_train, y_train)
    model = mlprune.as_model(pipeline)
    expected = pipeline.predict(X_test)
    assert_allclose(model.predict(X_test), expected, rtol=1e-8, atol=1e-8)
    assert mlprune.sensitivity(model, X_test).importance().shape == (len(model.columns),)

    # An export expects a number even in a column that the model does not read.
    unread_columns = [
        model.encoding.column_names[feature.column_index]
        for feature in model.encoding.inputs
        if not feature.is_column_read
    ]
    export_inputs = X_test.assign(**dict.fromkeys(unread_columns, 0))
    for run_export in EXPORT_RUNNERS:
        outputs = run_export(model, export_inputs, tmp_path)
        assert_allclose(outputs[:, 0], expected, rtol=1e-8, atol=1e-8)


def test_pipeline_fitted_on_an_object_array_is_imported(tmp_path):
    frame, y = make_shop_data()
    X = frame[["size", "site", "id", "floor"]].to_numpy()
    transformer = make_column_transformer(
        (create_one_hot_encoder(), [1, 3]), (StandardScaler(), [0])
    )
    pipeline = make_pipeline(transformer, create_mlp()).fit(X, y)
    model = mlprune.as_model(pipeline)
    expected = pipeline.predict(X)
    assert model.columns == [0, 1, 3]
    assert_allclose(model.predict(X), expected)
    for run_export in EXPORT_RUNNERS:
        assert_allclose(run_export(model, X, tmp_path)[:, 0], expected)


@pytest.mark.parametrize(
    "wrap_regressor",
    [
        lambda mlp: TransformedTargetRegressor(mlp, func=np.log1p, inverse_func=np.expm1),
        lambda mlp: TransformedTargetRegressor(mlp, func=np.sqrt, inverse_func=np.square),
        lambda mlp: TransformedTargetRegressor(mlp, func=np.log10, inverse_func=lambda y: 10**y),
        lambda mlp: TransformedTargetRegressor(mlp, func=np.cbrt, inverse_func=lambda y: y**3),
        lambda mlp: TransformedTargetRegressor(mlp, transformer=PowerTransformer("box-cox")),
        lambda mlp: TransformedTargetRegressor(
            mlp, transformer=make_pipeline(FunctionTransformer(np.log, np.exp), MinMaxScaler())
        ),
        lambda mlp: mlp.set_params(loss="poisson") if hasattr(mlp, "loss") else mlp,
    ],
)
def test_target_transform_is_inverted(wrap_regressor, rows, tmp_path):
    regressor = wrap_regressor(create_mlp()).fit(rows, 1e3 * np.exp(rows[:, 0]))
    expected = regressor.predict(rows)
    assert_allclose(mlprune.as_model(regressor).predict(rows), expected)
    for run_export in EXPORT_RUNNERS:
        assert_allclose(run_export(regressor, rows, tmp_path)[:, 0], expected)


@pytest.mark.parametrize("step", [StandardScaler(copy=False), PCA(whiten=True)])
def test_in_place_scaling_and_whitening_accept_a_constant_column(step, rows):
    X = np.column_stack([3 + 2 * rows, np.ones(len(rows))])
    pipeline = make_pipeline(step, create_mlp()).fit(X.copy(), rows[:, 0])
    assert_allclose(mlprune.as_model(pipeline).predict(X), pipeline.predict(X.copy()), atol=1e-8)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([KNNImputer()], "KNNImputer"),
        ([QuantileTransformer(n_quantiles=9)], "QuantileTransformer"),
        ([FunctionTransformer(np.square), MinMaxScaler(clip=True)], "clipping after an even"),
        (
            [SimpleImputer(missing_values=-1), MissingIndicator(missing_values=0, features="all")],
            "code 0 after",
        ),
        (
            [
                SimpleImputer(missing_values=-1, strategy="constant"),
                SimpleImputer(missing_values=-2, strategy="constant"),
            ],
            "code -2, which is not the only",
        ),
        (
            [MinMaxScaler(clip=True), SimpleImputer(missing_values=0)],
            "code 0, which is not the only",
        ),
        ([PCA(2), PowerTransformer()], "PowerTransformer after a step that mixes"),
        ([StandardScaler(), create_one_hot_encoder()], "categorical encoder of transformed"),
    ],
)
def test_error_names_the_unsupported_step(steps, message, rows):
    pipeline = make_pipeline(*steps, create_mlp()).fit(abs(rows), rows[:, 0])
    with pytest.raises(ValueError, match=message):
        mlprune.as_model(pipeline)


def test_levels_match_only_their_exact_spelling(tmp_path):
    X = pd.DataFrame({"version": ["1.1", "1.2", "True", "true", "NA"] * 8})
    pipeline = make_pipeline(create_one_hot_encoder(), create_mlp()).fit(X, np.arange(40) % 5)
    mlprune.save(pipeline, tmp_path / "model.npz")
    model = mlprune.as_model(mlprune.load(tmp_path / "model.npz"))
    new_X = pd.concat([X, pd.DataFrame({"version": ["1.10", "TRUE", " 1.2", "null", None]})])
    assert_allclose(model.predict(new_X), pipeline.predict(new_X))


def test_final_mlprune_estimator_keeps_its_loose_matching():
    X = pd.DataFrame({"color": ["red", "blue"] * 20})
    estimator = mlprune.MLPRegressor((2,), max_iter=20, random_state=0)
    pipeline = make_pipeline(FunctionTransformer(), estimator).fit(X, np.arange(40) % 2)
    new_X = pd.DataFrame({"color": ["RED", "Blue "]})
    assert_allclose(mlprune.as_model(pipeline).predict(new_X), pipeline.predict(new_X), atol=1e-6)


@pytest.mark.parametrize("steps", [[], [SimpleImputer(strategy="most_frequent")]])
def test_polars_columns_of_mixed_types_are_encoded(steps):
    X = pl.DataFrame({"color": ["a", "b", "b", None] * 9, "floor": [1, 2, 3] * 12})
    pipeline = make_pipeline(*steps, OneHotEncoder(), create_mlp()).fit(X, np.arange(36) % 12)
    assert_allclose(mlprune.as_model(pipeline).predict(X), pipeline.predict(X))


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        (pd.to_datetime(["2020-01-01", "2020-02-01"]), "dates or durations as categories"),
        ([2**60, 2**60 + 1], "equal as float64"),
    ],
)
def test_levels_without_distinct_names_are_rejected(levels, message):
    X = pd.DataFrame({"level": levels})
    pipeline = make_pipeline(create_one_hot_encoder(), create_mlp()).fit(X, [0, 1])
    with pytest.raises(ValueError, match=message):
        mlprune.as_model(pipeline)


@pytest.mark.parametrize(
    "column", [pd.date_range("2020-01-01", periods=40), pd.to_timedelta(range(40), "h")]
)
@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
def test_scaled_temporal_column_must_be_given_as_numbers(column, frame_class):
    X = frame_class({"time": column.as_unit("us").to_numpy()})
    pipeline = make_pipeline(MinMaxScaler(), create_mlp()).fit(X, np.arange(40))
    model = mlprune.as_model(pipeline)
    with pytest.raises(ValueError, match="instead of a number at row index 0, column 'time'"):
        model.predict(X)
    numbers = frame_class({"time": column.as_unit("us").astype("int64").to_numpy()})
    assert_allclose(model.predict(numbers), pipeline.predict(X))


def test_temporal_columns_pass_through_to_an_mlprune_estimator():
    dates = pd.date_range("2020-01-01", periods=40, tz="Europe/Paris")
    X = pd.DataFrame({"duration": pd.to_timedelta(range(40), "h"), "date": dates})
    estimator = mlprune.MLPRegressor((2,), max_iter=20, random_state=0)
    pipeline = make_pipeline(FunctionTransformer(), estimator).fit(X, np.arange(40))
    assert_allclose(mlprune.as_model(pipeline).predict(X), pipeline.predict(X), atol=1e-4)


class Sampler:
    """Stands in for a sampler of imbalanced-learn, which has no transform method."""

    def fit_resample(self, X, y):
        return X, y


class SamplerPipeline(Pipeline):
    """Skips samplers in a prediction, as the pipeline of imbalanced-learn does."""

    def _iter(self, *args, **kwargs):
        steps = super()._iter(*args, **kwargs)
        return (step for step in steps if not isinstance(step[-1], Sampler))


def test_samplers_are_skipped(rows):
    scaler, mlp = make_pipeline(StandardScaler(), create_mlp()).fit(rows, rows[:, 0]).steps
    pipeline = SamplerPipeline([("first", Sampler()), scaler, ("second", Sampler()), mlp])
    assert_allclose(mlprune.as_model(pipeline).predict(rows), pipeline.predict(rows))


def test_branch_with_zero_weight_has_no_effect(rows):
    branches = [("scaled", StandardScaler()), ("raw", "passthrough")]
    union = FeatureUnion(branches, transformer_weights={"scaled": 0, "raw": 2})
    pipeline = make_pipeline(union, create_mlp()).fit(rows, rows[:, 0])
    assert_allclose(mlprune.as_model(pipeline).predict(rows), pipeline.predict(rows))


def test_from_model_rejects_steps_that_a_network_omits(rows):
    for estimator in (
        make_pipeline(MinMaxScaler(clip=True), create_mlp()),
        make_pipeline(SimpleImputer(missing_values=-999), create_mlp()),
        make_pipeline(FunctionTransformer(np.log), create_mlp()),
        TransformedTargetRegressor(create_mlp(), func=np.log, inverse_func=np.exp),
    ):
        estimator.fit(abs(rows), abs(rows[:, 0]))
        with pytest.raises(ValueError, match="use as_model"):
            mlprune.from_model(estimator)


def test_onnx_export_accepts_columns_named_input_and_output(rng, tmp_path):
    X = pd.DataFrame({"output": rng.choice(["", "a"], 50), "input": rng.normal(size=50)})
    estimator = mlprune.MLPRegressor((2,), max_iter=2).fit(X, X.input)
    assert_allclose(run_onnx(estimator, X, tmp_path)[:, 0], estimator.predict(X))


@pytest.mark.parametrize("seed", range(3))
def test_pruned_poisson_model_keeps_the_mean_of_counts_with_zeros(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(500, 2))
    y = rng.poisson(np.exp(0.7 * X[:, 0]))
    source = create_mlp(loss="poisson").fit(X, y)
    result = mlprune.prune(source, X, y, n_jobs=1)
    assert result.model.predict(X).mean() == pytest.approx(y.mean(), rel=0.1)
