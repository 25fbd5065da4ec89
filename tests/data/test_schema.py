"""New data is converted to the schema of the training data, or rejected with both forms."""

import csv
import datetime as dt
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mlprune
from mlprune.data.files import Files

pytestmark = pytest.mark.filterwarnings(
    "ignore::mlprune.ExtrapolationWarning", "ignore::mlprune.NoSignalWarning"
)

DAYS = pd.date_range("2023-01-01", periods=120, freq="3D")
NEW_YORK = "America/New_York"


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(cells, delimiter=";", path="new.csv"):
    """Write `cells` as the column `v` beside an integer column `y`, and return the path."""
    frame = pd.DataFrame({"v": cells, "y": np.arange(len(cells)) % 7})
    frame.to_csv(path, sep=delimiter, index=False, quoting=csv.QUOTE_NONNUMERIC)
    return path


def fit_model(data):
    """Fit a model of the column `v`, and return it after a round trip through a saved file."""
    estimator = mlprune.PrunedMLPRegressor(
        (2,), max_iter=1, always_keep=["v"], knots=0, cv=2, random_state=0
    )
    if isinstance(data, str):
        estimator.fit(data, "y")
    else:
        estimator.fit(data, np.arange(len(data)) % 7)
    mlprune.save(estimator.model_, "model.npz")
    return mlprune.load("model.npz")


def read_numbers(model, path):
    return model.opened(path).read()["v"].tolist()


def encode_values(model, data):
    """Return the input of `model` that is the value of its column `v`."""
    if isinstance(data, str | Files):
        data = model.opened(data).read()
    return model.encode(data)[:, 0]


def to_seconds(*timestamps):
    return [pd.Timestamp(timestamp).timestamp() for timestamp in timestamps]


GROUPED_BY_COMMA = [f"{value:,}" for value in range(100, 3_000_000, 70_001)]
GROUPED_BY_POINT = [cell.replace(",", ".") for cell in GROUPED_BY_COMMA]
DECIMAL_COMMAS = [f"{value},5" for value in range(40)]
DECIMAL_POINTS = [f"{value}.5" for value in range(40)]


@pytest.mark.parametrize(
    ("training_cells", "training_delimiter", "cells", "delimiter", "expected"),
    [
        (GROUPED_BY_COMMA, ";", ["750,000", "1,250"], ";", [750_000, 1250]),
        (GROUPED_BY_COMMA, "\t", ["750,000"], "\t", [750_000]),
        (GROUPED_BY_POINT, ",", ["750.000", "12"], ",", [750_000, 12]),
        (GROUPED_BY_POINT, "\t", ["750.000"], "\t", [750_000]),
        (GROUPED_BY_POINT, ";", ["750.25", "1.250"], ",", [750.25, 1.25]),
        (DECIMAL_COMMAS, ",", ["1,250"], ",", [1.25]),
        (DECIMAL_COMMAS, ";", ["1.250"], ",", [1.25]),
        (DECIMAL_POINTS, ";", ["1.250"], ";", [1.25]),
        (DECIMAL_POINTS, ",", ["2,5", "1,250"], ";", [2.5, 1.25]),
    ],
)
def test_ambiguous_numbers_follow_the_training_file(
    training_cells, training_delimiter, cells, delimiter, expected
):
    model = fit_model(write_file(training_cells, training_delimiter, "train.csv"))
    path = write_file(cells, delimiter)
    assert read_numbers(model, path) == expected
    assert read_numbers(model, Files(path)) == expected


def test_separators_yield_to_a_file_that_shows_or_declares_other_ones():
    model = fit_model(write_file(GROUPED_BY_COMMA, path="train.csv"))
    Path("new.csv").write_text("v;rate\n750.000;2,5\n")
    assert read_numbers(model, "new.csv") == [750_000]
    assert model.open(write_file(["1,250"]), decimal=",").read()["v"].tolist() == [1.25]


def test_numeric_cell_of_a_workbook_has_no_thousands_separator():
    model = fit_model(write_file(GROUPED_BY_POINT, path="train.csv"))
    pd.DataFrame({"v": [1.234]}).to_excel("new.xlsx", index=False)
    assert read_numbers(model, "new.xlsx") == [1.234]


