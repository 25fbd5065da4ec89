"""Migration of the messages in saved files to diagnostics.

Files from release 0.2.0 and earlier hold only messages, which become `saved_text` records. Later
files hold the records too, and their messages are discarded on loading. Each `migrate_*` function
takes and returns fields under their saved names.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from mlprune._utils import Diagnostic, format_message

# In a saved `detail`, this precedes the column's cost, which `Verdict.detail` appends again.
_COST_SEPARATOR = "; without it the error changed by "


def convert_notes(notes: Iterable[str], doubts: Collection[str] = ()) -> tuple[Diagnostic, ...]:
    """Convert saved `notes` to records. Those that are among `doubts` are warnings."""
    return tuple(_convert_text(note, is_warning=note in doubts) for note in notes)


def migrate_prune_result(saved_fields: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the `notes` and `doubts` of a PruneResult by `diagnostics`."""
    fields = dict(saved_fields)
    notes = fields.pop("notes", ())
    doubts = fields.pop("doubts", ())
    if "diagnostics" not in fields:
        fields["diagnostics"] = convert_notes(notes, doubts)
    return fields


def migrate_evaluation(saved_fields: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the `warning` of an Evaluation by `diagnostics`."""
    fields = dict(saved_fields)
    warning = fields.pop("warning", None)
    if "diagnostics" not in fields and warning is not None:
        fields["diagnostics"] = (_convert_text(warning, is_warning=True),)
    return fields


def migrate_verdict(saved_fields: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the `detail` of a Verdict by `diagnostic`."""
    fields = dict(saved_fields)
    detail = fields.pop("detail")
    if "diagnostic" not in fields:
        if fields.get("cost") is not None:
            detail = detail.rsplit(_COST_SEPARATOR, maxsplit=1)[0]
        fields["diagnostic"] = _convert_text(detail, is_warning=False)
    return fields


def migrate_estimator_state(state: dict[str, Any]) -> dict[str, Any]:
    """Add `diagnostics_` to the state of an estimator that has only `notes_`."""
    if "notes_" in state and "diagnostics_" not in state:
        return {**state, "diagnostics_": list(convert_notes(state["notes_"]))}
    return state


def validate_diagnostic(saved_fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the fields of a Diagnostic unchanged, or raise if they do not fit their template."""
    diagnostic = Diagnostic(
        code=saved_fields["code"], severity=saved_fields["severity"], values=saved_fields["values"]
    )
    format_message(diagnostic)
    return saved_fields


def _convert_text(text: object, is_warning: bool) -> Diagnostic:
    if not isinstance(text, str):
        raise ValueError(f"a saved message has the wrong type, {type(text).__name__}")
    return Diagnostic(
        code="saved_text", severity="warning" if is_warning else "info", values={"text": text}
    )
