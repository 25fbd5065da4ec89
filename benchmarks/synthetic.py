"""Generate reproducible synthetic networks, datasets and files."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mlprune import Network

if TYPE_CHECKING:
    import pandas as pd

RELEVANT_COLUMN_COUNT = 5
_UNIFORM_RANGE = 12**0.5  # The width of a uniform distribution with variance 1.


def parse_layer_sizes(shape: str) -> tuple[int, ...]:
    """Return the layer sizes in a string such as ``20-10-4``."""
    return tuple(map(int, shape.split("-")))


def format_layer_sizes(layer_sizes: Sequence[int]) -> str:
    """Return `layer_sizes` as a string such as ``20-10-4``."""
    return "-".join(map(str, layer_sizes))


def make_network(
    layer_sizes: Sequence[int],
    hidden_activation: str = "tanh",
    dtype: str = "float32",
    output_activation: str = "identity",
) -> Network:
    """Return a random network whose activations neither saturate nor vanish."""
    rng = np.random.default_rng(0)
    weights = [
        rng.normal(0, fan_in**-0.5, (fan_in, fan_out)).astype(dtype)
        for fan_in, fan_out in pairwise(layer_sizes)
    ]
    biases = [rng.normal(0, 0.1, width).astype(dtype) for width in layer_sizes[1:]]
    activations = [hidden_activation] * (len(layer_sizes) - 2)
    activations.append(output_activation)
    return Network(weights, biases, activations)


def make_inputs(
    row_count: int, column_count: int, dtype: str = "float32", seed: int = 1
) -> np.ndarray:
    """Return a matrix of independent uniform columns with mean 0 and variance 1."""
    X = np.random.default_rng(seed).random((row_count, column_count), dtype=np.dtype(dtype))
    X -= 0.5
    X *= _UNIFORM_RANGE
    return X


def make_regression(
    row_count: int, column_count: int, seed: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Return `X` and `y` for the first regression problem of Friedman (1991).

    The target depends only on the first `RELEVANT_COLUMN_COUNT` columns.
    """
    X = make_inputs(row_count, column_count, seed=seed)
    x1, x2, x3, x4, x5 = X[:, :RELEVANT_COLUMN_COUNT].T / _UNIFORM_RANGE + 0.5
    signal = 10 * np.sin(np.pi * x1 * x2) + 20 * (x3 - 0.5) ** 2 + 10 * x4 + 5 * x5
    noise_rng = np.random.default_rng([seed, 1])
    return X, signal + noise_rng.standard_normal(row_count, dtype=np.float32)


def make_sparse_regression(
    row_count: int, column_count: int, seed: int = 1
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Return `X`, `y` and the sorted indices of the four columns that `y` depends on.

    Two effects are linear, one is sigmoidal and one is quadratic.
    """
    X = make_inputs(row_count, column_count, seed=seed)
    rng = np.random.default_rng([seed, 1])
    relevant_indices = rng.choice(column_count, 4, replace=False)
    x1, x2, x3, x4 = X[:, relevant_indices].T
    signal = 2 * x1 - 1.5 * x2 + 1.5 * np.tanh(3 * x3) + 1.2 * x4**2
    y = signal + 0.3 * rng.standard_normal(row_count)
    return X, y, sorted(relevant_indices.tolist())


def to_frame(X: np.ndarray, y: np.ndarray | None = None) -> pd.DataFrame:
    """Return a data frame with the columns ``x0``, ``x1``, ... and, unless it is None, ``y``."""
    import pandas as pd

    frame = pd.DataFrame(X, columns=[f"x{index}" for index in range(X.shape[1])])
    return frame if y is None else frame.assign(y=y)


def write_table(path: Path, X: np.ndarray, y: np.ndarray | None = None) -> None:
    """Write a .csv, .parquet or .npy file, by the suffix of `path`. A .npy file omits `y`."""
    if path.suffix == ".npy":
        np.save(path, X)
        return
    import pyarrow as pa
    from pyarrow import csv, parquet

    table = pa.Table.from_pandas(to_frame(X, y), preserve_index=False)
    if path.suffix == ".csv":
        csv.write_csv(table, path)
    else:
        parquet.write_table(table, path)
