"""The report of the installation's version and run-time configuration."""

from mlprune import _kernels


def show_config() -> None:
    """Print the version, the SIMD instruction set in use and the number of threads."""
    from importlib.metadata import version

    available_sets = ", ".join(_kernels.instruction_sets)
    openmp_status = "yes" if _kernels.has_openmp else "no, this build runs on one thread"
    print(f"mlprune {version('mlprune')}")
    print(f"instruction set: {_kernels.instruction_set}")
    print(f"available: {available_sets} (set MLPRUNE_SIMD to select one)")
    print(f"OpenMP: {openmp_status}")
    print(f"threads: {_kernels.resolve_thread_count()}")
