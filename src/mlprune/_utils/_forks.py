"""Detection of a fork after which OpenMP is unsafe.

GNU OpenMP hangs in a child's first parallel region once any library of the parent has run one.
"""

import os

_OPENMP_LIBRARY_NAME = b"/libgomp"
# These index the fields of /proc/PID/stat that follow the command name. See proc_pid_stat(5).
_FLAGS_INDEX = 6
_STACK_ADDRESS_INDEX = 25
_PF_FORKNOEXEC = 0x40


def is_forked_child() -> bool:
    """Return whether this process was forked from one that had loaded mlprune or GNU OpenMP."""
    return _is_forked


def _record_fork() -> None:
    global _is_forked
    _is_forked = True


def _has_inherited_openmp() -> bool:
    """Return whether this process may have inherited GNU OpenMP through a fork on Linux."""
    try:
        status = _read_process_status("self")
        if not int(status[_FLAGS_INDEX]) & _PF_FORKNOEXEC or not _has_loaded_openmp("self"):
            return False
    except OSError:
        return False
    # The child may have loaded the library itself. Only the process that forked it can show that,
    # and it has the same stack address, unlike a process that adopted an orphan.
    parent_id = str(os.getppid())
    try:
        parent_status = _read_process_status(parent_id)
        is_original_parent = parent_status[_STACK_ADDRESS_INDEX] == status[_STACK_ADDRESS_INDEX]
        return not is_original_parent or _has_loaded_openmp(parent_id)
    except OSError:
        return True


def _read_process_status(process_id: str) -> list[bytes]:
    """Return the fields of a process's `stat` file after its name, which may contain spaces."""
    with open(f"/proc/{process_id}/stat", "rb") as file:
        _, _, fields = file.read().rpartition(b")")
    return fields.split()


def _has_loaded_openmp(process_id: str) -> bool:
    with open(f"/proc/{process_id}/maps", "rb") as file:
        return _OPENMP_LIBRARY_NAME in file.read()


# This runs on `import mlprune`, before the kernels load the library.
_is_forked = _has_inherited_openmp()
os.register_at_fork(after_in_child=_record_fork)
