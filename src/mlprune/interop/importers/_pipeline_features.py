"""A symbolic description of the features that pipeline steps compute from the raw columns."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from mlprune.data import CATEGORICAL, NUMERIC, is_missing, to_level_name
from mlprune.encoding import (
    CategoricalFeature,
    EncodedFeature,
    Encoding,
    MissingIndicator,
    NumericFeature,
    PowerTransform,
    UnusedFeature,
    apply_power_transforms,
    invert_power_transforms,
)
from mlprune.interop.importers._graph import (
    GraphNode,
    Indexer,
    UnsupportedModelError,
    create_input_node,
)

# A value in a raw column: text, a number, a boolean or any marker of a missing value.
type CellValue = Any
# One output of an encoder, by state. The states are the level indices, then unknown, then missing.
# An omitted state has the value 0, and a state that the encoder rejects has the value NaN.
type StateValues = dict[int, float]

UNSUPPORTED_STEP_ADVICE = "Import the steps that follow it, and pass them the transformed data."
# An unknown level is probed with this text, or with the largest numeric level plus this offset.
UNKNOWN_TEXT_LEVEL = "\0unknown"
UNKNOWN_NUMERIC_LEVEL_OFFSET = 1.5
# Casting to text gives a missing value one of these spellings, in some libraries.
_MISSING_VALUE_TEXTS = frozenset({"nan", "None", "<NA>", "NaT"})
_ROUND_TRIP_TOLERANCE = 1e-6


def is_number(value: CellValue) -> bool:
    """Return whether a level or a fill value is a number or a boolean, rather than text."""
    return isinstance(value, Real | np.bool_)


def format_level(level: CellValue) -> str:
    """Return the name under which an `Encoding` stores `level`."""
    return to_level_name(float(level) if is_number(level) else level)


def _is_renamed_by_cast(text: str) -> bool:
    """Return whether a cast may yield `text` from a missing value, or from a float such as 1.0."""
    is_whole_float = text.endswith(".0") and text.removesuffix(".0").lstrip("-").isdecimal()
    return is_whole_float or text in _MISSING_VALUE_TEXTS


def _to_finite_or_none(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


@dataclass(frozen=True)
class PipelineFeature:
    """One intermediate column of a pipeline: ``(encoded_feature - offset) / scale``.

    Attributes
    ----------
    encoded_feature : the nonlinear part. Until a text column is encoded, it is a `NumericFeature`
        whose fill value and missing code may be text.
    levels : the categories of the raw column, if it is encoded.
    missing_marker : how the pipeline's training data represented a missing category.
    is_cast_to_text : whether the column was cast to text, and is not yet encoded.
    """

    encoded_feature: EncodedFeature
    offset: float = 0.0
    scale: float = 1.0
    levels: tuple[CellValue, ...] = ()
    missing_marker: CellValue = np.nan
    is_cast_to_text: bool = False

    @property
    def column_index(self) -> int:
        """The index of the raw column."""
        return self.encoded_feature.column_index

    @property
    def is_unchanged(self) -> bool:
        """Whether the feature is its raw column, with no step applied."""
        is_unscaled = self.offset == 0 and self.scale == 1
        return is_unscaled and self.encoded_feature == NumericFeature(self.column_index)

    def standardize(self, offset: float, scale: float) -> PipelineFeature:
        """Compute ``(x - offset) / scale`` of this feature."""
        return replace(self, offset=self.offset + offset * self.scale, scale=self.scale * scale)

    def impute_missing(self, value: CellValue, missing_code: CellValue = None) -> PipelineFeature:
        """Replace missing values, and values that equal `missing_code`, by `value`."""
        feature = self.encoded_feature
        if not isinstance(feature, NumericFeature):
            number = value if is_number(value) else np.nan
            return self._map_discrete_values(
                lambda x: np.where(np.isnan(x) | (x == missing_code), number, x)
            )
        if feature.fill is not None and missing_code is None:
            return self
        if self.is_cast_to_text:
            raise UnsupportedModelError("an imputer after a cast to text", UNSUPPORTED_STEP_ADVICE)
        fill = self._to_raw_value(value)
        if feature.fill not in (None, fill) or is_missing(fill):
            raise UnsupportedModelError(
                f"the fill value {value!r}, which cannot be expressed as a value of its raw column",
                UNSUPPORTED_STEP_ADVICE,
            )
        feature = replace(feature, fill=fill, missing_code=self._merge_missing_code(missing_code))
        return replace(self, encoded_feature=feature)

    def mask_value(self, missing_code: CellValue) -> PipelineFeature:
        """Make the values that equal `missing_code` missing."""
        feature = self.encoded_feature
        if not isinstance(feature, NumericFeature) or feature.fill is not None:
            raise UnsupportedModelError(
                f"the missing-value code {missing_code!r} after an imputer or an encoder",
                UNSUPPORTED_STEP_ADVICE,
            )
        feature = replace(feature, missing_code=self._merge_missing_code(missing_code))
        return replace(self, encoded_feature=feature)

    def convert_to_text(self) -> PipelineFeature:
        """Cast the feature to text, as the input of an encoder."""
        return replace(self, is_cast_to_text=True)

    def to_missing_indicator(self, missing_code: CellValue = None) -> PipelineFeature:
        """Return a feature that is 1 where this one is missing or `missing_code`, and else 0."""
        feature = self.encoded_feature
        if not isinstance(feature, NumericFeature):
            return self._map_discrete_values(lambda x: np.isnan(x) | (x == missing_code))
        if feature.fill is not None and missing_code is not None:
            raise UnsupportedModelError(
                f"an indicator of the missing-value code {missing_code!r} after an imputer",
                UNSUPPORTED_STEP_ADVICE,
            )
        indicator = MissingIndicator(
            column_index=feature.column_index, missing_code=self._merge_missing_code(missing_code)
        )
        if feature.fill is not None:
            # An earlier step has already imputed the missing values.
            indicator = replace(indicator, fill=0.0)
        return PipelineFeature(encoded_feature=indicator)

    def apply_power_transform(self, power: float, is_yeo_johnson: bool = False) -> PipelineFeature:
        """Apply a Box-Cox transform or, with `is_yeo_johnson`, a Yeo-Johnson transform."""
        feature = self.encoded_feature
        if not isinstance(feature, NumericFeature):
            transform = PowerTransform(power=power, is_yeo_johnson=is_yeo_johnson)
            return self._map_discrete_values(partial(apply_power_transforms, [transform]))
        transform = PowerTransform(
            power=float(power), offset=self.offset, scale=self.scale, is_yeo_johnson=is_yeo_johnson
        )
        feature = replace(feature, transforms=(*feature.transforms, transform))
        return PipelineFeature(encoded_feature=feature)

    def clip_values(self, low: float, high: float) -> PipelineFeature:
        """Clip the feature to the interval from `low` to `high`."""
        feature = self.encoded_feature
        if not isinstance(feature, NumericFeature):
            return self._map_discrete_values(lambda x: np.clip(x, low, high))
        if not self._is_monotonic:
            raise UnsupportedModelError(
                "clipping after an even or negative power", UNSUPPORTED_STEP_ADVICE
            )
        scales = [self.scale, *(transform.scale for transform in feature.transforms)]
        is_increasing = np.prod(scales) > 0
        if not is_increasing:
            low, high = high, low
        # A bound that the feature never reaches has no raw value, and no effect.
        raw_low = np.fmax(self._to_raw_value(low), -np.inf)
        raw_high = np.fmin(self._to_raw_value(high), np.inf)

        def clip_raw_value(value: float) -> float:
            return float(np.clip(value, raw_low, raw_high))

        feature = replace(
            feature,
            low=clip_raw_value(feature.low),
            high=clip_raw_value(feature.high),
            fill=None if feature.fill is None else clip_raw_value(feature.fill),
        )
        return replace(self, encoded_feature=feature)

    def encode_categories(
        self,
        levels: Sequence[CellValue],
        outputs: Sequence[StateValues],
        missing_marker: CellValue = np.nan,
        matches_exactly: bool = True,
    ) -> list[PipelineFeature]:
        """Apply a categorical encoder with `levels`, and return a feature for each of `outputs`.

        `missing_marker` is the encoder's category for a missing value.
        """
        self._validate_levels(levels)
        state_by_name = {format_level(level): state for state, level in enumerate(levels)}
        unknown_state = len(levels)
        missing_state = unknown_state + 1

        def find_state(value: CellValue) -> int:
            if is_missing(value):
                return missing_state
            return state_by_name.get(format_level(value), unknown_state)

        def look_up_values(output: StateValues, values: np.ndarray) -> np.ndarray:
            return np.array([output.get(find_state(value), 0.0) for value in values.tolist()])

        feature = self.encoded_feature
        if not isinstance(feature, NumericFeature):
            return [
                self._map_discrete_values(partial(look_up_values, output)) for output in outputs
            ]
        is_clipped = feature.low > -np.inf or feature.high < np.inf
        if feature.transforms or self.offset != 0 or self.scale != 1 or is_clipped:
            raise UnsupportedModelError(
                "a categorical encoder of transformed numbers", UNSUPPORTED_STEP_ADVICE
            )

        level_names = list(state_by_name)
        fill_state = find_state(feature.fill)
        # An imputer of NaN or of a code leaves None, so an encoder that has seen None receives it.
        missing_cell_state = missing_state if missing_marker is None else fill_state
        missing_code = feature.missing_code
        raw_levels = tuple(levels)
        is_fill_accepted = all(np.isfinite(output.get(fill_state, 0.0)) for output in outputs)
        if is_fill_accepted and find_state(missing_code) == unknown_state:
            # The code becomes a level that is encoded like a missing value.
            raw_levels = (*raw_levels, missing_code)

        results = []
        for output in outputs:
            level_values = {
                level_names[state]: value
                for state, value in output.items()
                if state < unknown_state
            }
            if missing_code is not None and is_fill_accepted:
                level_values[format_level(missing_code)] = output.get(fill_state, 0.0)
            categorical_feature = CategoricalFeature(
                column_index=feature.column_index,
                fill=_to_finite_or_none(output.get(missing_cell_state, 0.0)),
                unknown_fill=_to_finite_or_none(output.get(unknown_state, 0.0)),
                level_values={name: value for name, value in level_values.items() if value},
                matches_exactly=matches_exactly,
            )
            results.append(
                PipelineFeature(
                    encoded_feature=categorical_feature,
                    levels=raw_levels,
                    missing_marker=missing_marker,
                )
            )
        return results

    def _validate_levels(self, levels: Sequence[CellValue]) -> None:
        """Reject categories that cannot be recognized by their names in the raw column."""
        if any(isinstance(level, np.datetime64 | np.timedelta64) for level in levels):
            raise UnsupportedModelError(
                "dates or durations as categories", "Convert them to text before the pipeline."
            )
        if len(set(map(format_level, levels))) < len(levels):
            raise UnsupportedModelError(
                "integer categories that are equal as float64",
                "Convert them to text before the pipeline.",
            )
        if not self.is_cast_to_text:
            return
        for level in map(str, levels):
            if _is_renamed_by_cast(level):
                raise UnsupportedModelError(
                    f"a cast to text that yields the category {level!r}, whose raw value is "
                    "ambiguous",
                    "Remove the cast, or apply it before the pipeline.",
                )

    @property
    def _is_monotonic(self) -> bool:
        """Whether no power transform accepts negative values and reverses their order."""
        return not any(
            transform.power.is_integer() and (transform.power < 0 or transform.power % 2 == 0)
            for transform in self.encoded_feature.transforms
            if transform.power != 0 and not transform.is_yeo_johnson
        )

    def _merge_missing_code(self, missing_code: CellValue) -> CellValue:
        """Return the only raw value that is missing once this feature's `missing_code` is too."""
        feature = self.encoded_feature
        if missing_code is None:
            return feature.missing_code
        raw_code = self._to_raw_value(missing_code)
        is_unique = self._is_monotonic and (
            not is_number(raw_code) or feature.low < raw_code < feature.high
        )
        if not is_unique or feature.missing_code not in (None, raw_code):
            raise UnsupportedModelError(
                f"the missing-value code {missing_code!r}, which is not the only missing value of "
                "its raw column",
                UNSUPPORTED_STEP_ADVICE,
            )
        return raw_code

    def _to_raw_value(self, value: CellValue) -> CellValue:
        """Return a raw value for which this feature equals `value`, or NaN if there is none.

        Text is returned unchanged.
        """
        if not is_number(value):
            return value
        transforms = self.encoded_feature.transforms
        unscaled_value = np.array(value * self.scale + self.offset)
        raw_value = invert_power_transforms(transforms, unscaled_value)
        round_trip_value = apply_power_transforms(transforms, raw_value)
        tolerance = _ROUND_TRIP_TOLERANCE * abs(self.scale)
        is_attained = np.isclose(round_trip_value, unscaled_value, _ROUND_TRIP_TOLERANCE, tolerance)
        return float(raw_value) if is_attained else np.nan

    def _map_discrete_values(self, function: Callable[[np.ndarray], np.ndarray]) -> PipelineFeature:
        """Apply any `function` to a categorical feature or an indicator, by mapping its values.

        None, which makes a state an error, is passed as NaN. A non-finite result becomes None.
        """
        feature = self.encoded_feature
        names = [format_level(level) for level in self.levels]
        old_values: list[float | None] = [feature.level_values.get(name, 0) for name in names]
        unknown_fill = feature.unknown_fill if isinstance(feature, CategoricalFeature) else None
        # An indicator stores its value for a present cell as both of its clip bounds.
        old_values.extend([feature.low, unknown_fill, feature.fill])
        with np.errstate(all="ignore"):
            results = function((np.array(old_values, float) - self.offset) / self.scale)
        mapped_values = [_to_finite_or_none(float(result)) for result in results.tolist()]
        *new_values, present_value, unknown_fill, fill = mapped_values

        if isinstance(feature, CategoricalFeature):
            if None in new_values:
                raise UnsupportedModelError(
                    "a step that maps a category to a non-finite value", UNSUPPORTED_STEP_ADVICE
                )
            level_values = {
                name: value for name, value in zip(names, new_values, strict=True) if value
            }
            feature = replace(
                feature, level_values=level_values, unknown_fill=unknown_fill, fill=fill
            )
        else:
            assert isinstance(feature, MissingIndicator)
            bound = cast(float, present_value)
            feature = replace(feature, low=bound, high=bound, fill=fill)
        return replace(self, encoded_feature=feature, offset=0.0, scale=1.0)


