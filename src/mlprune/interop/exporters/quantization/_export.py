"""The integer export: quantization, the accuracy check and assembly of the C files."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mlprune._utils import Tabular
from mlprune.data import Table, TableLike
from mlprune.interop.common import extract_export_inputs
from mlprune.interop.exporters.c_codegen import CFileBuilder, ConstantArrays, select_self_test_rows
from mlprune.interop.exporters.quantization._c_interface import (
    add_scale_documentation,
    generate_wrapper_statements,
)
from mlprune.interop.exporters.quantization._c_source import FixedPointSource
from mlprune.interop.exporters.quantization._quantizer import (
    ErrorMetrics,
    QuantizedModel,
    Quantizer,
)
from mlprune.model import Model

# An output change above the tolerance is a warning up to this value, and an error beyond it.
_MAX_CHANGE_WITHOUT_ERROR = 0.05
# The same limit for the fraction of the rows whose label changes.
_MAX_LABEL_FRACTION_WITHOUT_ERROR = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class IntegerExport(Tabular):
    """The quantized model that :func:`to_c` wrote for ``int8`` or ``int16``.

    Attributes
    ----------
    change : the RMS change of the outputs, relative to their standard deviation, on held-out rows
        or on all calibration rows, whichever is greater.
    changed_label_count : the number of calibration rows whose label changes. 0 for a regression.
    flash_bytes, stack_bytes : estimated usage of ``predict_fixed`` on a Cortex-M0 at ``-Os``.
    """

    _model: Model
    _quantized_model: QuantizedModel
    change: float
    changed_label_count: int
    flash_bytes: int
    stack_bytes: int

    @property
    def bits(self) -> tuple[int, ...]:
        """The bit width of each layer's weights."""
        return tuple(layer.bits for layer in self._quantized_model.layers)

    def integers(self, X: TableLike) -> np.ndarray:
        """Quantize in-memory rows to the ``int16`` inputs of ``predict_fixed``.

        There is one for each column, followed by any additional inputs of dates.
        """
        encoding = self._model.encoding
        table = Table(X, len(encoding.column_names))
        raw_values = extract_export_inputs(encoding, table, encoding.encode(table))
        quantized_columns = self._quantized_model.encoding.quantize_columns(raw_values)
        return np.ascontiguousarray(quantized_columns, np.int16)

    def predict_fixed(self, integers: ArrayLike) -> np.ndarray:
        """Return the outputs of the C function ``predict_fixed`` for each row, bit for bit."""
        return self._quantized_model.run(np.asarray(integers, np.int64)).astype(np.int16)

    def predict(self, X: TableLike) -> np.ndarray:
        """Return the ``(n, n_outputs)`` outputs of the C function ``predict``, in target units."""
        integer_outputs = self.predict_fixed(self.integers(X))
        outputs = self._quantized_model.dequantize_outputs(integer_outputs)
        codec = self._model.targets
        if not codec.has_decoding:
            return outputs
        return codec.decode(outputs, self._model.encoding.encode(X).exposures)

    def format_heading(self) -> str:
        # This text is also part of the generated C.
        heading = (
            f"About {self.flash_bytes:,} bytes of flash and {self.stack_bytes:,} of stack. "
            f"The outputs change by {self.change:.2%} of their standard deviation."
        )
        if self._model.task == "classification":
            heading += f" Calibration rows whose label changes: {self.changed_label_count:,}."
        return heading

    def to_dict(self) -> dict[str, Any]:
        """Return a table of each layer's input count, unit count and bit width."""
        layer_sizes = self._model.network.layer_sizes
        return {"inputs": layer_sizes[:-1], "units": layer_sizes[1:], "bits": self.bits}


def build_fixed_point_files(
    model: Model, table: Table, prefix: str, bits: int, tolerance: float
) -> tuple[CFileBuilder, IntegerExport]:
    """Quantize `model` on the rows of `table`, and return its C files and the export's result."""
    quantizer = Quantizer(model, table)
    quantized_model, error = quantizer.quantize_within_tolerance(bits, tolerance)
    _check_error(error, tolerance)

    source = FixedPointSource(model, quantized_model, prefix)
    export = IntegerExport(
        _model=model,
        _quantized_model=quantized_model,
        change=error.output_change,
        changed_label_count=error.changed_label_count,
        flash_bytes=source.flash_bytes,
        stack_bytes=source.stack_bytes,
    )
    files = CFileBuilder(model, prefix, "int16_t", len(quantized_model.encoding.scales))
    files.description_lines += ["", *export.format_heading().replace(". ", ".\n").splitlines()]
    add_scale_documentation(files, quantized_model)
    files.core_lines = [*source.arrays.lines, "", *source.generate_functions(files.signature)]

    wrapper_arrays = ConstantArrays(prefix)
    wrapper_body = generate_wrapper_statements(model, quantized_model, wrapper_arrays)
    files.add_double_wrapper(wrapper_body, wrapper_arrays)
    test_rows = select_self_test_rows(quantizer.raw_values)
    test_inputs = quantized_model.encoding.quantize_columns(test_rows)
    files.add_self_test(test_inputs.astype(np.int16), export.predict_fixed(test_inputs))
    return files, export


def _check_error(error: ErrorMetrics, tolerance: float) -> None:
    """Warn if `error` exceeds `tolerance`, or raise a ValueError if it is also large."""
    if error.magnitude <= tolerance:
        return
    message = (
        f"Even with 16-bit weights, the outputs change by {error.output_change:.3g} of their "
        "standard deviation"
    )
    if error.changed_label_count:
        message += f" and {error.changed_label_fraction:.3g} of the labels change"
    message += f", which exceeds tolerance={tolerance:.3g}."
    # A NaN change fails these comparisons.
    is_small = error.output_change <= max(tolerance, _MAX_CHANGE_WITHOUT_ERROR)
    is_small &= error.changed_label_fraction <= max(tolerance, _MAX_LABEL_FRACTION_WITHOUT_ERROR)
    if not is_small:
        raise ValueError(f"{message} Export as float32, or increase tolerance.")
    warnings.warn(message, stacklevel=4)
