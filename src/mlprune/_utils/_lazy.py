"""Package interfaces whose names are imported on first use.

scikit-learn, SciPy and PyTorch take up to seconds to import, and most calls need none of them.
"""

import ast
from importlib import import_module
from pathlib import Path
from typing import Any


def export_lazily(namespace: dict[str, Any], submodules: tuple[str, ...] = ()) -> None:
    """Export the names that a package's `__init__` imports under `if TYPE_CHECKING`.

    Type checkers and the interpreter thus share one list. `namespace` is the package's
    `globals()`; it gains `__all__`, `__dir__` and `__getattr__` (PEP 562). The `submodules` are
    also imported on attribute access.
    """
    package_name = namespace["__name__"]
    source = Path(namespace["__file__"]).read_bytes()
    defining_modules = _parse_exports(source)

    def load_attribute(name: str) -> Any:
        if name in submodules:
            return import_module(f"{package_name}.{name}")
        if name not in defining_modules:
            raise AttributeError(f"module {package_name!r} has no attribute {name!r}")
        value = getattr(import_module(defining_modules[name]), name)
        namespace[name] = value
        return value

    namespace["__all__"] = sorted(defining_modules)
    namespace["__dir__"] = lambda: namespace["__all__"]
    namespace["__getattr__"] = load_attribute


def _parse_exports(source: bytes) -> dict[str, str]:
    """Map each name imported in the `if` block of `source` to the module that it comes from."""
    (block,) = (node for node in ast.parse(source).body if isinstance(node, ast.If))
    return {
        alias.name: str(statement.module)
        for statement in block.body
        if isinstance(statement, ast.ImportFrom)
        for alias in statement.names
    }
