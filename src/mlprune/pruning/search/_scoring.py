"""A network's errors on some rows, as sums that can be added across folds, chunks and machines."""

from dataclasses import astuple, dataclass

import numpy as np

from mlprune.network import Network
from mlprune.pruning import Score
from mlprune.training import Loss, SquaredError, TrainingArrays

_MIN_OUTPUT_VARIANCE = 1e-20


@dataclass(frozen=True, eq=False)
class LossAccumulator:
    """Sums over rows. `weights`, `losses` and `metric_sums` have an entry for each output."""

    row_count: int
    weights: np.ndarray
    losses: np.ndarray
    squared_row_losses: float
    metric_sums: np.ndarray

    def __add__(self, other: LossAccumulator) -> LossAccumulator:
        pairs = zip(astuple(self), astuple(other), strict=True)
        return LossAccumulator(*(left + right for left, right in pairs))


class Scorer:
    """Computes the validation losses for the targets of `arrays`.

    With `match_outputs`, those are a model's outputs, and the loss is the squared change in the
    outputs over their variance.
    """

    def __init__(self, arrays: TrainingArrays, match_outputs: bool) -> None:
        self.loss: Loss = SquaredError() if match_outputs else arrays.loss
        self._training_loss = arrays.loss
        self._output_variances = None
        if match_outputs:
            variances = arrays.targets.var(axis=0, dtype=np.float64)
            if arrays.loss.task == "classification":
                # A class that is never predicted has almost no variance of its own.
                variances = np.full_like(variances, variances.mean())
            self._output_variances = np.where(variances > _MIN_OUTPUT_VARIANCE, variances, 1)

    def compute_losses(
        self, network: Network, arrays: TrainingArrays, n_jobs: int | None = 1
    ) -> np.ndarray:
        """Compute the weighted loss of each row and output."""
        if self._output_variances is None:
            return arrays.compute_losses(network, n_jobs)
        outputs = network.predict(arrays.inputs, n_jobs=n_jobs)
        changes = arrays.loss.to_targets(outputs) - arrays.targets
        return changes**2 / (2 * self._output_variances) * arrays.cell_weights

    def accumulate_losses(
        self, network: Network, arrays: TrainingArrays, n_jobs: int | None = 1
    ) -> LossAccumulator:
        """Compute the sums for the rows of `arrays`."""
        losses = self.compute_losses(network, arrays, n_jobs).astype(np.float64)
        outputs = network.predict(arrays.inputs, n_jobs=n_jobs)
        metric_terms = arrays.loss.compute_metric_terms(outputs, arrays.targets)
        return LossAccumulator(
            row_count=len(arrays),
            weights=arrays.sum_output_weights(),
            losses=losses.sum(axis=0),
            squared_row_losses=float((losses.sum(axis=1) ** 2).sum()),
            metric_sums=(metric_terms * arrays.cell_weights).sum(axis=0, dtype=np.float64),
        )

    def compute_score(
        self, sums: LossAccumulator, column_count: int, parameter_count: int | None
    ) -> Score:
        """Convert `sums` to a score, whose standard error assumes independent rows."""
        total_loss = sums.losses.sum()
        error = self.loss.compute_error(total_loss, sums.weights)
        mean_loss = total_loss / sums.row_count
        variance = max(0, sums.squared_row_losses / sums.row_count - mean_loss**2)
        relative_error = np.sqrt(variance / max(1, sums.row_count - 1)) / (mean_loss or 1)
        standard_error = float(error * relative_error * self.loss.error_exponent)
        metric = self._training_loss.summarize_metric(sums.metric_sums, sums.weights)
        return Score(error, standard_error, column_count, parameter_count, **metric)
