"""Trace a Python function of a table, for each kind of container that it may receive."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from scipy import sparse

from mlprune.interop.importers._traced_table import TracedColumn, TracedTable, UntraceableOperation

# These functions read their argument's values without calling any hook that could record them.
_CONVERTER_NAMES_BY_MODULE = {
    "numpy": ("array", "asanyarray", "asarray", "ascontiguousarray", "float32", "float64"),
    "pandas": ("DataFrame",),
    "torch": ("as_tensor", "from_numpy", "tensor"),
}
_IGNORED_CONVERTER_OPTIONS = frozenset({"copy", "order"})


def trace_function(
    function: Callable[..., Any], options: Mapping[str, Any], column_names: Sequence[Any]
) -> list[TracedColumn]:
    """Return the columns of ``function(table, **options)``, or raise UntraceableOperation.

    A fitted step does not record the type of its input. The function is therefore traced with each
    type, and must compute the same columns from all those that have the attributes which it uses.
    """
    traceable_function = _substitute_converters(function, {})
    input_columns = [TracedColumn(source_index=index) for index in range(len(column_names))]
    results = []
    attribute_errors = []
    for container_type in _list_container_types():
        table = TracedTable(container_type, input_columns, column_names)
        try:
            result = traceable_function(table, **options)
        except AttributeError as error:
            attribute_errors.append(error)
            continue
        except Exception as error:  # The function is user code, and may raise anything.
            raise UntraceableOperation(f"code that cannot be traced ({error})") from error
        if type(result) is not TracedTable:
            raise UntraceableOperation("a result that is not computed from its input")
        results.append(result.traced_columns)

    if not results:
        raise UntraceableOperation(f"code that cannot be traced ({attribute_errors[0]})")
    if any(columns != results[0] for columns in results):
        raise UntraceableOperation("operations that depend on the type of its input")
    return results[0]


def _list_container_types() -> list[type]:
    """Return the types of table that a pipeline can pass, from the libraries that are loaded."""
    frame_libraries = [sys.modules[name] for name in ("pandas", "polars") if name in sys.modules]
    return [np.ndarray, sparse.csr_matrix, *(library.DataFrame for library in frame_libraries)]


def _substitute_converters(value: Any, copy_by_function: dict[Any, Any]) -> Any:
    """Return an equivalent of `value` in which converters such as np.asarray accept traced tables.

    A function is copied with substituted globals, so neither it nor any library is modified.
    """
    if isinstance(value, ModuleType):
        return _ModuleProxy(value) if value.__name__ in _CONVERTER_NAMES_BY_MODULE else value
    if isinstance(value, partial):
        function = _substitute_converters(value.func, copy_by_function)
        return partial(function, *value.args, **value.keywords)
    if not isinstance(value, FunctionType):
        return _Converter(value) if _is_converter(value) else value

    if value not in copy_by_function:
        namespace = dict(value.__globals__)
        copy_by_function[value] = FunctionType(
            value.__code__,
            namespace,
            argdefs=value.__defaults__,
            closure=value.__closure__,
            kwdefaults=value.__kwdefaults__,
        )
        for name in namespace.keys() & set(value.__code__.co_names):
            namespace[name] = _substitute_converters(namespace[name], copy_by_function)
    return copy_by_function[value]


def _is_converter(value: object) -> bool:
    return any(
        value is getattr(sys.modules[module_name], name)
        for module_name, names in _CONVERTER_NAMES_BY_MODULE.items()
        if module_name in sys.modules
        for name in names
    )


class _ModuleProxy:
    """A view of a module in which each converter is a `_Converter`."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return _Converter(value) if _is_converter(value) else value


class _Converter:
    """Wraps a function or a type that converts a table, so that it accepts a traced table."""

    def __init__(self, converter: Any) -> None:
        self._converter = converter

    def __getattr__(self, name: str) -> Any:
        if name == "dtype":
            # NumPy reads this attribute where np.float32 is passed as a data type.
            return np.dtype(self._converter)
        return getattr(self._converter, name)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self._converter)

    def __call__(self, data: Any, *args: Any, **options: Any) -> Any:
        if type(data) is not TracedTable:
            return self._converter(data, *args, **options)
        dtype = options.pop("dtype", None)
        container_type = np.ndarray
        names = None
        if self._converter.__name__ == "DataFrame":
            container_type = self._converter
            names = options.pop("columns", None)
            if options.get("index") is data.shape[0]:
                del options["index"]
        elif len(args) == 1:
            dtype = args[0]
            args = ()
        if args or options.keys() - _IGNORED_CONVERTER_OPTIONS:
            raise UntraceableOperation(f"{self._converter.__name__} with these arguments")
        return data.convert_container(container_type, dtype, names)
