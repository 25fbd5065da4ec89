"""Time several libraries in one process, without interference from each other's thread pools."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

Call = Callable[[], Any]
# The equivalent implementations of a peer. Each inner iterable is a sweep over one setting, such
# as the chunk size, and may be lazy, so that the variants after an early stop are never compiled.
VariantSweeps = Sequence[Iterable[Call]]

_MIN_TIMING_SECONDS = 0.02  # Short calls are repeated for this long, to amortize thread wake-up.
_MAX_TOTAL_SECONDS = 1.5  # A call whose timings add up to this skips the remaining rounds.
_MAX_SWEEP_SLOWDOWN = 1.25  # A sweep stops at a variant this much slower than its fastest.
_IDLE_POLL_SECONDS = 0.01
_MAX_IDLE_CPU_SECONDS = 0.001
_MAX_IDLE_POLLS = 50


class Timings(NamedTuple):
    """The shortest duration and the last result of each timed call, by name."""

    seconds: dict[str, float]
    results: dict[str, Any]


def wait_until_idle() -> None:
    """Wait for the threads of OpenBLAS, OpenMP, XLA and ONNX Runtime to stop spin-waiting."""
    for _ in range(_MAX_IDLE_POLLS):
        cpu_start = time.process_time()
        time.sleep(_IDLE_POLL_SECONDS)
        if time.process_time() - cpu_start < _MAX_IDLE_CPU_SECONDS:
            return


def measure_wall_time(call: Call) -> tuple[Any, float]:
    """Return the result of `call` and its mean duration in seconds, repeating it if it is short."""
    wait_until_idle()
    call_count = 0
    start_time = time.perf_counter()
    while True:
        result = call()
        call_count += 1
        elapsed_seconds = time.perf_counter() - start_time
        if elapsed_seconds >= _MIN_TIMING_SECONDS:
            return result, elapsed_seconds / call_count


def measure_cpu_time(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    """Call `function` once, and return its result and the CPU seconds of all threads."""
    cpu_start = time.process_time()
    result = function(*args, **kwargs)
    return result, time.process_time() - cpu_start


def time_interleaved(calls: Mapping[str, Call], round_count: int) -> Timings:
    """Time `calls` in turn for up to `round_count` rounds, and keep the shortest time of each."""
    durations: dict[str, list[float]] = {name: [] for name in calls}
    results = {}
    for _ in range(round_count):
        for name, call in calls.items():
            if sum(durations[name]) < _MAX_TOTAL_SECONDS:
                results[name], seconds = measure_wall_time(call)
                durations[name].append(seconds)
    return Timings(seconds={name: min(durations[name]) for name in calls}, results=results)


def select_fastest_variant(sweeps: VariantSweeps) -> Call:
    """Return the fastest variant of a peer. A sweep stops once its variants get clearly slower."""
    match sweeps:
        case [[only_variant]]:
            return only_variant
    timed_variants = []
    for sweep in sweeps:
        min_seconds = math.inf
        for variant in sweep:
            seconds = measure_wall_time(variant)[1]
            timed_variants.append((seconds, variant))
            if seconds > _MAX_SWEEP_SLOWDOWN * min_seconds:
                break
            min_seconds = min(min_seconds, seconds)
    _, fastest_variant = min(timed_variants, key=lambda pair: pair[0])
    return fastest_variant
