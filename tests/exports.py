"""Helpers that export a model and run the export on raw rows, as a user would."""

__lazy_modules__ = ["onnxruntime"]

import ctypes
import json
import pickle
import subprocess

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import torch

import mlprune

DTYPE_BY_ONNX_TYPE = {
    "tensor(string)": object,
    "tensor(double)": np.float64,
    "tensor(float)": np.float32,
}
WARNING_FLAGS = ["-Wall", "-Wextra", "-pedantic", "-Wconversion", "-Wshadow", "-Werror"]


def is_numeric_array(X):
    return isinstance(X, np.ndarray) and X.dtype != object


def to_numeric_matrix(X, columns, levels_by_name):
    """Convert `columns` of `X` to the input format of the PyTorch and C exports.

    A missing value becomes NaN. Text becomes the index of its level, or -1 if that is unknown.
    """
    frame = pd.DataFrame(X)
    matrix = np.empty((len(frame), len(columns)))
    for position, column in enumerate(columns):
        values = frame[column]
        levels = levels_by_name.get(column if isinstance(column, str) else f"x{column}")
        if levels is None:
            matrix[:, position] = values.to_numpy(float)
        else:
            indices = [levels.index(text) if text in levels else -1 for text in values.map(str)]
            matrix[:, position] = np.where(values.notna(), indices, np.nan)
    return matrix


def run_torch(model, X, output_directory, **options):
    """Predict `X` with the PyTorch export of `model`, after a pickle round trip."""
    module = pickle.loads(pickle.dumps(mlprune.to_torch(model, **options)))
    if is_numeric_array(X):
        inputs = torch.as_tensor(X)
    else:
        matrix = to_numeric_matrix(X, mlprune.as_model(model).columns, module.levels)
        inputs = torch.tensor(matrix).to(next(module.parameters()).dtype)
    return module(inputs).detach().numpy()


def run_onnx(model, X, output_directory, **options):
    """Export `model` to m.onnx, validate the file, and predict `X` with ONNX Runtime."""
    path = output_directory / "m.onnx"
    mlprune.to_onnx(model, path, **options)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    if is_numeric_array(X):
        input_feed = {"input": X}
    else:
        input_feed = build_onnx_feed(session, pd.DataFrame(X), mlprune.as_model(model).columns)
    (outputs,) = session.run(None, input_feed)
    return outputs


def build_onnx_feed(session, frame, columns):
    """Return `columns` of `frame` as one matrix, or as one input each, as `session` requires."""
    graph_inputs = session.get_inputs()
    if graph_inputs[0].name == "input":
        columns_by_input = [columns]
    else:
        columns_by_input = [[column] for column in columns]
    return {
        graph_input.name: frame[input_columns].to_numpy(DTYPE_BY_ONNX_TYPE[graph_input.type])
        for graph_input, input_columns in zip(graph_inputs, columns_by_input, strict=True)
    }


def run_c(model, X, output_directory, /, **options):
    """Export `model` to m.c, compile it with warnings as errors, and predict `X` through ctypes."""
    source_path = output_directory / "m.c"
    mlprune.to_c(model, source_path, **options)
    # The dynamic loader caches libraries by path, so each build needs a new name.
    file_count = len(list(output_directory.iterdir()))
    library_path = output_directory / f"m{file_count}.so"
    flags = ["-std=c99", *WARNING_FLAGS, "-O1", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, source_path, "-o", library_path, "-lm"], check=True)
    prefix = options.get("prefix", "mlprune")
    predict_row = ctypes.CDLL(library_path)[f"{prefix}_predict"]

    model = mlprune.as_model(model)
    if not is_numeric_array(X):
        X = to_numeric_matrix(X, model.columns, parse_documented_levels(source_path.read_text()))
    outputs = np.empty((len(X), model.network.n_outputs))
    for input_row, output_row in zip(X.astype(np.float64), outputs, strict=True):
        predict_row(input_row.ctypes, output_row.ctypes)
    return outputs


def parse_documented_levels(c_source):
    """Return the levels of each text column, as listed in the comment at the top of `c_source`."""
    levels_by_name = {}
    column_name = None
    file_comment = c_source.split("*/")[0]
    for line in file_comment.splitlines():
        if line.startswith(" *   input["):
            label = line.split("]", 1)[1].strip()
            if label.startswith('"'):
                column_name = json.loads(label)
            else:
                column_name = label.replace("column ", "x")
        elif line.startswith(" *       "):
            level = json.loads(line.split(":", 1)[1])
            levels_by_name.setdefault(column_name, []).append(level)
    return levels_by_name


EXPORT_RUNNERS = [run_torch, run_onnx, run_c]


def list_fixed_axis_sizes(onnx_path):
    """List the sizes that shape inference finds for the tensors in the export's loop."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(onnx_path)).graph
    (loop,) = [node for node in graph.node if node.op_type == "Loop"]
    body = onnx.helper.get_node_attr_value(loop, "body")
    return [axis.dim_value for info in body.value_info for axis in info.type.tensor_type.shape.dim]
