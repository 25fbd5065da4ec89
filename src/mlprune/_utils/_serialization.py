"""Serialization of values to JSON. Only listed records are built, so reading runs no code."""

import datetime
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from typing import Any, Literal, TypeAliasType, Union, get_args, get_origin, get_type_hints

import numpy as np

# The exceptions that deserializing corrupt data may raise.
CORRUPTION_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    RuntimeError,
    ArithmeticError,
)
# `datetime` precedes `date`, of which it is a subclass.
_ISO_CLASS_BY_TAG: dict[str, Any] = {
    "datetime": datetime.datetime,
    "date": datetime.date,
    "time": datetime.time,
}
_get_declared_types = cache(get_type_hints)


@dataclass(frozen=True)
class RecordAdapter:
    """The conversions between several classes and the one record type that they are saved as.

    Attributes
    ----------
    classes : the classes whose instances are saved as the record.
    to_record, from_record : convert an instance to the record, and back.
    """

    classes: tuple[type, ...]
    to_record: Callable[[Any], Any]
    from_record: Callable[[Any], Any]


@dataclass(frozen=True)
class RecordFormat:
    """The names under which a class is saved, independent of its names in the code.

    Attributes
    ----------
    saved_name : the name of the class in a file.
    constructor : the class, or a function that migrates a record of an older format version.
    fields : for each field's name in a file, the attribute and constructor parameter.
    adapter : the conversions, if `constructor` only represents other classes in a file.
    preprocess : migrates or validates the saved fields before they are checked and passed on. It
        must remove those that are written from a property.
    """

    saved_name: str
    constructor: Callable[..., Any]
    fields: Mapping[str, str]
    adapter: RecordAdapter | None = None
    preprocess: Callable[[Mapping[str, Any]], Mapping[str, Any]] | None = None

    @property
    def classes(self) -> tuple[Callable[..., Any], ...]:
        """The classes whose instances are written in this format."""
        return (self.constructor,) if self.adapter is None else self.adapter.classes

    def build_record(self, saved_fields: Mapping[str, Any]) -> Any:
        """Check `saved_fields` against their declared types, and pass them to the constructor."""
        if self.preprocess is not None:
            saved_fields = self.preprocess(saved_fields)
        declared_types = _get_declared_types(self.constructor)
        arguments = {}
        for saved_name, value in saved_fields.items():
            parameter = self.fields[saved_name]
            if not _has_type(value, declared_types.get(parameter, Any)):
                raise ValueError(
                    f"{self.saved_name}.{saved_name} has the wrong type, {type(value).__name__}"
                )
            arguments[parameter] = value
        record = self.constructor(**arguments)
        return record if self.adapter is None else self.adapter.from_record(record)


def serialize_value(
    value: Any, formats: Sequence[RecordFormat], arrays: dict[str, Any] | None = None
) -> Any:
    """Convert `value` to JSON data. Arrays are added to `arrays` or, if that is None, inlined."""
    formats_by_class = {
        saved_class: record_format
        for record_format in formats
        for saved_class in record_format.classes
    }

    def serialize_item(item: Any) -> Any:
        if isinstance(item, np.generic):
            item = item.item()
        if item is None or isinstance(item, bool | int | float | str):
            return item
        if isinstance(item, list):
            return list(map(serialize_item, item))
        if isinstance(item, tuple | set | frozenset | range):
            return {"tuple": serialize_item(list(item))}
        if type(item) in formats_by_class:
            return serialize_record(item, formats_by_class[type(item)])
        # A pandas Series is no Mapping, but its index would be lost in an array.
        is_series = hasattr(item, "items") and getattr(item, "ndim", None) == 1
        if isinstance(item, Mapping) or is_series:
            return {"dict": serialize_item(list(map(list, item.items())))}
        if hasattr(item, "__array__"):
            return serialize_array(np.asarray(item))
        return _serialize_scalar(item)

    def serialize_record(record: Any, record_format: RecordFormat) -> dict[str, Any]:
        if record_format.adapter is not None:
            record = record_format.adapter.to_record(record)
        saved_fields = {
            saved_name: serialize_item(getattr(record, attribute))
            for saved_name, attribute in record_format.fields.items()
        }
        return {"class": record_format.saved_name, "fields": saved_fields}

    def serialize_array(array: np.ndarray) -> dict[str, Any]:
        if array.dtype == object:
            return {"objects": serialize_item(array.tolist())}
        if isinstance(array.dtype, np.dtypes.StringDType):
            return {"strings": array.tolist()}
        if arrays is None:
            items = array.astype(str) if array.dtype.kind in "mMS" else array
            return {"items": [array.dtype.str, items.tolist()]}
        entry_name = f"array{len(arrays)}"
        arrays[entry_name] = array
        return {"array": entry_name}

    return serialize_item(value)


