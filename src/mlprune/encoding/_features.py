"""One class for each kind of encoded feature."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from types import MappingProxyType
from typing import NamedTuple, Self, cast

import numpy as np

from mlprune.encoding._power_transforms import PowerTransform

SECONDS_PER_HOUR = 3600.0
SECONDS_PER_DAY = 86_400.0
SECONDS_PER_WEEK = 604_800.0
SECONDS_PER_YEAR = 31_556_952.0
PERIOD_NAMES = {SECONDS_PER_DAY: "hour", SECONDS_PER_WEEK: "weekday", SECONDS_PER_YEAR: "season"}

# A missing indicator needs this many missing cells, and either this fraction or the larger count.
_MIN_MISSING_COUNT = 5
_MIN_MISSING_FRACTION = 0.01
_SUFFICIENT_MISSING_COUNT = 50


@dataclass(frozen=True)
class EncodedFeature:
    """Base class of the encoded features. A feature is one network input, made from one column.

    A subclass declares the fields that apply to its kind. The attributes that callers read from
    features of any kind have neutral values here: no bounds, no transform and no levels.

    Attributes
    ----------
    column_index : the index of the source column.
    fill : the value imputed for a missing cell. None makes a missing cell an error.
    """

    column_index: int
    _: KW_ONLY
    fill: float | None = None

    # These have no annotations, so that they are not dataclass fields.
    missing_code = cast(float | None, None)
    low = -np.inf
    high = np.inf
    training_min = -np.inf
    training_max = np.inf
    period = 0.0
    direction = 0
    transforms = cast(tuple[PowerTransform, ...], ())
    level_values = cast(Mapping[str, float], MappingProxyType({}))

    @property
    def is_column_read(self) -> bool:
        """Whether encoding the feature reads its column."""
        return True

    @property
    def is_read_as_number(self) -> bool:
        """Whether the feature is computed by imputing and clipping its column's numbers."""
        return False

    @property
    def is_plain_numeric(self) -> bool:
        """Whether the feature equals its column's number, apart from imputation and clipping."""
        return False

    @property
    def is_auxiliary(self) -> bool:
        """Whether the feature only supplements a numeric column, without encoding its value."""
        return False

    @property
    def has_levels(self) -> bool:
        """Whether the feature is looked up from its column's levels."""
        return False

    @property
    def has_level_values(self) -> bool:
        """Whether the feature maps levels to numbers other than a one-hot indicator's."""
        return False

    @property
    def parameter_count(self) -> int:
        """The number of parameters that the feature stores, apart from the network's weights."""
        return 0

    def format_name(self, column_name: str) -> str:
        """Return the display name, such as ``age``, ``age is missing`` or ``colour=red``."""
        return column_name

    def with_default_range(self, minimum: float, maximum: float) -> Self:
        """Return the feature with this training range, if it lacks one and can record one."""
        return self


@dataclass(frozen=True, kw_only=True)
class NumericFeature(EncodedFeature):
    """The value of a numeric column, optionally imputed, clipped and transformed.

    Attributes
    ----------
    missing_code : a sentinel number that also means missing.
    period : if not 0, a number that is present is taken modulo this, as for a date's weekday.
    low, high : the bounds to which it is then clipped. A knot is one of several features that
        clip the same column to different intervals.
    winsorization_bounds : for a knot, the bounds to which its column's outliers were clipped.
    transforms : the power transforms that are applied after imputation and clipping.
    training_min, training_max : the range of the training data.
    direction : 1 or -1 if the outputs must never fall or never rise with the feature.
    """

    missing_code: float | None = None
    period: float = 0.0
    low: float = -np.inf
    high: float = np.inf
    winsorization_bounds: tuple[float, ...] = ()
    transforms: tuple[PowerTransform, ...] = ()
    training_min: float = -np.inf
    training_max: float = np.inf
    direction: int = 0

    @property
    def is_read_as_number(self) -> bool:
        return True

    @property
    def is_plain_numeric(self) -> bool:
        return not self.transforms and not self.period

    @property
    def parameter_count(self) -> int:
        # The upper bound is the position of a knot.
        return 1 if self.high < np.inf else 0

    def format_name(self, column_name: str) -> str:
        if self.period:
            return f"{column_name}: {PERIOD_NAMES.get(self.period, 'phase')}"
        return f"{column_name} encoded" if self.transforms else column_name

    def with_default_range(self, minimum: float, maximum: float) -> Self:
        if self.is_plain_numeric and self.training_max == np.inf and self.high == np.inf:
            return replace(self, training_min=minimum, training_max=maximum)
        return self


@dataclass(frozen=True, kw_only=True)
class MissingIndicator(EncodedFeature):
    """An indicator for a numeric column: by default 1 where the cell is missing, and otherwise 0.

    Attributes
    ----------
    fill : the value for a missing cell.
    missing_code : a sentinel number that also means missing.
    low, high : both are the value for a cell that is present, so that clipping yields it.
    """

    fill: float | None = 1.0
    missing_code: float | None = None
    low: float = 0.0
    high: float = 0.0

    @property
    def is_read_as_number(self) -> bool:
        return True

    @property
    def is_auxiliary(self) -> bool:
        return True

    def format_name(self, column_name: str) -> str:
        return f"{column_name} is missing"


@dataclass(frozen=True, kw_only=True)
class CategoricalFeature(EncodedFeature):
    """A number for each level of a column, as in one-hot, ordinal or target encoding.

    Attributes
    ----------
    level_values : the value for each level. A known level that has no entry gets 0.
    unknown_fill : the value for an unknown level. None makes an unknown level an error.
    training_min, training_max : the range of the feature in the training data.
    matches_exactly : whether only a level's exact spelling matches it, as in an imported model.
    """

    level_values: dict[str, float] = field(default_factory=dict, hash=False)
    unknown_fill: float | None = None
    training_min: float = -np.inf
    training_max: float = np.inf
    matches_exactly: bool = False

    @property
    def one_hot_level(self) -> str | None:
        """The level that the feature indicates, or None if it is not one-hot."""
        if list(self.level_values.values()) == [1]:
            return next(iter(self.level_values))
        return None

    @property
    def has_levels(self) -> bool:
        return True

    @property
    def has_level_values(self) -> bool:
        return bool(self.level_values) and self.one_hot_level is None

    @property
    def parameter_count(self) -> int:
        is_indicator = set(self.level_values.values()) == {1}
        return 0 if is_indicator else len(self.level_values)

    def format_name(self, column_name: str) -> str:
        if not self.level_values:
            return f"{column_name} is missing" if self.fill else column_name
        if self.one_hot_level is not None:
            return f"{column_name}={self.one_hot_level}"
        return f"{column_name} encoded"


@dataclass(frozen=True, kw_only=True)
class UnusedFeature(EncodedFeature):
    """A placeholder for a column that an imported pipeline drops. Its weights are all 0."""

    @property
    def is_column_read(self) -> bool:
        return False

    @property
    def is_plain_numeric(self) -> bool:
        return True


class ScaledFeature(NamedTuple):
    """An encoded feature, with the offset and the scale that standardize it.

    The default scale is for indicators: a rare level scaled to unit variance would be overfitted.
    """

    feature: EncodedFeature
    offset: float
    scale: float = 0.5


def needs_missing_indicator(missing_count: int, row_count: int) -> bool:
    """Return whether a column has enough missing cells to learn from, and some observed."""
    required_count = min(_MIN_MISSING_FRACTION * row_count, _SUFFICIENT_MISSING_COUNT)
    return max(_MIN_MISSING_COUNT, required_count) <= missing_count < row_count
