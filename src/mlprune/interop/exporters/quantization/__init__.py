"""Post-training quantization of a `Model`, and its integer-only C."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.interop.exporters.quantization._export import (
        IntegerExport,
        build_fixed_point_files,
    )
else:
    export_lazily(globals())
