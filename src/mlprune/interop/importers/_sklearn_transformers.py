"""Apply fitted scikit-learn transformers symbolically, to a `PipelineFeatureSet`."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA, IncrementalPCA, TruncatedSVD
from sklearn.feature_selection import SelectorMixin
from sklearn.impute import MissingIndicator, SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MaxAbsScaler,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    PowerTransformer,
    RobustScaler,
    StandardScaler,
    TargetEncoder,
)
from sklearn.utils.validation import check_is_fitted

from mlprune.data import is_missing
from mlprune.interop.importers._function_transformer import apply_function_transformer
from mlprune.interop.importers._graph import UnsupportedModelError
from mlprune.interop.importers._pipeline_features import (
    UNKNOWN_NUMERIC_LEVEL_OFFSET,
    UNKNOWN_TEXT_LEVEL,
    UNSUPPORTED_STEP_ADVICE,
    CellValue,
    PipelineFeature,
    PipelineFeatureSet,
    StateValues,
    is_number,
)

type _Encoder = OneHotEncoder | OrdinalEncoder | TargetEncoder

_KNOWN_LIBRARIES = frozenset({"mlprune", "sklearn", "skorch"})


def is_frozen_estimator(estimator: object) -> bool:
    """Return whether `estimator` is a FrozenEstimator, which wraps a fitted estimator."""
    return type(estimator).__name__ == "FrozenEstimator"


def list_prediction_steps(named_steps: Sequence[tuple[str, BaseEstimator]]) -> list[BaseEstimator]:
    """Return the estimators among a pipeline's `named_steps` that a prediction passes through.

    This excludes None, "passthrough", and imbalanced-learn's samplers, which act only in `fit`.
    """
    steps = [step for _, step in named_steps if step not in (None, "passthrough")]
    return [
        step for step in steps if hasattr(step, "transform") or not hasattr(step, "fit_resample")
    ]


def validate_library_methods(estimator: BaseEstimator, *method_names: str) -> None:
    """Reject a subclass that overrides one of the methods whose behavior the importer assumes."""
    for name in method_names:
        owner = next((base for base in type(estimator).__mro__ if name in vars(base)), None)
        if owner is not None and owner.__module__.partition(".")[0] not in _KNOWN_LIBRARIES:
            raise UnsupportedModelError(
                f"{owner.__name__}, which overrides {name}",
                "Only the original classes can be imported.",
            )


def apply_transformer(
    features: PipelineFeatureSet, step: BaseEstimator, is_target: bool = False
) -> PipelineFeatureSet:
    """Apply `step` to `features`, which are regression targets if `is_target`.

    Besides a fitted transformer, `step` may be a ``(mean, scale)`` pair, "passthrough" or None.
    """
    if is_frozen_estimator(step):
        step = step.estimator
    if step is None or (isinstance(step, str) and step == "passthrough"):
        return features
    if isinstance(step, tuple | list) and len(step) == 2:
        mean, scale = step
        return features.standardize(mean, scale)
    if isinstance(step, Pipeline):
        for inner_step in list_prediction_steps(step.steps):
            features = apply_transformer(features, inner_step, is_target)
        return features
    method_name = "inverse_transform" if is_target else "transform"
    if isinstance(step, FunctionTransformer):
        validate_library_methods(step, method_name)
        return apply_function_transformer(features, step, is_target)
    for transformer_types, apply_step in _TRANSFORMER_HANDLERS:
        if isinstance(step, transformer_types):
            check_is_fitted(step)
            validate_library_methods(step, method_name)
            return apply_step(features, step)
    raise UnsupportedModelError(type(step).__name__, UNSUPPORTED_STEP_ADVICE)


def _apply_branches(
    features: PipelineFeatureSet, transformer: ColumnTransformer | FeatureUnion
) -> PipelineFeatureSet:
    """Apply parallel branches, and concatenate their weighted outputs."""
    branches = []
    if isinstance(transformer, FeatureUnion):
        for name, step in transformer.transformer_list:
            if step != "drop":
                branches.append((name, step, features))
    else:
        for name, step, _ in transformer.transformers_:
            output_slice = transformer.output_indices_[name]
            if output_slice.start != output_slice.stop:
                input_indices = transformer._transformer_to_input_indices[name]
                branches.append((name, step, features.select_columns(input_indices)))

    weight_by_name = transformer.transformer_weights or {}
    outputs = []
    for name, step, branch_features in branches:
        weight = weight_by_name.get(name, 1)
        output = apply_transformer(branch_features, step)
        if weight == 0:
            outputs.append(output.apply_projection(np.zeros((output.width, output.width))))
        else:
            outputs.append(output.standardize(0, 1 / weight))
    # This empty set carries the input features along as dropped features.
    outputs.append(features.select_columns([], drop_others=True))
    return PipelineFeatureSet.concatenate(outputs)


def _apply_selector(features: PipelineFeatureSet, selector: SelectorMixin) -> PipelineFeatureSet:
    return features.select_columns(selector.get_support(), drop_others=True)


def _apply_decomposition(
    features: PipelineFeatureSet, decomposition: PCA | IncrementalPCA | TruncatedSVD
) -> PipelineFeatureSet:
    matrix = decomposition.components_.T
    if getattr(decomposition, "whiten", False):
        standard_deviations = np.sqrt(decomposition.explained_variance_)
        matrix = matrix / np.maximum(standard_deviations, np.finfo(matrix.dtype).eps)
    centered_features = features.standardize(getattr(decomposition, "mean_", None), None)
    return centered_features.apply_projection(matrix)


def _apply_scaler(
    features: PipelineFeatureSet,
    scaler: StandardScaler | RobustScaler | MinMaxScaler | MaxAbsScaler,
) -> PipelineFeatureSet:
    offset = getattr(scaler, "center_", None)
    scale = scaler.scale_
    clip_range = (-1, 1)
    if isinstance(scaler, StandardScaler) and scaler.with_mean:
        offset = scaler.mean_
    elif isinstance(scaler, MinMaxScaler):
        # MinMaxScaler computes x * scale_ + min_.
        offset = -scaler.min_ / scaler.scale_
        scale = 1 / scaler.scale_
        clip_range = scaler.feature_range
    features = features.standardize(offset, scale)
    if not getattr(scaler, "clip", False):
        return features
    return features.map_features("clipping", lambda _, feature: [feature.clip_values(*clip_range)])


def _apply_power_transformer(
    features: PipelineFeatureSet, transformer: PowerTransformer
) -> PipelineFeatureSet:
    is_yeo_johnson = transformer.method == "yeo-johnson"

    def transform_feature(index: int, feature: PipelineFeature) -> list[PipelineFeature]:
        return [feature.apply_power_transform(transformer.lambdas_[index], is_yeo_johnson)]

    features = features.map_features("PowerTransformer", transform_feature)
    return _apply_scaler(features, transformer._scaler) if transformer.standardize else features


def _get_missing_code(transformer: SimpleImputer | MissingIndicator) -> CellValue:
    """Return the sentinel that `transformer` treats as missing, or None if that is NaN or None."""
    return None if is_missing(transformer.missing_values) else transformer.missing_values


def _apply_missing_indicator(
    features: PipelineFeatureSet, indicator: MissingIndicator
) -> PipelineFeatureSet:
    missing_code = _get_missing_code(indicator)

    def create_indicator(index: int, feature: PipelineFeature) -> list[PipelineFeature]:
        if index not in indicator.features_:
            return []
        return [feature.to_missing_indicator(missing_code)]

    return features.map_features("MissingIndicator", create_indicator)


def _apply_imputer(features: PipelineFeatureSet, imputer: SimpleImputer) -> PipelineFeatureSet:
    missing_code = _get_missing_code(imputer)

    def impute_feature(index: int, feature: PipelineFeature) -> list[PipelineFeature]:
        statistic = imputer.statistics_[index]
        if not is_missing(statistic):
            # The statistic is cast to the type of the training data, such as float32.
            fill = np.array(statistic, object).astype(imputer._fill_dtype).item()
            return [feature.impute_missing(fill, missing_code)]
        if statistic is not None and not imputer.keep_empty_features:
            # A column that was entirely missing in training has the statistic NaN, and is dropped.
            return []
        return [feature if missing_code is None else feature.mask_value(missing_code)]

    imputed_features = features.map_features("SimpleImputer", impute_feature)
    if not imputer.add_indicator:
        return imputed_features
    indicators = _apply_missing_indicator(features, imputer.indicator_)
    return PipelineFeatureSet.concatenate([imputed_features, indicators])


class _EncoderProbe(NamedTuple):
    """The values that are passed to an encoder to observe each state of one column."""

    levels: list[CellValue]
    unknown_value: CellValue
    missing_value: CellValue

    @property
    def state_values(self) -> list[CellValue]:
        """The value for each state: the levels, then unknown, then missing."""
        return [*self.levels, self.unknown_value, self.missing_value]


def _apply_encoder(features: PipelineFeatureSet, encoder: _Encoder) -> PipelineFeatureSet:
    """Apply a categorical encoder by transforming every category, whatever its options are."""
    output_bounds = np.cumsum([0, *_count_outputs_per_column(encoder)])
    rejects_unknown = getattr(encoder, "handle_unknown", None) == "error"
    probes = [
        _create_encoder_probe(list(categories), rejects_unknown)
        for categories in encoder.categories_
    ]
    probe_outputs = _transform_probes(encoder, probes)

    def encode_feature(index: int, feature: PipelineFeature) -> list[PipelineFeature]:
        probe = probes[index]
        has_missing_category = is_missing(probe.missing_value)
        unknown_state = len(probe.levels)
        missing_state = unknown_state + 1
        rejected_states: StateValues = {}
        if rejects_unknown:
            rejected_states[unknown_state] = np.nan
            if not has_missing_category:
                rejected_states[missing_state] = np.nan

        block = probe_outputs[: missing_state + 1, output_bounds[index] : output_bounds[index + 1]]
        outputs = []
        for start, stop in pairwise(block.indptr):
            states = block.indices[start:stop].tolist()
            values = block.data[start:stop].tolist()
            outputs.append(dict(zip(states, values, strict=True)) | rejected_states)
        missing_marker = probe.missing_value if has_missing_category else np.nan
        return feature.encode_categories(probe.levels, outputs, missing_marker)

    encoded_features = features.map_features(type(encoder).__name__, encode_feature)

    # In verification, a column without outputs must still hold levels that the encoder accepts.
    dropped_features = list(encoded_features.dropped_features)
    for index, feature in enumerate(features.items):
        if output_bounds[index] == output_bounds[index + 1]:
            levels = probes[index].levels
            unknown_state = len(levels)
            rejected_states = dict.fromkeys([unknown_state, unknown_state + 1], np.nan)
            dropped_features.extend(feature.encode_categories(levels, [rejected_states]))
    return replace(encoded_features, dropped_features=tuple(dropped_features))


def _create_encoder_probe(categories: list[CellValue], rejects_unknown: bool) -> _EncoderProbe:
    """Choose the probe values for a column with the fitted `categories`."""
    levels = [category for category in categories if not is_missing(category)]
    missing_categories = [category for category in categories if is_missing(category)]
    if len(missing_categories) > 1:
        raise UnsupportedModelError(
            "both None and NaN as categories", "Fit the encoder with only one of them."
        )
    if rejects_unknown:
        # An unknown value would raise an error, so a known one is passed and its output ignored.
        unknown_value = categories[0]
    elif all(map(is_number, levels)):
        unknown_value = max(levels, default=0) + UNKNOWN_NUMERIC_LEVEL_OFFSET
    else:
        unknown_value = UNKNOWN_TEXT_LEVEL
    missing_value = missing_categories[0] if missing_categories else unknown_value
    return _EncoderProbe(levels=levels, unknown_value=unknown_value, missing_value=missing_value)


def _transform_probes(encoder: _Encoder, probes: Sequence[_EncoderProbe]) -> sparse.csc_array:
    """Return the encoder's outputs for a table whose row index is the state of every column."""
    columns = [probe.state_values for probe in probes]
    row_count = max(map(len, columns))
    padded_columns = [column + [column[0]] * (row_count - len(column)) for column in columns]
    outputs = encoder.transform(np.array(padded_columns, object).T)
    return sparse.csc_array(outputs if sparse.issparse(outputs) else np.asarray(outputs, float))


def _count_outputs_per_column(encoder: _Encoder) -> list[int]:
    if isinstance(encoder, OneHotEncoder):
        return list(encoder._n_features_outs)
    is_multiclass = getattr(encoder, "target_type_", None) == "multiclass"
    output_count = len(encoder.classes_) if is_multiclass else 1
    return [output_count] * len(encoder.categories_)


_TRANSFORMER_HANDLERS = (
    (ColumnTransformer | FeatureUnion, _apply_branches),
    (SelectorMixin, _apply_selector),
    (PCA | IncrementalPCA | TruncatedSVD, _apply_decomposition),
    (StandardScaler | RobustScaler | MinMaxScaler | MaxAbsScaler, _apply_scaler),
    (PowerTransformer, _apply_power_transformer),
    (MissingIndicator, _apply_missing_indicator),
    (SimpleImputer, _apply_imputer),
    (OneHotEncoder | OrdinalEncoder | TargetEncoder, _apply_encoder),
)
