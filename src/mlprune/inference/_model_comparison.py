"""The errors of several models on the same labelled rows, and their paired differences."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mlprune._utils import Tabular
from mlprune.data import BadValueError, TableLike, compute_labelled_mask, take_rows
from mlprune.encoding import TargetCodec
from mlprune.pruning import compute_clustered_standard_error
from mlprune.training import LogLoss, PinballLoss, TweedieLoss


class ModelPredictions(NamedTuple):
    """A model's decoded targets or class probabilities, which are NaN in a row that has none."""

    codec: TargetCodec
    values: np.ndarray


class _Estimate(NamedTuple):
    """A statistic, and each row's first-order contribution to its sampling error."""

    value: float
    influences: np.ndarray


class _Row(NamedTuple):
    metric: str
    model: str
    value: float
    standard_error: float
    difference: float | None
    difference_standard_error: float | None


@dataclass(frozen=True, eq=False, repr=False)
class ModelComparison(Tabular):
    """Has a row for each metric and model. A `difference` is from the first model."""

    rows: tuple[_Row, ...]
    row_count: int

    def format_heading(self) -> str:
        return f"Errors on {self.row_count:,} rows"

    def to_dict(self) -> dict[str, Any]:
        return {name: [getattr(row, name) for row in self.rows] for name in _Row._fields}


def compare_predictions(
    predictions_by_model: Mapping[str, ModelPredictions],
    y: TableLike,
    weights: np.ndarray | None,
    clusters: np.ndarray | None,
) -> ModelComparison:
    """Score the models by the first one's loss, on the rows that have a target and predictions."""
    weights = np.ones(len(y)) if weights is None else weights
    is_usable = compute_labelled_mask(y) & (weights > 0)
    for predictions in predictions_by_model.values():
        is_usable &= ~np.isnan(predictions.values[:, 0])
    rows = np.flatnonzero(is_usable)
    if len(rows) < 2:
        raise ValueError(
            f"{len(rows)} of {len(y):,} rows have a target, a weight and a prediction from every "
            "model, but a standard error needs 2."
        )
    clusters = rows if clusters is None else clusters[rows]
    if np.ptp(clusters) == 0:
        raise ValueError("All the rows are in one group, but a standard error needs 2 groups.")

    reference_name, (reference_codec, _) = next(iter(predictions_by_model.items()))
    estimates_by_metric: dict[str, dict[str, _Estimate]] = {}
    for name, (codec, values) in predictions_by_model.items():
        if _describe_outputs(codec) != _describe_outputs(reference_codec):
            raise ValueError(
                f"{name} predicts {_describe_outputs(codec)}, but {reference_name} predicts "
                f"{_describe_outputs(reference_codec)}, so they cannot be compared."
            )
        codec = replace(codec, transforms=(), tweedie_power=reference_codec.tweedie_power)
        try:
            targets = codec.encode(take_rows(y, rows), values.shape[1])
        except BadValueError as error:
            row_index = int(rows[error.row_index])
            raise BadValueError(error.description, row_index, error.column) from None
        outputs = values[rows].astype(np.float64)
        for metric, estimate in _iter_estimates(codec, outputs, targets, weights[rows]):
            estimates_by_metric.setdefault(metric, {})[name] = estimate

    table_rows = []
    for metric, estimates in estimates_by_metric.items():
        reference = estimates.get(reference_name)
        for name, (value, influences) in estimates.items():
            standard_error = compute_clustered_standard_error(influences, clusters)
            row = _Row(metric, name, value, standard_error, None, None)
            if reference is not None and name != reference_name:
                paired_influences = influences - reference.influences
                paired_error = compute_clustered_standard_error(paired_influences, clusters)
                row = row._replace(
                    difference=value - reference.value, difference_standard_error=paired_error
                )
            table_rows.append(row)
    return ModelComparison(tuple(table_rows), len(rows))


def _describe_outputs(codec: TargetCodec) -> str:
    if codec.quantiles:
        return f"the quantiles {list(codec.quantiles)}"
    if codec.classes is None:
        return "a mean"
    return f"{len(codec.classes)} {'labels' if codec.is_multilabel else 'classes'}"


def _iter_estimates(
    codec: TargetCodec, outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> Iterator[tuple[str, _Estimate]]:
    """Yield the name and the estimate of each metric that applies to `codec`."""
    if codec.classes is not None:
        loss = LogLoss(is_softmax=not codec.is_multilabel)
        yield "log-loss", _estimate_mean(loss.compute_cell_losses(outputs, targets).sum(1), weights)
        is_misclassified = loss.compute_metric_terms(outputs, targets)
        cell_weights = np.where(np.isnan(targets), 0, weights[:, None])
        yield "error rate", _estimate_mean(is_misclassified.mean(axis=1), cell_weights.mean(axis=1))
        labels = targets[:, -1]
        if loss.is_binary(targets.shape[1]) and np.ptp(labels) > 0:
            yield "AUC", _estimate_auc(outputs[:, -1], labels > 0, weights)
        return

    if codec.quantiles:
        losses = PinballLoss(quantiles=codec.quantiles).compute_cell_losses(outputs, targets)
        yield "pinball loss", _estimate_mean(losses.mean(axis=1), weights)
        for index, quantile in enumerate(codec.quantiles):
            is_covered = targets[:, index] <= outputs[:, index]
            yield f"coverage of q{quantile:g}", _estimate_mean(is_covered, weights)
        return

    for index, (output, target) in enumerate(zip(outputs.T, targets.T, strict=True)):
        suffix = f" of {codec.names[index] if codec.names else index}" * (targets.shape[1] > 1)
        # The logarithm of a prediction that is not positive makes the deviance undefined.
        if codec.tweedie_power is not None and output.min() > 0:
            deviance_loss = TweedieLoss(power=codec.tweedie_power)
            deviances = 2 * deviance_loss.compute_cell_losses(np.log(output), target)
            yield f"deviance{suffix}", _estimate_mean(deviances, weights)
        mean_square, influences = _estimate_mean((output - target) ** 2, weights)
        rmse = mean_square**0.5
        yield f"RMSE{suffix}", _Estimate(rmse, influences / (2 * rmse or 1))
        yield f"MAE{suffix}", _estimate_mean(np.abs(output - target), weights)


def _estimate_mean(values: np.ndarray, weights: np.ndarray) -> _Estimate:
    """Estimate a weighted mean. A value is NaN if its target is missing."""
    is_observed = ~np.isnan(values)
    values = np.where(is_observed, values, 0)
    weights = weights * is_observed
    weights = weights / (weights.sum() or np.nan)
    mean = float(weights @ values)
    return _Estimate(mean, weights * (values - mean))


def _estimate_auc(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> _Estimate:
    """Estimate the area under the ROC curve, with the placement values of DeLong et al. (1988)."""
    _, ranks = np.unique(scores, return_inverse=True)

    def compute_fractions_below(class_weights: np.ndarray) -> np.ndarray:
        fractions = np.bincount(ranks, class_weights) / class_weights.sum()
        return (fractions.cumsum() - fractions / 2)[ranks]

    positive_weights = weights * is_positive
    negative_weights = weights * ~is_positive
    positives = _estimate_mean(compute_fractions_below(negative_weights), positive_weights)
    negatives = _estimate_mean(1 - compute_fractions_below(positive_weights), negative_weights)
    return _Estimate(positives.value, positives.influences + negatives.influences)
