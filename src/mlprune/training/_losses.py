"""The classification loss, and the methods that every loss has.

A cell is one output of one row. An error is the loss as it is reported. `output_weights` is the sum
of the sample weights over the rows, for each output.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mlprune import _kernels
from mlprune._utils import Task
from mlprune.network import Activation, Network
from mlprune.training._regression_losses import RegressionLoss, compute_weighted_means

_MIN_PROBABILITY = 1e-7  # about the resolution of float32 near 1
_MIN_CLASS_PRIOR = 1e-6


@dataclass(frozen=True, eq=False)
class LogLoss:
    """The classification loss: the cross-entropy of predicted probabilities.

    With `is_softmax` the classes are mutually exclusive. Otherwise each output is a binary label.
    """

    is_softmax: bool = False
    scale: ClassVar[float] = 1.0
    kernel: ClassVar[Any] = _kernels.Loss(_kernels.LossKind.LOG_LOSS)
    is_smooth: ClassVar[bool] = True
    task: ClassVar[Task] = "classification"
    error_exponent: ClassVar[float] = 1.0

    def compute_cell_losses(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Compute the unweighted loss of each row and output."""
        losses = -targets * np.log(np.maximum(outputs, _MIN_PROBABILITY))
        if not self.is_softmax:
            losses -= (1 - targets) * np.log(np.maximum(1 - outputs, _MIN_PROBABILITY))
        return losses

    def to_reported_losses(self, cell_losses: np.ndarray) -> np.ndarray:
        """Convert `cell_losses` to the log-loss of each row."""
        return cell_losses.sum(axis=1)

    def compute_baseline_error(self, targets: np.ndarray, cell_weights: np.ndarray | None) -> float:
        """Compute the log-loss of predicting the class frequencies for every row."""
        frequencies = compute_weighted_means(targets, cell_weights)
        return float(self.compute_cell_losses(frequencies, frequencies).sum())

    def is_binary(self, output_count: int) -> bool:
        """Return whether the last output is the probability of one of two classes."""
        return output_count == (2 if self.is_softmax else 1)

    def compute_error(self, total_loss: float, output_weights: np.ndarray) -> float:
        """Compute the mean log-loss per row from the sum of the weighted cell losses."""
        mean_cell_loss = total_loss / (output_weights.sum() or 1)
        return float(mean_cell_loss * len(output_weights))

    def compute_metric_terms(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return a mask of the misclassified cells. With softmax, a row's cells are all equal."""
        if not self.is_softmax:
            return (outputs > 0.5) != (targets > 0.5)
        is_misclassified = outputs.argmax(axis=1) != targets.argmax(axis=1)
        return np.broadcast_to(is_misclassified[:, None], targets.shape)

    def summarize_metric(
        self, metric_sums: np.ndarray, output_weights: np.ndarray
    ) -> dict[str, Any]:
        """Return the error rate, from the weighted sums of `compute_metric_terms`."""
        return {"error_rate": float(metric_sums.sum() / output_weights.sum())}

    def fit_constant_output(
        self, targets: np.ndarray, cell_weights: np.ndarray | None, output_activation: Activation
    ) -> tuple[np.ndarray, Activation]:
        """Return the bias and the activation of the best output layer that has no inputs."""
        frequencies = compute_weighted_means(targets, cell_weights)
        priors = np.clip(frequencies, _MIN_CLASS_PRIOR, 1 - _MIN_CLASS_PRIOR)
        if self.is_softmax:
            return np.log(priors), output_activation
        return np.log(priors / (1 - priors)), output_activation

    def to_targets(self, outputs: np.ndarray) -> np.ndarray:
        """Return the targets that `outputs` predict, which are the same probabilities."""
        return outputs

    def to_outputs(self, targets: np.ndarray) -> np.ndarray:
        """Invert `to_targets`."""
        return targets

    def stabilize_variance(self, outputs: np.ndarray) -> np.ndarray:
        """Transform `outputs` so that a small change costs the same loss anywhere."""
        return np.arcsin(np.sqrt(outputs.clip(0, 1)))

    def to_link_scale(self, network: Network) -> Network:
        """Return `network` with logits as outputs, so that saturation hides no node's effect."""
        return network.with_logits()

    def compute_class_indices(self, targets: np.ndarray) -> np.ndarray | None:
        """Return the class index of each row, by which splits are stratified."""
        if targets.shape[1] > 1:
            return targets.argmax(axis=1)
        return (targets[:, 0] > 0.5).astype(int)

    def add_error_floor(self, error: float, error_floor: float) -> float:
        """Add the independent error `error_floor` to `error`."""
        return error + error_floor

    def increase_error_by_nats(
        self, error: float, nats: float, output_weights: np.ndarray
    ) -> float:
        """Return the error at which the log-likelihood is `nats` lower than at `error`."""
        return error + self.compute_error(nats, output_weights)

    def compute_nats_between(
        self, error: float, reference_error: float, output_weights: np.ndarray
    ) -> float:
        """Compute the log-likelihood at `error` minus that at `reference_error`, in nats."""
        error_per_nat = self.compute_error(1, output_weights)
        return (reference_error - error) / error_per_nat

    def compute_log_likelihood_gain(
        self, losses: np.ndarray, reference_losses: np.ndarray, output_weights: np.ndarray
    ) -> float:
        """Compute the log-likelihood of `losses` minus that of `reference_losses`."""
        loss_decrease = reference_losses.sum(dtype=np.float64) - losses.sum(dtype=np.float64)
        return len(losses) * self.compute_error(loss_decrease, output_weights)


type Loss = RegressionLoss | LogLoss
