"""Mixed-precision quantization of a model, with only as many 16-bit layers as it needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mlprune import _kernels
from mlprune._utils import MAX_SQUARE_MATRIX_SIZE, check_limit
from mlprune.data import Table
from mlprune.interop.common import extract_export_inputs, list_input_functions
from mlprune.interop.exporters.quantization._coverage_rows import (
    encode_raw_values,
    generate_coverage_rows,
)
from mlprune.interop.exporters.quantization._fixed_point import MISSING_SENTINEL
from mlprune.interop.exporters.quantization._inputs import (
    QuantizationScale,
    QuantizedEncoding,
    quantize_encoding,
)
from mlprune.interop.exporters.quantization._knots import refit_knot_values
from mlprune.interop.exporters.quantization._layers import (
    QuantizedLayer,
    apply_activation,
    quantize_layer,
    scale_preferred_steps,
)
from mlprune.model import Model
from mlprune.network import Network

_VALIDATION_STRIDE = 5  # one row in this many is held out from fitting the weights
_MIN_CALIBRATION_ROWS = 4 * _VALIDATION_STRIDE
_MIN_RELATIVE_WEIGHT = 1e-6  # an input with smaller weights has no preferred step size
_MIN_RELATIVE_VARIANCE = 1e-18  # an output with less variance is constant
_JACOBIAN_ROWS_PER_BLOCK = 4096  # data rows times outputs


@dataclass(frozen=True, eq=False)
class QuantizedModel:
    """A model in integer arithmetic: its encoding, its layers and the scales of its outputs."""

    encoding: QuantizedEncoding
    layers: list[QuantizedLayer]
    output_scales: list[QuantizationScale]

    def run(self, quantized_columns: np.ndarray) -> np.ndarray:
        """Compute the integer outputs for rows of integers, exactly as the C code does."""
        values = self.encoding.encode(quantized_columns)
        for layer in self.layers:
            values = layer.run(values)
        unpredictable_mask = self.encoding.compute_unpredictable_mask(quantized_columns)
        return np.where(unpredictable_mask[:, None], MISSING_SENTINEL, values)

    def dequantize_outputs(self, integer_outputs: np.ndarray) -> np.ndarray:
        """Convert the result of `run` to the network's outputs, with NaN for missing values."""
        offsets = np.array([scale.offset for scale in self.output_scales])
        steps = np.array([scale.step for scale in self.output_scales])
        outputs = offsets + steps * integer_outputs
        return np.where(integer_outputs == MISSING_SENTINEL, np.nan, outputs)


class ErrorMetrics(NamedTuple):
    """The difference between a quantized model and its source, on the user's rows.

    Attributes
    ----------
    output_change : the RMS change of the outputs over their standard deviation, on the held-out
        rows or on all rows, whichever is greater.
    changed_label_count, changed_label_fraction : the rows whose label changes. 0 for a regression.
    """

    output_change: float
    changed_label_count: int
    changed_label_fraction: float

    @property
    def magnitude(self) -> float:
        """The value that is compared with the tolerance."""
        return max(self.output_change, self.changed_label_fraction)


