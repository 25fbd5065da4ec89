"""Encoding of the `validation_data` argument in the same way as the training data."""

from dataclasses import replace
from typing import Any

import numpy as np

from mlprune.preparation._arrays import build_training_arrays, encode_targets
from mlprune.preparation._dataset import PreparedDataset
from mlprune.preparation._raw_data import RawData
from mlprune.preparation._splitter import Split
from mlprune.training import TrainingArrays


def append_validation_data(
    dataset: PreparedDataset, validation_data: Any
) -> tuple[TrainingArrays, list[Split]]:
    """Return the arrays of `dataset` followed by `validation_data`, and the split between them."""
    training_row_count = len(dataset.arrays)
    arrays = dataset.arrays.concatenate_rows(encode_validation_data(dataset, validation_data))
    split = np.arange(training_row_count), np.arange(training_row_count, len(arrays))
    return arrays, [split]


def encode_validation_data(dataset: PreparedDataset, validation_data: Any) -> TrainingArrays:
    """Encode, scale and weight `validation_data`, which is (X, y) or X, in the way of `dataset`."""
    X, y = unpack_validation_data(validation_data)
    model = dataset.model
    raw_data = RawData.read_for_model(model, X, y, sample_weight=None, seed=0)
    needs_targets = dataset.raw_data.y is not None
    if needs_targets and raw_data.y is None:
        raise ValueError("validation_data must be a pair (X, y), but it has no y.")

    with raw_data.locate_cell_errors():
        encoded = model.encoding.encode(raw_data.table, dataset.thread_count)
        # As in `predict`, this rejects a column whose levels are spelled differently.
        model.encoding.encoder.find_unseen_levels(raw_data.table, encoded)
        y = raw_data.y if needs_targets else None
        targets = encode_targets(model, encoded, y, dataset.thread_count)
        arrays = build_training_arrays(
            model,
            encoded.inputs,
            targets,
            encoded.exposures,
            dataset.arrays.inputs.dtype,
            dataset.thread_count,
            match_outputs=y is None,
        )
    return replace(arrays, loss=dataset.arrays.loss).apply_class_weights(dataset.class_weights)


def unpack_validation_data(validation_data: Any) -> tuple[Any, Any]:
    """Return X and y, which is None unless `validation_data` is a pair."""
    if not isinstance(validation_data, tuple | list):
        return validation_data, None
    if len(validation_data) == 2:
        return validation_data[0], validation_data[1]
    # The items of a list of rows, paths or chunks are alike, unlike those of (X, y, weights).
    dimension_counts = {len(getattr(item, "shape", ())) for item in validation_data}
    if isinstance(validation_data, tuple) or len(dimension_counts) > 1:
        raise ValueError(
            f"validation_data must be a pair (X, y), but has {len(validation_data)} item(s). "
            "Validation rows cannot have sample weights."
        )
    return validation_data, None
