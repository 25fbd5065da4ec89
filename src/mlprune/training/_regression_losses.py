"""The regression losses: the squared error, the Tweedie deviance and the pinball loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import ndtri, xlogy

from mlprune import _kernels
from mlprune._utils import Task
from mlprune.network import Activation, Network

_MAX_LOG_ERROR_RATIO = 10
_MAX_LOG_MEAN = 20  # as in the kernel
_EPSILON = 1e-30  # prevents division by zero


def compute_weighted_means(values: np.ndarray, cell_weights: np.ndarray | None) -> np.ndarray:
    """Compute the weighted mean of each column, in float64."""
    if cell_weights is None:
        return values.mean(axis=0, dtype=np.float64)
    total_weights = np.maximum(cell_weights.sum(axis=0, dtype=np.float64), _EPSILON)
    return (values * cell_weights).sum(axis=0, dtype=np.float64) / total_weights


@dataclass(frozen=True, eq=False, kw_only=True)
class RegressionLoss:
    """The base of the losses whose noise level is unknown, so that only ratios of errors count.

    The error is the mean loss over `reference_loss`, to the power `error_exponent`.

    Attributes
    ----------
    scale : the factor that converts the error of each output to target units.
    inverse_transform : converts scaled targets to target units.
    """

    scale: np.ndarray | float = 1.0
    inverse_transform: Callable[[np.ndarray], np.ndarray] = np.asarray
    reference_loss: float = 1.0
    task: ClassVar[Task] = "regression"
    error_exponent: ClassVar[float] = 1.0
    is_smooth: ClassVar[bool] = True  # whether second derivatives describe the loss

    @property
    def kernel(self) -> Any:
        """The loss as the kernels take it."""
        raise NotImplementedError

    def compute_cell_losses(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Compute the unweighted loss of each row and output."""
        raise NotImplementedError

    def compute_information(self, output_weights: np.ndarray) -> float:
        """Compute the log-likelihood that is lost, in nats, if the error grows by a factor of e."""
        return float(output_weights.sum())

    def compute_error(self, total_loss: float, output_weights: np.ndarray) -> float:
        """Compute the error from the sum of the weighted cell losses."""
        mean_loss = total_loss / (output_weights.sum() or 1)
        return float(max(0, mean_loss / self.reference_loss) ** self.error_exponent)

    def to_reported_losses(self, cell_losses: np.ndarray) -> np.ndarray:
        """Convert `cell_losses` to a loss for each row, whose mean is 1 for a constant."""
        return cell_losses.mean(axis=1) / self.reference_loss

    def compute_constant_loss(self, targets: np.ndarray, cell_weights: np.ndarray | None) -> float:
        """Compute the mean loss of the best constant prediction."""
        outputs, _ = self.fit_constant_output(targets, cell_weights, "identity")
        losses = self.compute_cell_losses(outputs, targets)
        return float(np.average(losses, weights=cell_weights))

    def compute_baseline_error(self, targets: np.ndarray, cell_weights: np.ndarray | None) -> float:
        """Compute the error of the best constant prediction."""
        return self.compute_error(self.compute_constant_loss(targets, cell_weights), np.ones(1))

    def fit_constant_output(
        self, targets: np.ndarray, cell_weights: np.ndarray | None, output_activation: Activation
    ) -> tuple[np.ndarray, Activation]:
        """Return the bias and the activation of the best output layer that has no inputs."""
        return self.to_outputs(compute_weighted_means(targets, cell_weights)), "identity"

    def compute_metric_terms(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Compute the squared error of each cell, in target units."""
        predictions = self.inverse_transform(self.to_targets(outputs.astype(float)))
        return (predictions - self.inverse_transform(targets.astype(float))) ** 2

    def summarize_metric(
        self, metric_sums: np.ndarray, output_weights: np.ndarray
    ) -> dict[str, Any]:
        """Return the fields of a `Score`, from the weighted sums of `compute_metric_terms`."""
        mean_squared_errors = metric_sums / np.maximum(output_weights, 1e-300)
        return {"rmse": tuple(np.sqrt(mean_squared_errors).tolist())}

    def to_targets(self, outputs: np.ndarray) -> np.ndarray:
        """Return the scaled targets that `outputs` predict."""
        return outputs

    def to_outputs(self, targets: np.ndarray) -> np.ndarray:
        """Invert `to_targets`."""
        return targets

    def stabilize_variance(self, outputs: np.ndarray) -> np.ndarray:
        """Transform `outputs` so that a small change costs the same loss anywhere."""
        return outputs

    def to_link_scale(self, network: Network) -> Network:
        """Return `network` unchanged, since its outputs are on the scale of the link."""
        return network

    def is_binary(self, output_count: int) -> bool:
        """Return whether the last output is the probability of one of two classes."""
        return False

    def compute_class_indices(self, targets: np.ndarray) -> np.ndarray | None:
        """Return None, since regression has no classes by which to stratify a split."""
        return None

    def add_error_floor(self, error: float, error_floor: float) -> float:
        """Add the independent error `error_floor` to `error`."""
        return error + error_floor

    def increase_error_by_nats(
        self, error: float, nats: float, output_weights: np.ndarray
    ) -> float:
        """Return the error at which the log-likelihood is `nats` lower than at `error`."""
        log_error_ratio = min(nats / self.compute_information(output_weights), _MAX_LOG_ERROR_RATIO)
        return error * float(np.exp(log_error_ratio))

    def compute_nats_between(
        self, error: float, reference_error: float, output_weights: np.ndarray
    ) -> float:
        """Compute the log-likelihood at `error` minus that at `reference_error`, in nats."""
        log_error_ratio = np.log((reference_error + _EPSILON) / (error + _EPSILON))
        return float(self.compute_information(output_weights) * log_error_ratio)

    def compute_log_likelihood_gain(
        self, losses: np.ndarray, reference_losses: np.ndarray, output_weights: np.ndarray
    ) -> float:
        """Compute the log-likelihood of `losses` minus that of `reference_losses`."""
        loss_ratios = (reference_losses.sum(axis=0) + _EPSILON) / (losses.sum(axis=0) + _EPSILON)
        log_error_ratio = np.average(np.log(loss_ratios), weights=output_weights)
        return self.compute_information(output_weights) * self.error_exponent * log_error_ratio


@dataclass(frozen=True, eq=False, kw_only=True)
class SquaredError(RegressionLoss):
    """Half the squared error on standardized targets. The error is the RMSE."""

    reference_loss: float = 0.5
    kernel: ClassVar[Any] = _kernels.Loss(_kernels.LossKind.SQUARED)
    error_exponent: ClassVar[float] = 0.5

    def compute_cell_losses(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return (outputs - targets) ** 2 / 2

    def add_error_floor(self, error: float, error_floor: float) -> float:
        return float(np.hypot(error, error_floor))


@dataclass(frozen=True, eq=False, kw_only=True)
class TweedieLoss(RegressionLoss):
    """Half the deviance of a Poisson (power 1), Gamma (2) or other Tweedie distribution.

    The targets are divided by their mean, and an output is the logarithm of a predicted target.

    Attributes
    ----------
    dispersion : the Pearson statistic of a constant prediction.
    """

    power: float
    dispersion: float = 1.0

    @property
    def kernel(self) -> Any:
        return _kernels.Loss(_kernels.LossKind.TWEEDIE, self.power)

    def normalize(self, targets: np.ndarray, cell_weights: np.ndarray | None) -> Self:
        """Return a loss whose error is 1 for a constant prediction of `targets`."""
        reference_loss = self.compute_constant_loss(targets, cell_weights) or 1.0
        return replace(
            self,
            scale=2 * reference_loss * np.power(self.scale, 2 - self.power),
            reference_loss=reference_loss,
            dispersion=float(np.average((targets - 1) ** 2, weights=cell_weights)) or 1.0,
        )

    def compute_cell_losses(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        power = self.power
        means = self.to_targets(outputs)
        if power == 1:
            return xlogy(targets, targets / means) + means - targets
        # A missing target is 0 and has no weight, so its loss need only be finite.
        ratios = np.maximum(targets / means, _EPSILON if power >= 2 else 0)
        if power == 2:
            return ratios - np.log(ratios) - 1
        ratio_terms = (ratios ** (2 - power) / (2 - power) - ratios) / (1 - power)
        return means ** (2 - power) * (ratio_terms + 1 / (2 - power))

    def compute_information(self, output_weights: np.ndarray) -> float:
        # This is the quasi-likelihood, so overdispersed counts are not mistaken for evidence.
        return float(output_weights.sum() * self.reference_loss / self.dispersion)

    def compute_metric_terms(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Compute the deviance of each cell, in target units."""
        losses = self.compute_cell_losses(outputs.astype(float), targets.astype(float))
        return losses / self.reference_loss * self.scale

    def summarize_metric(
        self, metric_sums: np.ndarray, output_weights: np.ndarray
    ) -> dict[str, Any]:
        return {"deviance": tuple((metric_sums / np.maximum(output_weights, 1e-300)).tolist())}

    def to_targets(self, outputs: np.ndarray) -> np.ndarray:
        return np.exp(outputs.clip(-_MAX_LOG_MEAN, _MAX_LOG_MEAN))

    def to_outputs(self, targets: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(targets, _EPSILON)).clip(-_MAX_LOG_MEAN)

    def stabilize_variance(self, outputs: np.ndarray) -> np.ndarray:
        if self.power == 2:
            return outputs
        return self.to_targets(outputs) ** (1 - self.power / 2)


@dataclass(frozen=True, eq=False, kw_only=True)
class PinballLoss(RegressionLoss):
    """The loss of quantile regression. Each output has its own copy of one standardized target."""

    quantiles: tuple[float, ...]
    is_smooth: ClassVar[bool] = False

    @property
    def kernel(self) -> Any:
        return _kernels.Loss(_kernels.LossKind.PINBALL, quantiles=self.quantiles)

    def normalize(self, targets: np.ndarray, cell_weights: np.ndarray | None) -> Self:
        """Return a loss whose error is 1 for a constant prediction of `targets`."""
        reference_loss = self.compute_constant_loss(targets, cell_weights) or 1.0
        return replace(self, scale=reference_loss * self.scale, reference_loss=reference_loss)

    def compute_cell_losses(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        residuals = targets - outputs
        return residuals * (np.array(self.quantiles, residuals.dtype) - (residuals < 0))

    def compute_information(self, output_weights: np.ndarray) -> float:
        # This is the Fisher information for normal noise. The outputs share their rows.
        quantiles = np.array(self.quantiles)
        squared_densities = np.exp(-(ndtri(quantiles) ** 2)) / (2 * np.pi)
        return float(np.mean(output_weights * squared_densities / (quantiles * (1 - quantiles))))

    def fit_constant_output(
        self, targets: np.ndarray, cell_weights: np.ndarray | None, output_activation: Activation
    ) -> tuple[np.ndarray, Activation]:
        row_weights = None if cell_weights is None else cell_weights[:, 0]
        outputs = [
            np.quantile(values, quantile, weights=row_weights, method="inverted_cdf")
            for values, quantile in zip(targets.T, self.quantiles, strict=True)
        ]
        return np.array(outputs, np.float64), "identity"

    def compute_metric_terms(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return a mask of the targets that are at most their predicted quantiles."""
        return targets <= outputs

    def summarize_metric(
        self, metric_sums: np.ndarray, output_weights: np.ndarray
    ) -> dict[str, Any]:
        return {"coverage": tuple((metric_sums / np.maximum(output_weights, 1e-300)).tolist())}
