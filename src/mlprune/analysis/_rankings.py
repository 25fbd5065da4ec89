"""Baseline input rankings: saliency, correlation and connection weights.

Zurada, Malinowski and Usui (1997) compare their sensitivity measure with the first two.
"""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, get_args

import numpy as np

from mlprune._utils import (
    ConnectionWeightMethod,
    OutputKind,
    Tabular,
    Task,
    check_choice,
    check_number,
)
from mlprune.analysis._directions import find_run_starts
from mlprune.analysis._input_nodes import group_repeated_inputs, linearize_input_weights
from mlprune.analysis._sensitivity import sensitivity
from mlprune.analysis._summary_statistics import SummaryStatistics
from mlprune.data import Table, TableLike, require_finite, to_target_table
from mlprune.encoding import Encoding, TargetCodec
from mlprune.interop import ModelLike, as_model, verify_import
from mlprune.model import Model

_ELEMENTS_PER_CHUNK = 2**22
# A floor that avoids division by zero.
_MIN_DENOMINATOR = 1e-300


@dataclass(frozen=True, eq=False, repr=False)
class Ranking(Tabular):
    """Dimensionless scores of a model's inputs.

    Attributes
    ----------
    matrix : The score of each input for each output, with shape ``(n_outputs, n_inputs)``.
    importance : The overall score of each input.
    """

    measure: str
    input_names: tuple[str, ...]
    matrix: np.ndarray
    importance: np.ndarray

    def scores(self) -> np.ndarray:
        """Return each input's entry of ``matrix`` with the largest magnitude, keeping its sign."""
        output_indices = np.abs(self.matrix).argmax(axis=0)
        return np.take_along_axis(self.matrix, output_indices[None], axis=0)[0]

    def format_heading(self) -> str:
        return f"Ranking of {len(self.input_names)} inputs (measure: {self.measure})"

    def to_dict(self) -> dict[str, Any]:
        """Return a table with a row for each input, in decreasing importance."""
        order = np.argsort(-self.importance, kind="stable")
        table = {
            "input": [self.input_names[index] for index in order],
            "importance": self.importance[order],
        }
        if self.measure == "olden":
            table["signed"] = self.scores()[order]
        return table


def saliency(
    model: ModelLike,
    X: TableLike,
    *,
    n_samples: int = 10_000,
    output: OutputKind = "auto",
    task: Task = "auto",
    random_state: Any = 0,
    n_jobs: int | None = None,
) -> Ranking:
    """Rank the raw columns by their mean absolute derivative over the bounding box of ``X``.

    The mean is taken over ``n_samples`` uniform samples of the box. It is then rescaled by the
    input and output ranges over ``X``, and summed over the outputs. These steps are equations (11),
    (14) and (21) of Zurada, Malinowski and Usui (1997). The other parameters are those of
    :func:`sensitivity`.

    Returns
    -------
    Ranking
    """
    check_number("n_samples", n_samples, 1, integer=True)
    source = model
    model = as_model(source)
    verify_import(source, model, X)
    rng = np.random.default_rng(random_state)
    compute_sensitivity = partial(
        sensitivity, model, measures="mean_abs", output=output, task=task, n_jobs=n_jobs
    )
    data_result = compute_sensitivity(X)
    bounds = data_result.inputs

    chunk_size = 1 + _ELEMENTS_PER_CHUNK // len(model.encoding.column_names)
    uniform_chunks = (
        _draw_uniform_rows(model.encoding, bounds, min(chunk_size, n_samples - start), rng)
        for start in range(0, n_samples, chunk_size)
    )
    uniform_result = compute_sensitivity(uniform_chunks)
    normalization = np.outer(
        data_result.outputs.compute_inverse_scale("range"), bounds.compute_scale("range")
    )
    matrix = uniform_result.mean_abs * normalization
    return Ranking(
        measure="saliency",
        input_names=data_result.input_names,
        matrix=matrix,
        importance=matrix.sum(axis=0),
    )


