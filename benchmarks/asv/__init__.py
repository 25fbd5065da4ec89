"""Benchmarks of time, peak memory and pruning quality, which asv tracks across commits."""

import sys
from pathlib import Path

# asv imports this directory as a top-level package, but the suite needs `benchmarks` as well.
sys.path.append(str(Path(__file__).parents[2]))
