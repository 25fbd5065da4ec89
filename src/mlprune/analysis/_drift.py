"""Detection of drift: a difference between new rows and a model's training rows."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mlprune._utils import Diagnostic, Tabular, create_diagnostic, format_messages
from mlprune.data import (
    DATE,
    TableLike,
    is_stream,
    read_chunks,
    take_rows,
    take_spaced_rows,
    to_level_name,
)
from mlprune.encoding import EncodedRows, Histogram, TrainingDistributions
from mlprune.interop import ModelLike, as_model
from mlprune.model import Model, predict_encoded_rows

_MAX_SAMPLE_CELLS = 2**20
_SAMPLE_SIZE_RANGE = (1000, 20_000)
_FALSE_ALARM_RATE = 0.01  # for a whole batch, however many variables it has
# In a large batch any change is significant, so it must also reach Cohen's small effect size, h.
_MIN_EFFECT_SIZE = 0.2


class _Variable(NamedTuple):
    """The values of a column or a prediction. If it has `levels`, they are indices of those."""

    name: str
    values: np.ndarray
    levels: Sequence[str] | None = None

    def create_histogram(self) -> Histogram:
        if self.levels is None:
            return Histogram.from_numbers(self.values)
        return Histogram.from_levels(self.values, len(self.levels))


class _Comparison(NamedTuple):
    """The condition on a variable whose frequency changed most significantly."""

    name: str
    is_prediction: bool
    condition: str
    training_fraction: float
    fraction: float
    p_value: float
    drifted: bool


@dataclass(frozen=True, eq=False, repr=False)
class Drift(Tabular):
    """Compares each kept column of some rows, and their predictions, with the training rows.

    Its table has a row for each variable. The row gives the ``condition`` whose frequency changed
    most, the fractions of the training rows and of the new rows that meet it, a bound on the
    p-value that is adjusted for all the comparisons, and whether the variable ``drifted``.
    """

    _comparisons: tuple[_Comparison, ...]
    n_rows: int

    @property
    def drifted(self) -> list[str]:
        """The names of the columns and predictions that drifted."""
        return [comparison.name for comparison in self._comparisons if comparison.drifted]

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """A record for each column or prediction that drifted."""
        return tuple(
            create_diagnostic(
                "prediction_drift" if comparison.is_prediction else "column_drift",
                name=comparison.name,
                condition=comparison.condition,
                training_fraction=comparison.training_fraction,
                fraction=comparison.fraction,
            )
            for comparison in self._comparisons
            if comparison.drifted
        )

    @property
    def notes(self) -> tuple[str, ...]:
        """The messages of :attr:`diagnostics`."""
        return format_messages(self.diagnostics)

    def format_heading(self) -> str:
        return (
            f"In {self.n_rows:,} rows, {len(self.drifted)} of {len(self._comparisons)} variables "
            "drifted"
        )

    def to_dict(self) -> dict[str, Any]:
        """Return a table with a row for each variable, those that drifted first."""
        rows = sorted(self._comparisons, key=lambda row: (not row.drifted, row.p_value))
        return {name: [getattr(row, name) for row in rows] for name in _Comparison._fields}


def detect_drift(model: ModelLike, X: TableLike, *, n_jobs: int | None = None) -> Drift:
    """Test whether the rows of ``X`` are distributed like the rows that ``model`` was fitted on.

    Each kept column except dates is tested, and so are the predictions. Independent rows that are
    drawn like the training rows raise a false alarm in fewer than 1% of batches. Files and chunks
    are read one chunk at a time.
    """
    model = as_model(model)
    monitor = DriftMonitor(model)
    X = model.opened(X)
    for table in (chunk.table for chunk in read_chunks(X)) if is_stream(X) else [X]:
        model.answer(table, np.asarray, n_jobs, observe=monitor.add_rows)
    return monitor.compare()


def attach_distributions(model: Model, rows: TableLike, n_jobs: int | None) -> Model:
    """Return `model` with the distributions of a sample of its in-memory training `rows`."""
    row_count = np.clip(_MAX_SAMPLE_CELLS // max(1, model.network.n_inputs), *_SAMPLE_SIZE_RANGE)
    sample = take_rows(rows, take_spaced_rows(np.arange(len(rows)), row_count))
    encoded = model.encoding.encode(sample, n_jobs)
    predictions = predict_encoded_rows(model, encoded, n_jobs)
    distributions = TrainingDistributions(
        columns={item.name: item.create_histogram() for item in _iter_columns(model, encoded)},
        predictions=tuple(item.create_histogram() for item in _iter_outputs(model, predictions)),
    )
    return replace(model, distributions=distributions)


class DriftMonitor:
    """Counts new rows in the bins of a model's training distributions, in constant memory."""

    def __init__(self, model: Model) -> None:
        if model.distributions is None:
            raise ValueError(
                "The model stores no training distributions, so drift cannot be detected. Only the "
                "result of fit, prune or distill in release 0.3.0 or later has them."
            )
        self._model = model
        self._distributions = model.distributions
        self._lock = threading.Lock()
        self._row_count = 0
        self._counts: list[np.ndarray] = []
        self._variables: list[tuple[_Variable, Histogram]] = []

    def add_rows(self, encoded: EncodedRows, predictions: np.ndarray) -> None:
        """Count one block of rows. Several threads may call this at once."""
        columns = _iter_columns(self._model, encoded)
        outputs = _iter_outputs(self._model, predictions)
        variables = [(column, self._distributions.columns[column.name]) for column in columns]
        variables += zip(outputs, self._distributions.predictions, strict=True)
        counts = [
            histogram.count_values(variable.values, len(variable.levels or ()))
            for variable, histogram in variables
        ]
        with self._lock:
            self._counts = (
                [*map(np.add, counts, self._counts, strict=True)] if self._counts else counts
            )
            self._variables = variables
            self._row_count += len(predictions)

    def compare(self) -> Drift:
        """Test the rows that were counted."""
        test_count = sum(map(len, self._counts))
        comparisons = []
        for index, (variable, histogram) in enumerate(self._variables):
            conditions, masks = _list_conditions(histogram, variable.levels)
            counts = np.array([histogram.counts, self._counts[index]])
            fractions, nats = _compare_fractions(counts @ masks.T, counts.sum(axis=1)[:, None])
            # This is the Chernoff bound on both tails, with the Bonferroni correction.
            p_values = np.minimum(1, 2 * test_count * np.exp(-nats))
            angles = 2 * np.arcsin(np.sqrt(fractions))
            is_large = np.abs(angles[1] - angles[0]) >= _MIN_EFFECT_SIZE
            has_drifted = is_large & (p_values < _FALSE_ALARM_RATE)
            best = np.lexsort([nats, has_drifted])[-1]
            comparison = _Comparison(
                name=variable.name,
                is_prediction=index >= len(self._distributions.columns),
                condition=conditions[best],
                training_fraction=float(fractions[0, best]),
                fraction=float(fractions[1, best]),
                p_value=float(p_values[best]),
                drifted=bool(has_drifted[best]),
            )
            comparisons.append(comparison)
        return Drift(tuple(comparisons), self._row_count)


