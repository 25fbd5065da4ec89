"""A symbolic table, which records the operations that a Python function applies to its columns.

It holds no values, so a function cannot branch on them, and every operation is either recorded
exactly or rejected.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np

from mlprune.data import is_missing

type OperationName = Literal["affine", "power", "log", "exp", "clip", "fill", "mask", "str"]

# Stands for the number of rows. Arithmetic on it fails, since a result may not depend on the batch.
_ROW_COUNT = object()
_VALUE_PRESERVING_DTYPES = frozenset({"float", "float32", "float64", "object", "category"})
_TEXT_DTYPES = frozenset({"str", "string"})


class UntraceableOperation(BaseException):
    """An operation cannot be recorded. It is no Exception, so that user code does not catch it."""


class Operation(NamedTuple):
    """A function of one column.

    ``affine(gain, bias)``, ``power(exponent)``, ``log()``, ``exp()`` and ``clip(low, high)`` are
    numeric. ``fill(value)`` replaces missing values, ``mask(value)`` makes a value missing, and
    ``str()`` converts to text.
    """

    name: OperationName
    arguments: tuple[Any, ...] = ()


class TracedColumn(NamedTuple):
    """The result of applying `operations`, in order, to the input column at `source_index`."""

    source_index: int
    operations: tuple[Operation, ...] = ()


def _create_affine(gain: float = 1.0, bias: float = 0.0) -> Operation:
    return Operation("affine", (gain, bias))


def _create_power(exponent: float) -> Operation:
    return Operation("power", (exponent,))


def _create_clip(low: float = -math.inf, high: float = math.inf) -> Operation:
    return Operation("clip", (low, high))


def _create_box_cox(exponent: float) -> list[Operation]:
    if exponent == 0:
        return [_LOG]
    return [_create_power(exponent), _create_affine(1 / exponent, -1 / exponent)]


def _create_exponential(base: float) -> list[Operation]:
    return [_create_affine(math.log(base)), _EXP]


_LOG = Operation("log")
_EXP = Operation("exp")
# The tables below are keyed by the names of NumPy's and SciPy's ufuncs.
_UNARY_OPERATIONS = {
    "positive": [],
    "negative": [_create_affine(-1.0)],
    "sqrt": [_create_power(0.5)],
    "square": [_create_power(2.0)],
    "reciprocal": [_create_power(-1.0)],
    "log": [_LOG],
    "log1p": [_create_affine(bias=1.0), _LOG],
    "log2": [_LOG, _create_affine(1 / math.log(2))],
    "log10": [_LOG, _create_affine(1 / math.log(10))],
    "exp": [_EXP],
    "expm1": [_EXP, _create_affine(bias=-1.0)],
    "exp2": _create_exponential(2),
    "exp10": _create_exponential(10),
}
type _OperationFactory = Callable[[float], list[Operation]]
_COMMUTATIVE_OPERATIONS: dict[str, _OperationFactory] = {
    "add": lambda constant: [_create_affine(bias=constant)],
    "multiply": lambda constant: [_create_affine(constant)],
    "maximum": lambda constant: [_create_clip(low=constant)],
    "minimum": lambda constant: [_create_clip(high=constant)],
}
_RIGHT_CONSTANT_OPERATIONS: dict[str, _OperationFactory] = _COMMUTATIVE_OPERATIONS | {
    "subtract": lambda constant: [_create_affine(bias=-constant)],
    "divide": lambda constant: [_create_affine(1 / constant)],
    "power": lambda constant: [_create_power(constant)],
    "boxcox": _create_box_cox,
    "boxcox1p": lambda constant: [_create_affine(bias=1.0), *_create_box_cox(constant)],
}
_LEFT_CONSTANT_OPERATIONS: dict[str, _OperationFactory] = _COMMUTATIVE_OPERATIONS | {
    "subtract": lambda constant: [_create_affine(-1.0, constant)],
    "divide": lambda constant: [_create_power(-1.0), _create_affine(constant)],
    "power": _create_exponential,
}


def _create_operator(ufunc: np.ufunc, is_reflected: bool = False) -> Callable[..., Any]:
    """Create the method of a Python operator, which calls `ufunc`."""

    def apply_operator(table: TracedTable, *others: Any) -> Any:
        operands = (*others, table) if is_reflected else (table, *others)
        return table.__array_ufunc__(ufunc, "__call__", *operands)

    return apply_operator


class TracedTable:
    """Imitates a `container_type`, such as an array or a data frame, with traced columns.

    The function sees an attribute only if `container_type` has it. The attribute ``name`` is
    implemented by ``_trace_name``.
    """

    def __init__(
        self, container_type: type, columns: Sequence[TracedColumn], names: Sequence[Any]
    ) -> None:
        self._container_type = container_type
        self._names = list(names)
        self.traced_columns = list(columns)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance` reads this, so the function takes the same branch as for the real container.
        return self._container_type

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if not hasattr(self._container_type, name):
            if name in self._names:
                return self[name]
            raise AttributeError(f"{self._container_type.__name__} has no attribute {name!r}")
        if not hasattr(TracedTable, f"_trace_{name}"):
            raise UntraceableOperation(name)
        return getattr(self, f"_trace_{name}")

    def _reject_value_access(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise UntraceableOperation("code that reads individual values")

    __array__ = _reject_value_access
    __bool__ = _reject_value_access
    __float__ = _reject_value_access
    __iter__ = _reject_value_access
    __len__ = _reject_value_access

    __add__ = _create_operator(np.add)
    __radd__ = _create_operator(np.add, is_reflected=True)
    __sub__ = _create_operator(np.subtract)
    __rsub__ = _create_operator(np.subtract, is_reflected=True)
    __mul__ = _create_operator(np.multiply)
    __rmul__ = _create_operator(np.multiply, is_reflected=True)
    __truediv__ = _create_operator(np.divide)
    __rtruediv__ = _create_operator(np.divide, is_reflected=True)
    __pow__ = _create_operator(np.power)
    __rpow__ = _create_operator(np.power, is_reflected=True)
    __neg__ = _create_operator(np.negative)
    __abs__ = _create_operator(np.absolute)
    __eq__ = _create_operator(np.equal)
    __ne__ = _create_operator(np.not_equal)
    __lt__ = _create_operator(np.less)
    __le__ = _create_operator(np.less_equal)
    __gt__ = _create_operator(np.greater)
    __ge__ = _create_operator(np.greater_equal)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any
    ) -> TracedTable:
        name = ufunc.__name__
        if method != "__call__" or options:
            raise UntraceableOperation(f"{name}.{method} with the options {list(options)}")
        if name in _UNARY_OPERATIONS:
            return self._append_operations([_UNARY_OPERATIONS[name]] * len(self._names))
        is_left = operands[0] is self
        factories = _RIGHT_CONSTANT_OPERATIONS if is_left else _LEFT_CONSTANT_OPERATIONS
        if name not in factories:
            raise UntraceableOperation(name)
        other = operands[1] if is_left else operands[0]
        if type(other) is TracedTable:
            if name == "multiply" and other.traced_columns == self.traced_columns:
                return self**2
            raise UntraceableOperation(f"{name} of two columns")
        constants = self._broadcast_to_columns(other)
        if not all(isinstance(value, Real) and not math.isnan(value) for value in constants):
            raise UntraceableOperation(f"{name} with {other!r}")
        return self._append_operations([factories[name](float(value)) for value in constants])

    def __array_function__(
        self, function: Any, _types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        name = function.__name__
        if name not in ("astype", "clip", "copy", "nan_to_num", "reshape") or args[0] is not self:
            raise UntraceableOperation(name)
        return getattr(self, f"_trace_{name}")(*args[1:], **kwargs)

    def __getitem__(self, key: Any) -> TracedTable:
        return self._select_columns(self._resolve_key(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        if type(value) is not TracedTable:
            raise UntraceableOperation("the assignment of a constant")
        if isinstance(key, str) and key not in self._names:
            (column,) = value.traced_columns
            self._names.append(key)
            self.traced_columns.append(column)
            return
        for index, column in zip(self._resolve_key(key), value.traced_columns, strict=True):
            self.traced_columns[index] = column

    def _resolve_key(self, key: Any) -> list[int]:
        """Return the indices of the columns that ``table[key]`` selects, by position or by name."""
        if type(key) is tuple:
            row_key, column_key = key
            if type(row_key) is slice and row_key == slice(None):
                return np.atleast_1d(np.arange(len(self._names))[column_key]).tolist()
        else:
            names = [key] if isinstance(key, str) else key
            if np.iterable(names) and all(isinstance(name, str) for name in names):
                return [self._names.index(name) for name in names]
        raise UntraceableOperation("a selection of rows")

    def _select_columns(self, indices: Sequence[int]) -> TracedTable:
        columns = [self.traced_columns[index] for index in indices]
        return TracedTable(self._container_type, columns, [self._names[index] for index in indices])

    def _broadcast_to_columns(self, constant: Any) -> list[Any]:
        """Return the value of `constant` for each column. A mapping or a series matches by name."""
        if hasattr(constant, "keys"):
            return [constant.get(name) for name in self._names]
        return np.broadcast_to(np.array(constant, object), (1, len(self._names)))[0].tolist()

    def _append_operations(self, operation_lists: Sequence[Sequence[Operation]]) -> TracedTable:
        """Return the table that results from applying each list of operations to its column."""
        columns = [
            TracedColumn(column.source_index, (*column.operations, *operations))
            for column, operations in zip(self.traced_columns, operation_lists, strict=True)
        ]
        return TracedTable(self._container_type, columns, self._names)

    @property
    def _trace_shape(self) -> tuple[object, int]:
        return _ROW_COUNT, len(self._names)

    @property
    def _trace_index(self) -> object:
        return _ROW_COUNT

    @property
    def _trace_columns(self) -> list[Any]:
        return list(self._names)

    @property
    def _trace_values(self) -> TracedTable:
        return self.convert_container(np.ndarray)

    def convert_container(
        self, container_type: type, dtype: Any = None, names: Sequence[Any] | None = None
    ) -> TracedTable:
        """Return the same columns in a `container_type`, optionally cast and renamed."""
        table = self if dtype is None else self._trace_astype(dtype)
        column_names = self._names if names is None else names
        return TracedTable(container_type, table.traced_columns, column_names)

    def _trace_to_numpy(self, dtype: Any = None, copy: bool = False) -> TracedTable:
        return self.convert_container(np.ndarray, dtype)

    _trace_toarray = _trace_to_numpy
    _trace_todense = _trace_to_numpy

    def _trace_copy(self, deep: bool = True, order: str = "K") -> TracedTable:
        return self.convert_container(self._container_type)

    def _trace_astype(self, dtype: Any, copy: bool = True) -> TracedTable:
        dtype_name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
        if dtype_name in _VALUE_PRESERVING_DTYPES:
            return self._trace_copy()
        if dtype_name not in _TEXT_DTYPES:
            raise UntraceableOperation(f"a cast to {dtype_name}")
        return self._append_operations([[Operation("str")]] * len(self._names))

    def _trace_reshape(self, *shape: Any) -> TracedTable:
        row_count, column_count = shape[0] if len(shape) == 1 else shape
        if row_count not in (-1, _ROW_COUNT) or column_count not in (-1, len(self._names)):
            raise UntraceableOperation("reshape")
        return self

    def _trace_clip(self, lower: Any = None, upper: Any = None, **bounds: Any) -> TracedTable:
        lower = bounds.pop("min", bounds.pop("a_min", lower))
        upper = bounds.pop("max", bounds.pop("a_max", upper))
        if bounds:
            raise UntraceableOperation(f"clip with the options {list(bounds)}")
        table = self
        for ufunc, bound in ((np.maximum, lower), (np.minimum, upper)):
            if bound is not None:
                table = table.__array_ufunc__(ufunc, "__call__", table, bound)
        return table

    def _trace_fillna(self, value: Any) -> TracedTable:
        fill_values = self._broadcast_to_columns(value)
        return self._append_operations(
            [[] if is_missing(fill) else [Operation("fill", (fill,))] for fill in fill_values]
        )

    def _trace_nan_to_num(self, nan: float = 0.0) -> TracedTable:
        return self._trace_fillna(nan)

    def _trace_replace(self, to_replace: Any, value: Any = None) -> TracedTable:
        old_value = to_replace
        new_value = value
        if isinstance(to_replace, dict) and len(to_replace) == 1:
            ((old_value, new_value),) = to_replace.items()
        elif isinstance(to_replace, list) and len(to_replace) == 1:
            (old_value,) = to_replace
        is_finite_number = isinstance(old_value, Real) and math.isfinite(old_value)
        is_nan = isinstance(new_value, float) and math.isnan(new_value)
        if not (is_nan and (is_finite_number or isinstance(old_value, str))):
            raise UntraceableOperation("replace, other than of one finite value by NaN")
        return self._append_operations([[Operation("mask", (old_value,))]] * len(self._names))

    def _trace_apply(self, function: Callable[[Any], Any]) -> TracedTable:
        table = self._trace_copy()
        for index in range(len(self._names)):
            table[:, index] = function(self[:, index])
        return table

    _trace_map = _trace_apply
    _trace_transform = _trace_apply

    def _trace_assign(self, **values: Any) -> TracedTable:
        table = self._trace_copy()
        for name, value in values.items():
            table[name] = value(table) if callable(value) else value
        return table

    def _trace_drop(self, *, columns: Any) -> TracedTable:
        dropped_indices = self._resolve_key(columns)
        return self._select_columns(
            [index for index in range(len(self._names)) if index not in dropped_indices]
        )
