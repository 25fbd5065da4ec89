"""Run exported queries on DuckDB, SQLite and PostgreSQL, and compare them with Python."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import sqlglot
from numpy.testing import assert_allclose

import mlprune
from mlprune.network import ACTIVATIONS

pytestmark = pytest.mark.filterwarnings("ignore::mlprune.ExtrapolationWarning")

HOSTILE_TEXTS = ["x'); DROP TABLE data; --", 'a"b', "back\\slash\\", "/* é", "x0", "is_valid", "$$"]


def create_network(rng, layer_sizes, activation="relu", output_activation="identity"):
    shapes = list(pairwise(layer_sizes))
    return mlprune.Network(
        [rng.normal(size=shape) / shape[0] ** 0.5 for shape in shapes],
        [rng.normal(size=width) for _, width in shapes],
        [activation] * (len(shapes) - 1) + [output_activation],
        input_names=[f"c{index}" for index in range(layer_sizes[0])],
    )


def draw_rows(rng, network, row_count=20):
    return pd.DataFrame(rng.normal(size=(row_count, network.n_inputs)), columns=network.input_names)


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name != "softmax"])
def test_activation_equals_python_for_moderate_and_extreme_inputs(database, rng, activation):
    network = create_network(rng, [3, 4, 3], activation, "softmax")
    rows = draw_rows(rng, network) * np.geomspace(0.1, 1e6, 20)[:, None]
    assert_allclose(database.predict(network, rows), network.predict(rows.to_numpy()), atol=1e-6)


def test_deep_network_runs_and_its_query_grows_with_the_parameters(database, rng):
    shallow = create_network(rng, [4] * 7, "tanh")
    deep = create_network(rng, [4] * 25, "tanh")
    lengths = [len(mlprune.to_sql(item, dialect=database.dialect)) for item in (shallow, deep)]
    assert lengths[1] < 4.5 * lengths[0]
    rows = draw_rows(rng, deep)
    assert_allclose(database.predict(deep, rows), deep.predict(rows.to_numpy()), atol=1e-9)


def test_wide_sum_stays_within_the_limit_on_expression_depth(database, rng):
    network = create_network(rng, [1, 1100, 1])
    rows = draw_rows(rng, network, 2)
    assert_allclose(database.predict(network, rows), network.predict(rows.to_numpy()), atol=1e-9)


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "poisson", "exposure": "years"},
        {"loss": "quantile", "quantile": (0.1, 0.5, 0.9)},
        {"monotonic_cst": {"age": 1}},
    ],
)
def test_losses_and_constraints_equal_python(database, rng, options):
    X = pd.DataFrame({"age": rng.normal(size=200), "years": rng.uniform(0.1, 1, 200)})
    y = rng.poisson(X.years * np.exp(X.age))
    model = mlprune.MLPRegressor((4,), max_iter=2, random_state=0, **options).fit(X, y)
    expected = model.predict(X[:20]).reshape(20, -1)
    assert_allclose(database.predict(model, X[:20]), expected, rtol=1e-9, atol=1e-9)


def test_names_and_levels_stay_text(database, rng):
    X = pd.DataFrame({name: rng.choice(HOSTILE_TEXTS, 200) for name in HOSTILE_TEXTS})
    y = pd.Series(rng.choice(["it's", 'a "b"'], 200), name="y")
    model = mlprune.MLPClassifier((3,), max_iter=2, random_state=0).fit(X, y)
    table = 'my "table"; --'
    database.create_table(X[:20], table)
    query = mlprune.to_sql(model, table, dialect=database.dialect, keep_columns=HOSTILE_TEXTS)
    names, rows = database.run_query(query)
    assert names == [*HOSTILE_TEXTS, "P(it's)"]
    assert [list(row[:-1]) for row in rows] == X[:20].to_numpy().tolist()
    assert_allclose([row[-1] for row in rows], model.predict_proba(X[:20])[:, 1], rtol=1e-9)


@pytest.mark.parametrize("dialect", ["mysql", "bigquery", "snowflake", "spark", "tsql"])
def test_other_dialects_parse_to_one_statement_with_the_same_levels(rng, dialect):
    X = pd.DataFrame({"a`b]": rng.choice(HOSTILE_TEXTS, 200)})
    model = mlprune.MLPRegressor((3,), max_iter=2, random_state=0).fit(X, rng.normal(size=200))
    (statement,) = sqlglot.parse(mlprune.to_sql(model, dialect=dialect), dialect)
    literals = {literal.this.lower() for literal in statement.find_all(sqlglot.exp.Literal)}
    assert literals >= {text.lower() for text in HOSTILE_TEXTS}
    assert "a`b]" in {column.name for column in statement.find_all(sqlglot.exp.Column)}


def test_levels_match_in_any_case_and_native_types_are_read(database, rng):
    X = pd.DataFrame(
        {
            "colour": rng.choice(["Red", "green"], 200),
            "flag": rng.random(200) < 0.5,
            "count": rng.integers(50, size=200),
        }
    )
    model = mlprune.MLPRegressor((3,), max_iter=2, random_state=0).fit(X, rng.normal(size=200))
    rows = X[:5].assign(colour=[" RED ", "Green", "NA", "", "blue"])
    outputs = database.predict(model, rows, {"count": "NUMERIC(9, 2)"})
    assert_allclose(outputs[:, 0], model.predict(rows), rtol=1e-9)


def test_absent_column_is_an_error_of_the_database(database, rng):
    network = create_network(rng, [2, 1])
    with pytest.raises(Exception, match="c1"):
        database.predict(network, draw_rows(rng, network)[["c0"]])


@pytest.mark.parametrize(("dialect", "limit"), [("postgres", "1,664"), ("sqlite", "2,000")])
def test_too_wide_a_layer_is_refused_with_the_limit(rng, dialect, limit):
    with pytest.raises(ValueError, match=f"limit of {dialect} is {limit}"):
        mlprune.to_sql(create_network(rng, [1, 2001, 1]), dialect=dialect)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dialect": "duckbd"}, "Unknown dialect 'duckbd'"),
        ({"table": "a..b"}, "table must be"),
        ({"keep_columns": "a\0"}, "NUL"),
    ],
)
def test_invalid_option_is_refused(rng, options, message):
    with pytest.raises(ValueError, match=message):
        mlprune.to_sql(create_network(rng, [2, 1]), **options)
