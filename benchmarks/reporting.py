"""Print Markdown reports, and check the peers and parts that a run can use."""

import argparse
import os
import platform
from collections.abc import Collection, Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path

import mlprune

QUICK_HELP = "use tiny sizes, as a smoke test; the measurements are not meaningful"


def print_row(*cells: object) -> None:
    """Print one table row and flush it, because the next row may take minutes to compute."""
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]] = ()) -> None:
    """Print a heading and a table, to which `print_row` can append."""
    print(f"\n## {title}\n")
    print_row(*header)
    print_row(*["---"] * len(header))
    for row in rows:
        print_row(*row)


def print_environment() -> None:
    """Print the CPU model, the core count and mlprune's build configuration."""
    print(f"```\n{_read_cpu_model()}, {os.cpu_count()} cores")
    mlprune.show_config()
    print("```", flush=True)


def _read_cpu_model() -> str:
    """Return the CPU's model name on Linux, or else its architecture."""
    cpuinfo_path = Path("/proc/cpuinfo")
    if cpuinfo_path.exists():
        for line in cpuinfo_path.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(": ")[2]
    return platform.machine()


def format_target_status(is_met: bool) -> str:
    """Return the table cell that says whether a target is met, with failures in bold."""
    return "yes" if is_met else "**no**"


def is_installed(module_name: str) -> bool:
    """Return whether the top-level module `module_name` can be imported."""
    return find_spec(module_name) is not None


def resolve_names(
    parser: argparse.ArgumentParser, requested: Sequence[str], available: Collection[str]
) -> list[str]:
    """Return the `requested` names, or all `available` names if none was requested.

    Exits with a usage error if a requested name is not available.
    """
    for name in requested:
        if name not in available:
            parser.error(f"unknown name {name!r}; choose from {', '.join(available)}")
    return list(requested or available)
