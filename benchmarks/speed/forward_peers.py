"""Compute predictions with ONNX Runtime, and the hidden layers' singular values with SciPy."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np
from scipy import linalg

from benchmarks.numpy_network import compute_activations
from benchmarks.speed import parallelism
from benchmarks.timing import VariantSweeps
from mlprune import Network

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_INPUT_NAME = "0"
_ONNX_CHUNK_ROWS = (512, 4096)
_SCIPY_CHUNK_ROWS = 1024


def make_onnxruntime_variants(network: Network, X: np.ndarray) -> VariantSweeps:
    """Return variants on one thread or all cores, with `X` whole, chunked, or chunked per core."""
    serial_session = _create_session(network, 1)
    parallel_session = _create_session(network, parallelism.CORE_COUNT)
    chunkings = [
        np.array_split(X, len(X) // chunk_rows)
        for chunk_rows in _ONNX_CHUNK_ROWS
        if len(X) >= 2 * chunk_rows
    ]
    predict_unchunked = partial(parallel_session.run, None, {_INPUT_NAME: X})
    if not chunkings:
        return [[predict_unchunked], [partial(serial_session.run, None, {_INPUT_NAME: X})]]

    def predict_in_chunks(
        map_function: Callable[..., Iterable[np.ndarray]],
        session: InferenceSession,
        chunks: list[np.ndarray],
    ) -> np.ndarray:
        outputs = map_function(lambda chunk: session.run(None, {_INPUT_NAME: chunk})[0], chunks)
        return np.concatenate(list(outputs))

    serial_session_variants = [
        partial(predict_in_chunks, parallelism.map_in_parallel, serial_session, chunks)
        for chunks in chunkings
    ]
    parallel_session_variants = [
        partial(predict_in_chunks, map, parallel_session, chunkings[-1]),
        predict_unchunked,
    ]
    return [serial_session_variants, parallel_session_variants]


@cache
def _create_session(network: Network, thread_count: int) -> InferenceSession:
    """Return a session for a minimal graph, so that mlprune's exporter cannot slow the peer."""
    import onnxruntime
    from onnx import helper, numpy_helper

    activation_operator = str(network.activations[0]).title()
    nodes = []
    initializers = []
    for index, (weight, bias) in enumerate(zip(network.weights, network.biases, strict=True)):
        weight_name = f"weight{index}"
        bias_name = f"bias{index}"
        sums_name = f"sums{index}"
        initializers.append(numpy_helper.from_array(weight, weight_name))
        initializers.append(numpy_helper.from_array(bias, bias_name))
        nodes.append(helper.make_node("Gemm", [str(index), weight_name, bias_name], [sums_name]))
        nodes.append(helper.make_node(activation_operator, [sums_name], [str(index + 1)]))
    nodes.pop()  # The output layer has no activation.

    element_type = helper.np_dtype_to_tensor_dtype(network.dtype)
    input_info = helper.make_tensor_value_info(_INPUT_NAME, element_type, [None, network.n_inputs])
    output_info = helper.make_tensor_value_info(
        nodes[-1].output[0], element_type, [None, network.n_outputs]
    )
    graph = helper.make_graph(nodes, "mlp", [input_info], [output_info], initializers)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def make_scipy_variants(network: Network, X: np.ndarray) -> VariantSweeps:
    """Return one variant, which computes the activations on all cores and then calls `svdvals`.

    The activations are stored in Fortran order, so that LAPACK can decompose them in place.
    """
    widths = network.layer_sizes[1:-1]

    def compute_singular_values() -> np.ndarray:
        layers = [np.empty((len(X), width), X.dtype, order="F") for width in widths]

        def fill_chunk(start: int) -> None:
            rows = slice(start, start + _SCIPY_CHUNK_ROWS)
            activations = compute_activations(network, X[rows], len(widths))[1:]
            for layer, values in zip(layers, activations, strict=True):
                layer[rows] = values

        chunk_starts = range(0, len(X), _SCIPY_CHUNK_ROWS)
        fill_layers = partial(parallelism.map_in_parallel, fill_chunk, chunk_starts)
        parallelism.call_with_blas_threads(1, fill_layers)
        for layer in layers:
            layer -= layer.mean(axis=0)
        return np.concatenate(
            [linalg.svdvals(layer, overwrite_a=True, check_finite=False) for layer in layers]
        )

    return [[compute_singular_values]]
