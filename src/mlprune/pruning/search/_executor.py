"""Execution of independent training runs, on threads or a Dask cluster, with progress reports."""

import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mlprune._utils import ThreadPool, check_interrupt, is_progress_enabled, limit_blas_threads
from mlprune.network import Network
from mlprune.pruning import Moments
from mlprune.pruning.search._scoring import Scorer
from mlprune.training import (
    MAX_WHITENING_ROWS,
    ArraySubset,
    DivergenceError,
    SolverConfig,
    TrainingCallback,
    Whitening,
    train_network,
)

# Progress is counted in GFLOP. The three products of a training step take six operations.
_GIGAFLOP_PER_WEIGHT_AND_SAMPLE = 6e-9
# However far a stage exceeds its estimate, this fraction of the work is shown as remaining.
_MIN_REMAINING_FRACTION = 0.02


@dataclass(frozen=True, eq=False)
class TrainingJob:
    """One network to train and to score. Its result depends on these fields alone.

    Attributes
    ----------
    config : None if the network is only scored.
    validation_rows : the rows on which it is scored, which also select a checkpoint if
        `stops_early`.
    ignores_divergence : whether a run that diverges returns `network` instead of raising.
    """

    network: Network
    config: SolverConfig | None
    training_rows: ArraySubset
    validation_rows: ArraySubset
    scorer: Scorer
    whiten: bool = False
    stops_early: bool = False
    ignores_divergence: bool = True

    @property
    def work(self) -> float:
        """The approximate number of operations in the training run, in GFLOP."""
        if self.config is None:
            return 0.0
        sample_count = self.config.max_iter * len(self.training_rows)
        return _GIGAFLOP_PER_WEIGHT_AND_SAMPLE * sample_count * self.network.n_parameters

    def run(
        self, thread_budget: np.ndarray, callback: TrainingCallback | None = None
    ) -> tuple[Network, np.ndarray]:
        """Return the trained network, and its loss on each validation row and output."""
        check_interrupt()
        network = self.network
        validation = self.validation_rows.load()
        if self.config is not None:
            whitening = None
            if self.whiten:
                sample = self.training_rows.load_sample(MAX_WHITENING_ROWS)
                whitening = Whitening.from_covariance(Moments.from_inputs(sample.inputs).covariance)
            with suppress(*([DivergenceError] if self.ignores_divergence else [])):
                network = train_network(
                    network,
                    self.training_rows,
                    self.config,
                    seed=network.checksum,
                    validation=validation if self.stops_early else None,
                    callback=callback,
                    whitening=whitening,
                    thread_budget=thread_budget,
                ).network
        losses = self.scorer.compute_losses(network, validation, int(thread_budget[0]))
        # The cache is twice the size of the weights, and most networks never run again.
        network._packed_layers.clear()
        return network, losses


class TrainingExecutor:
    """Runs the training jobs of a search, and reports their progress to `advance_progress`."""

    def __init__(self, thread_pool: ThreadPool, advance_progress: Callable[..., object]) -> None:
        self.thread_pool = thread_pool
        self._advance_progress = advance_progress
        self._reports_progress = is_progress_enabled()
        self._dask_client = _find_dask_client()
        self._lock = threading.Lock()
        self._completed_work = 0.0
        self._expected_work = 0.0

    def start_stage(self, description: str, remaining_work: float) -> None:
        """Report a new stage, with an estimate of the work until the search ends."""
        self._expected_work = self._completed_work + remaining_work
        self._advance_progress(0, self._expected_work, description)

    def run_jobs(self, jobs: Sequence[TrainingJob]) -> list[tuple[Network, np.ndarray]]:
        """Return the result of each job, in order."""
        training_count = sum(job.config is not None for job in jobs)
        # A single run gains nothing from another machine.
        if self._dask_client is None or training_count < 2:
            return self.thread_pool.map(self._run_locally, jobs)
        with warnings.catch_warnings():
            # Scattered rows would be lost with their worker, so each task holds its own.
            warnings.filterwarnings("ignore", "Sending large graph")
            futures = [
                self._dask_client.submit(_run_on_worker, _detach_job(job), pure=False)
                for job in jobs
            ]
        results = self._dask_client.gather(futures)
        self._record_work(sum(job.work for job in jobs))
        return results

    def _run_locally(self, job: TrainingJob) -> tuple[Network, np.ndarray]:
        reported_fraction = 0.0

        def report_iteration(iteration: float, _network: Network) -> None:
            nonlocal reported_fraction
            assert job.config is not None
            fraction = iteration / job.config.max_iter
            self._record_work((fraction - reported_fraction) * job.work)
            reported_fraction = fraction

        callback = report_iteration if self._reports_progress else None
        return job.run(self.thread_pool.thread_budget, callback)

    def _record_work(self, work: float) -> None:
        with self._lock:
            self._completed_work += work
            min_total = self._completed_work / (1 - _MIN_REMAINING_FRACTION)
            self._advance_progress(work, max(self._expected_work, min_total))


def _find_dask_client() -> Any:
    """Return the client of `joblib.parallel_config(backend="dask")`, or None outside of one."""
    if "distributed" not in sys.modules:
        return None
    from joblib.parallel import get_active_backend

    backend, _ = get_active_backend()
    # A search that is itself a task must not wait for tasks that need its worker.
    return None if backend.nesting_level else getattr(backend, "client", None)


def _detach_job(job: TrainingJob) -> TrainingJob:
    """Return `job` with copies of its rows, so that only those are sent to a worker."""
    return replace(
        job,
        training_rows=job.training_rows.detach(),
        validation_rows=job.validation_rows.detach(),
    )


def _run_on_worker(job: TrainingJob) -> tuple[Network, np.ndarray]:
    """Run `job` on the one thread that a Dask worker gives to a task."""
    with limit_blas_threads():
        return job.run(np.ones(1, np.intc))
