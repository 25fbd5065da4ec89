"""Measure the two bounds of the roofline model: peak arithmetic throughput and memory read time."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.speed import parallelism
from benchmarks.timing import time_interleaved

# Each of these two workloads takes tens of milliseconds.
_MULTIPLY_ADD_STEPS = 10_000_000
_TOTAL_READ_BYTES = 500_000_000
_MIN_BYTES_PER_REPEAT = 10_000  # Bounds the repeat count for tiny arrays.
_FLOAT32_BYTES = 4


@cache
def _build_library() -> ctypes.CDLL:
    """Compile roofline.c for this CPU, and load it."""
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
    source_path = Path(__file__).with_suffix(".c")
    with tempfile.TemporaryDirectory() as build_directory:
        library_path = Path(build_directory, "roofline.so")
        subprocess.check_call(["cc", *flags, source_path, "-o", library_path])
        library = ctypes.CDLL(str(library_path))
    library.run_multiply_adds.argtypes = [ctypes.c_ssize_t]
    library.run_multiply_adds.restype = ctypes.c_double
    library.read_memory.argtypes = [ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_ssize_t]
    return library


def measure_peak_flop_rate(dtype: str, round_count: int) -> float:
    """Return the peak FLOP/s of all cores for `dtype`.

    The loop runs in float32. The float64 rate is half of that, since a vector has half the lanes.
    """
    run_multiply_adds = _build_library().run_multiply_adds
    step_counts = [_MULTIPLY_ADD_STEPS] * parallelism.CORE_COUNT

    def run_on_all_cores() -> float:
        return sum(parallelism.map_in_parallel(run_multiply_adds, step_counts))

    timings = time_interleaved({"peak": run_on_all_cores}, round_count)
    float32_rate = timings.results["peak"] / timings.seconds["peak"]
    return float32_rate * _FLOAT32_BYTES / np.dtype(dtype).itemsize


def measure_read_seconds(X: np.ndarray) -> float:
    """Return the time that all cores take to read `X`, from the cache level or RAM that it fits."""
    repeat_count = 1 + _TOTAL_READ_BYTES // max(X.nbytes, _MIN_BYTES_PER_REPEAT)
    read_memory = _build_library().read_memory
    shards = np.array_split(X.ravel(), parallelism.CORE_COUNT)

    def read_shard(shard: np.ndarray) -> None:
        read_memory(shard.ctypes.data, shard.nbytes, repeat_count)

    def read_all_shards() -> None:
        parallelism.map_in_parallel(read_shard, shards)

    timings = time_interleaved({"read": read_all_shards}, round_count=2)
    return timings.seconds["read"] / repeat_count
