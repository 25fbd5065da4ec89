"""Read an ONNX file and its tensors, validating every size and path that the file declares."""

import math
import os
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto

from mlprune._utils import MAX_PARAMETERS, check_limit
from mlprune.interop.common import MAX_ONNX_FILE_BYTES

type OnnxSource = onnx.ModelProto | str | os.PathLike[str]

NUMPY_TYPE_BY_ONNX_TYPE: dict[int, type] = {
    TensorProto.FLOAT16: np.float16,
    TensorProto.FLOAT: np.float32,
    TensorProto.DOUBLE: np.float64,
    TensorProto.BOOL: np.bool_,
    TensorProto.INT8: np.int8,
    TensorProto.UINT8: np.uint8,
    TensorProto.INT32: np.int32,
    TensorProto.INT64: np.int64,
}


def create_corruption_error(reason: str) -> ValueError:
    """Create the error for a model that is inconsistent or violates the ONNX format."""
    return ValueError(f"The ONNX model is corrupt or inconsistent: {reason}")


class OnnxFile:
    """A parsed ONNX model, with access to its tensors.

    Attributes
    ----------
    model : the parsed model.
    directory : the directory that must contain any external data, or None for a model in memory.
    value_count : the total number of elements in the tensors that have been read.
    """

    def __init__(self, source: OnnxSource) -> None:
        self.directory: Path | None = None
        self.value_count = 0
        if isinstance(source, onnx.ModelProto):
            self.model = source
            return
        path = Path(source)
        check_limit(path.stat().st_size, MAX_ONNX_FILE_BYTES, "bytes in an ONNX file")
        self.directory = path.absolute().parent.resolve()
        try:
            self.model = onnx.ModelProto.FromString(path.read_bytes())
        except DecodeError, UnicodeDecodeError:
            self.model = onnx.ModelProto()
        if not self.model.HasField("graph"):
            raise ValueError(f"{path} is not an ONNX file, or is corrupt.")

    def read_tensor(self, tensor: TensorProto) -> np.ndarray:
        """Return the values of `tensor`, from the model or from its external data file."""
        shape = tuple(tensor.dims)
        if any(size < 0 for size in shape):
            raise create_corruption_error(
                f"the tensor {tensor.name!r} has a negative dimension in its shape {shape}."
            )
        element_count = math.prod(shape)
        self.value_count += element_count
        check_limit(self.value_count, MAX_PARAMETERS, "values declared in the ONNX model")
        if tensor.data_type not in (*NUMPY_TYPE_BY_ONNX_TYPE, TensorProto.STRING):
            raise ValueError(
                f"The ONNX tensor {tensor.name!r} has data type {tensor.data_type}, which cannot "
                "be imported: export the model in float32 or float64."
            )
        try:
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._read_external_data(tensor, element_count).reshape(shape)
            return onnx.numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError, OSError, OverflowError) as error:
            raise ValueError(f"Cannot read the ONNX tensor {tensor.name!r}: {error}") from error

    def _read_external_data(self, tensor: TensorProto, element_count: int) -> np.ndarray:
        """Read `tensor` as a flat array from a data file within the model's directory."""
        if self.directory is None:
            raise ValueError("its data is in an external file, so pass the model's path.")
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        path = Path(os.path.realpath(self.directory / location))
        if not path.is_relative_to(self.directory):
            raise ValueError(f"its data file {location!r} is outside the model's directory.")
        if not path.is_file():
            raise ValueError(f"its data file {location!r} was not found in the model's directory.")

        dtype: np.dtype = np.dtype(NUMPY_TYPE_BY_ONNX_TYPE[tensor.data_type]).newbyteorder("<")
        byte_offset = int(entries.get("offset", 0))
        byte_count = element_count * dtype.itemsize
        is_in_bounds = 0 <= byte_offset <= path.stat().st_size - byte_count
        if not is_in_bounds or int(entries.get("length", byte_count)) != byte_count:
            raise ValueError(
                f"its data file {location!r} is truncated, or belongs to another model."
            )
        return np.fromfile(path, dtype, element_count, offset=byte_offset)
