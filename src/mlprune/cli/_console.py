"""Progress messages, notes and error messages for the terminal."""

import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields

from mlprune._utils import (
    Diagnostic,
    DiagnosticWarning,
    PruningOptions,
    SplittingOptions,
    TrainingOptions,
    create_diagnostic,
    format_message,
    is_progress_enabled,
)

_pending_diagnostics: ContextVar[list[Diagnostic]] = ContextVar("pending_diagnostics")

_FLAG_NAME_BY_PARAMETER = {"validation_data": "validation"}
# A name without an underscore, such as `method`, cannot be told from an ordinary word.
_OPTION_NAMES = [
    option.name
    for options_class in (PruningOptions, SplittingOptions, TrainingOptions)
    for option in fields(options_class)
    if option.metadata["flag"] and "_" in option.name
]
_PARAMETER_ALTERNATIVES = "|".join([*_OPTION_NAMES, "n_jobs", "sample_weight", "not_missing"])
_PARAMETER_PATTERN = re.compile(
    rf"""
    '[^']*'  # Quoted text comes from the user, so it is consumed and not replaced.
    |
    (?<![\w/.-])  # The lookarounds exclude parts of paths and of longer names.
    (?P<parameter>task=|(?:{_PARAMETER_ALTERNATIVES})(?![\w/]|\.\w))
    """,
    re.VERBOSE,
)


def escape_control_characters(text: str) -> str:
    """Return `text` with non-printable characters escaped, so a terminal cannot interpret them."""
    return "".join(
        character if character.isprintable() else repr(character)[1:-1] for character in text
    )


def format_flag(option_name: str) -> str:
    """Return the command-line flag that corresponds to a parameter of the library."""
    flag_name = _FLAG_NAME_BY_PARAMETER.get(option_name, option_name)
    return "--" + flag_name.replace("_", "-")


def format_note(diagnostic: Diagnostic) -> str:
    """Return the message of `diagnostic`, with parameters spelled as flags."""
    return format_message(diagnostic, format_option=format_flag)


def replace_parameters_with_flags(message: str) -> str:
    """Return the `message` of a library exception, with parameters spelled as flags."""

    def replace_match(match: re.Match[str]) -> str:
        if match["parameter"] is None:
            return match[0]
        return format_flag(match["parameter"].removesuffix("="))

    return _PARAMETER_PATTERN.sub(replace_match, message)


def print_to_stderr(line: str) -> None:
    """Write one line to standard error, with control characters escaped."""
    print(escape_control_characters(line), file=sys.stderr, flush=True)


def log_progress(line: str) -> None:
    """Write one line to standard error, unless `--quiet` disabled progress output."""
    if is_progress_enabled():
        print_to_stderr(line)


def queue_diagnostics(*diagnostics: Diagnostic) -> None:
    """Queue `diagnostics` for display with the result of the command."""
    _pending_diagnostics.get().extend(diagnostics)


def drain_diagnostics(extra_diagnostics: Iterable[Diagnostic] = ()) -> list[Diagnostic]:
    """Empty the queue, and return its contents and `extra_diagnostics` without duplicates.

    The caller is responsible for displaying them.
    """
    queue = _pending_diagnostics.get()
    diagnostics = list(dict.fromkeys([*queue, *extra_diagnostics]))
    queue.clear()
    return diagnostics


@contextmanager
def collect_diagnostics() -> Iterator[None]:
    """Provide the queue of diagnostics for a block, and redirect Python warnings to it.

    Diagnostics that are still queued when the block succeeds are written to standard error.
    """

    def queue_warning(message: Warning | str, *_: object, **__: object) -> None:
        queue.append(_to_diagnostic(message))

    queue: list[Diagnostic] = []
    token = _pending_diagnostics.set(queue)
    try:
        with warnings.catch_warnings():
            for category in (DeprecationWarning, FutureWarning):
                warnings.simplefilter("ignore", category)
            warnings.showwarning = queue_warning
            yield
        for diagnostic in drain_diagnostics():
            print_to_stderr(f"Note: {format_note(diagnostic)}")
    finally:
        _pending_diagnostics.reset(token)


def _to_diagnostic(warning: Warning | str) -> Diagnostic:
    if isinstance(warning, DiagnosticWarning) and warning.diagnostic is not None:
        return warning.diagnostic
    return create_diagnostic("python_warning", text=str(warning))