@pytest.mark.parametrize(
    ("training_cells", "cell", "mark_name"),
    [
        (DECIMAL_POINTS, "1,250", "comma"),
        (range(40), "1,250", "comma"),
        (range(40), "1.250", "point"),
    ],
)
def test_separator_that_neither_file_explains_is_rejected(training_cells, cell, mark_name):
    model = fit_model(write_file(training_cells, ",", "train.csv"))
    with pytest.raises(ValueError, match=f"'v'.*decimal {mark_name} or a thousands {mark_name}"):
        model.predict(write_file([cell], ";"))


def test_text_in_a_frame_is_parsed_as_in_the_training_file():
    model = fit_model(write_file(GROUPED_BY_POINT, path="train.csv"))
    assert_array_equal(encode_values(model, pd.DataFrame({"v": ["750.000"]})), [750_000])


def test_file_of_a_glob_follows_the_separators_of_the_first():
    write_file(GROUPED_BY_COMMA, path="part1.csv")
    write_file(["750,000"], path="part2.csv")
    assert Files("part*.csv").read()["v"].iloc[-1] == 750_000


@pytest.mark.parametrize(
    ("template", "cells", "message"),
    [
        ("{} kg", ["50 lb"], "unit 'lb' instead of 'kg' in data row 1, column 'v'"),
        ("{} kg", ["5 kg", "7", "50 g"], "unit 'g' instead of 'kg' in data row 3"),
        ("${}", ["12 €"], r"unit '€' instead of '\$'"),
        ("{} kg", ["5%"], "unit '%' instead of 'kg'"),
    ],
)
def test_another_unit_is_rejected(template, cells, message):
    model = fit_model(write_file([template.format(value) for value in range(40)], path="train.csv"))
    assert read_numbers(model, write_file([template.format(3), "4"])) == [3, 4]
    with pytest.raises(ValueError, match=message):
        model.predict(write_file(cells))


@pytest.mark.parametrize(
    ("pattern", "expected_date", "contradiction", "message"),
    [
        ("%m/%d/%Y", "2025-03-01", "13/01/2025", "day first instead of the month"),
        ("%d/%m/%Y", "2025-01-03", "01/13/2025", "month first instead of the day"),
    ],
)
def test_dates_follow_the_order_of_the_training_file(
    pattern, expected_date, contradiction, message
):
    model = fit_model(write_file(DAYS.strftime(pattern), path="train.csv"))
    cells = ["03/01/2025", "03.01.25", expected_date, "5 Feb 2025"]
    expected = to_seconds(expected_date, expected_date, expected_date, "2025-02-05")
    assert_array_equal(encode_values(model, write_file(cells)), expected)
    assert_array_equal(encode_values(model, pd.DataFrame({"v": cells})), expected)
    with pytest.raises(ValueError, match=f"{message} in data row 2, column 'v'"):
        model.predict(write_file(["03/01/2025", contradiction]))


def test_ambiguous_date_is_rejected_if_training_showed_no_order():
    model = fit_model(pd.DataFrame({"v": DAYS}))
    with pytest.raises(ValueError, match="day or the month first"):
        model.predict(write_file(["03/01/2025"]))
    files = model.open("new.csv", day_first=True)
    assert_array_equal(encode_values(model, files), to_seconds("2025-01-03"))
    path = write_file(["03/01/2025", "03/14/2025"])
    assert_array_equal(encode_values(model, path), to_seconds("2025-03-01", "2025-03-14"))


def test_numbers_in_a_date_column_are_serial_dates_or_seconds():
    model = fit_model(pd.DataFrame({"v": DAYS}))
    expected = to_seconds("2024-01-03", "2024-01-03 09:00", "2024-01-03")
    numbers = [45294, 45294.375, expected[0]]
    array = np.array(numbers)[:, None]
    for data in (pd.DataFrame({"v": numbers}), pl.DataFrame({"v": array[:, 0]}), array):
        assert_array_equal(encode_values(model, data), expected)
    assert array[0, 0] == 45294
    path = write_file(["45294", "45294,375", "2024-01-03"])
    assert_array_equal(encode_values(model, path), expected)
    # These are days since 1970, a date as digits, and milliseconds since 1970.
    for number in (19725, 20240103, 1704240000000):
        for data in (pd.DataFrame({"v": [number]}), write_file([number])):
            with pytest.raises(ValueError, match=f"number {number} instead of a date.*'v'"):
                model.predict(data)


def convert_to_objects(frame):
    return frame.astype(object)


