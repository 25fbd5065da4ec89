"""scikit-learn, PyTorch and ONNX models in; PyTorch, ONNX, C and SQL out."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.interop.common import (
        HALF_PRECISION_DTYPES,
        as_reiterable,
        copy_module,
        create_frozen_copy,
        extract_raw_values,
        get_operator_argument,
        is_instance_by_name,
        is_pointwise,
        isolate_torch_state,
        predict_decoded_outputs,
        require_extra,
        sample_table,
        seed_generators,
    )
    from mlprune.interop.exporters import to_c, to_onnx, to_sql, to_torch
    from mlprune.interop.exporters.quantization import IntegerExport
    from mlprune.interop.importers import (
        BlackBoxModel,
        ModelLike,
        as_model,
        from_model,
        verify_import,
    )
    from mlprune.interop.importers import class_labels as class_labels
else:
    export_lazily(globals())
