"""Fixtures that the import and export tests share."""

from contextlib import closing
from importlib import import_module
from itertools import pairwise

import numpy as np
import pytest
from databases import Database, start_postgres

from mlprune import Network


@pytest.fixture
def rows():
    """A standard normal matrix of 40 rows and 4 columns."""
    return np.random.default_rng(0).normal(size=(40, 4))


@pytest.fixture
def make_network():
    """A factory of networks with standard normal weights and biases."""

    def create_network(layer_sizes, activations, dtype=np.float64, seed=0, **options):
        rng = np.random.default_rng(seed)
        weights = [rng.normal(size=shape).astype(dtype) for shape in pairwise(layer_sizes)]
        biases = [rng.normal(size=width).astype(dtype) for width in layer_sizes[1:]]
        return Network(weights, biases, activations, **options)

    return create_network


@pytest.fixture(scope="session", params=["duckdb", "sqlite", "postgres"])
def database(request):
    """Yield a `Database` of each supported dialect."""
    if request.param == "postgres":
        context = start_postgres()
    else:
        module = import_module("duckdb" if request.param == "duckdb" else "sqlite3")
        context = closing(module.connect(":memory:"))
    with context as connection:
        yield Database(request.param, connection)