def deserialize_value(
    data: Any,
    formats: Sequence[RecordFormat],
    read_array: Callable[[str], np.ndarray] | None = None,
) -> Any:
    """Invert `serialize_value`. Of two formats with the same saved name, the later one is used."""
    formats_by_name = {record_format.saved_name: record_format for record_format in formats}
    constructors: dict[str, Any] = {
        "tuple": tuple,
        "dict": dict,
        "objects": lambda items: np.array(items, object),
        "items": lambda content: _build_inline_array(*content),
        "array": read_array,
        "strings": lambda items: np.array(items, np.dtypes.StringDType()),
        "timedelta": lambda components: datetime.timedelta(*components),
        "decimal": Decimal,
        **{tag: iso_class.fromisoformat for tag, iso_class in _ISO_CLASS_BY_TAG.items()},
    }

    def deserialize_item(item: Any) -> Any:
        if isinstance(item, list):
            return list(map(deserialize_item, item))
        if not isinstance(item, dict):
            return item
        if "class" in item:
            saved_fields = {name: deserialize_item(field) for name, field in item["fields"].items()}
            return formats_by_name[item["class"]].build_record(saved_fields)
        ((tag, content),) = item.items()
        return constructors[tag](deserialize_item(content))

    return deserialize_item(data)


def _serialize_scalar(value: object) -> dict[str, Any]:
    """Convert a date, a time, a duration or a decimal number, such as a class label, to JSON."""
    for tag, iso_class in _ISO_CLASS_BY_TAG.items():
        if isinstance(value, iso_class):
            return {tag: value.isoformat()}
    if isinstance(value, datetime.timedelta):
        return {"timedelta": [value.days, value.seconds, value.microseconds]}
    if isinstance(value, Decimal):
        return {"decimal": str(value)}
    raise TypeError(f"A value of type {type(value).__name__} cannot be saved.")


def _build_inline_array(dtype: str, items: list[Any]) -> np.ndarray:
    # A declared string length could request any amount of memory, so NumPy infers it.
    if "U" in dtype:
        dtype = dtype.rstrip("0123456789")
    return np.array(items, dtype)


def _has_type(value: Any, declared_type: Any) -> bool:
    if declared_type is Any or type(value) is declared_type:
        return True
    if isinstance(declared_type, TypeAliasType):
        return _has_type(value, declared_type.__value__)
    origin = get_origin(declared_type) or declared_type
    arguments = get_args(declared_type)
    if origin is Union:
        return any(_has_type(value, argument) for argument in arguments)
    if origin is Literal:
        return isinstance(value, str) and value in arguments
    if not issubclass(type(value), (int, float) if origin is float else origin):
        return False
    if origin is dict:
        return all(_has_type(item, arguments[1]) for item in value.values())
    if origin is tuple and arguments[-1] is not ...:
        return len(value) == len(arguments) and all(map(_has_type, value, arguments, strict=True))
    return not arguments or all(_has_type(item, arguments[0]) for item in value)
