"""Detection of identifier, row-number and numeric date columns."""

import numpy as np
import pytest

from mlprune.encoding._identifiers import detect_identifier_column

RNG = np.random.default_rng(0)
DISTINCT_INTEGERS = RNG.permutation(100_000)[:200].astype(float)


@pytest.mark.parametrize(
    ("column_name", "values", "is_identifier"),
    [
        ("1", np.arange(1.0, 201), True),
        ("Unnamed: 0", DISTINCT_INTEGERS, True),
        ("sample", RNG.permutation(200), True),
        ("PassengerId", DISTINCT_INTEGERS, True),
        ("order_no", np.sort(DISTINCT_INTEGERS), True),
        ("name", np.array([f"n{i}" for i in range(200)] + [None], object), True),
        ("SaleDate", 45_292 + np.arange(200) // 3, True),
        ("date", 20240101 + np.arange(200) % 28, True),
        ("days to due date", np.arange(200) % 28, False),
        ("x", np.linspace(0, 1, 200), False),
        ("x", np.arange(200), False),
        ("year", np.arange(1900, 2020), False),
        ("price", DISTINCT_INTEGERS, False),
        ("price", np.sort(DISTINCT_INTEGERS), False),
        ("acid", DISTINCT_INTEGERS, False),
        ("price index", DISTINCT_INTEGERS, False),
        ("store_id", RNG.integers(5, size=200), False),
        ("colour", RNG.choice(["a", "b"], 200).astype(object), False),
        ("empty", np.full(200, np.nan), False),
    ],
)
def test_identifier_is_detected_from_name_and_values(column_name, values, is_identifier):
    reason = detect_identifier_column(column_name, values)
    assert (reason is not None) == is_identifier
