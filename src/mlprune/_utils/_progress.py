"""Progress reports on standard error, which are disabled by default."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from time import monotonic

_SECONDS_BEFORE_BAR = 0.5
_SECONDS_BETWEEN_LINES = 5.0
_progress_enabled = ContextVar("progress_enabled", default=False)


@contextmanager
def show_progress(enabled: bool = True) -> Iterator[None]:
    """Enable or disable progress reports inside the block."""
    token = _progress_enabled.set(bool(enabled))
    try:
        yield
    finally:
        _progress_enabled.reset(token)


def is_progress_enabled() -> bool:
    """Return whether progress reports are enabled in the current context."""
    return _progress_enabled.get()


def show_progress_if(verbose: object) -> AbstractContextManager[None]:
    """Enable progress reports inside the block if `verbose`, and otherwise keep the setting."""
    return show_progress(bool(verbose) or is_progress_enabled())


@contextmanager
def track_progress(
    total: float | None, description: str, unit: str = "rows"
) -> Iterator[Callable[..., object]]:
    """Report the progress of a task: as a bar on a terminal, and otherwise as log lines.

    Yields a function `advance(amount=1, total=None, description=None)`, which counts completed
    work, and may revise the total and the description. `total` is None while it is unknown.
    """
    if not is_progress_enabled():
        yield lambda amount=1, total=None, description=None: None
    elif sys.stderr.isatty():
        from tqdm import tqdm

        with tqdm(
            total=total,
            desc=description,
            delay=_SECONDS_BEFORE_BAR,
            unit=f" {unit}",
            unit_scale=unit in ("rows", "GFLOP"),
            leave=False,
        ) as progress_bar:

            def advance_bar(
                amount: float = 1, total: float | None = None, description: str | None = None
            ) -> None:
                if description:
                    progress_bar.set_description(description, refresh=False)
                if total:
                    progress_bar.total = total
                progress_bar.update(amount)

            yield advance_bar
    else:
        yield _ProgressLogger(total, description, unit).advance


class _ProgressLogger:
    """A progress report that prints one line at intervals, for a stream that is not a terminal."""

    def __init__(self, total: float | None, description: str, unit: str) -> None:
        self.total = total
        self.description = description
        self.unit = unit
        self.completed_amount = 0.0
        self.start_time = monotonic()
        self.last_print_time = self.start_time

    def advance(
        self, amount: float = 1, total: float | None = None, description: str | None = None
    ) -> None:
        """Count `amount` of completed work, and print a line if the interval has elapsed."""
        self.completed_amount += amount
        if description:
            self.description = description
        if total:
            self.total = total
        current_time = monotonic()
        if current_time - self.last_print_time < _SECONDS_BETWEEN_LINES:
            return
        self.last_print_time = current_time
        line = f"{self.description}: {self.completed_amount:,.0f} {self.unit}"
        if self.total and self.completed_amount:
            completed_fraction = min(1.0, self.completed_amount / self.total)
            elapsed_seconds = current_time - self.start_time
            remaining_seconds = round(elapsed_seconds * (1 / completed_fraction - 1))
            line += f" ({completed_fraction:.0%}, {timedelta(seconds=remaining_seconds)} left)"
        print(line, file=sys.stderr, flush=True)
