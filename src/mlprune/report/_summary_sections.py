"""The summary at the top of the report: the selected columns, key metrics and warnings."""

from collections.abc import Sequence

from mlprune._utils import format_cell, format_messages
from mlprune.analysis import SINGLE_ROW_DIAGNOSTIC, Sensitivity, largest_gap
from mlprune.network import Network
from mlprune.pruning import Evaluation, PruneResult, format_fidelity
from mlprune.report._html import Card, render_cards, render_element
from mlprune.report._result_access import get_error_name, get_target_names, select_top_indices

_MAX_LISTED_NAMES = 40
_LISTED_NAME_COUNT_WITHOUT_GAP = 5
_MAX_RMSE_CARDS = 8
_MIN_REPORTED_ERROR_CHANGE = 5e-4  # A smaller relative change would be formatted as 0.0%.
_CAVEAT_BY_ROW_KIND = {
    "test": "",
    "validation": " The errors on new data may be larger.",
    "seen": " They do not estimate the performance of either network on new data.",
}


def render_pruning_summary(result: PruneResult, notes: Sequence[str], excluded_count: int) -> str:
    """Render the kept columns, the warnings, and the errors and sizes before and after pruning.

    `excluded_count` is the number of columns that were excluded before pruning.
    """
    kept_names = [verdict.name for verdict in result.ranked_columns if verdict.kept]
    headline = _format_pruning_headline(len(kept_names), len(result.columns) + excluded_count)
    evaluation = result.evaluation
    # The diagnostics of the evaluation come first in the result, and precede the headline here.
    diagnostics = result.diagnostics[len(evaluation.diagnostics) :]
    warning_messages = [
        diagnostic.message for diagnostic in diagnostics if diagnostic.severity == "warning"
    ]
    info_messages = [
        diagnostic.message for diagnostic in diagnostics if diagnostic.severity == "info"
    ]
    caveat = _CAVEAT_BY_ROW_KIND[evaluation.rows]
    error_text = f"{_describe_error_change(evaluation)} {evaluation.format_heading()}.{caveat}"
    elements = [
        _render_notes(format_messages(evaluation.diagnostics), css_class="alert"),
        render_element("p", headline, css_class="headline"),
        _render_name_list(kept_names),
        _render_notes(warning_messages, css_class="alert"),
        render_cards([*_build_error_cards(result), *_build_size_cards(result)]),
        render_element("p", error_text),
        _render_notes([*info_messages, *notes], css_class="aside"),
    ]
    return "".join(elements)


def render_sensitivity_summary(sensitivity: Sensitivity, notes: Sequence[str]) -> str:
    """Render the inputs above the largest gap in importance or, without a gap, the top few."""
    importances = sensitivity.importance(sensitivity.measures[0])
    input_count = len(sensitivity.input_names)
    noun = "hidden units" if sensitivity.about.layer else "inputs"
    description = f"{sensitivity.format_heading()}."
    listed_count = 0
    if sensitivity.n_rows == 1:
        headline = "The derivatives at one row"
        description += f" {SINGLE_ROW_DIAGNOSTIC.message}"
    elif not importances.any():
        headline = f"The model responds to none of its {noun} on these rows"
    else:
        gap_cut = largest_gap(importances)
        if gap_cut.found:
            listed_count = len(gap_cut.keep)
            headline = f"The largest gap keeps {listed_count:,} of {input_count:,} {noun}"
            description += " The error without the others was not measured; use prune for that."
        else:
            listed_count = _LISTED_NAME_COUNT_WITHOUT_GAP
            headline = f"No clear gap among {input_count:,} {noun}; these are the most important"
            description += " Some may still be redundant; use prune to find them."

    listed_indices = select_top_indices(importances, listed_count) if listed_count else ()
    elements = [
        render_element("p", headline, css_class="headline"),
        _render_name_list([sensitivity.input_names[index] for index in listed_indices]),
        _render_notes(notes, css_class="aside"),
        render_element("p", description),
    ]
    return "".join(elements)


