"""Tests that a table gives the same results in every container and file format."""

import uuid
import zipfile
from functools import partial
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import mlprune
from mlprune.data.files import Files


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit_regressor(X, y, **options):
    return mlprune.MLPRegressor((4,), random_state=0, **options).fit(X, y)


def make_mixed_frame(seed, row_count=300):
    """Return a frame of numeric, boolean and categorical features, with a linear target `y`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": rng.normal(size=row_count).round(3)})
    frame["flag"] = rng.random(row_count) < 0.5
    frame["grade"] = pd.Categorical(rng.choice([1.0, 2.0, 3.0], row_count))
    frame["region"] = rng.choice(["NA", "EU", "Asia Pacific"], row_count)
    frame["fraction"] = rng.integers(100, size=row_count) / 100
    frame["y"] = (
        frame.x
        + np.where(frame.flag, 5, 0)
        + np.where(frame.grade == 2, 4, 0)
        + np.where(frame.region == "NA", 3, 0)
        + 2 * frame.fraction
    )
    return frame


def create_file_converter(path, write_frame):
    """Return a function that saves a frame with `write_frame(frame, path)` and returns `path`."""

    def convert_frame(frame):
        write_frame(frame, path)
        return path

    return convert_frame


def write_csv(frame, path):
    frame.to_csv(path, index=False)


def write_spreadsheet_style_csv(frame, path):
    """Write booleans in upper case and fractions as percentages, as a spreadsheet exports them."""
    formatted_frame = frame.assign(
        flag=frame.flag.map(str).str.upper(),
        grade=frame.grade.astype(int),
        fraction=frame.fraction.map("{:.0%}".format),
    )
    write_csv(formatted_frame, path)


def write_arff(frame, path):
    nominal_types = {"flag": "{true,false}", "grade": "{1,2,3}", "region": "{NA,EU,'Asia Pacific'}"}
    attribute_lines = [f"@attribute {name} {nominal_types.get(name, 'numeric')}" for name in frame]
    frame = frame.assign(flag=frame.flag.map(str).str.lower(), grade=frame.grade.astype(int))
    rows = frame.to_csv(index=False, header=False).replace("Asia Pacific", "'Asia Pacific'")
    Path(path).write_text(
        "\n".join(["% a comment", "@relation t", *attribute_lines, "@data", rows])
    )


def write_zipped_parquet(frame, path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("t.parquet", frame.to_parquet())


def write_partitioned_parquet(frame, path):
    frame.rename_axis("row").set_axis(frame.index[::-1]).to_parquet(
        path, partition_cols=["flag", "region"], existing_data_behavior="delete_matching"
    )


CONVERTER_BY_FORMAT = {
    "pandas": lambda frame: frame,
    "polars": lambda frame: pl.from_pandas(frame.astype({"grade": str})),
    "lazy polars": lambda frame: pl.from_pandas(frame.astype({"grade": float})).lazy(),
    "arrow": lambda frame: pa.Table.from_pandas(frame[frame.columns[::-1]]),
    "dask": lambda frame: dd.from_pandas(frame, npartitions=3),
    "csv": create_file_converter("t.csv", write_csv),
    "zipped csv": create_file_converter("t.csv.zip", write_csv),
    "spreadsheet csv": create_file_converter("s.csv", write_spreadsheet_style_csv),
    "workbook": create_file_converter("t.xlsx", partial(pd.DataFrame.to_excel, index=False)),
    "parquet": create_file_converter(
        "t.parquet.gzip", partial(pd.DataFrame.to_parquet, compression="gzip")
    ),
    "zipped parquet": create_file_converter("p.zip", write_zipped_parquet),
    "partitioned parquet": create_file_converter("partitions", write_partitioned_parquet),
    "feather": create_file_converter("t.feather", pd.DataFrame.to_feather),
    "arff": create_file_converter("t.arff", write_arff),
}


@pytest.mark.parametrize("training_format", CONVERTER_BY_FORMAT)
def test_model_fitted_on_any_format_predicts_identically_on_all_formats(training_format):
    seed = list(CONVERTER_BY_FORMAT).index(training_format)
    training_data = CONVERTER_BY_FORMAT[training_format](make_mixed_frame(seed))
    model = fit_regressor(training_data, "y")
    test_frame = make_mixed_frame(100 + seed, row_count=120)
    assert sorted(model.feature_names_in_) == sorted(test_frame.columns.drop("y"))
    expected = model.predict(test_frame)
    assert_allclose(expected, test_frame.y, atol=0.3)
    for format_name, convert_frame in CONVERTER_BY_FORMAT.items():
        predictions = np.asarray(model.predict(convert_frame(test_frame.drop(columns="y"))))
        if format_name == "partitioned parquet":  # Partitioning reorders the rows.
            assert_allclose(np.sort(predictions), np.sort(expected), atol=1e-9, err_msg=format_name)
        else:
            assert_allclose(predictions, expected, atol=1e-9, err_msg=format_name)


def test_normalized_level_matches_only_if_unambiguous():
    X = pd.DataFrame({"k": ["Lima", "ab", "AB", "007", "7"] * 20})
    model = fit_regressor(X, np.arange(100) % 5)
    predictions = model.predict(pd.DataFrame({"k": [" LIMA", "AB", "007", "7"]}))
    assert_allclose(predictions, [0, 2, 3, 4], atol=0.01)
    with pytest.warns(mlprune.ExtrapolationWarning, match="2 row.* not learned in 'k'"):
        model.predict(pd.DataFrame({"k": ["Ab", "ab", "7.0"]}))


@pytest.mark.parametrize(("variant_count", "expected_input_count"), [(3, 2), (4, 3)])
def test_rare_spelling_is_merged_into_the_common_level(variant_count, expected_input_count):
    X = pd.DataFrame({"k": ["Lima"] * 30 + ["Oslo"] * 30 + ["LIMA"] * variant_count})
    model = fit_regressor(X, (X.k == "Oslo").astype(float))
    assert model.network_.n_inputs == expected_input_count
    assert abs(model.predict(X)[-1]) < 0.01


def test_spellings_of_the_same_boolean_or_integer_are_one_level():
    X = pd.DataFrame({"k": ["TRUE", "true", "False", "2", "2.0"] * 20})
    assert fit_regressor(X, np.arange(100) % 5).network_.n_inputs == 3


@pytest.mark.parametrize(("row_count", "is_rejected"), [(99, False), (100, True)])
def test_large_batch_of_unseen_levels_raises_with_both_spellings(row_count, is_rejected):
    model = fit_regressor(pd.DataFrame({"city": ["Lima", "Oslo"] * 20}), np.arange(40) % 2)
    if is_rejected:
        expectation = pytest.raises(ValueError, match=r"'city'.*'OSL'.*'Lima', 'Oslo'")
    else:
        expectation = pytest.warns(mlprune.ExtrapolationWarning, match="99 row")
    with expectation:
        model.predict(pd.DataFrame({"city": ["OSL"] * row_count}))


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
def test_numeric_strings_in_a_frame_are_categorical(frame_class, rng):
    X = frame_class({"zip": rng.integers(10_000, 10_060, size=400).astype(str).tolist()})
    model = fit_regressor(X, rng.normal(size=400), max_iter=1)
    assert model.column_kinds_ == {"zip": "categorical"}


@pytest.mark.parametrize("target_count", [1, 2])
def test_masked_targets_are_treated_as_missing(target_count, rng):
    X = rng.normal(size=(300, 2))
    values_with_sentinels = np.where(rng.random(X.shape) < 0.1, -9999, X)
    y = np.ma.masked_equal(values_with_sentinels[:, :target_count].squeeze(), -9999)
    assert_allclose(fit_regressor(X, y).predict(X), X[:, :target_count].squeeze(), atol=0.05)


@pytest.mark.parametrize("delayed_pure", [False, True])
@pytest.mark.parametrize("operation", ["merge", "set_index", "sort_values"])
def test_shuffled_dask_rows_stay_aligned_with_their_targets(operation, delayed_pure, rng):
    frame = pd.DataFrame({"a": rng.normal(size=2000), "key": rng.integers(50, size=2000)})
    rows = dd.from_pandas(frame.assign(y=3 * frame.a), npartitions=6)
    if operation == "merge":
        keys = dd.from_pandas(pd.DataFrame({"key": np.arange(50), "w": 1.0}), npartitions=4)
        rows = rows.merge(keys, on="key")
    else:
        rows = getattr(rows, operation)("key")
    with dask.config.set(delayed_pure=delayed_pure):
        model = fit_regressor(rows[["a"]], rows["y"])
        negated_model = fit_regressor(rows[["a"]], -rows["y"])
        predictions, negated_predictions = dask.compute(
            model.predict(rows[["a"]]), negated_model.predict(rows[["a"]])
        )
    assert_allclose(model.predict(frame), 3 * frame.a, atol=0.05)
    assert_allclose(np.sort(predictions), np.sort(-negated_predictions), atol=0.1)


COLUMN_FACTORY_BY_TYPE = {
    "interval category": lambda codes: pd.cut(codes, 3),
    "interval array": lambda codes: pd.arrays.IntervalArray.from_arrays(codes, codes + 1),
    "uuid": lambda codes: [uuid.UUID(int=int(code)) for code in codes],
    "binary": lambda codes: [bytes([255, code]) for code in codes],
    "period": lambda codes: pd.period_range("2020-01", periods=3, freq="M")[codes],
}


@pytest.mark.parametrize("type_name", COLUMN_FACTORY_BY_TYPE)
def test_uncommon_types_work_as_features_and_labels_and_can_be_saved(type_name):
    codes = np.arange(90) % 3
    X = pd.DataFrame({"uncommon": COLUMN_FACTORY_BY_TYPE[type_name](codes)})
    # A period is a date column, so another feature has to predict the target.
    X["k"] = codes if type_name == "period" else np.zeros_like(codes)
    model = fit_regressor(X, codes)
    assert_allclose(model.predict(X), codes, atol=0.01)
    if type_name != "interval category":  # Arrow cannot write this type.
        X.assign(y=codes).to_parquet("t.parquet")
        assert_allclose(fit_regressor("t.parquet", "y").predict(X), codes, atol=0.01)
    classifier = mlprune.MLPClassifier((4,), random_state=0).fit(codes[:, None], X.uncommon)
    mlprune.save(classifier, "m.npz")
    assert len(set(mlprune.load("m.npz").predict(codes[:, None]))) == 3


def test_csv_with_nul_bytes_works_with_a_saved_model(tmp_path):
    (tmp_path / "t.csv").write_bytes(b"a,b\0c,k,y\n" + b"1,2,p\0q,3\n2,1\0,r,4\n" * 20)
    model = fit_regressor("t.csv", "y")
    mlprune.save(model, "m.npz")
    assert_allclose(mlprune.load("m.npz").predict("t.csv"), [3, 4] * 20, atol=0.01)


def test_space_aligned_numbers_followed_by_a_tab_and_quoted_text_are_parsed(tmp_path):
    lines = [f'{index}.0   8   ?      35{index}.   1\t"make {index}"' for index in range(20)]
    (tmp_path / "t.data").write_text("\n".join(lines))
    assert list(Files("t.data").kinds.values()) == ["numeric"] * 5 + ["categorical"]


def test_skipped_rows_and_missing_cells_are_reported_and_not_missing_keeps_them(rng):
    feature = rng.normal(size=200)
    labels = np.where(feature > 0, "EU", "AP")
    labels[:67] = "NA"
    feature[::50] = np.nan
    write_csv(pd.DataFrame({"a": feature, "y": labels}), "t.csv")
    sample_weight = np.arange(200) < 190
    for estimator_class in (mlprune.MLPClassifier, mlprune.PrunedMLPClassifier):
        model = estimator_class(max_iter=5, random_state=0).fit("t.csv", "y", sample_weight)
        notes = " ".join(model.result_.notes if hasattr(model, "result_") else model.notes_)
        assert "67 of the 200 rows" in notes
        assert "10 of the 200 rows" in notes
        assert "y (67), a (4)" in notes
        assert "'NA' 67 times in y" in notes
        assert "not_missing" in notes
    sensitivity_text = repr(mlprune.sensitivity(model, "t.csv"))
    assert "4 cell(s) are empty or marked as missing: a" in sensitivity_text
    model.fit(Files("t.csv", not_missing=["NA"]), "y")
    assert list(model.classes_) == ["AP", "EU", "NA"]


@pytest.mark.parametrize("is_measurement", [False, True])
def test_outlier_that_predicts_the_target_is_not_a_missing_code(is_measurement, rng):
    true_values = rng.integers(21, size=(400, 4))
    recorded_values = np.where(rng.random(true_values.shape) < 0.04, 99, true_values)
    signal = recorded_values[:, 0] if is_measurement else true_values[:, 0]
    frame = pd.DataFrame(recorded_values).add_prefix("fee")
    write_csv(frame.assign(y=signal + rng.normal(size=400)), "t.csv")
    model = fit_regressor("t.csv", "y", max_iter=1)
    expected_markers = () if is_measurement else (99,)
    assert model.model_.encoding.missing_markers == expected_markers


@pytest.mark.parametrize(
    ("column_name", "is_shuffled", "compute_target", "is_feature"),
    [
        ("rpm", True, np.sqrt, True),
        ("rpm", False, np.sqrt, True),
        ("rpm", True, lambda values: np.sin(values**2), False),
        ("case", False, lambda values: values // 50, False),
        ("Unnamed: 0", True, np.sqrt, False),
    ],
)
def test_integer_sequence_that_predicts_the_target_is_not_a_row_number(
    column_name, is_shuffled, compute_target, is_feature, rng
):
    values = 1 + (rng.permutation(200) if is_shuffled else np.arange(200))
    X = pd.DataFrame({column_name: values, "a": rng.normal(size=200)})
    model = fit_regressor(X, compute_target(values), max_iter=1)
    assert (column_name in model.model_.columns) == is_feature
    reason_codes = [diagnostic.values.get("reason_code") for diagnostic in model.diagnostics_]
    assert ("row_number_column" in reason_codes) != is_feature
