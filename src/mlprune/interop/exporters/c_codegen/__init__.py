"""Generation of C source files."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.interop.exporters.c_codegen._files import (
        GENERATED_FILE_MARKER,
        CFileBuilder,
        ConstantArrays,
        select_self_test_rows,
        to_compact_array,
    )
    from mlprune.interop.exporters.c_codegen._floating_point import build_float_files
    from mlprune.interop.exporters.c_codegen._index_macros import LabelledIndex
    from mlprune.interop.exporters.c_codegen._interpolation import generate_interpolation_loop
    from mlprune.interop.exporters.c_codegen._statements import (
        format_clip,
        format_literal,
        generate_final_statements,
        generate_function,
        generate_loop,
        generate_power_transform_statements,
        indent_lines,
    )
else:
    export_lazily(globals())
