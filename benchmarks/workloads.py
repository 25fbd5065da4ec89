"""Calls of mlprune that several benchmarks time."""

import contextlib
import io
import sys

import numpy as np

import mlprune

CLI_COMMAND = (sys.executable, "-c", "import sys; from mlprune.cli import main; sys.exit(main())")


def compute_hidden_ranks(
    network: mlprune.Network, X: np.ndarray, n_jobs: int | None = None
) -> np.ndarray:
    """Run `hidden_rank`, and return the concatenated singular values of all hidden layers.

    `rank` and `redundant` are computed lazily, so they are read here to include them in timings.
    """
    singular_values = []
    for layer in mlprune.hidden_rank(network, X, n_jobs=n_jobs):
        singular_values.append(layer.singular_values)
        _ = layer.rank
        _ = layer.redundant
    return np.concatenate(singular_values)


SIZES = ("small", "usual", "large")


def select_size(size: str, small: int, usual: int) -> int:
    """Return the count for one of `SIZES`. The large one is ten times the usual one."""
    return {"small": small, "usual": usual, "large": 10 * usual}[size]


def run_cli_in_process(*arguments: str) -> None:
    """Run a command without its start-up time, and discard what it prints."""
    from mlprune.cli import main

    with contextlib.redirect_stdout(io.StringIO()):
        exit_code = main([*arguments, "--quiet"])
    assert exit_code == 0
