"""Simulate a fit on many cores, from a trace of its tasks and serial sections on one.

The simulation ignores synchronization and memory bandwidth, so its speed-up is an upper bound.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any
from unittest import mock

from sklearn.base import BaseEstimator

from mlprune import Network, _kernels
from mlprune._utils import ThreadPool

# A shorter pass over rows stays on one thread, and a longer one has at least this many chunks.
_MIN_PARALLEL_PASS_SECONDS = 1e-3
_PASS_CHUNK_COUNT = 32


@dataclass
class Section:
    """Work that divides into `task_count` equal tasks."""

    seconds: float
    task_count: int = 1

    def compute_duration(self, thread_count: int) -> float:
        """Return the time that the tasks take on `thread_count` threads."""
        return self.seconds * math.ceil(self.task_count / thread_count) / self.task_count


type Job = list[Section]


@dataclass
class Trace:
    """The stages of a fit, in order. The jobs of a stage are independent of each other."""

    stages: list[list[Job]] = field(default_factory=lambda: [[[]]])
    last_time: float = field(default_factory=perf_counter)

    def end_section(self, task_count: int = 1) -> None:
        """Add the time since the last section ended to the current job."""
        current_time = perf_counter()
        self.stages[-1][-1].append(Section(current_time - self.last_time, task_count))
        self.last_time = current_time

    def simulate_seconds(self, core_count: int) -> float:
        """Return the duration of the fit on `core_count` cores."""
        return sum(_simulate_stage(jobs, core_count) for jobs in self.stages)


def _simulate_stage(jobs: list[Job], core_count: int) -> float:
    """Schedule `jobs` as `ThreadPool` does: the unfinished ones share the cores equally."""
    queue = deque(jobs)
    remaining_fractions: list[tuple[Job, float]] = []
    total_seconds = 0.0
    while queue or remaining_fractions:
        while queue and len(remaining_fractions) < core_count:
            remaining_fractions.append((queue.popleft(), 1.0))
        thread_count = max(1, core_count // (len(queue) + len(remaining_fractions)))
        durations = [
            sum(section.compute_duration(thread_count) for section in job)
            for job, _ in remaining_fractions
        ]
        running = list(zip(remaining_fractions, durations, strict=True))
        seconds = min(fraction * duration for (_, fraction), duration in running)
        total_seconds += seconds
        remaining_fractions = [
            (job, fraction - seconds / duration)
            for (job, fraction), duration in running
            if fraction * duration > seconds
        ]
    return total_seconds


@contextmanager
def _record_sections(trace: Trace) -> Iterator[None]:
    """Divide the time inside the block into jobs and sections. Other kernels count as serial."""
    run_kernel = Network.run_kernel

    def map_jobs(_pool: ThreadPool, function: Callable[[Any], Any], items: Iterable[Any]) -> list:
        trace.end_section()
        trace.stages.append([])
        results = []
        for item in items:
            trace.stages[-1].append([])
            results.append(function(item))
            trace.end_section()
        trace.stages.append([[]])
        return results

    def run_pass(*arguments: Any, **keywords: Any) -> Any:
        trace.end_section()
        result = run_kernel(*arguments, **keywords)
        is_parallel = perf_counter() - trace.last_time > _MIN_PARALLEL_PASS_SECONDS
        trace.end_section(_PASS_CHUNK_COUNT if is_parallel else 1)
        return result

    class TracedTrainer(_kernels.BackpropTrainer):
        def run_adam(self, learning_rates: Any) -> float:
            return self._trace_steps(super().run_adam, learning_rates)

        def run_muon(self, learning_rates: Any) -> float:
            return self._trace_steps(super().run_muon, learning_rates)

        def _trace_steps(self, run_steps: Callable[[Any], float], learning_rates: Any) -> float:
            trace.end_section()
            total_loss = run_steps(learning_rates)
            trace.end_section(min(self.thread_team.size, self.max_tile_count))
            return total_loss

    with (
        mock.patch.object(ThreadPool, "map", map_jobs),
        mock.patch.object(Network, "run_kernel", run_pass),
        mock.patch.object(_kernels, "BackpropTrainer", TracedTrainer),
    ):
        yield
    trace.end_section()


def trace_fit(estimator: BaseEstimator, X: Any, y: Any) -> Trace:
    """Fit `estimator` on one thread, and return the trace."""
    trace = Trace()
    with _record_sections(trace):
        estimator.set_params(n_jobs=1).fit(X, y)
    return trace
