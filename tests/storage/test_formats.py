"""The map between the names in saved files and the names in the code."""

import dataclasses
import json

import pytest

from mlprune._utils import RecordFormat, deserialize_value, serialize_value
from mlprune.storage._formats import RECORD_FORMATS


@dataclasses.dataclass
class Interval:
    lower_bound: float
    upper_bound: float = 1.0


INTERVAL_FORMAT = RecordFormat(
    saved_name="Range", constructor=Interval, fields={"low": "lower_bound", "high": "upper_bound"}
)


def test_a_record_is_written_under_its_saved_names():
    interval = Interval(lower_bound=0.5, upper_bound=2.0)
    data = json.loads(json.dumps(serialize_value(interval, [INTERVAL_FORMAT])))
    assert data == {"class": "Range", "fields": {"low": 0.5, "high": 2.0}}
    assert deserialize_value(data, [INTERVAL_FORMAT]) == interval


def test_a_field_that_a_file_lacks_takes_its_default():
    data = {"class": "Range", "fields": {"low": 0.5}}
    assert deserialize_value(data, [INTERVAL_FORMAT]) == Interval(lower_bound=0.5, upper_bound=1.0)


def test_a_field_of_the_wrong_type_is_reported_by_its_saved_name():
    data = {"class": "Range", "fields": {"low": "text"}}
    with pytest.raises(ValueError, match=r"Range\.low has the wrong type, str"):
        deserialize_value(data, [INTERVAL_FORMAT])


@pytest.mark.parametrize("record_format", RECORD_FORMATS, ids=lambda item: item.saved_name)
def test_every_field_of_a_saved_class_is_mapped(record_format):
    fields = dataclasses.fields(record_format.constructor)
    # Messages are written from properties, beside the records that they are derived from.
    stored_attributes = {
        attribute
        for attribute in record_format.fields.values()
        if not isinstance(getattr(record_format.constructor, attribute, None), property)
    }
    assert stored_attributes == {field.name for field in fields if field.init}