@pytest.mark.parametrize(
    "convert_frame", [pd.DataFrame, pl.from_pandas, pa.table, convert_to_objects, "csv", "parquet"]
)
def test_naive_and_local_timestamps_are_not_mixed(convert_frame):
    def convert_timestamps(timestamps):
        frame = pd.DataFrame({"v": timestamps})
        if convert_frame == "csv":
            return write_file(timestamps)
        if convert_frame == "parquet":
            frame.assign(y=np.arange(len(frame)) % 7).to_parquet("new.parquet")
            return "new.parquet"
        return convert_frame(frame)

    local_days = DAYS.tz_localize(NEW_YORK)
    model = fit_model(convert_timestamps(local_days))
    for zone in (NEW_YORK, "UTC", "Asia/Tokyo"):
        data = convert_timestamps(local_days.tz_convert(zone))
        assert_array_equal(encode_values(model, data), to_seconds(*local_days))
    with pytest.raises(ValueError, match=r"without a time zone instead of .* time zone.*'v'"):
        model.predict(convert_timestamps(DAYS))

    model = fit_model(convert_timestamps(DAYS))
    data = convert_timestamps(DAYS.tz_localize("UTC"))
    assert_array_equal(encode_values(model, data), to_seconds(*DAYS))
    with pytest.raises(ValueError, match=r"time zone.* instead of a date without a time zone.*'v'"):
        model.predict(convert_timestamps(local_days))


def test_missing_cell_of_any_type_fits_a_date_column():
    model = fit_model(pd.DataFrame({"v": DAYS.tz_localize(NEW_YORK)}))
    for cell in (None, np.nan, pd.NaT):
        assert np.isnan(model.predict(pd.DataFrame({"v": [cell]})))


DURATIONS = pd.to_timedelta(np.arange(60), "h")
DURATION_DATA_FACTORIES = {
    "pandas": lambda: pd.DataFrame({"v": DURATIONS}),
    "pandas with Arrow": lambda: pd.DataFrame({"v": DURATIONS}, dtype="duration[ms][pyarrow]"),
    "objects": lambda: pd.DataFrame({"v": DURATIONS.to_pytimedelta()}, dtype=object),
    "polars": lambda: pl.DataFrame({"v": DURATIONS.to_numpy("timedelta64[ms]")}),
    "arrow": lambda: pa.table({"v": DURATIONS}),
    "numpy": lambda: DURATIONS.to_numpy("timedelta64[h]")[:, None],
    "numpy scalars": lambda: np.array([[np.timedelta64(hour, "h")] for hour in range(60)], object),
    "csv": lambda: write_file(DURATIONS),
    "csv of hours": lambda: write_file([f"{hour}:00:00" for hour in range(60)]),
}


@pytest.mark.parametrize("source", DURATION_DATA_FACTORIES)
def test_duration_is_a_number_of_seconds_in_every_library(source):
    data = DURATION_DATA_FACTORIES[source]()
    y = "y" if isinstance(data, str) else np.arange(60.0)
    estimator = mlprune.MLPRegressor((2,), max_iter=1, random_state=0).fit(data, y)
    assert list(estimator.column_kinds_.values()) == ["numeric"]
    for name, create_data in DURATION_DATA_FACTORIES.items():
        new_data = create_data()
        if isinstance(new_data, str):
            new_data = Files(new_data).select(["v"])
        values = encode_values(estimator.model_, new_data)
        assert_array_equal(values, 3600 * np.arange(60), err_msg=name)


def test_time_of_day_is_the_same_in_a_file_and_in_a_frame():
    times = [dt.time(hour % 24, 30) for hour in range(48)]
    model = fit_model(write_file(times, path="train.csv"))
    assert model.encoding.column_kinds == ("date",)
    for data in (
        write_file(["6:30 PM"]),
        pd.DataFrame({"v": [dt.time(18, 30)]}),
        pl.DataFrame({"v": [dt.time(18, 30)]}),
        pd.DataFrame({"v": pd.to_timedelta([18.5], "h")}),
    ):
        assert_array_equal(encode_values(model, data), [18.5 * 3600])
    with pytest.raises(ValueError, match="90000 seconds instead of a time of day"):
        model.predict(pd.DataFrame({"v": pd.to_timedelta([25], "h")}))


