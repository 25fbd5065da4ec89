"""Conversion of rows, in memory or in a stream, to the training arrays of a given model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mlprune import _kernels
from mlprune.data import (
    BadValueError,
    TableLike,
    compute_cell_weights,
    compute_labelled_mask,
    raise_non_finite_error,
    take_rows,
    visit_labelled_chunks,
)
from mlprune.encoding import EncodedRows, TargetCodec
from mlprune.model import Model
from mlprune.preparation._raw_data import RawData
from mlprune.training import LogLoss, Loss, PinballLoss, SquaredError, TrainingArrays, TweedieLoss

_ROWS_PER_CHUNK = 100_000


def build_training_arrays(
    model: Model,
    encoded_inputs: np.ndarray,
    encoded_targets: np.ndarray,
    sample_weights: np.ndarray | None,
    dtype: DTypeLike,
    n_jobs: int | None = None,
    match_outputs: bool = False,
) -> TrainingArrays:
    """Apply the scaling of `model` to encoded inputs and targets, and attach its loss.

    With `match_outputs`, the targets are the outputs of its network.
    """
    network = model.network
    thread_count = _kernels.resolve_thread_count(n_jobs)
    if len(encoded_inputs) != len(encoded_targets):
        raise ValueError(f"X has {len(encoded_inputs)} rows, but y has {len(encoded_targets)}.")
    input_offset, input_scale = network.get_scaling("input")
    try:
        inputs = _kernels.standardize_columns(
            encoded_inputs, input_offset, input_scale, dtype, thread_count
        )
    except _kernels.NonFiniteError:
        raise_non_finite_error(encoded_inputs, network.input_names)

    if match_outputs:
        model = replace(model, targets=replace(model.targets, tweedie_power=None, quantiles=()))
    targets = np.nan_to_num(scale_targets(model, encoded_targets))
    weights = compute_cell_weights(encoded_targets, sample_weights)
    loss = _create_loss(model, targets, weights)
    return TrainingArrays(inputs, targets, weights, loss).astype(dtype)


def scale_targets(model: Model, encoded_targets: np.ndarray) -> np.ndarray:
    """Convert `encoded_targets` to the scale on which the loss of `model` takes them."""
    offset, scale = model.network.get_scaling("output")
    if model.targets.tweedie_power is None:
        return (encoded_targets - offset) / scale
    return encoded_targets / np.exp(offset)


def _create_loss(model: Model, targets: np.ndarray, weights: np.ndarray | None) -> Loss:
    """Create the loss of `model`, with errors that are relative to a constant for `targets`."""
    codec = model.targets
    if model.task == "classification":
        return LogLoss(is_softmax=model.responses.activations[-1] == "softmax")
    offset, scale = model.network.get_scaling("output")
    if codec.tweedie_power is not None:
        means = np.exp(offset)
        return TweedieLoss(
            power=codec.tweedie_power, scale=means, inverse_transform=partial(np.multiply, means)
        ).normalize(targets, weights)
    inverse_transform = partial(_to_target_units, codec, offset, scale)
    if codec.quantiles:
        return PinballLoss(
            quantiles=codec.quantiles, scale=scale, inverse_transform=inverse_transform
        ).normalize(targets, weights)
    return SquaredError(scale=scale, inverse_transform=inverse_transform)


def encode_targets(model: Model, encoded: EncodedRows, y: Any, n_jobs: int | None) -> np.ndarray:
    """Return the encoded `y` per unit of exposure, or the network's outputs if `y` is None."""
    if y is None:
        return model.responses.predict(encoded.inputs, n_jobs=n_jobs).astype(np.float64)
    targets = model.targets.encode(y, model.network.n_outputs)
    if encoded.exposures is None or len(targets) != len(encoded.exposures):
        return targets
    return targets / encoded.exposures[:, None]


def encode_chunk(
    model: Model,
    dtype: DTypeLike,
    X: TableLike,
    y: Any,
    row_weights: np.ndarray | None,
    n_jobs: int | None,
) -> TrainingArrays | None:
    """Encode and scale the rows that have a target and a weight, or return None if none has.

    `row_weights` is not normalized, so that the chunks of a stream share one scale.
    """
    usable_mask = np.ones(len(X), bool) if y is None else compute_labelled_mask(y)
    if row_weights is not None:
        usable_mask &= row_weights > 0
    usable_rows = np.flatnonzero(usable_mask)
    if len(usable_rows) == 0:
        return None
    try:
        if not usable_mask.all():
            X = take_rows(X, usable_rows)
            y = take_rows(y, usable_rows)
        encoded = model.encoding.encode(X, n_jobs)
        targets = encode_targets(model, encoded, y, n_jobs)
        arrays = build_training_arrays(
            model, encoded.inputs, targets, None, dtype, n_jobs, match_outputs=y is None
        )
    except BadValueError as error:
        row_index = int(usable_rows[error.row_index])
        raise BadValueError(error.description, row_index, error.column) from None
    for factors in (take_rows(row_weights, usable_rows), encoded.exposures):
        if factors is not None:
            arrays = replace(arrays, weights=(arrays.cell_weights * factors[:, None]).astype(dtype))
    return arrays


def visit_encoded_chunks(
    raw_data: RawData,
    model: Model,
    dtype: DTypeLike,
    callback: Callable[[TrainingArrays], object],
    n_jobs: int | None,
) -> None:
    """Call `callback` with the weighted arrays of each chunk of all the rows, in order."""
    mean_weight = 1.0 if raw_data.weights is None else raw_data.weights.mean()
    chunk_start = 0

    def visit_rows(X: TableLike, y: Any, row_weights: np.ndarray | None) -> None:
        if row_weights is not None:
            row_weights = row_weights / mean_weight
        arrays = encode_chunk(model, dtype, X, y, row_weights, n_jobs)
        if arrays is not None:
            callback(arrays)

    def visit_chunk(X: TableLike, y: Any) -> None:
        nonlocal chunk_start
        row_weights = take_rows(raw_data.all_weights, slice(chunk_start, chunk_start + len(X)))
        chunk_start += len(X)
        visit_rows(X, y, row_weights)

    if raw_data.stream is not None:
        visit_labelled_chunks(*raw_data.stream, visit_chunk)
        return
    all_rows = np.arange(len(raw_data.row_indices))
    for rows in np.array_split(all_rows, 1 + len(all_rows) // _ROWS_PER_CHUNK):
        row_weights = take_rows(raw_data.sample_weights, rows)
        X = take_rows(raw_data.table.data, rows)
        visit_rows(X, take_rows(raw_data.y, rows), row_weights)


def _to_target_units(
    codec: TargetCodec, offset: np.ndarray, scale: np.ndarray, scaled_outputs: np.ndarray
) -> np.ndarray:
    """Invert the output scaling and the target transforms."""
    return codec.decode(scaled_outputs * scale + offset)
