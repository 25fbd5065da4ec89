"""Atomic file writes: a reader never sees a partially written file."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a temporary binary file that replaces `path` if the block exits without an error."""
    destination = Path(path).resolve()
    if not destination.parent.is_dir():
        raise FileNotFoundError(
            f"Cannot write {path}: the directory {destination.parent} does not exist."
        )
    temporary_path = destination.with_name(f".{destination.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(temporary_path, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, destination)
    finally:
        temporary_path.unlink(missing_ok=True)
