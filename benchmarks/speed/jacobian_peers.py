"""Compute the sensitivity measures with optimized NumPy, JAX and PyTorch code, and NeuralSens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.speed import parallelism
from benchmarks.timing import Call, VariantSweeps
from mlprune import Network

if TYPE_CHECKING:
    import torch

_CHUNK_CELL_COUNTS = (2**16, 2**18, 2**20, 2**22)
_MIN_CHUNK_ROWS = 32
_MAX_PATH_COUNT = 2**18
_MAX_NEURALSENS_CELLS = 2**25
_MAX_ABS_INDEX = 3  # The position of the maximum in the result of `reduce_jacobian`.

Array = Any  # An array of NumPy, JAX or PyTorch.
ChunkReducer = Callable[[Array], list[Array]]


@dataclass(frozen=True)
class SensitivityTask:
    """The computation of all five sensitivity measures, or of only the MSA, over the rows `X`."""

    network: Network
    X: np.ndarray
    msa_only: bool = False
    use_torch_compile: bool = False

    def generate_chunkings(self, shard_count: int = 1) -> Iterator[np.ndarray]:
        """Yield `X` with the shape ``(chunk_count, chunk_rows, input_count)``, for each chunk size.

        The sizes are increasing powers of two, which give at least `shard_count` chunks.
        """
        cells_per_row = self.network.n_outputs * max(self.network.layer_sizes)
        rows_per_shard = max(len(self.X) // shard_count, 1)
        max_chunk_rows = 2 ** (rows_per_shard.bit_length() - 1)
        chunk_sizes = set()
        for cell_count in _CHUNK_CELL_COUNTS:
            chunk_rows = 2 ** (cell_count // cells_per_row).bit_length()
            chunk_sizes.add(min(max(chunk_rows, _MIN_CHUNK_ROWS), max_chunk_rows))
        for chunk_rows in sorted(chunk_sizes):
            yield self.X.reshape(-1, chunk_rows, self.X.shape[1])

    def make_jacobian_function(
        self, xp: ModuleType, to_array: Callable[[np.ndarray], Array]
    ) -> Callable[[Array], Array]:
        """Return hand-derived backpropagation in the array library `xp`.

        The function maps rows to Jacobians of shape ``(row_count, output_count * input_count)``.
        """
        network = self.network
        transposes = [np.ascontiguousarray(weight.T) for weight in network.weights]
        # The weight products along every path through the last two layers. While this table is
        # small, one matrix product with it backpropagates through both.
        path_products = network.weights[-1][:, :, None] * transposes[-2][:, None, :]
        path_products = path_products.reshape(len(transposes[-2]), -1)
        use_path_products = path_products.size <= _MAX_PATH_COUNT
        is_tanh = network.activations[0] == "tanh"

        weights = [to_array(weight) for weight in network.weights[:-1]]
        biases = [to_array(bias) for bias in network.biases[:-1]]
        transposes = [to_array(transpose) for transpose in transposes]
        path_products = to_array(path_products)

        def compute_jacobian(values: Array) -> Array:
            row_count = len(values)
            derivatives = []
            for weight, bias in zip(weights, biases, strict=True):
                values = values @ weight
                values += bias
                if is_tanh:
                    values = xp.tanh(values)
                    derivatives.append(1 - values * values)
                else:
                    values = values.clip(0)
                    derivatives.append(xp.sign(values))
            if use_path_products:
                delta = derivatives[-1] @ path_products
            else:
                delta = derivatives[-1][:, None] * transposes[-1]
                delta = delta.reshape(-1, len(transposes[-2])) @ transposes[-2]
            for derivative, transpose in zip(derivatives[-2::-1], transposes[-3::-1], strict=True):
                delta = delta.reshape(row_count, -1, len(transpose))
                delta *= derivative[:, None]
                delta = delta.reshape(-1, len(transpose)) @ transpose
            return delta.reshape(row_count, -1)

        return compute_jacobian

    def reduce_jacobian(self, xp: ModuleType, jacobian: Array) -> list[Array]:
        """Reduce over rows to the sum of squares, sum, absolute sum and absolute maximum.

        With `msa_only`, the list has only the first. NumPy's version overwrites `jacobian`.
        """
        if xp is np:
            square_sum = np.einsum("ij,ij->j", jacobian, jacobian)
        else:
            square_sum = (jacobian * jacobian).sum(0)
        if self.msa_only:
            return [square_sum]
        if xp is not np:
            magnitudes = xp.abs(jacobian)
            return [square_sum, jacobian.sum(0), magnitudes.sum(0), xp.amax(magnitudes, 0)]
        ones = np.ones(len(jacobian), jacobian.dtype)
        signed_sum = ones @ jacobian
        magnitudes = np.abs(jacobian, out=jacobian)
        return [square_sum, signed_sum, ones @ magnitudes, magnitudes.max(axis=0)]

    def merge_reductions(self, chunk_reductions: Sequence[Sequence[Array]]) -> np.ndarray:
        """Combine the chunks' reductions into msa, mean_abs, max_abs, mean and std."""
        reductions = np.array([[np.asarray(part) for part in chunk] for chunk in chunk_reductions])
        means = reductions.sum(axis=0, dtype=np.float64) / len(self.X)
        measures = [np.sqrt(means[0])]
        if not self.msa_only:
            mean_square, mean, mean_abs, _ = means
            max_abs = reductions[:, _MAX_ABS_INDEX].max(axis=0)
            std = np.sqrt(np.maximum(mean_square - mean**2, 0))
            measures += [mean_abs, max_abs, mean, std]
        return np.reshape(measures, (-1, self.network.n_outputs, self.network.n_inputs))

    def run_sequentially(self, reduce_chunk: ChunkReducer, chunks: Array) -> np.ndarray:
        """Return the measures, reducing `chunks` on the calling thread."""
        return self.merge_reductions([reduce_chunk(chunk) for chunk in chunks])

    def run_in_parallel(self, reduce_chunk: ChunkReducer, chunks: Array) -> np.ndarray:
        """Return the measures, reducing `chunks` on one thread per core."""
        return self.merge_reductions(parallelism.map_in_parallel(reduce_chunk, chunks))