class Projection(NamedTuple):
    """The affine map ``x @ matrix + bias``."""

    matrix: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True)
class PipelineFeatureSet:
    """The output of a pipeline step: `items`, followed by `projection` if a step mixed them.

    `dropped_features` do not reach the network. The source pipeline still computes them, so probe
    rows must be valid for them too.
    """

    items: list[PipelineFeature]
    projection: Projection | None = None
    dropped_features: tuple[PipelineFeature, ...] = ()

    @classmethod
    def from_column_count(cls, column_count: int) -> PipelineFeatureSet:
        """Create the set of `column_count` untransformed raw columns."""
        inputs = Encoding.create_identity(column_count).inputs
        return cls(items=[PipelineFeature(encoded_feature=feature) for feature in inputs])

    @classmethod
    def concatenate(cls, parts: Sequence[PipelineFeatureSet]) -> PipelineFeatureSet:
        """Concatenate the outputs of parallel branches."""
        projection = None
        if any(part.projection is not None for part in parts):
            from scipy.linalg import block_diag

            matrices, biases = zip(*(part._as_projection() for part in parts), strict=True)
            projection = Projection(matrix=block_diag(*matrices), bias=np.concatenate(biases))
        return cls(
            items=[item for part in parts for item in part.items],
            projection=projection,
            dropped_features=tuple(item for part in parts for item in part.dropped_features),
        )

    @property
    def width(self) -> int:
        """The number of output columns."""
        return len(self.items) if self.projection is None else len(self.projection.bias)

    def _as_projection(self) -> Projection:
        if self.projection is not None:
            return self.projection
        return Projection(matrix=np.eye(self.width), bias=np.zeros(self.width))

    def _replace_projection(self, matrix: np.ndarray, bias: np.ndarray) -> PipelineFeatureSet:
        return replace(self, projection=Projection(matrix=matrix, bias=bias))

    def select_columns(self, indexer: Indexer, drop_others: bool = False) -> PipelineFeatureSet:
        """Select the output columns at `indexer`.

        `drop_others` states that no parallel branch uses the other columns, so that they must be
        tracked as dropped features.
        """
        indices = np.arange(self.width)[indexer]
        if self.projection is not None:
            matrix, bias = self.projection
            return self._replace_projection(matrix[:, indices], bias[indices])
        return PipelineFeatureSet(
            items=[self.items[index] for index in indices],
            dropped_features=(*self.dropped_features, *self.items) if drop_others else (),
        )

    def standardize(self, offset: ArrayLike | None, scale: ArrayLike | None) -> PipelineFeatureSet:
        """Compute ``(x - offset) / scale``. Each is a scalar, a per-column vector or None."""
        offsets = self._broadcast_to_columns(0.0 if offset is None else offset)
        scales = self._broadcast_to_columns(1.0 if scale is None else scale)
        if self.projection is not None:
            matrix, bias = self.projection
            return self._replace_projection(matrix / scales, (bias - offsets) / scales)
        scalings = zip(self.items, offsets.tolist(), scales.tolist(), strict=True)
        items = [
            item.standardize(item_offset, item_scale) for item, item_offset, item_scale in scalings
        ]
        return replace(self, items=items)

    def _broadcast_to_columns(self, values: ArrayLike) -> np.ndarray:
        vector = np.ravel(values)
        if len(vector) not in (1, self.width):
            raise ValueError(f"Cannot scale {self.width} columns by {len(vector)} values.")
        return np.broadcast_to(vector, self.width).astype(float)

    def apply_projection(self, matrix: np.ndarray) -> PipelineFeatureSet:
        """Multiply the output columns by `matrix`."""
        if self.projection is None:
            return self._replace_projection(matrix.astype(float), np.zeros(matrix.shape[1]))
        return self._replace_projection(
            self.projection.matrix @ matrix, self.projection.bias @ matrix
        )

    def map_features(
        self,
        description: str,
        transform: Callable[[int, PipelineFeature], Iterable[PipelineFeature]],
    ) -> PipelineFeatureSet:
        """Replace each feature by the zero or more features of ``transform(index, feature)``.

        `description` names the step in the error that is raised if it follows a projection.
        """
        if self.projection is not None:
            raise UnsupportedModelError(
                f"{description} after a step that mixes columns", UNSUPPORTED_STEP_ADVICE
            )
        items: list[PipelineFeature] = []
        for index, item in enumerate(self.items):
            items.extend(transform(index, item))
        used_columns = {item.column_index for item in items}
        dropped_items = [item for item in self.items if item.column_index not in used_columns]
        return PipelineFeatureSet(
            items=items, dropped_features=(*self.dropped_features, *dropped_items)
        )

    def build_encoding(
        self, raw_encoding: Encoding, keep_unused_columns: bool, share_inputs: bool
    ) -> tuple[Encoding, GraphNode]:
        """Split the features into an encoding, and a graph that scales and projects its inputs.

        `raw_encoding` supplies the column names. With `keep_unused_columns`, a column that no
        feature reads still gets an input. With `share_inputs`, features that differ only in their
        scaling get one input.
        """
        column_count = len(raw_encoding.column_names)
        levels_by_column = self._collect_levels()
        text_columns = {
            column_index
            for column_index, level_by_name in levels_by_column.items()
            if not all(map(is_number, level_by_name.values()))
        }

        exact_columns = {
            item.column_index
            for item in (*self.items, *self.dropped_features)
            if isinstance(item.encoded_feature, CategoricalFeature)
            and item.encoded_feature.matches_exactly
        }

        features = []
        for item in self.items:
            feature = item.encoded_feature
            if isinstance(feature, MissingIndicator) and item.column_index in text_columns:
                level_names = levels_by_column[item.column_index]
                is_exact = item.column_index in exact_columns
                feature = _to_categorical_indicator(feature, level_names, is_exact)
            elif isinstance(feature, CategoricalFeature):
                feature = _add_unknown_levels(feature, item, levels_by_column[item.column_index])
            _validate_numeric_imputation(feature)
            features.append(feature)

        keys: list[Hashable] = list(range(len(features)))
        if share_inputs:
            keys = [_get_feature_key(feature) for feature in features]
        input_by_key = dict(zip(keys, features, strict=True))
        if keep_unused_columns:
            used_columns = {feature.column_index for feature in features}
            for column_index in range(column_count):
                if column_index not in used_columns:
                    unused_feature = UnusedFeature(column_index=column_index)
                    input_by_key[unused_feature] = unused_feature
        sorted_keys = sorted(input_by_key, key=lambda key: _get_sort_key(input_by_key[key]))
        inputs = [input_by_key[key] for key in sorted_keys]
        index_by_key = {key: index for index, key in enumerate(sorted_keys)}

        node = self._build_graph([index_by_key[key] for key in keys], len(inputs))
        encoding = replace(
            raw_encoding,
            column_kinds=tuple(
                CATEGORICAL if column_index in text_columns else NUMERIC
                for column_index in range(column_count)
            ),
            inputs=tuple(inputs),
            levels={
                feature.column_index: tuple(levels_by_column[feature.column_index])
                for feature in inputs
                if feature.has_levels
            },
        )
        return encoding, node

    def _collect_levels(self) -> dict[int, dict[str, CellValue]]:
        """Return the levels of each encoded raw column, by name."""
        levels_by_column: dict[int, dict[str, CellValue]] = {}
        # The outputs of an encoder share one tuple of levels, which is read once.
        item_by_encoder = {
            (item.column_index, id(item.levels)): item
            for item in (*self.items, *self.dropped_features)
            if item.encoded_feature.has_levels
        }
        for item in item_by_encoder.values():
            level_by_name = levels_by_column.setdefault(item.column_index, {})
            level_by_name.update({format_level(level): level for level in item.levels})
        return levels_by_column

    def _build_graph(self, input_indices: Sequence[int], input_count: int) -> GraphNode:
        """Build the graph that selects the items' inputs, then scales and projects them."""
        offsets = [item.offset for item in self.items]
        scales = [item.scale for item in self.items]
        node = create_input_node(input_count).select_units(input_indices)
        node = node.standardize(offsets, scales)
        if self.projection is None:
            return node
        return node.apply_projection(self.projection.matrix, self.projection.bias)


