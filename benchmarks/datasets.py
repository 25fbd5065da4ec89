"""Load and split the public datasets, and score predictions on their test rows."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import mlprune

# Added to both terms of a ratio for classification, where the terms can be close to 0.
_LOG_LOSS_OFFSET = 0.02
_ERROR_RATE_OFFSET = 0.01
_MIN_PROBABILITY = 1e-15


def read_index(data_directory: Path) -> dict[str, dict[str, Any]]:
    """Return the metadata in `data_directory`/index.json, by dataset name."""
    entries = json.loads((data_directory / "index.json").read_text())
    return {entry["name"]: entry for entry in entries}


@dataclass(frozen=True)
class Dataset:
    """A public dataset, split into training and test rows, with its entry of index.json."""

    metadata: dict[str, Any]
    X: pd.DataFrame
    y: np.ndarray
    X_test: pd.DataFrame
    y_test: np.ndarray

    @classmethod
    def read(cls, data_directory: Path, metadata: dict[str, Any], column_seed: int = 0) -> Dataset:
        """Read and split the dataset that `metadata` describes.

        `column_seed` shuffles the columns, so that their order favours no method. The row split
        is fixed: it is the one on which the peers' results were recorded.
        """
        path = data_directory / f"{metadata['name']}.csv.gz"
        frame = pd.read_csv(path, keep_default_na=False, na_values=[""])
        row_order = np.random.default_rng(0).permutation(len(frame))
        test_indices, train_indices = np.split(row_order, [len(frame) // 4])
        y = frame[metadata["targets"]].to_numpy().squeeze()
        X = frame.drop(columns=metadata["targets"])
        column_order = np.random.default_rng(column_seed).permutation(X.shape[1])
        X = X.iloc[:, column_order]
        return cls(
            metadata=metadata,
            X=X.iloc[train_indices],
            y=y[train_indices],
            X_test=X.iloc[test_indices],
            y_test=y[test_indices],
        )

    @property
    def name(self) -> str:
        return self.metadata["name"]

    @property
    def is_classification(self) -> bool:
        return self.metadata["task"] == "classification"

    @property
    def is_numeric(self) -> bool:
        return self.X.select_dtypes(exclude="number").empty

    def make_plain_estimator(self, **params: Any) -> mlprune.MLPClassifier | mlprune.MLPRegressor:
        """Return an unfitted estimator for this task that does not prune."""
        if self.is_classification:
            return mlprune.MLPClassifier(**params)
        return mlprune.MLPRegressor(**params)

    def make_pruned_estimator(
        self, **params: Any
    ) -> mlprune.PrunedMLPClassifier | mlprune.PrunedMLPRegressor:
        """Return an unfitted pruning estimator for this task."""
        if self.is_classification:
            return mlprune.PrunedMLPClassifier(**params)
        return mlprune.PrunedMLPRegressor(**params)

    def standardize_inputs(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the training and test inputs of a numeric dataset, median-imputed and scaled.

        Columns that are constant in the training rows become 0.
        """
        medians = self.X.median()
        X_train = self.X.fillna(medians).to_numpy(float)
        X_test = self.X_test.fillna(medians).to_numpy(float)
        mean = X_train.mean(axis=0)
        scale = np.where(np.ptp(X_train, axis=0) > 0, X_train.std(axis=0), np.inf)
        return (X_train - mean) / scale, (X_test - mean) / scale

    def standardize_targets(self) -> np.ndarray:
        """Return the training targets as class indices, or as one standardized column each."""
        if self.is_classification:
            return np.unique(self.y, return_inverse=True)[1]
        standardized = (self.y - self.y.mean(axis=0)) / self.y.std(axis=0)
        return standardized.reshape(len(self.y), -1)

    def compute_test_error(self, predictions: np.ndarray) -> float:
        """Return the misclassification rate, or the RMSE of the standardized targets."""
        if self.is_classification:
            return float(np.mean(predictions != self.y_test))
        # A NaN prediction is scored as the training mean.
        predictions = np.where(np.isnan(predictions), self.y.mean(axis=0), predictions)
        residuals = (predictions - self.y_test) / self.y.std(axis=0)
        return float(np.sqrt(np.mean(residuals**2)))

    def compute_test_loss(self, model: Any, X_test: pd.DataFrame | None = None) -> float:
        """Return the test log-loss of a fitted classifier, or the test error of a regressor.

        `X_test` replaces the test inputs, for a model that needs them in another encoding.
        """
        if X_test is None:
            X_test = self.X_test
        if not self.is_classification:
            return self.compute_test_error(model.predict(X_test))
        is_true_class = self.y_test[:, None] == np.asarray(model.classes_)
        likelihoods = model.predict_proba(X_test)[is_true_class]
        return float(-np.log(np.maximum(likelihoods, _MIN_PROBABILITY)).mean())

    def compute_loss_ratio(self, loss: float, reference_loss: float) -> float:
        """Return `loss / reference_loss`, with an offset so that a log-loss near 0 is stable."""
        offset = _LOG_LOSS_OFFSET if self.is_classification else 0.0
        return (loss + offset) / (reference_loss + offset)

    def compute_error_ratio(self, error: float, reference_error: float) -> float:
        """Return `error / reference_error`, with an offset so that a few labels do not dominate."""
        offset = _ERROR_RATE_OFFSET if self.is_classification else 0.0
        return (error + offset) / (reference_error + offset)
