"""Refitting of an estimator on one fold, and its validation loss with resampled columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline

from mlprune import _kernels
from mlprune.analysis import sensitivity
from mlprune.data import Table, take_rows
from mlprune.estimators import BaseMLP, PlainMLP, PrunedMLP
from mlprune.interop import as_model
from mlprune.model import Model
from mlprune.preparation import PreparedDataset, SampleDependence, scale_targets

# Each set replaces a plain estimator's options if all of them are "auto". A larger
# `n_iter_no_change` only adds time, and a second hidden layer reduces the statistical power.
_AUTO_OVERRIDES: list[dict[str, Any]] = [
    {"n_iter_no_change": 25},
    {"hidden_layer_sizes": 100, "activation": "relu", "solver": "adam"},
]
# Draws are evaluated in batches of about this many input values.
_ELEMENTS_PER_BATCH = 2**21


def _is_auto(value: object) -> bool:
    return isinstance(value, str) and value == "auto"


def refit_estimator(
    estimator: BaseEstimator,
    dataset: PreparedDataset,
    dependence: SampleDependence,
    row_indices: np.ndarray,
    seed: int,
    n_jobs: int,
) -> Model:
    """Fit a clone of `estimator` on the rows at `row_indices`, and return its model.

    `seed` replaces each `random_state` that is None. A pruned estimator gets the sample groups.
    """
    estimator = clone(estimator)
    parameters = estimator.get_params()
    seeds = {
        name: seed
        for name, value in parameters.items()
        if name.endswith("random_state") and value is None
    }
    estimator.set_params(**seeds)
    if isinstance(estimator, BaseMLP):
        estimator.set_params(n_jobs=n_jobs, verbose=False)
    if isinstance(estimator, PlainMLP):
        for overrides in _AUTO_OVERRIDES:
            if all(_is_auto(parameters[name]) for name in overrides):
                estimator.set_params(**overrides)

    raw_data = dataset.raw_data
    fit_parameters: dict[str, Any] = {}
    accepts_groups = isinstance(estimator, PrunedMLP) and estimator.group_by is None
    if accepts_groups and dependence.sample_groups is not None:
        fit_parameters["groups"] = take_rows(dependence.sample_groups, row_indices)
    if raw_data.sample_weights is not None:
        prefix = f"{estimator.steps[-1][0]}__" if isinstance(estimator, Pipeline) else ""
        fit_parameters[f"{prefix}sample_weight"] = raw_data.sample_weights[row_indices]
    X = take_rows(raw_data.table.data, row_indices)
    y = take_rows(raw_data.y, row_indices)
    return as_model(estimator.fit(X, y, **fit_parameters))


class FoldEvaluator:
    """Evaluates one fold's `model` on that fold's validation rows.

    Losses use the target scaling and the classes of the whole `dataset`, so they are comparable
    across folds.
    """

    def __init__(self, model: Model, dataset: PreparedDataset, row_indices: np.ndarray) -> None:
        self.row_indices = row_indices
        self._model = model
        self._arrays = dataset.arrays.take_rows(row_indices)
        self._table = Table(take_rows(dataset.raw_data.table.data, row_indices))
        encoding = model.encoding
        self._inputs = encoding.encode(self._table, 1).inputs
        self._input_columns = encoding.locate_columns(self._table)[encoding.input_columns]

        self._dataset_model = dataset.model
        self._class_projection = _build_class_projection(model, dataset.model)
        self._target_min = dataset.arrays.targets.min(axis=0)
        self._target_max = dataset.arrays.targets.max(axis=0)
        self.losses = self._compute_losses(self._inputs, draw_count=1)

    def compute_importances(self) -> np.ndarray:
        """Compute each table column's dimensionless sensitivity, which is 0 if it is unused."""
        encoding = self._model.encoding
        importances = np.zeros(self._table.column_count)
        if encoding.inputs:
            result = sensitivity(self._model, self._table.data, measures="msa", n_jobs=1)
            column_indices = encoding.locate_columns(self._table)[
                list(dict.fromkeys(encoding.input_columns))
            ]
            importances[column_indices] = result.importance()
        return importances

    def has_any_column(self, column_indices: Sequence[int]) -> bool:
        """Return whether the model uses any of the table columns at `column_indices`."""
        return bool(np.isin(self._input_columns, column_indices).any())

    def compute_loss_increase(self, donors_by_column: Mapping[int, np.ndarray]) -> np.ndarray:
        """Compute each row's mean loss increase when columns take the values of donor rows.

        Each array of donors has shape (n_draws, n_rows), and indexes the validation rows.
        """
        draw_count = len(next(iter(donors_by_column.values())))
        max_batch_size = 1 + _ELEMENTS_PER_BATCH // max(1, self._inputs.size)
        total_increase = np.zeros(len(self.row_indices))
        for start in range(0, draw_count, max_batch_size):
            batch_size = min(max_batch_size, draw_count - start)
            resampled_inputs = np.tile(self._inputs, (batch_size, 1))
            for column_index, donors in donors_by_column.items():
                input_indices = np.flatnonzero(self._input_columns == column_index)
                batch_donors = donors[start : start + batch_size].ravel()
                resampled_inputs[:, input_indices] = self._inputs[:, input_indices][batch_donors]
            resampled_losses = self._compute_losses(resampled_inputs, batch_size)
            total_increase += batch_size * (resampled_losses - self.losses)
        return total_increase / draw_count

    def _compute_losses(self, inputs: np.ndarray, draw_count: int) -> np.ndarray:
        """Compute each row's loss, averaged over the `draw_count` draws stacked in `inputs`."""
        outputs = self._model.responses.run_kernel(_kernels.predict, inputs, 1)
        predictions = self._model.targets.decode(outputs.astype(np.float64))
        if self._class_projection is not None:
            predictions = predictions @ self._class_projection
        scaled_predictions = scale_targets(self._dataset_model, predictions)
        # Without clipping, one extreme extrapolation could outweigh all the other rows.
        scaled_predictions = scaled_predictions.clip(self._target_min, self._target_max)
        predictions_by_draw = self._arrays.loss.to_outputs(scaled_predictions).reshape(
            draw_count, len(self.row_indices), -1
        )
        losses = self._arrays.compute_losses_from_outputs(predictions_by_draw).mean(axis=0)
        return self._arrays.loss.to_reported_losses(losses)


def _build_class_projection(fold_model: Model, dataset_model: Model) -> np.ndarray | None:
    """Build the 0/1 matrix that maps a fold's class probabilities to the dataset's outputs.

    A rare class can be absent from a fold. Returns None for regression and multilabel targets.
    """
    dataset_classes = dataset_model.targets.classes
    if fold_model.classes is None or dataset_classes is None or fold_model.targets.is_multilabel:
        return None
    # A binary classifier has one output, for the second class.
    output_classes = dataset_classes[-dataset_model.network.n_outputs :]
    return (fold_model.classes[:, None] == output_classes).astype(float)
