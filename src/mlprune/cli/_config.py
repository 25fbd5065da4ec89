"""The `mlprune config` command."""

from argparse import Namespace

from mlprune import show_config


def run_command(args: Namespace) -> None:
    """Print the version, the instruction set and the thread count of this installation."""
    show_config()
