"""Utilities that the importers, the exporters and their callers share."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.interop.common._knot_table import (
        InputFunction,
        KnotTable,
        list_input_functions,
        pad_knots,
    )
    from mlprune.interop.common._metadata import (
        collect_metadata,
        deserialize_model_spec,
        format_description,
        serialize_model_spec,
    )
    from mlprune.interop.common._onnx_format import (
        ENCODED_TENSOR_NAME,
        MAX_ONNX_FILE_BYTES,
        RAW_OUTPUT_TENSOR_NAME,
        build_onnx_inputs,
        list_missing_strings,
        list_onnx_input_names,
        make_unique_name,
    )
    from mlprune.interop.common._optional_dependencies import is_instance_by_name, require_extra
    from mlprune.interop.common._raw_values import (
        as_reiterable,
        extract_export_inputs,
        extract_raw_values,
        predict_decoded_outputs,
        sample_table,
    )
    from mlprune.interop.common._torch_utils import (
        HALF_PRECISION_DTYPES,
        copy_module,
        create_frozen_copy,
        get_operator_argument,
        get_operator_name,
        is_pointwise,
        isolate_torch_state,
        seed_generators,
    )
else:
    export_lazily(globals())