def _get_feature_key(feature: EncodedFeature) -> tuple[object, ...]:
    """Return a dictionary key for `feature` that includes its level values, unlike its hash."""
    return (feature, *feature.level_values.items())


def _get_sort_key(feature: EncodedFeature) -> tuple[int, bool]:
    """Return a key that orders inputs by column, with each column's numeric features first."""
    return feature.column_index, not isinstance(feature, NumericFeature)


def _add_unknown_levels(
    feature: CategoricalFeature, item: PipelineFeature, column_levels: Collection[str]
) -> CategoricalFeature:
    """Give the levels that only another encoder of the column knows the value for unknown ones."""
    if not feature.unknown_fill or len(item.levels) == len(column_levels):
        return feature
    known_names = set(map(format_level, item.levels))
    unknown_names = [name for name in column_levels if name not in known_names]
    unknown_values = dict.fromkeys(unknown_names, feature.unknown_fill)
    return replace(feature, level_values=feature.level_values | unknown_values)


def _to_categorical_indicator(
    indicator: MissingIndicator, level_names: Iterable[str], matches_exactly: bool
) -> CategoricalFeature:
    """Express the missing indicator of a text column as a categorical feature."""
    present_value = indicator.low
    level_values = dict.fromkeys(level_names, present_value) if present_value else {}
    if indicator.missing_code is not None:
        level_values[format_level(indicator.missing_code)] = indicator.fill or 0.0
    return CategoricalFeature(
        column_index=indicator.column_index,
        fill=indicator.fill,
        unknown_fill=present_value,
        level_values=level_values,
        matches_exactly=matches_exactly,
    )


def _validate_numeric_imputation(feature: EncodedFeature) -> None:
    """Reject a feature whose fill value or missing code is still text at the pipeline's end."""
    for value in (feature.fill, feature.missing_code):
        if value is not None and not is_number(value):
            raise UnsupportedModelError(
                f"an imputer of text ({value!r}) with no encoder after it", UNSUPPORTED_STEP_ADVICE
            )
