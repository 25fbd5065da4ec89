"""Tests of CSV output."""

import csv
import io

import numpy as np
import pandas as pd

from mlprune.data.files import write_csv


def write_and_parse(*frames):
    """Write `frames` as CSV, and return the rows that `csv.reader` parses from the output."""
    file = io.BytesIO()
    write_csv(iter(frames), file)
    return list(csv.reader(io.StringIO(file.getvalue().decode(), newline="")))


def test_formula_like_text_is_escaped():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " =1", "-1\n=2"]
    safe_values = ["-1", "-2.5e3", 'a,"b"', "a=b"]
    expected = ["'" + text for text in ["=x", *formulas]] + safe_values
    for dtype in (object, "category"):
        rows = write_and_parse(pd.DataFrame({"=x": pd.Series(formulas + safe_values, dtype=dtype)}))
        assert [row[0] for row in rows] == expected


def test_numbers_round_trip_exactly_under_one_header():
    values = np.random.default_rng(0).normal(size=(20, 2))
    frame = pd.DataFrame(values, columns=["a", "b"])
    header, *rows = write_and_parse(frame[:0], frame[:5], frame[5:])
    assert header == ["a", "b"]
    np.testing.assert_array_equal(np.array(rows, float), values)


def test_missing_value_in_a_single_column_keeps_its_row():
    rows = write_and_parse(pd.DataFrame({"a": [1, np.nan, -2]}))
    assert rows == [["a"], ["1"], [""], ["-2"]]
