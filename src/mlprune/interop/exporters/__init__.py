"""Conversion of a `Model` to PyTorch, ONNX, C and SQL."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.interop.exporters._entry_points import to_c, to_onnx, to_sql, to_torch
else:
    export_lazily(globals())
