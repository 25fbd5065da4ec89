"""Reparameterization of a trained model on the standardized inputs and targets of a data set."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mlprune import _kernels
from mlprune._utils import Diagnostic, Task, create_diagnostic, format_truncated_list
from mlprune.data import NUMERIC, find_classes, raise_non_finite_error, to_target_table
from mlprune.encoding import (
    LOG_LINK,
    EncodedRows,
    Encoding,
    TargetCodec,
    fit_log_link_scaling,
    fit_target_scaling,
)
from mlprune.model import Model
from mlprune.network import Network
from mlprune.preparation._arrays import build_training_arrays, encode_targets
from mlprune.preparation._dataset import PreparedDataset
from mlprune.preparation._raw_data import RawData

# For targets of 0 and 1, the outputs are taken to be logits if more than this fraction of them lies
# further than this distance from 0.5. The outputs of a regression stay close to [0, 1].
_MIN_LOGIT_FRACTION = 0.1
_MIN_LOGIT_DISTANCE = 0.75
_MAX_LISTED_LEVELS = 5


def standardize_model(
    source: Model,
    raw_data: RawData,
    task: Task,
    dtype: DTypeLike | None,
    thread_count: int,
    diagnostics: list[Diagnostic],
    is_warm_start: bool = False,
) -> PreparedDataset:
    """Standardize `raw_data`, and rescale `source` to compute the same function from it.

    If `raw_data` has no `y`, the targets are the model's outputs. If `dtype` is None, the arrays
    have the common type of the network and the inputs. Unseen levels, and any assumption about the
    task or the classes, are reported in `diagnostics`.

    In a warm start, the earlier rows count too: no input is constant, the ranges only widen, and
    any input scaling is kept.
    """
    source = _infer_poisson_loss(source, raw_data.y)
    encoding = source.encoding.align_to_table(raw_data.table).with_file_settings(raw_data.files)
    used_inputs = [
        index for index, feature in enumerate(source.encoding.inputs) if feature.is_column_read
    ]
    network = source.network.select_inputs(np.array(used_inputs, int))
    network = network.replace(input_names=encoding.input_names)
    encoded = encoding.encode(raw_data.table, thread_count)
    diagnostics += _diagnose_unseen_levels(encoding, raw_data, encoded)
    inputs = encoded.inputs
    model = Model(encoding=encoding, network=network, targets=source.targets)
    model = _resolve_task(model, task, raw_data, inputs, diagnostics)
    encoded_targets = encode_targets(model, encoded, raw_data.y, thread_count)
    raw_data = raw_data.with_exposures(encoded.exposures)
    match_outputs = raw_data.y is None

    try:
        mean, std, minima, maxima = _kernels.summarize_columns(inputs, thread_count)
    except _kernels.NonFiniteError:
        raise_non_finite_error(inputs, network.input_names)
    constant_mask = minima == maxima
    scaling = {
        "input_offset": np.where(constant_mask, minima, mean),
        "input_scale": np.where(constant_mask, 1, std),
    }
    if is_warm_start:
        constant_mask = np.zeros(len(mean), bool)
        encoding = _widen_training_ranges(encoding, encoded)
        if network.input_scale is not None:
            scaling = dict(zip(scaling, network.get_scaling("input"), strict=True))
    # The last layer's weights can absorb a new output scaling only if it has no activation.
    if model.targets.tweedie_power is not None and not match_outputs:
        scaling |= fit_log_link_scaling(encoded_targets, raw_data.weights, model.targets.names)
    elif model.task == "regression" and network.activations[-1] == "identity":
        scaling |= fit_target_scaling(
            encoded_targets,
            raw_data.weights,
            model.targets.names,
            allow_constant=match_outputs,
        )
    features = tuple(
        feature.with_default_range(low, high)
        for feature, low, high in zip(
            encoding.inputs, minima.tolist(), maxima.tolist(), strict=True
        )
    )
    model = Model(
        encoding=replace(encoding, inputs=features),
        network=_rescale_network(network, scaling),
        targets=model.targets,
    )

    result_dtype = np.result_type(network.dtype, inputs.dtype)
    training_dtype = result_dtype if dtype is None else dtype
    arrays = build_training_arrays(
        model,
        inputs,
        encoded_targets,
        raw_data.weights,
        training_dtype,
        thread_count,
        match_outputs,
    )
    all_columns = np.arange(len(encoding.column_names))
    unused_columns = np.setdiff1d(all_columns, encoding.used_columns).tolist()
    skipped_columns = dict.fromkeys(unused_columns, create_diagnostic("not_model_input"))
    if encoding.exposure_column is not None:
        skipped_columns[encoding.exposure_column] = create_diagnostic("exposure_column")
    return PreparedDataset(
        raw_data=raw_data,
        model=model,
        arrays=arrays,
        encoded_targets=encoded_targets,
        constant_mask=constant_mask,
        skipped_columns=skipped_columns,
        dtype=result_dtype,
        thread_count=thread_count,
    )


def _widen_training_ranges(encoding: Encoding, encoded: EncodedRows) -> Encoding:
    """Return `encoding` with ranges that include the `encoded` rows, and without a background."""
    numbers = encoding.encoder.extract_numbers(encoded)
    features = list(encoding.inputs)
    for index, feature in encoding.numeric_features.items():
        values = numbers[feature.column_index].astype(np.float64)
        features[index] = replace(
            feature,
            training_min=float(np.fmin.reduce(values, initial=feature.training_min)),
            training_max=float(np.fmax.reduce(values, initial=feature.training_max)),
        )
    return replace(encoding, inputs=tuple(features), background=None)


def _diagnose_unseen_levels(
    encoding: Encoding, raw_data: RawData, encoded: EncodedRows
) -> list[Diagnostic]:
    """Report the rows with unseen levels, as `predict` does.

    Raises `ValueError` if a column has no known level, because it would be pruned as a constant.
    """
    table = raw_data.table
    rows_by_column = encoding.encoder.find_unseen_levels(table, encoded)
    if not rows_by_column:
        return []
    for column_index, level_indices in encoded.level_indices.items():
        known_levels = encoding.levels[column_index]
        name = encoding.column_names[column_index]
        if name in rows_by_column and level_indices.min() >= len(known_levels):
            _, levels = table.factorize_levels(encoding.locate_columns(table)[column_index])
            raise ValueError(
                f"Column {name!r} has only levels that were not seen in training: "
                f"{_format_levels(levels)}. The known levels are {_format_levels(known_levels)}."
            )
    row_indices = np.unique(np.concatenate(list(rows_by_column.values())))
    diagnostic = create_diagnostic(
        "unseen_level_rows",
        row_count=len(row_indices),
        columns=list(rows_by_column),
        first_row_index=raw_data.row_indices[row_indices[0]],
    )
    return [diagnostic]


def _format_levels(levels: Sequence[str]) -> str:
    return format_truncated_list([repr(level) for level in levels], _MAX_LISTED_LEVELS)


def _infer_poisson_loss(model: Model, y: Any) -> Model:
    """Return `model` with the Poisson loss if it has a log link and `y` contains 0."""
    codec = model.targets
    has_log_link = (
        set(codec.transforms) == {LOG_LINK} and model.network.activations[-1] == "identity"
    )
    if y is None or not has_log_link or codec.tweedie_power is not None:
        return model
    if not (replace(codec, transforms=()).encode(y) == 0).any():
        return model
    return replace(model, targets=replace(codec, tweedie_power=1.0))


def _resolve_task(
    model: Model, task: Task, raw_data: RawData, inputs: np.ndarray, diagnostics: list[Diagnostic]
) -> Model:
    """Return `model` with an explicit task, classes and target names.

    Whatever the model does not specify is inferred from `raw_data`.
    """
    is_task_explicit = model.targets.is_explicit
    network = model.network
    y = raw_data.y
    has_softmax = network.activations[-1] == "softmax"
    if task == "auto" and not is_task_explicit:
        if y is not None and network.can_classify and not has_softmax:
            task = "classification" if _has_class_labels(y, network, inputs) else "regression"
        diagnostics.append(create_diagnostic("task_inferred", task=model.for_task(task).task))
    model = model.for_task(task)
    if model.task == "regression" and has_softmax:
        raise ValueError(
            "task is 'regression', but a network with a softmax output is a classifier."
        )

    targets = replace(model.targets, is_explicit=True)
    if y is None:
        return replace(model, targets=targets)
    if not is_task_explicit and not targets.is_multilabel:
        targets = _infer_classes(targets, raw_data, diagnostics)
    if not targets.names:
        target_table, _ = to_target_table(y)
        targets = replace(targets, names=target_table.column_names)
    return replace(model, targets=targets)


def _infer_classes(
    targets: TargetCodec, raw_data: RawData, diagnostics: list[Diagnostic]
) -> TargetCodec:
    """Replace a classifier's default classes, its output indices, by the labels in `raw_data`."""
    if targets.classes is None:
        return targets
    labels = find_classes(raw_data.collect_labels())
    has_all_classes = len(labels) == len(targets.classes)
    is_text = labels.dtype.kind in "OUS"
    if is_text or not np.isin(labels, targets.classes).all():
        if not has_all_classes:
            raise ValueError(
                f"y has {len(labels)} distinct labels, but the network has {len(targets.classes)} "
                "classes. Pass each row's output index as y instead."
            )
        diagnostics.append(create_diagnostic("class_order_assumed"))
    if has_all_classes:
        return replace(targets, classes=labels)
    return targets


