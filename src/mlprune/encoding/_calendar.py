"""Piecewise-linear encoding of the season, the weekday and the hour of a date.

Each feature clips one of those phases to a segment, so it is a ramp: linear on that segment, and
constant outside it. See Gorishniy, Rubachev and Babenko (2022).
"""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from mlprune.encoding._features import (
    SECONDS_PER_DAY,
    SECONDS_PER_HOUR,
    SECONDS_PER_WEEK,
    SECONDS_PER_YEAR,
    NumericFeature,
    ScaledFeature,
)

type Segment = tuple[float, float]

# The range of a scaled ramp. Many ramps of a larger range would dominate the column's own value.
_SCALED_RAMP_RANGE = 0.5
# The dates must span this fraction of a week or a year for that cycle to be encoded.
_MIN_PERIOD_COVERAGE = 0.95
_SEGMENTS_PER_YEAR = 24

_YEAR_EDGES = np.linspace(0, SECONDS_PER_YEAR, _SEGMENTS_PER_YEAR + 1).tolist()
_DAY_EDGES = np.arange(0, SECONDS_PER_DAY, SECONDS_PER_HOUR).tolist()
_SEGMENTS_BY_PERIOD: dict[float, list[Segment]] = {
    SECONDS_PER_YEAR: list(pairwise(_YEAR_EDGES)),
    # A weekday's ramp rises in the hour before midnight.
    SECONDS_PER_WEEK: [
        (day * SECONDS_PER_DAY - SECONDS_PER_HOUR, day * SECONDS_PER_DAY) for day in range(1, 7)
    ],
    SECONDS_PER_DAY: list(pairwise(_DAY_EDGES)),
}


def fit_calendar_features(column_index: int, timestamps: np.ndarray) -> list[ScaledFeature]:
    """Fit ramps for the season, the weekday and the hour of `timestamps`, which are in seconds.

    The season and the weekday are encoded only if the timestamps span that cycle.
    """
    if len(timestamps) == 0:
        return []
    features = []
    for period, segments in _SEGMENTS_BY_PERIOD.items():
        if period == SECONDS_PER_DAY or np.ptp(timestamps) >= _MIN_PERIOD_COVERAGE * period:
            phases = timestamps % period
            template = NumericFeature(
                column_index=column_index, fill=float(np.median(phases)), period=period
            )
            features += _fit_ramps(template, phases, segments)
    return features


def _fit_ramps(
    template: NumericFeature, values: np.ndarray, segments: list[Segment]
) -> list[ScaledFeature]:
    """Clip a copy of `template` to each segment on which `values` vary.

    Every ramp is scaled to the same range, whatever the width of its segment.
    """
    ramps = []
    for low, high in segments:
        clipped_values = np.clip(values, low, high)
        if clipped_values.min() < clipped_values.max():
            fill = min(max(template.fill or 0.0, low), high)
            ramp = ScaledFeature(
                feature=replace(template, fill=fill, low=low, high=high),
                offset=float(np.mean(clipped_values - low) + low),
                scale=(high - low) / _SCALED_RAMP_RANGE,
            )
            ramps.append(ramp)
    return ramps
