"""Encoding and scaling of the data passed to `fit` or `prune`, for one model."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mlprune import _kernels
from mlprune._utils import ColumnKey, Diagnostic, LossOptions, create_diagnostic
from mlprune.data import (
    NUMERIC,
    Table,
    sample_by_weight,
    take_rows,
    to_target_table,
)
from mlprune.encoding import (
    MAX_ONE_HOT_LEVELS,
    TargetCodec,
    apply_monotonic_constraints,
    fit_encoding,
    fit_log_link_scaling,
    fit_target_scaling,
    validate_exposures,
)
from mlprune.model import Model
from mlprune.network import Network
from mlprune.preparation._arrays import build_training_arrays
from mlprune.preparation._raw_data import RawData
from mlprune.training import TrainingArrays

_CELLS_PER_BLOCK = 2**23


@dataclass(eq=False)
class PreparedDataset:
    """Raw data, the model that encodes and scales it, and the resulting training arrays.

    `model.with_layers` turns a network trained on `arrays` into a model of the raw columns.

    Attributes
    ----------
    arrays : the encoded and scaled rows of `raw_data`, or a subset of those rows.
    encoded_targets : the unscaled targets of all the rows of `raw_data`.
    constant_mask : whether each input is constant.
    skipped_columns : for each column that cannot be used in full, the reason. Such a column has no
        input, unless it is a date that has only calendar features.
    dtype : the floating-point type that the raw data requires. That of `arrays` may differ.
    class_weights : the weight of each class, normalized to a mean of 1 over the rows.
    row_count : the number of usable rows. For a stream, it grows once all of them have been read.
    """

    raw_data: RawData
    model: Model
    arrays: TrainingArrays
    encoded_targets: np.ndarray
    constant_mask: np.ndarray
    skipped_columns: dict[int, Diagnostic]
    dtype: np.dtype
    thread_count: int
    class_weights: np.ndarray | None = None
    row_count: int = 0

    def __post_init__(self) -> None:
        self.row_count = self.row_count or len(self.encoded_targets)

    @classmethod
    def fit(
        cls,
        raw_data: RawData,
        task: str,
        thread_count: int,
        dtype: DTypeLike | None = None,
        required_columns: Collection[int] = (),
        excluded_columns: dict[int, Diagnostic] | None = None,
        max_level_count: int = MAX_ONE_HOT_LEVELS,
        class_weight: Any = None,
        loss_options: LossOptions | None = None,
        monotonic_cst: Any = None,
        classes: np.ndarray | None = None,
    ) -> PreparedDataset:
        """Fit the encoding and the scaling to `raw_data`. The model's weights are all zero.

        By default, the `classes` of a classifier are the labels in `raw_data`.
        """
        loss_options = loss_options or LossOptions()
        target_names = to_target_table(raw_data.y)[0].column_names
        if classes is not None:
            codec = TargetCodec(classes=classes)
        elif task == "classification":
            codec = replace(TargetCodec.from_labels(raw_data.collect_labels()), names=target_names)
        else:
            codec = TargetCodec.from_loss_options(raw_data.y, loss_options)
        encoded_targets = codec.encode(raw_data.y)
        excluded_columns = dict(excluded_columns or {})
        exposure_column, exposures = _read_exposures(raw_data.table, loss_options.exposure)
        if exposure_column is not None and exposures is not None:
            excluded_columns[exposure_column] = create_diagnostic("exposure_column")
            encoded_targets = encoded_targets / exposures[:, None]
            raw_data = raw_data.with_exposures(exposures)
        output_count = encoded_targets.shape[1]
        class_weights = codec.compute_class_weights(class_weight, encoded_targets, raw_data.weights)

        output_names = codec.output_names
        output_scaling = {}
        if codec.classes is None:
            output_activation = "identity"
            output_scaling = fit_target_scaling(encoded_targets, raw_data.weights, target_names)
        elif codec.is_multilabel:
            output_activation = "logistic"
        else:
            output_activation = "softmax" if output_count > 1 else "logistic"
            output_names = tuple(map(str, codec.classes[-output_count:]))
        standardized_targets = np.nan_to_num(
            (encoded_targets - output_scaling.get("output_offset", 0))
            / output_scaling.get("output_scale", 1)
        )
        if exposures is not None:
            # A rate over a short exposure is mostly noise.
            standardized_targets *= np.sqrt(exposures / exposures.mean())[:, None]
        if codec.tweedie_power is not None:
            output_scaling = fit_log_link_scaling(encoded_targets, raw_data.weights, target_names)

        encoding, (input_offset, input_scale), skipped_columns = fit_encoding(
            raw_data.table,
            raw_data.weights,
            standardized_targets,
            thread_count,
            required_columns,
            excluded_columns,
            max_level_count,
        )
        encoding = encoding.with_training_schema(raw_data.table, raw_data.files)
        encoding = replace(encoding, exposure_column=exposure_column)
        encoding = apply_monotonic_constraints(encoding, monotonic_cst, raw_data.table, codec)
        network = Network(
            [np.zeros((len(input_offset), output_count))],
            [np.zeros(output_count)],
            [output_activation],
            input_offset=input_offset,
            input_scale=input_scale,
            input_names=encoding.input_names,
            output_names=output_names,
            **output_scaling,
        )
        model = Model(encoding=encoding, network=network, targets=codec)

        encoded_inputs = encoding.encode(raw_data.table, thread_count).inputs
        if dtype is None:
            dtype = encoded_inputs.dtype
        arrays = build_training_arrays(
            model, encoded_inputs, encoded_targets, raw_data.weights, dtype, thread_count
        )
        constant_mask = np.array(
            [feature.training_min == feature.training_max for feature in encoding.inputs], bool
        )
        arrays.inputs[:, constant_mask] = 0
        dataset = cls(
            raw_data=raw_data,
            model=model,
            arrays=arrays,
            encoded_targets=encoded_targets,
            constant_mask=constant_mask,
            skipped_columns=skipped_columns,
            dtype=encoded_inputs.dtype,
            thread_count=thread_count,
            class_weights=class_weights,
        )
        return replace(dataset, arrays=arrays.apply_class_weights(class_weights))

    @property
    def unscaled_network(self) -> Network:
        """The network of a pretrained `model`, in the form that takes and predicts `arrays`."""
        return self.model.responses.remove_scaling().astype(self.arrays.inputs.dtype)

    def compute_scaled_inputs(self, row_indices: np.ndarray) -> np.ndarray:
        """Encode and scale the selected rows of `raw_data`, in blocks to limit memory use."""
        encoding = self.model.encoding
        dtype = self.arrays.inputs.dtype
        offset, scale = self.model.network.get_scaling("input")
        scaled_inputs = np.empty((len(row_indices), len(offset)), dtype)
        rows_per_block = 1 + _CELLS_PER_BLOCK // max(1, len(offset))
        for start in range(0, len(row_indices), rows_per_block):
            block = slice(start, start + rows_per_block)
            raw_rows = take_rows(self.raw_data.table.data, row_indices[block])
            scaled_inputs[block] = _kernels.standardize_columns(
                encoding.encode(raw_rows, self.thread_count).inputs,
                offset,
                scale,
                dtype,
                self.thread_count,
            )
        scaled_inputs[:, self.constant_mask] = 0
        return scaled_inputs

    def build_arrays(self, row_indices: np.ndarray) -> TrainingArrays:
        """Build training arrays for any rows of `raw_data`, even those absent from `arrays`."""
        no_inputs = np.zeros(0, int)
        # Weights are normalized over all rows, so the targets are built before rows are selected.
        target_arrays = build_training_arrays(
            self.model.with_layers(self.model.network.select_inputs(no_inputs), no_inputs),
            np.zeros((len(self.encoded_targets), 0)),
            self.encoded_targets,
            self.raw_data.weights,
            self.arrays.inputs.dtype,
        )
        arrays = target_arrays.take_rows(row_indices).apply_class_weights(self.class_weights)
        return replace(
            arrays, inputs=self.compute_scaled_inputs(row_indices), loss=self.arrays.loss
        )

    def draw_representative_rows(self, row_count: int) -> np.ndarray:
        """Return at most `row_count` indices into `raw_data`, drawn in proportion to weight."""
        return sample_by_weight(len(self.encoded_targets), self.raw_data.weights, row_count)


def _read_exposures(
    table: Table, exposure: ColumnKey | None
) -> tuple[int, np.ndarray] | tuple[None, None]:
    """Return the index and the values of the column `exposure`, if that is not None."""
    if exposure is None:
        return None, None
    if not isinstance(exposure, str | int | np.integer):
        raise ValueError(
            f"exposure must be the name or index of a column of X, not {type(exposure).__name__}."
        )
    (column_index,) = table.resolve_columns(exposure, "exposure")
    label = table.get_column_label(column_index)
    if table.infer_column_kinds()[column_index] != NUMERIC:
        raise ValueError(f"exposure must name a numeric column, but {label!r} is not numeric.")
    exposures = table.to_numeric([column_index])[:, 0].astype(np.float64)
    validate_exposures(exposures, label)
    return column_index, exposures
