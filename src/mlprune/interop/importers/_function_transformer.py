"""Apply a FunctionTransformer, by tracing the operations of its function."""

import math
from collections.abc import Sequence

from sklearn.preprocessing import FunctionTransformer

from mlprune.encoding import NumericFeature
from mlprune.interop.importers._function_tracing import trace_function
from mlprune.interop.importers._graph import UnsupportedModelError
from mlprune.interop.importers._pipeline_features import (
    UNSUPPORTED_STEP_ADVICE,
    PipelineFeature,
    PipelineFeatureSet,
)
from mlprune.interop.importers._traced_table import Operation, TracedColumn, UntraceableOperation

_SUPPORTED_FUNCTIONS_ADVICE = (
    "Only casts, column selection, arithmetic with constants, logarithms, powers, clip, fillna and "
    f"replacing one value by NaN can be imported. {UNSUPPORTED_STEP_ADVICE}"
)


def apply_function_transformer(
    features: PipelineFeatureSet, transformer: FunctionTransformer, is_target: bool
) -> PipelineFeatureSet:
    """Apply the function of `transformer` or, if `is_target`, the inverse of its inverse function.

    A prediction passes only through the inverse function, which need not match the function.
    """
    function = transformer.inverse_func if is_target else transformer.func
    options = transformer.inv_kw_args if is_target else transformer.kw_args
    if function is None:
        return features
    description = f"a FunctionTransformer of {getattr(function, '__name__', 'an unnamed function')}"
    column_names = getattr(transformer, "feature_names_in_", range(features.width))
    try:
        columns = trace_function(function, options or {}, column_names)
        if is_target:
            columns = [_invert_column(column) for column in columns]
        return _apply_columns(features, columns, description)
    except UntraceableOperation as error:
        raise UnsupportedModelError(
            f"{description}, which uses {error}", _SUPPORTED_FUNCTIONS_ADVICE
        ) from error.__cause__


def _invert_column(column: TracedColumn) -> TracedColumn:
    """Return the column whose operations undo those of `column`."""
    inverse_operations = []
    for operation in reversed(column.operations):
        match operation:
            case ("affine", (gain, bias)) if gain != 0:
                inverse_operations.append(Operation("affine", (1 / gain, -bias / gain)))
            case ("power", (exponent,)) if exponent != 0:
                inverse_operations.append(Operation("power", (1 / exponent,)))
            case ("exp", ()):
                inverse_operations.append(Operation("log"))
            case _:
                raise UntraceableOperation(f"{operation.name} on the predictions")
    return column._replace(operations=tuple(inverse_operations))


def _apply_columns(
    features: PipelineFeatureSet, columns: Sequence[TracedColumn], description: str
) -> PipelineFeatureSet:
    """Compute the traced `columns` from `features`."""
    source_indices = [column.source_index for column in columns]
    if source_indices != list(range(features.width)):
        features = features.select_columns(source_indices, drop_others=True)

    if all(operation.name == "affine" for column in columns for operation in column.operations):
        # Unlike the other operations, scaling may follow a projection.
        identity = PipelineFeature(encoded_feature=NumericFeature(column_index=0))
        scalings = [_apply_operations(identity, column.operations) for column in columns]
        offsets = [scaling.offset for scaling in scalings]
        return features.standardize(offsets, [scaling.scale for scaling in scalings])
    return features.map_features(
        description, lambda index, feature: [_apply_operations(feature, columns[index].operations)]
    )


def _apply_operations(feature: PipelineFeature, operations: Sequence[Operation]) -> PipelineFeature:
    for operation in operations:
        match operation:
            case ("affine", (gain, bias)) if gain != 0 and math.isfinite(gain + bias):
                feature = feature.standardize(-bias / gain, 1 / gain)
            case ("power", (1,)):
                pass
            case ("power", (exponent,)) if exponent != 0 and math.isfinite(exponent):
                # x ** exponent is 1 + exponent * box_cox(x).
                feature = feature.apply_power_transform(exponent)
                feature = feature.standardize(-1 / exponent, 1 / exponent)
            case ("log", ()):
                feature = feature.apply_power_transform(0.0)
            case ("clip", (low, high)):
                feature = feature.clip_values(low, high)
            case ("fill", _) if feature.encoded_feature.transforms:
                # The fill would also replace the NaN of each value outside the domain.
                raise UntraceableOperation("a fill value after a logarithm or a power")
            case ("fill", (value,)):
                feature = feature.impute_missing(value)
            case ("mask", (value,)):
                feature = feature.mask_value(value)
            case ("str", ()):
                feature = feature.convert_to_text()
            case _:
                arguments = ", ".join(map(str, operation.arguments))
                raise UntraceableOperation(f"{operation.name}({arguments})")
    return feature
