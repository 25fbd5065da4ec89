"""A pool of threads for jobs that release the GIL, and that share the threads left idle."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from typing import Self

import numpy as np

from mlprune._utils._threads import set_interrupt_event


class ThreadPool:
    """Runs jobs on `thread_count` threads. Leaving its `with` block interrupts them.

    `thread_budget` is a one-element array that holds the number of threads that each running job
    may use. It grows as jobs finish, and the training kernel reads it while it runs.
    """

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self.thread_budget = np.array([thread_count], np.intc)
        self._interrupt_event = threading.Event()
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(
            thread_count, "mlprune", set_interrupt_event, (self._interrupt_event,)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._interrupt_event.set()
        self._executor.shutdown(cancel_futures=True)

    @property
    def n_jobs(self) -> int:
        """The number of threads that a job may currently use."""
        return int(self.thread_budget[0])

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Return the result of `function` for each item, in order. It must not call `map`."""
        items = list(items)
        if self.thread_count == 1 or len(items) < 2:
            return [function(item) for item in items]
        unfinished_count = len(items)

        def run_job(item: Item) -> Result:
            nonlocal unfinished_count
            try:
                return function(item)
            finally:
                with self._lock:
                    unfinished_count -= 1
                    self._divide_threads(unfinished_count)

        self._divide_threads(unfinished_count)
        futures = [self._executor.submit(run_job, item) for item in items]
        try:
            finished_futures, _ = wait(futures, return_when=FIRST_EXCEPTION)
            for future in finished_futures:
                # The cause of an interruption takes precedence over its effects.
                if not isinstance(future.exception(), CancelledError):
                    future.result()
            return [future.result() for future in futures]
        except BaseException:
            self._interrupt_event.set()
            raise

    def _divide_threads(self, job_count: int) -> None:
        self.thread_budget[0] = max(1, self.thread_count // max(1, job_count))
