"""Control the peers' threads, and measure the throughput of matrix products on all cores."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np
from joblib import cpu_count
from threadpoolctl import ThreadpoolController

from benchmarks import synthetic
from benchmarks.reporting import is_installed
from benchmarks.timing import Call, time_interleaved

CORE_COUNT = cpu_count()
_EXECUTOR = ThreadPoolExecutor(CORE_COUNT)


def map_in_parallel(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Return `function` of each item, in order, with one contiguous shard of `items` per core."""
    shard_size = math.ceil(len(items) / CORE_COUNT)
    shards = [items[start : start + shard_size] for start in range(0, len(items), shard_size)]
    results_by_shard = _EXECUTOR.map(lambda shard: [function(item) for item in shard], shards)
    return [result for results in results_by_shard for result in results]


@cache
def get_blas_controller() -> ThreadpoolController:
    """Return the thread controller of NumPy's and SciPy's BLAS libraries."""
    import scipy.linalg  # noqa: F401 (loads SciPy's bundled BLAS)

    return ThreadpoolController().select(user_api="blas")


def call_with_blas_threads(thread_count: int, call: Call) -> Any:
    """Return `call()`, with NumPy's and SciPy's BLAS limited to `thread_count` threads."""
    with get_blas_controller().limit(limits=thread_count):
        return call()


def call_with_torch_threads(thread_count: int, call: Call) -> Any:
    """Return `call()`, with PyTorch's operators limited to `thread_count` threads."""
    import torch

    torch.set_num_threads(thread_count)
    try:
        return call()
    finally:
        torch.set_num_threads(CORE_COUNT)


@cache
def import_jax() -> ModuleType:
    """Return JAX, with float64 enabled and with synchronous dispatch on the calling thread."""
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    return jax


def measure_matmul_rates(dtype: str, matrix_size: int, round_count: int) -> dict[str, float]:
    """Return the FLOP/s of a square matrix product, for each installed library."""
    left = synthetic.make_inputs(matrix_size, matrix_size, dtype, seed=0)
    right = synthetic.make_inputs(matrix_size, matrix_size, dtype, seed=1)
    product = synthetic.make_inputs(matrix_size, matrix_size, dtype, seed=2)
    calls: dict[str, Call] = {"NumPy": partial(np.matmul, left, right, out=product)}
    if is_installed("torch"):
        import torch

        calls["PyTorch"] = partial(
            torch.mm, torch.from_numpy(left), torch.from_numpy(right), out=torch.from_numpy(product)
        )
    timings = time_interleaved(calls, round_count)
    return {name: 2 * matrix_size**3 / seconds for name, seconds in timings.seconds.items()}
