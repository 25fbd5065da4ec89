"""Coordination of threads: cancellation of workers, and the limit on BLAS threads."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

_thread_state = threading.local()

_blas_lock = threading.Lock()
_blas_reference_count = 0
_blas_limiter: Any = None


def set_interrupt_event(event: threading.Event) -> None:
    """Make `check_interrupt` raise on the current thread once `event` is set.

    Python delivers signals only to the main thread, so this is how Ctrl-C reaches a worker.
    """
    _thread_state.interrupt_event = event


def check_interrupt() -> None:
    """Raise `CancelledError` if the current thread's interrupt event is set.

    Long loops call this several times a second.
    """
    event = getattr(_thread_state, "interrupt_event", None)
    if event is not None and event.is_set():
        raise CancelledError


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread inside the block.

    Idle BLAS and OpenMP threads busy-wait, and so compete for cores while the kernels run. The
    limit is process-wide, so it is reference-counted: the first caller sets it, and the last one
    restores the original.
    """
    global _blas_reference_count, _blas_limiter
    with _blas_lock:
        if _blas_reference_count == 0:
            _blas_limiter = _get_blas_controller().limit(limits=1)
        _blas_reference_count += 1
    try:
        yield
    finally:
        with _blas_lock:
            _blas_reference_count -= 1
            if _blas_reference_count == 0:
                _blas_limiter.restore_original_limits()


@cache
def _get_blas_controller() -> ThreadpoolController:
    # SciPy's BLAS must be loaded before threadpoolctl scans the loaded libraries.
    import scipy.linalg  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _reset_blas_lock() -> None:
    global _blas_lock
    _blas_lock = threading.Lock()


# Another thread may hold the lock at the time of a fork, and would never release it in the child.
os.register_at_fork(after_in_child=_reset_blas_lock)
