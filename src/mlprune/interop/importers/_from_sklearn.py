"""Import scikit-learn and skorch MLPs, with the pipelines and meta-estimators that wrap them."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import RFE
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import Pipeline

from mlprune.data import CATEGORICAL, NUMBER, ColumnSchema, Table, TableLike, TableSchema
from mlprune.encoding import (
    LOG_LINK,
    EncodedFeature,
    Encoding,
    LevelLookup,
    MissingIndicator,
    NumericFeature,
    PowerTransform,
    TargetCodec,
)
from mlprune.interop.common import is_instance_by_name
from mlprune.interop.importers._graph import GraphNode, UnsupportedModelError, validate_input_count
from mlprune.interop.importers._network_builder import to_network
from mlprune.interop.importers._pipeline_features import (
    UNSUPPORTED_STEP_ADVICE,
    PipelineFeature,
    PipelineFeatureSet,
)
from mlprune.interop.importers._refusals import format_refusal
from mlprune.interop.importers._sklearn_transformers import (
    apply_transformer,
    is_frozen_estimator,
    list_prediction_steps,
    validate_library_methods,
)
from mlprune.interop.importers._verification import (
    SourcePredictor,
    build_frame,
    build_table,
    convert_probe_column,
    generate_probe_columns,
    verify_outputs,
)
from mlprune.model import Model
from mlprune.network import Network

type _PredictFunction = Callable[[TableLike], np.ndarray]

_DEFAULT_THRESHOLD = 0.5
# scikit-learn casts a date or a duration to a number in its storage unit, which it does not record.
# With this schema, such a value is rejected instead of being read as seconds.
_NUMBER_SCHEMA = ColumnSchema(value_type=NUMBER)


def from_sklearn(source: BaseEstimator) -> Model:
    """Import a fitted estimator as a model of the raw columns that the estimator takes."""
    input_steps, target_steps, mlp = _unwrap_estimator(source)
    base_model = _import_mlp(mlp)
    if hasattr(mlp, "model_") and not input_steps and not target_steps:
        return base_model
    if not hasattr(mlp, "model_"):
        encoding = base_model.encoding
        schema = TableSchema(columns=dict.fromkeys(encoding.column_names, _NUMBER_SCHEMA))
        base_model = replace(base_model, encoding=replace(encoding, schema=schema))
    predict_source = partial(_predict_outputs, source, base_model)
    return _compose_model(base_model, input_steps, target_steps, predict_source)


def create_sklearn_predictor(source: BaseEstimator, model: Model) -> SourcePredictor:
    """Return a predictor that runs `source` on any table that its imported `model` accepts."""
    encoding = model.encoding

    def predict_table(rows: TableLike) -> np.ndarray:
        if encoding.has_column_names:
            rows = _to_training_columns(rows, encoding)
        return _predict_outputs(source, model, rows)

    return SourcePredictor(predict=predict_table)


def _to_training_columns(rows: TableLike, encoding: Encoding) -> TableLike:
    """Return a frame of the columns of `encoding`, in order. An absent, unused column is 0."""
    table = Table(rows)
    if table.column_names is None:
        return build_frame(list(np.asarray(rows).T), encoding.column_names)
    absent_columns = {name: 0 for name in encoding.column_names if name not in table.column_names}
    add_columns = rows.assign if hasattr(rows, "assign") else rows.with_columns
    return add_columns(**absent_columns)[list(encoding.column_names)]


def _predict_outputs(source: BaseEstimator, model: Model, table: TableLike) -> np.ndarray:
    """Return the predictions or probabilities of `source` that match the outputs of `model`."""
    _, _, mlp = _unwrap_estimator(source)
    if not hasattr(mlp, "classes_"):
        return source.predict(table)
    # A binary classifier's single output is the probability of the last class.
    return np.asarray(source.predict_proba(table))[:, -model.network.n_outputs :]


def attach_scalers(base_model: Model, x_scaler: BaseEstimator, y_scaler: BaseEstimator) -> Model:
    """Compose `base_model` with the scalers of its inputs and of its targets.

    Each scaler is a fitted transformer, a ``(mean, scale)`` pair or None.
    """
    if y_scaler is not None:
        base_model = base_model.for_task("regression")

    def predict_source(table: TableLike) -> np.ndarray:
        if hasattr(x_scaler, "transform"):
            table = x_scaler.transform(table)
        elif x_scaler is not None:
            mean, scale = x_scaler
            table = (np.asarray(table) - np.ravel(mean)) / np.ravel(scale)
        table = table.toarray() if hasattr(table, "toarray") else np.asarray(table)
        outputs = base_model.network.predict(base_model.encode(table))
        if base_model.targets.transforms:
            outputs = base_model.targets.decode(outputs)
        if y_scaler is None:
            return outputs
        if hasattr(y_scaler, "inverse_transform"):
            return y_scaler.inverse_transform(outputs)
        mean, scale = y_scaler
        return outputs * np.ravel(scale) + np.ravel(mean)

    model = _compose_model(base_model, [x_scaler], [y_scaler], predict_source, inherit_names=True)
    output_names = _get_feature_names(y_scaler) or base_model.network.output_names
    return Model(
        encoding=model.encoding,
        network=model.network.replace(output_names=output_names),
        targets=replace(model.targets, is_1d=base_model.targets.is_1d),
    )


def _get_fitted_attribute(estimator: BaseEstimator, attribute: str) -> Any:
    """Return an attribute that `fit` sets, or raise NotFittedError."""
    if not hasattr(estimator, attribute):
        raise NotFittedError(f"This {type(estimator).__name__} is not fitted: call fit first.")
    return getattr(estimator, attribute)


def _get_feature_names(estimator: BaseEstimator) -> tuple[str, ...] | None:
    """Return the column names that `estimator` was fitted with, or None if there were none."""
    names = tuple(getattr(estimator, "feature_names_in_", ()))
    return names if names else None


def _unwrap_estimator(
    estimator: BaseEstimator,
) -> tuple[list[BaseEstimator], list[BaseEstimator], BaseEstimator]:
    """Return the input transformers, the target transformers and the innermost estimator."""
    input_steps: list[BaseEstimator] = []
    target_steps: list[BaseEstimator] = []
    while True:
        if is_frozen_estimator(estimator):
            estimator = estimator.estimator
        elif isinstance(estimator, Pipeline):
            *leading_steps, final_step = estimator.steps
            input_steps.extend(list_prediction_steps(leading_steps))
            _, estimator = final_step
        elif isinstance(estimator, TransformedTargetRegressor):
            target_steps.append(_get_fitted_attribute(estimator, "transformer_"))
            estimator = estimator.regressor_
        elif isinstance(estimator, RFE):
            input_steps.append(estimator)
            estimator = _get_fitted_attribute(estimator, "estimator_")
        elif isinstance(estimator, FixedThresholdClassifier | TunedThresholdClassifierCV):
            raise UnsupportedModelError(
                f"the decision threshold of a {type(estimator).__name__}",
                "Import its estimator_, and apply the threshold to the probabilities.",
            )
        elif hasattr(estimator, "refit") and hasattr(estimator, "estimator"):
            # This is a hyperparameter search.
            if not estimator.refit:
                raise ValueError(
                    f"This {type(estimator).__name__} has refit={estimator.refit!r}, so it stores "
                    "no fitted model: fit it with refit=True."
                )
            estimator = _get_fitted_attribute(estimator, "best_estimator_")
        else:
            return input_steps, target_steps, estimator


def _import_mlp(mlp: BaseEstimator) -> Model:
    """Import an mlprune, skorch or scikit-learn MLP. A classifier returns probabilities."""
    validate_library_methods(mlp, "predict", "predict_proba")
    if hasattr(type(mlp), "model_"):
        return replace(mlp.model_, network=mlp.model_.responses)

    if is_instance_by_name(mlp, "skorch", "NeuralNet"):
        from mlprune.interop.importers._from_torch import from_torch

        module = _get_fitted_attribute(mlp, "module_")
        if getattr(mlp, "threshold", _DEFAULT_THRESHOLD) != _DEFAULT_THRESHOLD:
            raise UnsupportedModelError(
                f"the decision threshold {mlp.threshold}",
                f"Import it with threshold={_DEFAULT_THRESHOLD}, and apply the threshold to the "
                "probabilities.",
            )
        network = from_torch(module, first_output_only=True).network
    elif isinstance(mlp, MLPRegressor | MLPClassifier):
        output_activation = _get_fitted_attribute(mlp, "out_activation_")
        if output_activation == "exp":
            output_activation = "identity"
        hidden_activations = [mlp.activation] * (len(mlp.coefs_) - 1)
        network = Network(
            weights=mlp.coefs_,
            biases=mlp.intercepts_,
            activations=[*hidden_activations, output_activation],
            input_names=_get_feature_names(mlp),
        )
    else:
        raise UnsupportedModelError(type(mlp).__name__, "The last step must be an MLP.")

    if hasattr(mlp, "classes_"):
        return Model.of(network.with_probabilities(), mlp.classes_)
    targets = TargetCodec()
    if getattr(mlp, "out_activation_", None) == "exp":
        # The exponential output of the Poisson loss is represented as a log-transformed target.
        targets = TargetCodec(transforms=(LOG_LINK,) * network.n_outputs, tweedie_power=1.0)
    return replace(Model.of(network), targets=targets)


def _compose_model(
    base_model: Model,
    input_steps: Sequence[BaseEstimator],
    target_steps: Sequence[BaseEstimator],
    predict_source: _PredictFunction,
    inherit_names: bool = False,
) -> Model:
    """Compose `base_model` with transformers, and verify the result against `predict_source`.

    With `inherit_names`, a first step without column names takes those of `base_model`.
    """
    column_count, column_names = _infer_raw_columns(base_model, input_steps, inherit_names)
    # scikit-learn's transformers warn about probe values that are far from their training data.
    with warnings.catch_warnings(action="ignore"):
        features = _apply_steps(input_steps, column_count)
        validate_input_count(features.width, len(base_model.encoding.column_names))
        is_affine = all(_is_affine(item.encoded_feature) for item in features.items)
        raw_encoding = Encoding.create_identity(column_count, column_names)
        schema_by_column = _collect_column_schemas(features, base_model.encoding)
        if not base_model.encoding.is_identity:
            features = _apply_encoding(features, base_model.encoding)

        has_levels = any(item.encoded_feature.has_levels for item in features.items)
        encoding, input_node = features.build_encoding(
            raw_encoding,
            keep_unused_columns=is_affine and not has_levels,
            # Each piecewise-linear function needs its own input.
            share_inputs=base_model.network.knot_positions is None,
        )
        requires_observed_value = base_model.encoding.requires_observed_value and is_affine
        column_schemas = {
            encoding.column_names[index]: schema_by_column[index]
            for index in encoding.numeric_rules.column_indices.tolist()
            if index in schema_by_column
        }
        encoding = replace(
            encoding,
            requires_observed_value=requires_observed_value,
            schema=TableSchema(columns=column_schemas),
        )
        model = _assemble_model(base_model, encoding, input_node, target_steps)
        table, source_outputs = _probe_source(features, encoding, predict_source)
    verify_outputs(model, table, source_outputs, np.float32)

    is_1d = np.ndim(source_outputs) == 1 or (
        model.task == "classification" and base_model.targets.is_1d
    )
    return replace(model, targets=replace(model.targets, is_1d=is_1d))


def _collect_column_schemas(
    features: PipelineFeatureSet, base_encoding: Encoding
) -> dict[int, ColumnSchema]:
    """Return the schemas of the raw columns, by index.

    A column that reaches the final model unchanged keeps that model's schema, if it has one.
    """
    schema_by_column = {}
    if features.projection is None:
        for item, name in zip(features.items, base_encoding.column_names, strict=True):
            if item.is_unchanged and name in base_encoding.schema.columns:
                schema_by_column[item.column_index] = base_encoding.schema.columns[name]
    for item in features.items:
        if features.projection is not None or not item.is_unchanged:
            schema_by_column[item.column_index] = _NUMBER_SCHEMA
    return schema_by_column


def _infer_raw_columns(
    base_model: Model, input_steps: Sequence[BaseEstimator], inherit_names: bool
) -> tuple[int, tuple[str, ...] | None]:
    """Return the number and the names of the columns that the first step takes."""
    first_step = next(iter(input_steps), None)
    while isinstance(first_step, Pipeline):
        first_step = next(iter(list_prediction_steps(first_step.steps)), None)

    encoding = base_model.encoding
    base_count = len(encoding.column_names)
    base_names = encoding.column_names if encoding.has_column_names else None
    column_count = getattr(first_step, "n_features_in_", None)
    if column_count is None:
        return base_count, base_names
    column_names = _get_feature_names(first_step)
    if column_names is None and inherit_names and column_count == base_count:
        column_names = base_names
    return column_count, column_names


def _apply_steps(
    steps: Sequence[BaseEstimator], column_count: int, is_target: bool = False
) -> PipelineFeatureSet:
    """Return the features that `steps` compute from `column_count` raw columns."""
    features = PipelineFeatureSet.from_column_count(column_count)
    for step in steps:
        features = apply_transformer(features, step, is_target)
    return features


def _is_affine(feature: EncodedFeature) -> bool:
    """Return whether `feature` is a numeric column with no imputation and no power transform."""
    return isinstance(feature, NumericFeature) and feature.fill is None and not feature.transforms


def _assemble_model(
    base_model: Model,
    encoding: Encoding,
    input_node: GraphNode,
    target_steps: Sequence[BaseEstimator],
) -> Model:
    """Build the model that applies `encoding`, `input_node`, the layers and the target steps."""
    target_features = _compute_target_features(base_model, target_steps)
    offsets = [feature.offset for feature in target_features]
    scales = [feature.scale for feature in target_features]
    output = input_node.apply_network(base_model.network).unstandardize(offsets, scales)
    network = to_network(
        output, input_names=encoding.input_names, output_names=base_model.network.output_names
    )
    transforms = tuple(feature.encoded_feature.transforms for feature in target_features)
    targets = replace(base_model.targets, transforms=transforms if any(transforms) else ())
    if targets.transforms != base_model.targets.transforms:
        targets = replace(targets, tweedie_power=None)  # The link is no longer the logarithm.
    return Model(encoding=encoding, network=network, targets=targets)


def _apply_encoding(features: PipelineFeatureSet, encoding: Encoding) -> PipelineFeatureSet:
    """Apply the `encoding` of an mlprune estimator to the features of the preceding steps."""
    is_plain_numeric = all(feature.is_plain_numeric for feature in encoding.inputs)
    if features.projection is not None and is_plain_numeric and not encoding.clipped_features:
        # A projection outputs no missing values, so the encoding's imputation has no effect.
        return features.select_columns(encoding.input_columns)

    inputs_by_column: dict[int, list[EncodedFeature]] = {}
    for model_input in encoding.inputs:
        inputs_by_column.setdefault(model_input.column_index, []).append(model_input)

    def encode_column(column_index: int, feature: PipelineFeature) -> list[PipelineFeature]:
        results = [
            _apply_numeric_encoding(feature, model_input)
            for model_input in inputs_by_column.get(column_index, ())
            if not model_input.has_levels
        ]
        lookup = encoding.level_lookups.get(column_index)
        if lookup is not None:
            is_text = encoding.column_kinds[column_index] == CATEGORICAL
            results.extend(_apply_level_lookup(feature, lookup, is_text))
        return results

    return features.map_features("an mlprune estimator that encodes or clips", encode_column)


def _apply_numeric_encoding(
    feature: PipelineFeature, model_input: EncodedFeature
) -> PipelineFeature:
    """Apply to `feature` the operations by which `model_input` is computed from its column."""
    if isinstance(model_input, MissingIndicator):
        return feature.to_missing_indicator(model_input.missing_code)
    if model_input.period:
        raise UnsupportedModelError(
            "an mlprune estimator with calendar features after other steps", UNSUPPORTED_STEP_ADVICE
        )
    if model_input.fill is not None:
        feature = feature.impute_missing(model_input.fill, model_input.missing_code)
    if model_input.low > -np.inf or model_input.high < np.inf:
        feature = feature.clip_values(model_input.low, model_input.high)
    return _apply_transforms(feature, model_input.transforms)


def _apply_level_lookup(
    feature: PipelineFeature, lookup: LevelLookup, is_text: bool
) -> list[PipelineFeature]:
    """Apply to `feature` the categorical encoding of one column of an mlprune estimator."""
    unknown_state = len(lookup.levels)
    missing_state = unknown_state + 1
    fallbacks = lookup.fallback_values.T.tolist()
    outputs = []
    for model_input, (unknown_fill, fill) in zip(lookup.features, fallbacks, strict=True):
        output = {
            lookup.index_by_level[level]: value for level, value in model_input.level_values.items()
        }
        output[unknown_state] = unknown_fill
        output[missing_state] = fill
        outputs.append(output)
    levels = lookup.levels if is_text else [float(level) for level in lookup.levels]
    return feature.encode_categories(levels, outputs, matches_exactly=lookup.is_exact)


def _apply_transforms(
    feature: PipelineFeature, transforms: Sequence[PowerTransform]
) -> PipelineFeature:
    for transform in transforms:
        feature = feature.standardize(transform.offset, transform.scale)
        feature = feature.apply_power_transform(transform.power, transform.is_yeo_johnson)
    return feature


def _compute_target_features(
    base_model: Model, target_steps: Sequence[BaseEstimator]
) -> list[PipelineFeature]:
    """Express each output of the network as a function of its raw target."""
    output_count = base_model.network.n_outputs
    features = _apply_steps(target_steps, output_count, is_target=True)

    # Only scaling and power transforms are invertible, so nothing else may remain without them.
    untransformed_features = []
    for item in features.items:
        feature = item.encoded_feature
        if isinstance(feature, NumericFeature):
            feature = replace(feature, transforms=())
        untransformed_features.append(feature)
    identity_features = list(Encoding.create_identity(output_count).inputs)
    if features.projection is not None or untransformed_features != identity_features:
        raise UnsupportedModelError(
            "a transformer that mixes, drops, imputes or clips the targets", UNSUPPORTED_STEP_ADVICE
        )

    if not base_model.targets.transforms:
        return features.items
    return [
        _apply_transforms(item, transforms)
        for item, transforms in zip(features.items, base_model.targets.transforms, strict=True)
    ]


def _probe_source(
    features: PipelineFeatureSet, encoding: Encoding, predict_source: _PredictFunction
) -> tuple[TableLike, np.ndarray]:
    """Return a probe table that the source accepts, and the source's outputs for it.

    A step may reject missing values, or require float32. An encoder that was fitted on a Polars
    frame of mixed types requires objects. Each combination is therefore tried in turn.
    """
    all_features = [*features.items, *features.dropped_features]
    column_names = encoding.column_names if encoding.has_column_names else None
    schemas = [encoding.schema.columns.get(name) for name in encoding.column_names]
    errors = []
    for include_missing in (True, False):
        raw_columns = generate_probe_columns(all_features, len(schemas), include_missing)
        columns = list(map(convert_probe_column, raw_columns, schemas, strict=True))
        for dtype in (np.float64, np.float32, object):
            typed_columns = [
                column if column.dtype == object else column.astype(dtype) for column in columns
            ]
            try:
                table = build_table(typed_columns, column_names)
                # The source gets a separate table, because a step with copy=False modifies it.
                return table, predict_source(build_table(typed_columns, column_names))
            except (ValueError, TypeError, RuntimeError) as error:
                errors.append(error)
    first_error = errors[0]
    raise ValueError(format_refusal(f"it fails on probe rows ({first_error}).")) from first_error
