"""The entry point, which runs a command and converts exceptions to messages and exit codes."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from mlprune._utils import show_progress
from mlprune.cli._console import collect_diagnostics, print_to_stderr, replace_parameters_with_flags
from mlprune.cli._parser import parse_arguments

_EXIT_SUCCESS = 0
_EXIT_INVALID_INPUT = 1
_EXIT_INTERNAL_ERROR = 70  # EX_SOFTWARE in sysexits.h
# By shell convention, these are 128 plus the number of SIGINT, SIGPIPE and SIGTERM.
_EXIT_INTERRUPTED = 130
_EXIT_BROKEN_PIPE = 141
_EXIT_TERMINATED = 143

# These indicate a problem with the input or the environment. Any other type indicates a bug.
_EXPECTED_ERROR_TYPES = (ValueError, OSError, ImportError, ArithmeticError, MemoryError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run `mlprune` with the arguments `argv`, and return its exit code."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = parse_arguments(argv)
        with _handle_sigterm(), show_progress(not args.quiet), collect_diagnostics():
            command_module = import_module(f"mlprune.cli._{args.command}")
            exit_code = command_module.run_command(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print_to_stderr("mlprune: interrupted")
        return _EXIT_INTERRUPTED
    except BrokenPipeError:
        _discard_stdout()
        return _EXIT_BROKEN_PIPE
    except Exception as error:
        if os.environ.get("MLPRUNE_TRACEBACK"):
            raise
        if not isinstance(error, _EXPECTED_ERROR_TYPES):
            print_to_stderr(
                f"mlprune: internal error: {error!r}. Set MLPRUNE_TRACEBACK=1 for a traceback."
            )
            return _EXIT_INTERNAL_ERROR
        print_to_stderr(f"mlprune: error: {_format_error(error)}")
        try:
            sys.stdout.flush()
        except OSError:
            _discard_stdout()
        return _EXIT_INVALID_INPUT
    return exit_code or _EXIT_SUCCESS


def _format_error(error: Exception) -> str:
    """Return a one-line message for an exception of an expected type."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, MemoryError):
        return f"Out of memory. {error}"
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"This command requires the module {error.name}: pip install 'mlprune[cli]'"
    message = " ".join(str(error).splitlines())
    return replace_parameters_with_flags(message)


def _discard_stdout() -> None:
    """Redirect standard output to the null device.

    Otherwise Python retries the failed flush at exit, and prints a second error.
    """
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null_descriptor, sys.stdout.fileno())


@contextmanager
def _handle_sigterm() -> Iterator[None]:
    """Convert SIGTERM to SystemExit, so that incomplete files are removed as they are on Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(_EXIT_TERMINATED))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