def _has_class_labels(y: Any, network: Network, inputs: np.ndarray) -> bool:
    """Return whether `y` holds class labels for `network`, as opposed to regression targets."""
    table, _ = to_target_table(y)
    if table.column_count == 1 and network.n_outputs > 1:
        return True
    if NUMERIC not in table.infer_column_kinds():
        return True
    values = table.to_numeric(range(table.column_count))
    is_binary = np.isin(values, (0, 1)) | np.isnan(values)
    if not is_binary.all():
        return False
    is_out_of_range = np.abs(network.predict(inputs) - 0.5) > _MIN_LOGIT_DISTANCE
    has_logit_outputs = bool(is_out_of_range.mean() > _MIN_LOGIT_FRACTION)
    return network.activations[-1] == "logistic" or has_logit_outputs


def _rescale_network(network: Network, scaling: dict[str, np.ndarray]) -> Network:
    """Return a float64 network that computes the same function with a new `scaling`.

    `scaling` holds the arguments of `Network` for the inputs, and optionally for the outputs.
    """
    network = network.astype(np.float64)
    weights = list(network.weights)
    biases = list(network.biases)

    # The knots of an input absorb its new scaling. Otherwise the first layer does.
    has_knots = network.knot_counts > 0
    old_offset, old_scale = network.get_scaling("input")
    shifts = np.where(has_knots, 0, (scaling["input_offset"] - old_offset) / old_scale)
    factors = np.where(has_knots, 1, scaling["input_scale"] / old_scale)
    biases[0] = biases[0] + shifts @ weights[0]
    weights[0] = weights[0] * factors[:, None]
    knots = _rescale_knots(network, scaling["input_offset"], scaling["input_scale"])

    if "output_scale" in scaling:
        old_offset, old_scale = network.get_scaling("output")
        new_scale = scaling["output_scale"]
        weights[-1] = weights[-1] * (old_scale / new_scale)
        biases[-1] = (biases[-1] * old_scale + (old_offset - scaling["output_offset"])) / new_scale
    return network.replace(weights=weights, biases=biases, **scaling, **knots)


def _rescale_knots(
    network: Network, offset: np.ndarray, scale: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the knot arguments of `Network` for a new input `offset` and positive `scale`."""
    shape = (network.n_inputs, network.knot_counts.max(initial=0))
    positions = np.full(shape, np.nan)
    values = np.full(shape, np.nan)
    for index, function in network.input_functions.items():
        knot_count = len(function.positions)
        positions[index, :knot_count] = (function.positions - offset[index]) / scale[index]
        values[index, :knot_count] = function.values
    return {"knot_positions": positions, "knot_values": values}