def make_numpy_variants(task: SensitivityTask) -> VariantSweeps:
    """Return variants that distribute the chunks over threads, with single-threaded BLAS."""
    compute_jacobian = task.make_jacobian_function(np, np.asarray)

    def reduce_chunk(chunk: np.ndarray) -> list[np.ndarray]:
        return task.reduce_jacobian(np, compute_jacobian(chunk))

    def generate_variants() -> Iterator[Call]:
        for chunks in task.generate_chunkings(parallelism.CORE_COUNT):
            call = partial(task.run_in_parallel, reduce_chunk, chunks)
            yield partial(parallelism.call_with_blas_threads, 1, call)

    return [generate_variants()]


def make_jax_variants(task: SensitivityTask) -> VariantSweeps:
    """Return variants with one compiled loop over all chunks, and with one such loop per core."""
    jax = parallelism.import_jax()
    compute_jacobian = task.make_jacobian_function(jax.numpy, jax.numpy.asarray)

    def reduce_chunk(chunk: Array) -> list[Array]:
        return task.reduce_jacobian(jax.numpy, compute_jacobian(chunk))

    @jax.jit
    def reduce_chunks(chunks: Array) -> list[Array]:
        reductions = jax.lax.map(reduce_chunk, chunks)
        return [
            reduction.max(0) if index == _MAX_ABS_INDEX else reduction.sum(0)
            for index, reduction in enumerate(reductions)
        ]

    def reduce_shard(shard: Array) -> list[Array]:
        return jax.block_until_ready(reduce_chunks(shard))

    def generate_variants(
        shard_count: int, run_shards: Callable[..., np.ndarray]
    ) -> Iterator[Call]:
        for chunks in task.generate_chunkings(shard_count):
            shards = [jax.device_put(shard) for shard in np.array_split(chunks, shard_count)]
            variant = partial(run_shards, reduce_shard, shards)
            variant()  # Compile before timing.
            yield variant

    return [
        generate_variants(1, task.run_sequentially),
        generate_variants(parallelism.CORE_COUNT, task.run_in_parallel),
    ]


