"""Plots and reports of a model whose inputs are repeated and have piecewise-linear functions."""

from dataclasses import replace

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

import mlprune
from mlprune import plot
from mlprune.report import write_report
from mlprune.report._axes import ACCENT_COLOR, PRIMARY_COLOR


@pytest.fixture(scope="module")
def result(estimator):
    """The pruning result, with a linear model that decreases in one column and rises in another."""
    source = estimator.result_
    knots = np.array([[np.nan, np.nan], [-9, 9], [-9, 9]])
    layers = mlprune.Network(
        [[[1.0], [3.0], [2.0]]],
        [[0.0]],
        ["identity"],
        knot_positions=knots,
        knot_values=knots * [[1], [-1], [1]],
    )
    input_indices = np.searchsorted(source.model.encoding.input_columns, [0, 0, 3])
    model = source.model.with_layers(layers, input_indices)
    steps = list(source.path)
    step = steps[source.path.chosen]
    steps[source.path.chosen] = replace(
        step, network=model.network, inputs=step.inputs[input_indices], n_values=0
    )
    path = replace(source.path, steps=tuple(steps))
    return replace(source, model=model, path=path, kept_inputs=model.encoding.input_columns)


@pytest.mark.filterwarnings("ignore:No installed font")
def test_network_diagram_shows_total_weight_of_repeated_input(result):
    ax = plot.networks(result, ax=Figure().subplots())
    edge_colors = [tuple(color[:3]) for color in ax.collections[-1].get_colors()]
    # The rising column is more important in the fit, so it is drawn first.
    assert result.columns[3].importance > result.columns[0].importance
    assert edge_colors == [to_rgb(PRIMARY_COLOR), to_rgb(ACCENT_COLOR)]
    assert "After: 12 parameters" in [text.get_text() for text in ax.texts]


def test_report_shows_knots_in_parameter_count(result, dataset, tmp_path):
    X, _ = dataset
    path = tmp_path / "report.html"
    write_report(result, path, sensitivity=mlprune.sensitivity(result, X))
    assert "After: 12 parameters" in path.read_text()