def _format_pruning_headline(kept_count: int, column_count: int) -> str:
    if kept_count == 0:
        return "Keep no column: the model is a constant"
    if kept_count < column_count:
        return f"Keep {kept_count:,} of {column_count:,} columns"
    if column_count == 1:
        return "Keep the only column"
    return f"Keep all {column_count:,} columns"


def _describe_error_change(evaluation: Evaluation) -> str:
    """Return a sentence that compares the errors of the pruned and the unpruned network."""
    pruned_error = evaluation.scores["pruned"].error
    unpruned_error = evaluation.scores["unpruned"].error
    if evaluation.fidelity is not None:
        return format_fidelity(evaluation)
    if evaluation.against_model:
        return f"Pruning increased the error from approximately 0 to {pruned_error:.2g}."
    relative_change = pruned_error / unpruned_error - 1
    if abs(relative_change) < _MIN_REPORTED_ERROR_CHANGE:
        return "Pruning did not change the error."
    verb = "increased" if relative_change > 0 else "decreased"
    return f"Pruning {verb} the error by {abs(relative_change):,.1%}."


def _build_error_cards(result: PruneResult) -> list[Card]:
    """Return a card for the error, and cards for the error rate or for each target's RMSE."""
    pruned = result.evaluation.scores["pruned"]
    unpruned = result.evaluation.scores["unpruned"]
    error_name = get_error_name(result)
    # `str.capitalize` would lowercase an acronym such as RMSE.
    label = error_name[0].upper() + error_name[1:]
    cards = [_build_card(label, f"{pruned.error:#.3g}", f"{unpruned.error:#.3g}")]
    if pruned.error_rate is not None and unpruned.error_rate is not None:
        cards.append(
            _build_card("Error rate", f"{pruned.error_rate:.1%}", f"{unpruned.error_rate:.1%}")
        )
    elif pruned.rmse and unpruned.rmse:
        target_names = get_target_names(result)[:_MAX_RMSE_CARDS]
        for name, after, before in zip(target_names, pruned.rmse, unpruned.rmse, strict=False):
            cards.append(_build_card(f"RMSE of {name}", format_cell(after), format_cell(before)))
    return cards


def _build_size_cards(result: PruneResult) -> list[Card]:
    """Return a card for the parameter count and a card for the hidden layer sizes."""
    pruned = result.path[result.path.chosen]
    unpruned = result.path[0]
    return [
        _build_card("Parameters", f"{pruned.n_parameters:,}", f"{unpruned.n_parameters:,}"),
        _build_card(
            "Hidden units",
            _format_hidden_layer_sizes(pruned.network),
            _format_hidden_layer_sizes(unpruned.network),
        ),
    ]


def _build_card(label: str, pruned_value: str, unpruned_value: str) -> Card:
    return Card(label=label, value=pruned_value, context=f"unpruned: {unpruned_value}")


def _format_hidden_layer_sizes(network: Network) -> str:
    return " + ".join(map(str, network.layer_sizes[1:-1])) or "none"


def _render_name_list(names: Sequence[str]) -> str:
    """Render the first `_MAX_LISTED_NAMES` of `names`, and the number of the others."""
    if not names:
        return ""
    items = [render_element("li", name) for name in names[:_MAX_LISTED_NAMES]]
    if len(names) > _MAX_LISTED_NAMES:
        overflow_text = f"and {len(names) - _MAX_LISTED_NAMES:,} more, listed below"
        items.append(render_element("li", overflow_text, css_class="more"))
    return f'<ul class="names">{"".join(items)}</ul>'


def _render_notes(notes: Sequence[str], css_class: str) -> str:
    """Render each distinct note as a paragraph without line breaks."""
    texts = [" ".join(note.splitlines()) for note in dict.fromkeys(notes)]
    return "".join(render_element("p", text, css_class) for text in texts)
