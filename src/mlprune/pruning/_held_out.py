"""A summary of the predictions on the evaluation rows that is small enough to save."""

from dataclasses import dataclass, replace

import numpy as np

from mlprune.data import take_spaced_rows
from mlprune.preparation import PreparedDataset
from mlprune.training import RegressionLoss, TrainingArrays, TweedieLoss

_MAX_POINT_COUNT = 1000
_MAX_CLASS_COUNT = 20
_MAX_CALIBRATION_BIN_COUNT = 10
_MAX_TIME_BIN_COUNT = 30
_MIN_ROWS_PER_BIN = 10


@dataclass(frozen=True, eq=False)
class HeldOut:
    """Summarizes the pruned network's predictions on the rows of its :class:`Evaluation`.

    An attribute that does not apply to the task is None.

    Attributes
    ----------
    actual, predicted
        For regression, the targets and the predictions of at most 1,000 rows, with shape
        ``(n_rows, n_targets)``.
    confusion
        The confusion matrix: the number of rows of each actual class, by predicted class.
    labels
        The classes of ``confusion``: the 20 most frequent, and then all the others as one.
    calibration
        The calibration curve. For each bin of rows, it holds the mean predicted probability, the
        observed frequency and the effective row count. The probability is that of the second of two
        classes, or otherwise that of the predicted class. For a log link, it has the predicted and
        the observed rate of the first target. Sample weights apply, and class weights do not.
    times, errors
        For ordered rows, the median time of each bin of consecutive rows, and its error.
    """

    actual: np.ndarray | None = None
    predicted: np.ndarray | None = None
    labels: tuple[str, ...] = ()
    confusion: np.ndarray | None = None
    calibration: np.ndarray | None = None
    times: np.ndarray | None = None
    errors: np.ndarray | None = None


def summarize_held_out(
    dataset: PreparedDataset, arrays: TrainingArrays, outputs: np.ndarray, times: np.ndarray | None
) -> HeldOut:
    """Compare a network's scaled `outputs` with the targets of `arrays`, whose inputs are unused.

    `times` holds the time of each row, or is None if the rows are not ordered.
    """
    model = dataset.model
    weights = arrays.remove_class_weights(dataset.class_weights).cell_weights
    if model.classes is None:
        summary = _summarize_regression(arrays, outputs)
    elif model.targets.is_multilabel:
        is_labelled = weights > 0
        calibration = _compute_calibration_curve(
            outputs[is_labelled], arrays.targets[is_labelled], weights[is_labelled]
        )
        summary = HeldOut(calibration=calibration)
    else:
        probabilities = model.targets.decode(outputs)
        actual_classes = model.targets.decode(arrays.targets).argmax(axis=1)
        summary = _summarize_classification(
            model.classes, actual_classes, probabilities, weights[:, 0]
        )

    if times is None or not np.isfinite(times).any():
        return summary
    bin_times, bin_errors = _compute_errors_over_time(arrays, outputs, times)
    return replace(summary, times=bin_times, errors=bin_errors)


def _summarize_regression(arrays: TrainingArrays, outputs: np.ndarray) -> HeldOut:
    """Return the targets and the predictions of a sample of the rows, on the targets' scale."""
    loss = arrays.loss
    assert isinstance(loss, RegressionLoss)
    weights = arrays.cell_weights
    targets = loss.inverse_transform(arrays.targets)
    predictions = loss.inverse_transform(loss.to_targets(outputs))
    calibration = None
    if isinstance(loss, TweedieLoss):
        calibration = _compute_calibration_curve(predictions[:, 0], targets[:, 0], weights[:, 0])
    row_indices = take_spaced_rows(np.arange(len(arrays)), _MAX_POINT_COUNT)
    return HeldOut(
        actual=np.where(weights > 0, targets, np.nan)[row_indices],
        predicted=predictions[row_indices],
        calibration=calibration,
    )


def _summarize_classification(
    classes: np.ndarray, actual_classes: np.ndarray, probabilities: np.ndarray, weights: np.ndarray
) -> HeldOut:
    """Return the confusion matrix and the calibration curve. `actual_classes` indexes `classes`."""
    class_count = probabilities.shape[1]
    predicted_classes = probabilities.argmax(axis=1)
    if class_count == 2:
        calibration = _compute_calibration_curve(probabilities[:, 1], actual_classes == 1, weights)
    else:
        is_correct = actual_classes == predicted_classes
        calibration = _compute_calibration_curve(probabilities.max(axis=1), is_correct, weights)

    class_sizes = np.bincount(actual_classes, minlength=class_count)
    frequent_classes = np.sort(np.argsort(-class_sizes)[:_MAX_CLASS_COUNT])
    labels = [str(label) for label in classes[frequent_classes].tolist()]
    if len(frequent_classes) < class_count:
        labels.append("(others)")
    label_indices = np.full(class_count, len(frequent_classes))
    label_indices[frequent_classes] = np.arange(len(frequent_classes))
    confusion = np.zeros((len(labels), len(labels)), int)
    np.add.at(confusion, (label_indices[actual_classes], label_indices[predicted_classes]), 1)
    return HeldOut(labels=tuple(labels), confusion=confusion, calibration=calibration)


def _split_into_quantile_bins(keys: np.ndarray, max_bin_count: int) -> list[np.ndarray]:
    """Return the indices of `keys` in sorted order, split into bins of about equal size."""
    bin_count = int(np.clip(len(keys) // _MIN_ROWS_PER_BIN, 1, max_bin_count))
    return np.array_split(np.argsort(keys, kind="stable"), bin_count)


def _compute_calibration_curve(
    predictions: np.ndarray, outcomes: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Compute the mean prediction, the mean outcome and the effective row count of each bin."""
    values = np.column_stack([predictions, outcomes])[weights > 0]
    weights = weights[weights > 0].astype(np.float64)
    points = []
    for indices in _split_into_quantile_bins(values[:, 0], _MAX_CALIBRATION_BIN_COUNT):
        bin_weights = weights[indices]
        effective_count = bin_weights.sum() ** 2 / (bin_weights @ bin_weights)
        points.append((*np.average(values[indices], axis=0, weights=bin_weights), effective_count))
    return np.array(points, float)


def _compute_errors_over_time(
    arrays: TrainingArrays, outputs: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the median time and the error of each bin of rows, ignoring rows without a time."""
    losses = arrays.compute_losses_from_outputs(outputs)
    dated_rows = np.flatnonzero(np.isfinite(times))
    median_rows = []
    errors = []
    for indices in _split_into_quantile_bins(times[dated_rows], _MAX_TIME_BIN_COUNT):
        bin_rows = dated_rows[indices]
        median_rows.append(bin_rows[len(bin_rows) // 2])
        errors.append(arrays.take_rows(bin_rows).compute_error_from_losses(losses[bin_rows]))
    return times[median_rows], np.array(errors)