class Quantizer:
    """Post-training quantization of `model`, calibrated on the rows of `table`.

    Coverage rows take part in the calibration, but not in the measurement of its error.
    """

    def __init__(self, model: Model, table: Table) -> None:
        network = model.network.astype(np.float64)
        encoded = model.encoding.encode(table)
        check_limit(max(network.layer_sizes), MAX_SQUARE_MATRIX_SIZE, "nodes in a layer")
        usable_rows = slice(None) if encoded.all_missing_mask is None else ~encoded.all_missing_mask
        self.model = model
        self.raw_values = extract_export_inputs(model.encoding, table, encoded)[usable_rows]
        inputs = encoded.inputs[usable_rows].astype(np.float64)
        if len(inputs) < _MIN_CALIBRATION_ROWS:
            raise ValueError(
                f"X has {len(inputs)} usable rows, too few to calibrate the quantization: "
                f"at least {_MIN_CALIBRATION_ROWS} are required."
            )
        self._weights = network.weights
        self._expected_outputs = network.run_kernel(_kernels.predict, inputs, 1)
        row_indices = np.arange(len(inputs))
        self._validation_mask = row_indices % _VALIDATION_STRIDE == _VALIDATION_STRIDE // 2

        coverage_rows = generate_coverage_rows(model, self.raw_values)
        self._calibration_rows = np.vstack([self.raw_values, coverage_rows])
        self._training_mask = np.append(~self._validation_mask, np.ones(len(coverage_rows), bool))
        inputs = np.vstack([inputs, encode_raw_values(model.encoding, coverage_rows)])
        self._layer_inputs = _compute_layer_inputs(network, inputs)
        self._preactivations = _compute_preactivations(network, self._layer_inputs)
        self._jacobian_grams = [
            _compute_jacobian_gram(network, inputs, layer_index)
            for layer_index in range(len(network.weights))
        ]

    def quantize_within_tolerance(
        self, bits: int, tolerance: float
    ) -> tuple[QuantizedModel, ErrorMetrics]:
        """Quantize the weights to `bits` bits, and return the model and its error.

        While the error exceeds `tolerance`, greedily widen to 16 bits the layer that reduces it
        most.
        """
        layer_bits = [bits] * len(self._weights)
        best_model = self._quantize_model(layer_bits)
        error = self._measure_error(best_model)
        while error.magnitude > tolerance and 8 in layer_bits:
            candidates = [
                self._quantize_model([*layer_bits[:index], 16, *layer_bits[index + 1 :]])
                for index, current_bits in enumerate(layer_bits)
                if current_bits == 8
            ]
            errors = [self._measure_error(candidate) for candidate in candidates]
            best_index = np.argmin([candidate_error.magnitude for candidate_error in errors])
            error = errors[best_index]
            best_model = candidates[best_index]
            layer_bits = [layer.bits for layer in best_model.layers]
        return best_model, error

    def _quantize_model(self, layer_bits: Sequence[int]) -> QuantizedModel:
        """Quantize the model, with `layer_bits[i]` bits for the weights of layer `i`."""
        encoding = self._refit_functions(self._quantize_inputs(layer_bits[0]))
        inputs = encoding.encode(encoding.quantize_columns(self._calibration_rows))
        step_sizes = encoding.step_sizes
        input_order = encoding.input_order
        monotonic_mask = self.model.encoding.input_directions != 0
        layers = []
        for layer_index, activation in enumerate(self.model.network.activations):
            next_index = layer_index + 1
            preferred_steps = None
            if next_index < len(layer_bits):
                preferred_steps = self._compute_preferred_steps(next_index, layer_bits[next_index])
            layer = quantize_layer(
                weights=self._weights[layer_index][input_order] * step_sizes[:, None],
                activation=activation,
                inputs=inputs,
                preactivations=self._preactivations[layer_index],
                training_mask=self._training_mask,
                jacobian_gram=self._jacobian_grams[layer_index],
                bits=layer_bits[layer_index],
                preferred_steps=preferred_steps,
                monotonic_mask=monotonic_mask[input_order],
                has_quadratic_table=not self.model.encoding.input_directions.any(),
            )
            monotonic_mask = self._weights[layer_index][monotonic_mask].any(axis=0)
            layers.append(layer)
            inputs = layer.run(inputs)
            step_sizes = layer.step_sizes
            input_order = np.arange(len(step_sizes))
        return QuantizedModel(
            encoding=encoding, layers=layers, output_scales=self._compute_output_scales(layers[-1])
        )

    def _quantize_inputs(self, first_layer_bits: int) -> QuantizedEncoding:
        """Quantize the encoding, with step sizes that suit the weights of the first layer."""
        preferred_steps = self._compute_preferred_steps(0, first_layer_bits)
        rows = self._calibration_rows
        finest = quantize_encoding(self.model, rows, np.zeros_like(preferred_steps))
        if not preferred_steps.any():
            return finest
        min_steps = np.empty_like(preferred_steps)
        min_steps[finest.input_order] = np.abs(finest.step_sizes)
        target_steps = scale_preferred_steps(preferred_steps, min_steps)
        return quantize_encoding(self.model, rows, target_steps)

    def _refit_functions(self, encoding: QuantizedEncoding) -> QuantizedEncoding:
        """Return `encoding` with the values of its knots fitted to the float model's functions."""
        if not encoding.functions:
            return encoding
        quantized_columns = encoding.quantize_columns(self._calibration_rows[self._training_mask])
        arguments = replace(encoding, functions=[]).encode(quantized_columns)
        functions = []
        for function in encoding.functions:
            index = function.input_index
            values = self._layer_inputs[self._training_mask, encoding.input_order[index]]
            targets = values / encoding.step_sizes[index]
            function = refit_knot_values(function, arguments[:, index], targets)
            if self.model.encoding.input_directions[encoding.input_order[index]]:
                function = function._replace(values=np.maximum.accumulate(function.values))
            functions.append(function)
        return replace(encoding, functions=functions)

    def _compute_preferred_steps(self, layer_index: int, bits: int) -> np.ndarray:
        """Compute relative step sizes for a layer's inputs that equalize its weights' magnitudes.

        An entry of 0 means no preference. Only 8-bit weights need equalization.
        """
        magnitudes = np.abs(self._weights[layer_index])
        preferred_steps = np.zeros(len(magnitudes))
        if bits != 8:
            return preferred_steps
        unit_maxima = np.maximum(magnitudes.max(axis=0, initial=0), 1e-300)
        relative_weights = (magnitudes / unit_maxima).max(axis=1)
        is_used = relative_weights > _MIN_RELATIVE_WEIGHT
        preferred_steps[is_used] = 1 / relative_weights[is_used]
        return preferred_steps

    def _compute_output_scales(self, output_layer: QuantizedLayer) -> list[QuantizationScale]:
        """Compose the quantization of `output_layer` with the network's output scaling."""
        output_offset, output_scale = self.model.network.get_scaling("output")
        offsets = (output_offset + output_scale * output_layer.offsets).tolist()
        steps = (output_scale * output_layer.step_sizes).tolist()
        target_transforms = self.model.targets.transforms or [()] * len(steps)
        return [
            QuantizationScale(offset=offset, step=step, transforms=transforms)
            for offset, step, transforms in zip(offsets, steps, target_transforms, strict=True)
        ]

    def _measure_error(self, quantized_model: QuantizedModel) -> ErrorMetrics:
        """Compare the outputs and the labels of `quantized_model` with those of the float model."""
        quantized_columns = quantized_model.encoding.quantize_columns(self.raw_values)
        outputs = quantized_model.dequantize_outputs(quantized_model.run(quantized_columns))

        variances = self._expected_outputs.var(axis=0)
        if self.model.task == "classification":
            variances = np.full_like(variances, variances.mean())
        # The error of a constant output is measured relative to the output's scale.
        nominal_variances = self.model.network.get_scaling("output")[1] ** 2
        is_varying = variances > _MIN_RELATIVE_VARIANCE * nominal_variances
        variances = np.where(is_varying, variances, nominal_variances)
        squared_errors = (outputs - self._expected_outputs) ** 2 / variances
        validation_errors = squared_errors[self._validation_mask]
        mean_squared_error = max(squared_errors.mean(), validation_errors.mean())

        is_changed = np.zeros(len(outputs), bool)
        if self.model.task == "classification":
            expected_labels = _select_labels(self.model, self._expected_outputs)
            is_changed = (_select_labels(self.model, outputs) != expected_labels).any(axis=1)
        return ErrorMetrics(
            output_change=float(np.sqrt(mean_squared_error)),
            changed_label_count=int(is_changed.sum()),
            changed_label_fraction=float(is_changed.mean()),
        )