@pytest.mark.parametrize(
    ("training_values", "values", "message"),
    [
        (np.linspace(0, 1, 60), DAYS, "a date without a time zone instead of a number"),
        (np.linspace(0, 1, 60), DURATIONS, "a duration of 0 seconds instead of a number"),
        (DURATIONS, [1.5], "the number 1.5 instead of a duration"),
        (DAYS, [dt.time(9)], "a time of day instead of a date"),
    ],
)
def test_values_of_another_type_are_rejected_by_every_entry_point(training_values, values, message):
    X = pd.DataFrame({"v": training_values})
    model = fit_model(X)
    new_X = pd.DataFrame({"v": [*values] * 2})
    new_y = np.arange(len(new_X))
    with pytest.raises(ValueError, match=message):
        model.predict(new_X)
    with pytest.raises(ValueError, match=message):
        mlprune.sensitivity(model, new_X)
    with pytest.raises(ValueError, match=message):
        mlprune.prune(model, new_X)
    with pytest.raises(ValueError, match=message):
        mlprune.prune(model, X, validation_data=(new_X, new_y))


def test_validation_file_and_its_target_follow_the_training_file():
    training_frame = pd.DataFrame({"v": GROUPED_BY_COMMA, "y": GROUPED_BY_COMMA})
    training_frame.to_csv("train.csv", sep=";", index=False, quoting=csv.QUOTE_ALL)
    Path("new.csv").write_text('v;y\n"750,000";"750,000"\n"820,000";"820,000"\n')
    X = pd.DataFrame({"v": [750_000, 820_000]})
    curves = [
        mlprune.MLPRegressor((2,), max_iter=3, random_state=0)
        .fit("train.csv", "y", validation_data=validation_data)
        .validation_errors_
        for validation_data in [(X, X.v), ("new.csv", "y"), (Files("new.csv"), "y")]
    ]
    assert_allclose(curves[1:], [curves[0]] * 2)


def test_pruned_model_keeps_the_schema():
    source = fit_model(write_file(GROUPED_BY_COMMA, path="train.csv"))
    for data in (write_file(["750,000", "820,000", "12,500"]), pd.DataFrame({"v": [1, 5, 9]})):
        model = mlprune.prune(source, data, retrain=False, always_keep=["v"]).model
        assert read_numbers(model, write_file(["640,000"], path="one.csv")) == [640_000]


def test_frame_with_mixed_label_types_is_matched_by_label(rng):
    X = pd.DataFrame(rng.normal(size=(50, 3)), columns=["age", 2020, 2021])
    model = mlprune.MLPRegressor((2,), max_iter=1).fit(X, X["age"]).model_
    assert_array_equal(model.encode(X[[2021, 2020, "age"]]), X)
    encoding = model.encoding.select_inputs([1, 2])
    assert_array_equal(encoding.encode(X[[2021, 2020]]).inputs, X[[2020, 2021]])


def test_error_lists_only_the_first_absent_columns():
    names = [f"g{index}" for index in range(500)]
    network = mlprune.Network([np.ones((500, 1))], [[0]], ["identity"], input_names=names)
    with pytest.raises(ValueError, match="'g19' and 480 more"):
        network.predict(pd.DataFrame({"other": [1.0]}))


def test_string_view_columns_are_read_like_strings():
    frame = pl.DataFrame(
        {"day": ["2024-01-02", None], "amount": ["1,5", "2"], "city": ["Lima", "NA"]}
    ).with_columns(level=pl.col("city").cast(pl.Categorical), code=pl.col("city").cast(pl.Binary))
    frame.write_ipc("table.arrow")
    frame.write_parquet("table.parquet")
    assert list(Files("table.arrow").kinds.values())[:3] == ["date", "numeric", "categorical"]
    pd.testing.assert_frame_equal(Files("table.arrow").read(), Files("table.parquet").read())


@pytest.mark.parametrize("column", ["income", "plan"])
def test_row_without_values_is_predicted_only_if_training_had_missing_cells(column, rng):
    X = pd.DataFrame({"income": rng.normal(size=200), "plan": rng.choice(["a", "b"], 200)})
    X = X[[column]]
    is_missing = rng.random(200) < 0.2
    incomplete_X = X.mask(is_missing[:, None])
    estimator = mlprune.MLPClassifier((4,), random_state=0)
    assert_array_equal(estimator.fit(incomplete_X, is_missing).predict(incomplete_X), is_missing)
    probabilities = estimator.fit(X, is_missing).predict_proba(incomplete_X)
    assert_array_equal(np.isnan(probabilities[:, 0]), is_missing)
