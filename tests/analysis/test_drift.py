"""Tests of `detect_drift`: its false alarms, its power, and its independence of the chunking."""

import numpy as np
import pandas as pd
import pytest

import mlprune

pytestmark = pytest.mark.filterwarnings("ignore::mlprune.ExtrapolationWarning")


def draw_rows(rng, row_count):
    return pd.DataFrame(
        {
            "normal": rng.normal(size=row_count),
            "skewed": rng.lognormal(0, 1.5, row_count),
            "ties": rng.poisson(0.3, row_count),
            "sparse": np.where(rng.random(row_count) < 0.1, np.nan, rng.random(row_count)),
            "level": rng.choice(list("abcd"), row_count, p=[0.7, 0.2, 0.09, 0.01]),
        }
    )


def fit_model(rng, row_count):
    X = draw_rows(rng, row_count)
    y = X.normal + X.ties + rng.normal(size=row_count) > 1
    return mlprune.MLPClassifier((4,), max_iter=5, random_state=0, n_jobs=1).fit(X, y)


@pytest.fixture(scope="module")
def model():
    return fit_model(np.random.default_rng(1), 3000)


def test_false_alarms_are_rare_for_any_sizes_of_training_set_and_batch(rng):
    alarms = []
    for training_row_count in [40, 200, 2000] * 5:
        model = fit_model(rng, training_row_count)
        for row_count in [1, 10, 100, 3000] * 5:
            alarms.append(bool(mlprune.detect_drift(model, draw_rows(rng, row_count)).drifted))
    assert np.mean(alarms) < 0.01


@pytest.mark.parametrize(
    ("column", "change"),
    [
        ("normal", lambda values: values + 0.5),
        ("normal", lambda values: values * 2),
        ("skewed", lambda values: values * 100),
        ("ties", lambda values: values * 0),
        ("sparse", lambda values: values.mask(values.index % 3 == 0)),
        ("level", lambda values: values.replace("b", "unseen")),
        ("level", lambda values: values.replace("a", "b")),
    ],
)
def test_only_the_changed_column_drifts(model, rng, column, change):
    rows = draw_rows(rng, 1000)
    rows[column] = change(rows[column])
    drift = mlprune.detect_drift(model, rows)
    assert set(drift.drifted) - {"P(True)"} == {column}
    assert f"The column {column} has drifted" in drift.notes[0]


def test_fractions_equal_direct_counts(model, rng):
    rows = draw_rows(rng, 500).assign(normal=lambda frame: frame.normal + 2)
    table = mlprune.detect_drift(model, rows).to_frame().set_index("name")
    values_by_name = {"normal": rows.normal, "P(True)": model.predict_proba(rows)[:, 1]}
    for name, values in values_by_name.items():
        threshold = float(table.condition[name].removeprefix("is at most "))
        assert table.fraction[name] == pytest.approx(np.mean(values <= threshold), abs=0.003)
        assert table.drifted[name]


def test_tiny_change_in_a_huge_batch_is_no_drift(model, rng):
    rows = draw_rows(rng, 200_000).assign(normal=lambda frame: frame.normal + 0.05)
    assert mlprune.detect_drift(model, rows).drifted == []


def test_chunks_and_a_saved_model_give_the_same_table(model, rng, tmp_path):
    rows = draw_rows(rng, 900)
    mlprune.save(model, tmp_path / "m.npz")
    chunked = mlprune.detect_drift(mlprune.load(tmp_path / "m.npz"), [rows[:100], rows[100:]])
    assert chunked.to_dict() == mlprune.detect_drift(model, rows).to_dict()


def test_model_without_distributions_is_refused():
    with pytest.raises(ValueError, match="no training distributions"):
        mlprune.detect_drift(mlprune.Network([[[1.0]]], [[0.0]], ["identity"]), [[1.0]])