def _iter_columns(model: Model, encoded: EncodedRows) -> Iterator[_Variable]:
    """Yield the used columns, except dates, which new rows are expected to change."""
    encoding = model.encoding
    values_by_column = encoding.encoder.extract_numbers(encoded) | encoded.level_indices
    for column_index, values in sorted(values_by_column.items()):
        if encoding.column_kinds[column_index] != DATE:
            name = encoding.column_names[column_index]
            yield _Variable(name, values, encoding.levels.get(column_index))


def _iter_outputs(model: Model, predictions: np.ndarray) -> Iterator[_Variable]:
    """Yield each predicted target or probability or, for more than two classes, the label."""
    codec = model.targets
    if codec.classes is None or codec.is_multilabel:
        for index, values in enumerate(predictions.T):
            default_name = "y" if predictions.shape[1] == 1 else f"y{index}"
            yield _Variable(
                codec.output_names[index] if codec.output_names else default_name, values
            )
        return
    labels = list(map(to_level_name, codec.classes.tolist()))
    if len(labels) == 2:
        yield _Variable(f"P({labels[1]})", predictions[:, 1])
    else:
        is_missing = np.isnan(predictions[:, 0])
        label_indices = np.where(is_missing, len(labels) + 1, predictions.argmax(axis=1))
        yield _Variable("class", label_indices, labels)


def _list_conditions(
    histogram: Histogram, levels: Sequence[str] | None
) -> tuple[list[str], np.ndarray]:
    """Return the conditions to test, and for each a mask of the bins that meet it."""
    masks = np.eye(len(histogram.counts), dtype=int)
    if histogram.edges is None:
        assert levels is not None
        conditions = [f"is {levels[index]!r}" for index in histogram.level_indices]
        return [*conditions, "is a rare level", "is an unseen level", "is missing"], masks
    conditions = [f"is at most {edge:.6g}" for edge in histogram.edges]
    return [*conditions, "is missing"], np.vstack([masks.cumsum(axis=0)[:-2], masks[-1]])


def _compare_fractions(counts: np.ndarray, totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the fractions of two samples, and the log-likelihood ratios of their differences."""
    totals = np.maximum(totals, 1)
    observed = np.stack([counts, totals - counts])
    expected = observed.sum(axis=1, keepdims=True) * (totals / totals.sum())
    log_ratios = np.log(np.maximum(observed, 1) / np.where(expected > 0, expected, 1))
    return counts / totals, (observed * log_ratios).sum(axis=(0, 1))
