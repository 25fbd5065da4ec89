"""The entry point of `python -m mlprune`."""

import sys

from mlprune.cli import main

if __name__ == "__main__":
    sys.exit(main())
