"""Assembly of the HTML report: a summary, followed by a section for each result."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import resources
from typing import TYPE_CHECKING

from mlprune._utils import Diagnostic, atomic_write, create_diagnostic
from mlprune.analysis import Attributions, Interactions, Ranking, ResponseCurves, Sensitivity
from mlprune.inference import Significance
from mlprune.pruning import PruneResult
from mlprune.report._analysis_sections import (
    render_attribution_section,
    render_connection_weight_section,
    render_interaction_section,
    render_rank_section,
    render_response_section,
    render_sensitivity_section,
    render_significance_section,
)
from mlprune.report._axes import MISSING_MATPLOTLIB_MESSAGE, has_matplotlib
from mlprune.report._html import render_aside, render_element
from mlprune.report._pruning_sections import render_pruning_sections
from mlprune.report._result_access import PruneResultLike, get_prune_result
from mlprune.report._summary_sections import render_pruning_summary, render_sensitivity_summary

if TYPE_CHECKING:
    from mlprune.analysis import LayerRank

_PAGE_TEMPLATE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
{title}
<style>
{style}</style>
</head>
<body>
{body}
</body>
</html>
"""


def write_report(
    subject: PruneResultLike | Sensitivity,
    file: str | os.PathLike[str],
    *,
    title: str | None = None,
    sensitivity: Sensitivity | None = None,
    ranks: Sequence[LayerRank] | None = None,
    interactions: Interactions | None = None,
    curves: ResponseCurves | None = None,
    attributions: Attributions | None = None,
    significance: Significance | None = None,
    weights: Ranking | None = None,
    left_out: Mapping[str, str | Diagnostic] | None = None,
    notes: Sequence[str] = (),
) -> None:
    """Write a self-contained HTML report, with no scripts and no external resources.

    Without Matplotlib, the report contains only the tables.

    Parameters
    ----------
    subject
        A :class:`~mlprune.PruneResult`, a fitted pruned estimator or a
        :class:`~mlprune.Sensitivity`.
    file
        The path of the report, which is written atomically.
    title
        The title of the page. The default depends on the type of ``subject``.
    sensitivity, ranks, interactions
        Results of :func:`~mlprune.sensitivity`, :func:`~mlprune.hidden_rank` and
        :func:`~mlprune.interactions`, each of which adds a section.
    curves, attributions, significance, weights
        Results of :func:`~mlprune.response_curves`, :func:`~mlprune.attributions`,
        :func:`~mlprune.significance` and :func:`~mlprune.connection_weights`, each of which adds a
        section. For a pruned model, ``curves`` replaces the curves in its result.
    left_out
        The columns that were excluded before pruning, each with its reason: a phrase or a
        :class:`~mlprune.Diagnostic`.
    notes
        Sentences to show in the summary, after the notes of the result.
    """
    notes = [notes] if isinstance(notes, str) else list(notes)
    if isinstance(subject, Sensitivity):
        title = title or "Sensitivity report"
        summary = render_sensitivity_summary(subject, notes)
        sections = [render_sensitivity_section(subject)]
    else:
        title = title or "Pruning report"
        result = get_prune_result(subject)
        if not isinstance(subject, PruneResult) and subject.step_ != result.path.chosen:
            diagnostic = create_diagnostic(
                "different_step", step=subject.step_, chosen_step=result.path.chosen
            )
            notes.append(diagnostic.message)
        if curves is not None:
            # The pruning sections render the curves, so they get no section of their own.
            result = replace(result, curves=curves)
            curves = None
        exclusions = {name: _to_diagnostic(reason) for name, reason in (left_out or {}).items()}
        summary = render_pruning_summary(result, notes, excluded_count=len(exclusions))
        sections = [render_pruning_sections(result, exclusions)]

    if not has_matplotlib():
        sections.insert(0, render_aside(MISSING_MATPLOTLIB_MESSAGE))
    if sensitivity is not None and sensitivity is not subject:
        sections.append(render_sensitivity_section(sensitivity))
    if significance is not None:
        sections.append(render_significance_section(significance))
    if curves is not None:
        sections.append(render_response_section(curves))
    if attributions is not None:
        sections.append(render_attribution_section(attributions))
    if interactions is not None:
        sections.append(render_interaction_section(interactions))
    if weights is not None:
        sections.append(render_connection_weight_section(weights))
    if ranks:
        sections.append(render_rank_section(ranks))

    page = _PAGE_TEMPLATE.format(
        title=render_element("title", title),
        style=resources.files("mlprune.report").joinpath("style.css").read_text("utf-8"),
        body="\n".join([render_element("h1", title), summary, *sections]),
    )
    with atomic_write(file) as output_file:
        output_file.write(page.encode())


def _to_diagnostic(reason: str | Diagnostic) -> Diagnostic:
    if isinstance(reason, Diagnostic):
        return reason
    return create_diagnostic("excluded_by_caller", text=str(reason))
