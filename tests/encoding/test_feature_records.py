"""Every kind of encoded feature is saved as the same record, and is restored from it."""

import json
import math

import numpy as np
import pytest

from mlprune._utils import deserialize_value, serialize_value
from mlprune.encoding import (
    ENCODING_FORMATS,
    CategoricalFeature,
    Encoding,
    MissingIndicator,
    NumericFeature,
    PowerTransform,
    UnusedFeature,
)

DEFAULT_SAVED_FIELDS = {
    "column": 0,
    "role": "value",
    "fill": None,
    "unknown": None,
    "code": None,
    "low": -math.inf,
    "high": math.inf,
    "curves": {"tuple": []},
    "smallest": -math.inf,
    "largest": math.inf,
    "table": {"dict": []},
    "period": 0.0,
    "within": {"tuple": []},
    "exact": False,
    "direction": 0,
}


@pytest.mark.parametrize(
    "feature",
    [
        NumericFeature(
            column_index=1,
            fill=0.5,
            missing_code=-999.0,
            period=24.0,
            low=1.0,
            high=2.0,
            winsorization_bounds=(0.0, 3.0),
            transforms=(PowerTransform(power=0.5),),
            training_min=-1.0,
            training_max=4.0,
        ),
        MissingIndicator(column_index=2, fill=3.0, missing_code=-1.0, low=2.0, high=2.0),
        CategoricalFeature(
            column_index=3,
            fill=0.25,
            level_values={"red": 1.0},
            unknown_fill=0.5,
            training_min=0.0,
            training_max=1.0,
        ),
        UnusedFeature(column_index=4, fill=1.5),
    ],
    ids=lambda feature: type(feature).__name__,
)
def test_feature_survives_serialization_round_trip(feature):
    serialized = json.dumps(serialize_value(feature, ENCODING_FORMATS))
    restored = deserialize_value(json.loads(serialized), ENCODING_FORMATS)
    assert restored == feature
    assert hash(restored) == hash(feature)


@pytest.mark.parametrize(
    ("feature_class", "expected_fields"),
    [
        (NumericFeature, {"role": "value"}),
        (MissingIndicator, {"role": "missing", "fill": 1.0, "low": 0.0, "high": 0.0}),
        (CategoricalFeature, {"role": "level"}),
        (UnusedFeature, {"role": "unused"}),
    ],
)
def test_every_kind_writes_all_saved_fields_in_order(feature_class, expected_fields):
    record = serialize_value(feature_class(column_index=0), ENCODING_FORMATS)
    expected = {"class": "Input", "fields": DEFAULT_SAVED_FIELDS | expected_fields}
    assert json.dumps(record) == json.dumps(expected)


@pytest.mark.parametrize("field_name", DEFAULT_SAVED_FIELDS)
def test_saved_field_of_wrong_type_is_rejected(field_name):
    record = {"class": "Input", "fields": DEFAULT_SAVED_FIELDS | {field_name: "text"}}
    with pytest.raises(ValueError, match=rf"Input\.{field_name} has the wrong type, str"):
        deserialize_value(record, ENCODING_FORMATS)


@pytest.mark.parametrize(
    ("matches_exactly", "expected_inputs"), [(True, [1, -1, -1, -1]), (False, [1, 1, 1, -2])]
)
def test_exact_matching_treats_other_spellings_as_unknown(matches_exactly, expected_inputs):
    feature = CategoricalFeature(
        column_index=0,
        fill=-2.0,
        unknown_fill=-1.0,
        level_values={"true": 1.0},
        matches_exactly=matches_exactly,
    )
    encoding = Encoding(
        column_names=("flag",),
        has_column_names=False,
        column_kinds=("categorical",),
        inputs=(feature,),
        levels={0: ("true",)},
    )
    restored = deserialize_value(serialize_value(encoding, ENCODING_FORMATS), ENCODING_FORMATS)
    rows = np.array([["true"], ["TRUE"], [" true"], ["NA"]], object)
    assert restored.encode(rows).inputs[:, 0].tolist() == expected_inputs
