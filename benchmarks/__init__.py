"""Benchmarks of mlprune. Run them from the repository root, as docs/benchmarks.md describes."""

import os

# Unset before NumPy loads: it could restrict the peers' BLAS to an older kernel than the CPU's.
os.environ.pop("OPENBLAS_CORETYPE", None)