def make_torch_variants(task: SensitivityTask) -> VariantSweeps:
    """Return variants of hand-derived backpropagation in PyTorch."""
    import torch

    compute_jacobian = task.make_jacobian_function(torch, torch.tensor)

    def reduce_chunk(chunk: torch.Tensor) -> list[torch.Tensor]:
        return task.reduce_jacobian(torch, compute_jacobian(chunk))

    return _make_torch_sweeps(task, reduce_chunk, include_threaded=True)


def make_torch_func_variants(task: SensitivityTask) -> VariantSweeps:
    """Return variants of ``vmap(jacrev(module))``."""
    import torch

    module = to_torch_sequential(task.network).requires_grad_(False)
    compute_jacobian = torch.func.vmap(torch.func.jacrev(module))

    def reduce_chunk(chunk: torch.Tensor) -> list[torch.Tensor]:
        return task.reduce_jacobian(torch, compute_jacobian(chunk).flatten(1))

    return _make_torch_sweeps(task, reduce_chunk, include_threaded=False)


def to_torch_sequential(network: Network) -> torch.nn.Sequential:
    """Return `network` as a plain ``Sequential``, without using mlprune's exporter."""
    import torch

    activation_class = torch.nn.Tanh if network.activations[0] == "tanh" else torch.nn.ReLU
    layers: list[torch.nn.Module] = []
    for weight, bias in zip(network.weights, network.biases, strict=True):
        linear = torch.nn.Linear(*weight.shape)
        linear.weight.data = torch.tensor(weight.T.copy())
        linear.bias.data = torch.tensor(bias)
        layers += [linear, activation_class()]
    return torch.nn.Sequential(*layers[:-1])


def _make_torch_sweeps(
    task: SensitivityTask, reduce_chunk: ChunkReducer, include_threaded: bool
) -> VariantSweeps:
    """Return chunk-size sweeps: sequential, optionally one thread per core, optionally compiled."""
    import torch

    def generate_sequential_variants(reducer: ChunkReducer) -> Iterator[Call]:
        for chunks in map(torch.from_numpy, task.generate_chunkings()):
            reducer(chunks[0])  # Warm up, or compile, before timing.
            yield partial(task.run_sequentially, reducer, chunks)

    def generate_threaded_variants() -> Iterator[Call]:
        for chunks in map(torch.from_numpy, task.generate_chunkings(parallelism.CORE_COUNT)):
            call = partial(task.run_in_parallel, reduce_chunk, chunks)
            yield partial(parallelism.call_with_torch_threads, 1, call)

    sweeps = [generate_sequential_variants(reduce_chunk)]
    if include_threaded:
        sweeps.append(generate_threaded_variants())
    if task.use_torch_compile:
        torch.compiler.reset()
        sweeps.append(generate_sequential_variants(torch.compile(reduce_chunk, dynamic=False)))
    return sweeps


def make_neuralsens_variants(task: SensitivityTask) -> VariantSweeps:
    """Return one variant, which computes the signed mean sensitivity with NeuralSens.

    NeuralSens stores a square matrix for each row and layer, so memory limits the chunk size.
    """
    import pandas as pd
    from neuralsens.partial_derivatives import jacobian_mlp

    network = task.network
    weights = list(network.weights)
    biases = list(network.biases)
    activations = ["identity", *network.activations]
    max_chunk_rows = 2 ** (_MAX_NEURALSENS_CELLS // max(network.layer_sizes) ** 2).bit_length()
    chunk_rows = min(max_chunk_rows, len(task.X))
    chunks = [pd.DataFrame(rows) for rows in np.split(task.X, len(task.X) // chunk_rows)]

    def compute_mean_sensitivity() -> np.ndarray:
        targets = pd.DataFrame({"y": np.zeros(chunk_rows)})
        tables = [
            jacobian_mlp(weights, biases, activations, chunk, targets).sens[0] for chunk in chunks
        ]
        return np.mean([table["mean"] for table in tables], axis=0)

    return [[compute_mean_sensitivity]]
