"""Validation of `--out` before the work starts, and atomic replacement of a result directory."""

import os
import secrets
import shutil
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

MODEL_FILE_NAME = "model.npz"
REPORT_FILE_NAME = "report.html"
JSON_FILE_NAME = "result.json"
# Files are moved in this order, so the presence of the last implies that the result is complete.
_RESULT_FILE_NAMES = (MODEL_FILE_NAME, REPORT_FILE_NAME, JSON_FILE_NAME)


def validate_output_file(path: str | Path, force: bool, input_paths: Sequence[str]) -> None:
    """Raise ValueError unless a file may be written at `path`.

    An existing file may be replaced only with `force`, and never if it is one of `input_paths`.
    """
    _validate_overwrite(Path(path), force, input_paths)
    _validate_write_access(Path(path).resolve().parent, path)


class ResultDirectory:
    """A directory whose result files are replaced together. Its other files are not touched.

    The constructor validates `path` as `validate_output_file` does, and creates nothing.
    """

    def __init__(self, path: str, force: bool, input_paths: Sequence[str]) -> None:
        self.path = Path(path).expanduser()
        self._force = force
        self._input_paths = input_paths
        self._validate_path()

    @contextmanager
    def stage_files(self) -> Iterator[Path]:
        """Yield an empty staging directory, whose files become the result if the block succeeds."""
        destination = self.path.resolve()
        destination.parent.mkdir(parents=True, exist_ok=True)
        is_replaceable = _can_replace_directory(destination)
        staging_parent = destination.parent if is_replaceable else destination
        staging_directory = _generate_hidden_path(staging_parent, "partial")
        try:
            staging_directory.mkdir()
            yield staging_directory
            _sync_files(staging_directory)
            # Another process may have written to the destination since the first validation.
            self._validate_path()
            with _ignore_termination_signals():
                if is_replaceable and _can_replace_directory(destination):
                    _replace_directory(staging_directory, destination)
                else:
                    _replace_result_files(staging_directory, destination)
        except OSError as error:
            raise OSError(f"Cannot write {self.path}: {error.strerror or error}.") from None
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)

    def _validate_path(self) -> None:
        """Raise ValueError unless all the result files may be written."""
        path_and_parents = (self.path, *self.path.absolute().parents)
        nearest_existing_path = next(path for path in path_and_parents if os.path.lexists(path))
        if not nearest_existing_path.is_dir():
            raise ValueError(f"--out must be a directory, but {nearest_existing_path} is a file.")
        for name in _RESULT_FILE_NAMES:
            _validate_overwrite(self.path / name, self._force, self._input_paths)
        _validate_write_access(nearest_existing_path, self.path)


def _validate_overwrite(path: Path, force: bool, input_paths: Sequence[str]) -> None:
    """Raise ValueError if something exists at `path` that must not be replaced."""
    if not os.path.lexists(path):
        return
    if not path.is_file():
        raise ValueError(f"Cannot write {path}: it exists and is not a regular file.")
    for input_path in input_paths:
        if os.path.exists(input_path) and path.samefile(input_path):
            raise ValueError(f"{path} is an input of this command. Choose another --out.")
    if not force:
        raise ValueError(f"{path} already exists. Pass --force to replace it.")


def _validate_write_access(directory: Path, output_path: str | Path) -> None:
    """Raise ValueError, naming `output_path`, if no file can be created in `directory`."""
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise ValueError(f"Cannot write {output_path}: {directory}: {error.strerror}.") from None


def _generate_hidden_path(parent: Path, suffix: str) -> Path:
    return parent / f".mlprune.{secrets.token_hex(4)}.{suffix}"


def _sync_files(directory: Path) -> None:
    """Flush every file in `directory` to disk."""
    for path in directory.iterdir():
        with open(path, "rb+") as file:
            os.fsync(file.fileno())


def _can_replace_directory(directory: Path) -> bool:
    """Return whether `directory` can be replaced by a rename without affecting anything else."""
    if not directory.exists():
        return True
    if os.path.ismount(directory) or directory.samefile(os.curdir):
        return False
    if directory.stat().st_uid != os.getuid() or not os.access(directory.parent, os.W_OK):
        return False
    return set(os.listdir(directory)) <= set(_RESULT_FILE_NAMES)


def _replace_directory(source: Path, destination: Path) -> None:
    """Rename `source` to `destination`, and restore the previous directory if that fails."""
    if not destination.exists():
        source.rename(destination)
        return
    shutil.copymode(destination, source)
    backup_directory = destination.rename(_generate_hidden_path(destination.parent, "earlier"))
    try:
        source.rename(destination)
    except OSError:
        backup_directory.rename(destination)
        raise
    _remove_result_files(backup_directory)
    with suppress(OSError):
        backup_directory.rmdir()


def _replace_result_files(source: Path, destination: Path) -> None:
    """Move the result files from `source` to `destination`, one at a time.

    All the previous result files are removed first, so the files of two runs are never mixed.
    """
    _remove_result_files(destination)
    for name in _RESULT_FILE_NAMES:
        if (source / name).exists():
            (source / name).rename(destination / name)


def _remove_result_files(directory: Path) -> None:
    for name in reversed(_RESULT_FILE_NAMES):
        (directory / name).unlink(missing_ok=True)


@contextmanager
def _ignore_termination_signals() -> Iterator[None]:
    """Ignore SIGINT and SIGTERM, so that they cannot interrupt the final renames."""
    previous_handlers = {}
    with suppress(ValueError):  # Only the main thread can set signal handlers.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[signal_number] = signal.signal(signal_number, signal.SIG_IGN)
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