def _draw_uniform_rows(
    encoding: Encoding, bounds: SummaryStatistics, row_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draw raw rows uniformly: numbers within `bounds`, and levels from each column's levels."""
    dtype = object if encoding.level_lookups else float
    rows = np.zeros((row_count, len(encoding.column_names)), dtype)
    sample_shape = (row_count, len(bounds.min))
    rows[:, encoding.used_columns] = rng.uniform(bounds.min, bounds.max, sample_shape)
    for column_index, lookup in encoding.level_lookups.items():
        levels = list(lookup.levels) or [""]
        rows[:, column_index] = rng.choice(levels, row_count)
    return rows


def correlation(X: Any, y: Any) -> Ranking:
    """Rank the columns of ``X`` by their absolute Pearson correlation with the targets.

    A column's importance is its largest correlation over the targets: equations (23) and (24) of
    Zurada, Malinowski and Usui (1997). ``X`` must be in memory. Text labels are one-hot encoded,
    and numeric targets are used unchanged. A constant column scores 0.

    Returns
    -------
    Ranking
    """
    input_table = Table(X)
    target_table, _ = to_target_table(y)
    inputs = input_table.to_numeric(range(input_table.column_count))
    if target_table.column_count == 1 and "numeric" not in target_table.infer_column_kinds():
        targets = TargetCodec.from_labels(y).encode(y)
    else:
        targets = target_table.to_numeric(range(target_table.column_count))
    if len(inputs) != len(targets) or len(inputs) < 2:
        raise ValueError(
            "X and y must have the same number of rows, and at least 2; "
            f"got {len(inputs)} and {len(targets)}."
        )
    require_finite(inputs, input_table.column_names)
    require_finite(targets, target_table.column_names or ["y"] * targets.shape[1])

    correlations = _normalize_columns(targets).T @ _normalize_columns(inputs)
    matrix = np.minimum(np.abs(correlations), 1)
    default_names = tuple(f"x{index}" for index in range(inputs.shape[1]))
    return Ranking(
        measure="correlation",
        input_names=input_table.column_names or default_names,
        matrix=matrix,
        importance=matrix.max(axis=0),
    )


def _normalize_columns(values: np.ndarray) -> np.ndarray:
    """Center each column and scale it to unit norm. A constant column becomes exactly 0."""
    centered = values - values[0].astype(np.float64)
    centered -= centered.mean(axis=0)
    norms = np.linalg.norm(centered, axis=0)
    return centered / np.where(norms > 0, norms, 1)


def connection_weights(model: ModelLike, method: ConnectionWeightMethod = "olden") -> Ranking:
    """Rank the raw columns by the weights on their paths to each output, without using data.

    The weights apply to the scaled inputs. Both methods ignore the activation functions, so prefer
    :func:`sensitivity`. The piecewise-linear functions of an input count as one weight: the
    standard deviation of their weighted sum over the knots, relative to that of the scaled input,
    with the sign of the trend.

    Parameters
    ----------
    model
        Any model that :func:`as_model` accepts.
    method
        ``olden`` sums the signed products of the weights (Olden and Jackson, 2002). A column that
        has several distinct inputs gets the root sum of squares of their scores. ``garson``
        apportions each unit among its inputs by their absolute weights (Garson, 1991), so the
        scores of an output sum to 1.

    Returns
    -------
    Ranking
        Its ``importance`` is each column's largest absolute score over the outputs.

    Examples
    --------
    >>> network = mlprune.Network([[[3.0], [-1.0]], [[2.0]]], [[0.0], [0.0]], ["tanh", "identity"])
    >>> mlprune.connection_weights(network, "olden").matrix
    array([[ 6., -2.]])
    >>> mlprune.connection_weights(network, "garson").matrix
    array([[0.75, 0.25]])
    """
    check_choice("method", method, get_args(ConnectionWeightMethod))
    model = as_model(model)
    layer_weights = [weights.astype(np.float64) for weights in model.network.weights]
    if method == "garson":
        matrix = _compute_garson_scores(model, layer_weights)
    else:
        matrix = _compute_olden_scores(model, layer_weights)
    return Ranking(
        measure=method,
        input_names=model.encoding.used_column_names,
        matrix=matrix,
        importance=np.abs(matrix).max(axis=0),
    )


def _compute_garson_scores(model: Model, layer_weights: list[np.ndarray]) -> np.ndarray:
    """Compute Garson's scores by output and column."""
    layer_weights = [linearize_input_weights(model, layer_weights[0]), *layer_weights[1:]]
    weight_fractions = [
        abs(weights) / np.maximum(abs(weights).sum(axis=0), _MIN_DENOMINATOR)
        for weights in layer_weights
    ]
    input_scores = reduce(np.matmul, weight_fractions).T
    scores = np.add.reduceat(input_scores, find_run_starts(model.encoding.input_columns), axis=1)
    scores /= np.maximum(scores.sum(axis=1, keepdims=True), _MIN_DENOMINATOR)
    return scores


def _compute_olden_scores(model: Model, layer_weights: list[np.ndarray]) -> np.ndarray:
    """Compute Olden's scores by output and column."""
    distinct_inputs = [group[0] for group in group_repeated_inputs(model.encoding)]
    path_weights = linearize_input_weights(model, reduce(np.matmul, layer_weights))
    input_scores = path_weights[distinct_inputs].T
    column_starts = find_run_starts(model.encoding.input_columns[distinct_inputs])
    inputs_per_column = np.diff(column_starts, append=len(distinct_inputs))
    norms = np.sqrt(np.add.reduceat(input_scores**2, column_starts, axis=1))
    return np.where(inputs_per_column == 1, input_scores[:, column_starts], norms)
