"""Add the repository root to the import path, because benchmarks/papers is not installed."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
