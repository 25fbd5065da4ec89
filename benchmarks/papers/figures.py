"""Draw the figures of docs/papers.md.

`runs` holds the metrics of every seed. Training curves show only the first seed.
"""

import numpy as np
from matplotlib.figure import Figure

from benchmarks.papers import abid, problems
from benchmarks.papers.problems import Metrics

_TABLE_1_MEASURES = {"avg": "msa", "abs": "mean_abs", "max": "max_abs", "cor": "correlation"}
_EXPERIMENT_2_RELEVANT_INPUTS = (1, 3, 6, 8, 9)
# Training without x2 failed in the paper, which is drawn as 0.
_PUBLISHED_IRIS_ERROR_PERCENTAGES = [10, 0, 18, 30]
_PUBLISHED_UNIT_COUNTS = {"sine": 11, "patterns": 29}


def _create_panels(panel_count: int) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(3.4 * panel_count, 3), layout="constrained")
    panels = figure.subplots(1, panel_count)
    for ax in panels:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, panels


def _compute_median(runs: list[Metrics], metric_name: str) -> np.ndarray:
    return np.median([run[metric_name] for run in runs], axis=0)


def plot_experiment_1(runs: list[Metrics]) -> Figure:
    """Plot the sensitivities and errors during training, with and without x3 and x4."""
    figure, (all_inputs_ax, error_ax, without_x3_ax) = _create_panels(3)
    for ax, name, input_numbers in (
        (all_inputs_ax, "all inputs", (1, 2, 3, 4)),
        (without_x3_ax, "without x3", (1, 2, 4)),
    ):
        profile = runs[0][name]
        for output_index, line_style in enumerate(("-", "--")):
            for number, curve in zip(input_numbers, profile.msa[:, output_index].T, strict=True):
                label = f"x{number}" if output_index == 0 else None
                ax.plot(profile.iterations, curve, line_style, c=f"C{number - 1}", label=label)
        ax.set(title=f"Sensitivity, {name}", xlabel="iteration", ylabel="MSA (o1 solid, o2 dashed)")
    handles, labels = all_inputs_ax.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside left center", frameon=False)

    for name, color in (("all inputs", "k"), ("without x4", "C9"), ("without x3", "C4")):
        profile = runs[0][name]
        error_ax.loglog(profile.iterations, profile.errors, c=color, label=name)
    error_ax.set(title="Learning", xlabel="iteration", ylabel="error (22)")
    error_ax.legend(frameon=False)
    return figure


def plot_experiment_2(runs: list[Metrics]) -> Figure:
    """Plot the published and measured significances by rank, and their course in training."""
    figure, (published_ax, measured_ax, training_ax) = _create_panels(3)
    published = {
        name: problems.reconstruct_table_1(column) for column, name in _TABLE_1_MEASURES.items()
    }
    importances = [run["importances"] for run in runs]
    measured = {name: _compute_median(importances, name) for name in [*published, "saliency"]}
    for ax, title, measures in (
        (published_ax, "Table 1", published),
        (measured_ax, "Ours, median", measured),
    ):
        for name, values in measures.items():
            ax.semilogy(range(1, 21), np.sort(values)[::-1] / values.max(), ".-", label=name)
        ax.set(title=title, xlabel="rank", ylabel="significance over the largest")
        ax.set(ylim=(0.02, 1.2), xticks=(1, 5, 10, 15, 20))
    measured_ax.legend(frameon=False, fontsize="small")

    profile = runs[0]["all inputs"]
    for number, curve in enumerate(profile.importance.T, 1):
        if number in _EXPERIMENT_2_RELEVANT_INPUTS:
            training_ax.plot(profile.iterations, curve, label=f"x{number}")
        else:
            training_ax.plot(profile.iterations, curve, c="0.7", lw=0.7, zorder=1)
    training_ax.set(title="Significance in training", xlabel="epoch")
    training_ax.legend(frameon=False, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def plot_iris(runs: list[Metrics]) -> Figure:
    """Plot the test error without each input, and each input's importance and correlation."""
    figure, (error_ax, importance_ax, correlation_ax) = _create_panels(3)
    input_names = ["x1", "x2", "x3", "x4"]
    error_percentages = [
        100 * _compute_median(runs, f"test error rate without {name}") for name in input_names
    ]
    positions = np.arange(len(input_names))
    error_ax.bar(
        positions - 0.2, _PUBLISHED_IRIS_ERROR_PERCENTAGES, 0.4, color="0.6", label="paper"
    )
    error_ax.bar(positions + 0.2, error_percentages, 0.4, label="ours, median")
    error_ax.text(0.8, 1, "did not train", rotation=90, ha="center", color="0.3")
    error_ax.set_xticks(positions, input_names)
    error_ax.set(title="Error without one input", ylabel="% misclassified")
    error_ax.legend(frameon=False, loc="upper left")

    for ax, metric_name in ((importance_ax, "importance"), (correlation_ax, "correlation")):
        values = np.transpose([run[metric_name] for run in runs])
        ax.plot(input_names, values, "o", c="C0", alpha=0.3)
        ax.set(title=f"Our {metric_name}, each seed", ylim=(0, None))
    return figure


def plot_units_by_weight_range(runs_by_problem: dict[str, list[Metrics]]) -> Figure:
    """Plot the remaining hidden units against the range of the initial weights, by problem."""
    figure, panels = _create_panels(len(runs_by_problem))
    weight_ranges = abid.WEIGHT_RANGES
    for ax, (problem_name, runs) in zip(panels, runs_by_problem.items(), strict=True):
        width = abid.PROBLEMS[problem_name].initial_width
        unit_counts = np.array([run["units by weight range"] for run in runs])
        max_unit_counts = unit_counts.max(axis=0)
        success_rates = np.mean([run["goal reached by weight range"] for run in runs], axis=0)

        ax.fill_between(weight_ranges, unit_counts.min(axis=0), max_unit_counts, color="0.9")
        ax.semilogx(weight_ranges, np.median(unit_counts, axis=0), "k.-", label="svd, one training")
        label_heights = max_unit_counts + 0.02 * width
        for x, y, success_rate in zip(weight_ranges, label_heights, success_rates, strict=True):
            ax.text(x, y, f"{success_rate:.0%}", ha="center", fontsize="x-small")
        if problem_name in _PUBLISHED_UNIT_COUNTS:
            ax.axhline(_PUBLISHED_UNIT_COUNTS[problem_name], c="C1", ls="--", label="paper")
        ax.axhline(_compute_median(runs, "auto: units"), c="C0", ls=":", label='method="auto"')
        ax.margins(x=0.09)
        ax.set(title=f"{problem_name.capitalize()}, from {width}", ylim=(0, 1.15 * width))
        ax.set(xlabel="initial range × sqrt(fan-in)", ylabel="hidden units left")
        ax.set_xticks(weight_ranges, [f"{weight_range:g}" for weight_range in weight_ranges])
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=3)
    return figure


def plot_glyphs() -> Figure:
    """Plot the 16 glyphs of the pattern problem."""
    glyphs, _ = problems.make_patterns()
    figure = Figure(figsize=(8, 0.6), layout="constrained")
    for ax, glyph in zip(figure.subplots(1, len(glyphs)), glyphs, strict=True):
        ax.imshow(glyph.reshape(7, 7), cmap="binary")
        ax.set_axis_off()
    return figure
