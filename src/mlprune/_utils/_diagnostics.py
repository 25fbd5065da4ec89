"""Notes, warnings and reasons as records, which are formatted only for display.

NumPy is not imported, so that `mlprune --help` starts quickly.
"""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from mlprune._utils._diagnostic_templates import TEMPLATES, MessageTemplate, Severity

_suppressed_categories = ContextVar[tuple[type, ...]]("suppressed_categories", default=())


@dataclass(frozen=True)
class Diagnostic:
    """A note, a warning or a reason, as data. :doc:`diagnostics` lists the codes.

    Attributes
    ----------
    code : a snake_case identifier that is stable between releases.
    severity : ``warning`` if the result may be unreliable, otherwise ``info``.
    values : the details by name, as strings, numbers, lists and dictionaries.
    """

    code: str
    severity: Severity
    values: dict[str, Any] = field(hash=False)

    @property
    def message(self) -> str:
        """The text for display. Its wording may change between releases."""
        return format_message(self)


class DiagnosticWarning(UserWarning):
    """A Python warning that holds its record in `diagnostic`, if `emit_warning` issued it."""

    diagnostic: Diagnostic | None = None


def create_diagnostic(code: str, **values: Any) -> Diagnostic:
    """Create a record with the severity of `code`, and with `values` converted to JSON types."""
    encoded_values = json.dumps(values, default=lambda numpy_value: numpy_value.tolist())
    severity = TEMPLATES[code].severity
    return Diagnostic(code=code, severity=severity, values=json.loads(encoded_values))


@contextmanager
def suppress_warnings(category: type[DiagnosticWarning]) -> Iterator[None]:
    """Suppress `category` in this thread. `warnings.catch_warnings` would affect all threads."""
    token = _suppressed_categories.set((*_suppressed_categories.get(), category))
    try:
        yield
    finally:
        _suppressed_categories.reset(token)


def emit_warning(
    diagnostic: Diagnostic, category: type[DiagnosticWarning], stacklevel: int
) -> None:
    """Issue `diagnostic` as a Python warning. `stacklevel` is counted from the caller."""
    if category in _suppressed_categories.get():
        return
    warning = category(diagnostic.message)
    warning.diagnostic = diagnostic
    warnings.warn(warning, stacklevel=stacklevel + 1)


def format_message(diagnostic: Diagnostic, format_option: Callable[[str], str] = str) -> str:
    """Fill in the template of `diagnostic`. `format_option` spells the name of a parameter."""
    template = TEMPLATES[diagnostic.code]
    arguments: dict[str, Any] = {"option": _OptionFormatter(format_option)}
    for name, value in diagnostic.values.items():
        if name == "reason_code":
            arguments[name] = format_message(create_diagnostic(value), format_option)
        elif isinstance(value, list):
            arguments[name] = _format_list(value, template)
        else:
            arguments[name] = value
    return template.text.format_map(arguments)


def format_messages(diagnostics: Iterable[Diagnostic]) -> tuple[str, ...]:
    """Return the message of each record, in order."""
    return tuple(diagnostic.message for diagnostic in diagnostics)


@dataclass(frozen=True)
class _OptionFormatter:
    """The object behind the field `{option:NAME}`, which receives NAME as its format spec."""

    format_option: Callable[[str], str]

    def __format__(self, option_name: str) -> str:
        return self.format_option(option_name)


def _format_list(items: list[Any], template: MessageTemplate) -> str:
    shown_items = items[: template.max_item_count]
    text = ", ".join(template.item_format.format(item) for item in shown_items)
    if len(shown_items) < len(items):
        text += f" and {len(items) - len(shown_items):,} more"
    return text
