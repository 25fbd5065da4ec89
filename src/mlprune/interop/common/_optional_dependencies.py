"""Checks that avoid importing the optional frameworks, which are slow to load."""

import sys
from importlib.util import find_spec

_PACKAGES_BY_EXTRA = {"torch": ("torch",), "onnx": ("onnx", "onnxruntime"), "sql": ("sqlglot",)}


def require_extra(extra: str) -> None:
    """Raise ImportError unless the optional dependency group `extra` is installed."""
    for package in _PACKAGES_BY_EXTRA[extra]:
        if find_spec(package) is None:
            raise ImportError(
                f"The optional package {package} is required: pip install 'mlprune[{extra}]'"
            )


def is_instance_by_name(value: object, module_name: str, class_name: str) -> bool:
    """Return whether `value` is an instance of the named class, without importing its module."""
    module = sys.modules.get(module_name)
    return isinstance(value, getattr(module, class_name, ()))
