"""Tests of `distill`, with teachers whose outputs have a closed form."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.tree import DecisionTreeRegressor

import mlprune
from mlprune.report import write_report

FAST = {"max_iter": 10, "n_jobs": 1}


def draw_rows(rng, row_count=400):
    return pd.DataFrame(
        {
            "noise": rng.normal(size=row_count),
            "size": rng.normal(size=row_count).astype(np.float32),
            "rooms": rng.integers(1, 6, row_count),
            "kind": pd.Categorical(rng.choice(["flat", "house"], row_count)),
        }
    )


def compute_price(rows):
    return np.abs(np.asarray(rows["size"])) + np.asarray(rows["kind"] == "house")


def test_function_is_imitated_from_the_columns_that_it_reads(rng, tmp_path):
    X = draw_rows(rng)
    batches = []

    def teacher(rows):
        batches.append(rows)
        return compute_price(rows)

    result = mlprune.distill(teacher, X, max_parameters=100, max_iter=30, n_jobs=1)
    assert result.model.columns == ["size", "kind"]
    assert result.model.n_parameters <= 100
    new_rows = draw_rows(rng)
    assert root_mean_squared_error(compute_price(new_rows), result.model.predict(new_rows)) < 0.1
    assert result.evaluation.fidelity.error < 0.15
    assert all(batch.dtypes.equals(X.dtypes) for batch in batches)
    assert len(pd.concat(batches).drop_duplicates()) > 2 * len(X)

    mlprune.save(result, tmp_path / "m.npz")
    assert mlprune.load(tmp_path / "m.npz").evaluation.fidelity == result.evaluation.fidelity
    write_report(result, tmp_path / "report.html")
    assert "Fidelity to the teacher" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("class_count", [2, 3])
def test_errors_of_teacher_and_student_equal_scikit_learns(rng, class_count):
    X = draw_rows(rng, 900)
    noisy_prices = compute_price(X) + rng.normal(0, 0.3, len(X))
    y = np.array(["a", "b", "c"])[pd.qcut(noisy_prices, class_count, labels=False)]
    teacher = HistGradientBoostingClassifier(max_iter=20).fit(X[:600], y[:600])
    result = mlprune.distill(teacher, X[:600], y[:600], validation_data=(X[600:], y[600:]), **FAST)
    scores = result.evaluation.scores
    teacher_loss = log_loss(y[600:], teacher.predict_proba(X[600:]))
    assert_allclose(scores["teacher"].error, teacher_loss, rtol=1e-4)
    assert_allclose(scores["teacher"].error_rate, 1 - teacher.score(X[600:], y[600:]), rtol=1e-4)
    student_loss = log_loss(y[600:], result.model.predict_proba(X[600:]))
    assert_allclose(scores["pruned"].error, student_loss, rtol=0.05)
    assert student_loss < 1.1 * teacher_loss
    assert "teacher_error_optimistic" not in [item.code for item in result.diagnostics]


def test_error_on_the_teachers_training_rows_is_called_optimistic(rng):
    X = rng.normal(size=(300, 2))
    y = X[:, 0] + rng.normal(0, 0.3, 300)
    result = mlprune.distill(DecisionTreeRegressor().fit(X, y), X, y, **FAST)
    assert result.evaluation.scores["teacher"].error < 1e-5
    assert "teacher_error_optimistic" in [item.code for item in result.diagnostics]


def test_polars_rows_and_files_reach_the_teacher_as_frames(rng, tmp_path):
    X = draw_rows(rng).astype({"kind": str})
    X.assign(price=compute_price(X)).to_csv(tmp_path / "rows.csv", index=False)
    for rows, y, expected_type in [
        (pl.from_pandas(X), None, pl.DataFrame),
        (tmp_path / "rows.csv", "price", pd.DataFrame),
    ]:

        def teacher(batch, expected_type=expected_type):
            assert type(batch) is expected_type
            assert list(batch.columns) == list(X.columns)
            return compute_price(batch)

        assert {"size", "kind"} <= set(mlprune.distill(teacher, rows, y, **FAST).model.columns)


def test_module_of_logits_becomes_a_classifier(rng):
    X = rng.normal(size=(300, 3))
    module = torch.nn.Linear(3, 1)
    module.weight.data = torch.tensor([[2.0, 0, 0]])
    module.bias.data.zero_()
    model = mlprune.distill(module, X, task="classification", **FAST).model
    assert np.abs(model.predict_proba(X)[:, 1] - expit(2 * X[:, 0])).mean() < 0.03


def test_monotonic_constraint_overrides_the_teacher(rng):
    X = draw_rows(rng)
    model = mlprune.distill(compute_price, X, monotonic_cst={"size": 1}, **FAST).model
    sweep = X.iloc[[0] * 50].assign(size=np.linspace(-3, 3, 50))
    assert np.diff(model.predict(sweep)).min() >= -1e-6


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (lambda rows: rows["absent"], "raised KeyError"),
        (lambda rows: np.where(rows["rooms"] == 3, np.nan, 1.0), "NaN or infinity.*rooms=3"),
        (lambda rows: np.zeros(3), r"shape \(3,\) for 400 rows"),
        (lambda rows: None, "returned a NoneType"),
        (lambda rows: np.ones(len(rows)), "same outputs for every row"),
    ],
)
def test_faulty_teacher_is_a_clear_error(rng, teacher, message):
    with pytest.raises(ValueError, match=message):
        mlprune.distill(teacher, draw_rows(rng), **FAST)


class ResidualModule(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 2)

    def forward(self, x):
        return x * torch.relu(self.linear(x))


@pytest.mark.parametrize(
    "model", [DecisionTreeRegressor().fit([[0], [1]], [0, 1]), compute_price, ResidualModule()]
)
def test_refusal_of_an_importer_names_distill(model):
    with pytest.raises((TypeError, ValueError), match=r"mlprune\.distill"):
        mlprune.as_model(model)
