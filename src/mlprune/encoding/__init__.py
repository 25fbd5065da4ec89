"""Encoding of a table's columns as network inputs, and of targets as network outputs."""

from typing import TYPE_CHECKING

from mlprune._utils import export_lazily

if TYPE_CHECKING:
    from mlprune.encoding._calendar import fit_calendar_features
    from mlprune.encoding._categorical import fit_target_encoding
    from mlprune.encoding._encoder import EncodedRows, RowAnnotations, validate_exposures
    from mlprune.encoding._encoding import Encoding
    from mlprune.encoding._features import (
        PERIOD_NAMES,
        SECONDS_PER_DAY,
        SECONDS_PER_HOUR,
        SECONDS_PER_WEEK,
        CategoricalFeature,
        EncodedFeature,
        MissingIndicator,
        NumericFeature,
        ScaledFeature,
        UnusedFeature,
    )
    from mlprune.encoding._fitting import (
        MAX_EXPANDED_ONE_HOT_LEVELS,
        MAX_ONE_HOT_LEVELS,
        fit_encoding,
        fit_log_link_scaling,
        fit_numeric_feature,
        fit_target_scaling,
    )
    from mlprune.encoding._formats import ENCODING_FORMATS
    from mlprune.encoding._histograms import Histogram, TrainingDistributions
    from mlprune.encoding._identifiers import is_identifier_name
    from mlprune.encoding._level_lookup import LevelLookup
    from mlprune.encoding._monotonic_constraints import apply_monotonic_constraints
    from mlprune.encoding._power_transforms import (
        PowerTransform,
        apply_power_transforms,
        differentiate_power_transforms,
        invert_power_transforms,
    )
    from mlprune.encoding._targets import LOG_LINK, TargetCodec
else:
    export_lazily(globals())