def _select_labels(model: Model, outputs: np.ndarray) -> np.ndarray:
    """Return the label indices, with a column for each target, of probabilities or logits."""
    if outputs.shape[1] > 1 and not model.targets.is_multilabel:
        return outputs.argmax(axis=1, keepdims=True)
    threshold = 0 if model.network.activations[-1] == "identity" else 0.5
    return outputs > threshold


def _compute_layer_inputs(network: Network, inputs: np.ndarray) -> np.ndarray:
    """Scale and interpolate the unscaled `inputs`, as `network` does before its first layer."""
    offset, scale = network.get_scaling("input")
    values = (inputs - offset) / scale
    for function in list_input_functions(network):
        values[:, function.input_index] = function.interpolate(values[:, function.input_index])
    return values


def _compute_preactivations(network: Network, layer_inputs: np.ndarray) -> list[np.ndarray]:
    """Compute the pre-activations of each layer of `network` from the first layer's inputs."""
    values = layer_inputs
    preactivations = []
    for weights, biases, activation in zip(
        network.weights, network.biases, network.activations, strict=True
    ):
        preactivations.append(values @ weights + biases)
        # Softmax occurs only in the output layer, whose activations are not needed.
        if activation != "softmax":
            values = apply_activation(activation, preactivations[-1])
    return preactivations


def _compute_jacobian_gram(network: Network, inputs: np.ndarray, layer_index: int) -> np.ndarray:
    """Sum JᵀJ over the rows, for the Jacobian J of the outputs by a layer's pre-activations."""
    block_count = 1 + len(inputs) * network.n_outputs // _JACOBIAN_ROWS_PER_BLOCK
    block_grams = []
    for rows in np.array_split(inputs, block_count):
        jacobian = network.run_kernel(_kernels.compute_jacobian, rows, 1, layer_index, True)
        block_grams.append(np.tensordot(jacobian, jacobian, axes=((0, 1), (0, 1))))
    return np.sum(block_grams, axis=0)
