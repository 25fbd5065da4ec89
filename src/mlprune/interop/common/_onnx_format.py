"""The conventions of exported ONNX files, which the importer also relies on."""

from collections.abc import Container, Sequence

import numpy as np

from mlprune.data import is_missing
from mlprune.encoding import Encoding, LevelLookup
from mlprune.model import Model

# This is the size limit of a protocol buffer message.
MAX_ONNX_FILE_BYTES = 2**31 - 1
# These tensors delimit the layers in a graph that also preprocesses inputs or decodes targets.
ENCODED_TENSOR_NAME = "mlprune/encoded"
RAW_OUTPUT_TENSOR_NAME = "mlprune/raw_output"
# ONNX strings have no missing value. ONNX Runtime converts None, NaN and NA to the last three.
_MISSING_STRINGS = ("", "None", "nan", "<NA>")


def list_missing_strings(lookup: LevelLookup) -> list[str]:
    """List the strings that stand for a missing cell: those of the convention that are no level."""
    level_count = len(lookup.levels)
    return [text for text in _MISSING_STRINGS if lookup.matcher.find_index(text) >= level_count]


def list_onnx_input_names(encoding: Encoding) -> list[str]:
    """List the name of each used column's graph input, in a graph that has text inputs.

    A column name that is empty or reserved gets underscores appended until it is unique.
    """
    reserved_names = {"", ENCODED_TENSOR_NAME, RAW_OUTPUT_TENSOR_NAME}
    taken_names = reserved_names.union(encoding.used_column_names)
    input_names = []
    for name in encoding.used_column_names:
        input_names.append(make_unique_name(name, taken_names) if name in reserved_names else name)
    return input_names


def make_unique_name(name: str, taken_names: Container[str]) -> str:
    """Append underscores to `name` until it is not in `taken_names`."""
    while name in taken_names:
        name += "_"
    return name


def build_onnx_inputs(model: Model, columns: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Build the input feed of the ONNX export of `model` from all its raw `columns`.

    The feed is one matrix if every used column is numeric, and otherwise one tensor per column.
    """
    encoding = model.encoding
    dtype = model.network.dtype
    column_indices = encoding.used_columns.tolist()
    if not encoding.text_columns:
        row_count = len(columns[0])
        transposed = np.array([columns[index] for index in column_indices], dtype)
        return {"input": transposed.reshape(len(column_indices), row_count).T}

    feed = {}
    for column_index, name in zip(column_indices, list_onnx_input_names(encoding), strict=True):
        column = columns[column_index]
        if column_index in encoding.text_columns:
            lookup = encoding.level_lookups[column_index]
            missing_string = next(iter(list_missing_strings(lookup)), "")
            strings = [[missing_string if is_missing(cell) else cell] for cell in column]
            feed[name] = np.array(strings, object)
        else:
            feed[name] = column.astype(dtype)[:, None]
    return feed
