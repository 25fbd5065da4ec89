"""The functions of `mlprune.plot`."""

import io
import re
import warnings

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from twins import make_random_network

import mlprune
from mlprune import plot
from mlprune.analysis.profile import TrainingProfile
from mlprune.report._labels import prepare_labels

pytestmark = pytest.mark.filterwarnings("ignore:No installed font")

PRUNING_PLOT_NAMES = {"error_path", "networks", "predictions", "calibration", "error_over_time"}
RESPONSE_PLOT_NAMES = {"response_curves", "response_surface"}
ANALYSIS_PLOT_NAMES = sorted(set(plot.__all__) - PRUNING_PLOT_NAMES - RESPONSE_PLOT_NAMES)


@pytest.fixture
def ax():
    return Figure((6.4, 6), layout="constrained").subplots()


def make_linear_problem(coefficients, input_names=None):
    """Return a linear network, and rows in which every input has a standard deviation of 1."""
    weights = np.array(coefficients, float).reshape(len(coefficients), -1)
    input_count, output_count = weights.shape
    X = np.random.default_rng(0).normal(size=(50, input_count))
    biases = np.zeros(output_count)
    network = mlprune.Network([weights], [biases], ["identity"], input_names=input_names)
    return network, X / X.std(axis=0)


def generate_input_names(base_names, input_count):
    """Return `input_count` distinct names, by cycling through `base_names` with a suffix."""
    return [f"{base_names[index % len(base_names)]}{index}" for index in range(input_count)]


def make_significance(names, gains):
    """Return a `Significance` with one test for each column, which passes if its gain exceeds 1."""
    return mlprune.Significance(
        names=names,
        sets=tuple((index,) for index in range(len(names))),
        gain=gains,
        low=gains - 1,
        high=gains + 1,
        p_values=np.where(gains > 1, 0, 0.5),
        loss=1,
        task="regression",
        loss_name="squared_error",
        n_rows=9,
        fdr=0.1,
    )


def build_plot_arguments(plot_name, network, X):
    """Return the positional arguments of the function `plot_name` for `network` and rows `X`."""
    match plot_name:
        case "training_profile":
            profile = TrainingProfile(X, network.predict(X))
            profile(1, network)
            profile(2, network)
            return (profile,)
        case "ranking":
            return (mlprune.connection_weights(network),)
        case "significance":
            return (make_significance(network.input_names, gains=X[0]),)
        case "derivatives":
            return network, X
        case "singular_values":
            return (mlprune.hidden_rank(network, X),)
        case "alpha_curves" | "attributions" | "interactions":
            run_analysis = getattr(mlprune, plot_name)
            return (run_analysis(network, X),)
        case _:
            return (mlprune.sensitivity(network, X),)


def get_row_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def count_inputs_in_row(row_label):
    """Return N for the label `(N more)` of a pooled row, and 1 for any other label."""
    match = re.fullmatch(r"\((\d+) more\)", row_label)
    return int(match[1]) if match else 1


def assert_legible(ax):
    """Assert that `ax` renders without warnings, overlapping row labels or a collapsed layout."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ax.figure.savefig(io.BytesIO(), format="png", dpi=100)
    bounding_boxes = [label.get_window_extent() for label in ax.get_yticklabels()]
    assert all(box.count_overlaps(bounding_boxes) == 1 for box in bounding_boxes)
    assert ax.get_position().width > 0.3


@pytest.mark.parametrize("input_count", [1, 6, 500])
@pytest.mark.parametrize("plot_name", ANALYSIS_PLOT_NAMES)
def test_analysis_plots_are_legible(plot_name, input_count, column_names, ax, rng):
    network = mlprune.Network(
        [rng.normal(size=(input_count, 3)) / input_count, rng.normal(size=(3, 2))],
        [np.zeros(3), np.zeros(2)],
        ["tanh", "identity"],
        input_names=generate_input_names(column_names, input_count),
        output_names=column_names[3:5],
    )
    X = rng.normal(size=(20, input_count))
    plot_function = getattr(plot, plot_name)
    assert plot_function(*build_plot_arguments(plot_name, network, X), ax=ax) is ax
    assert_legible(ax)


@pytest.mark.parametrize(
    "plot_function", [plot.importances, plot.networks, plot.error_path, plot.predictions]
)
def test_pruning_plots_are_legible(plot_function, estimator, ax):
    assert plot_function(estimator, ax=ax) is ax
    assert_legible(ax)


@pytest.mark.parametrize("input_count", [3, 500])
def test_response_plots_show_strongest_curves(input_count, column_names, ax, rng):
    network = make_random_network((input_count, 3, 2)).replace(
        input_names=generate_input_names(column_names, input_count),
        output_names=column_names[3:5],
    )
    curves = mlprune.response_curves(network, rng.normal(size=(60, input_count)))
    assert_legible(plot.response_surface(curves, ax=ax))
    panels = plot.response_curves(curves, output=1, ax=Figure(layout="constrained").subplots())
    panels[0].figure.savefig(io.BytesIO(), format="png")
    assert len(panels) == min(input_count, 9)
    assert np.allclose(panels[0].lines[-1].get_ydata(), curves.ranked[0].effects[1])


@pytest.mark.parametrize("kept_count", [1, 27, 28, 200, 498, 499])
def test_gap_line_separates_kept_and_dropped_inputs(kept_count, ax):
    coefficients = np.linspace(2, 1, 500)
    coefficients[:kept_count] *= 100
    network, X = make_linear_problem(coefficients)
    plot.importances(mlprune.sensitivity(network, X), ax=ax)

    row_labels = get_row_labels(ax)
    last_kept_row = int(ax.lines[0].get_ydata()[0])
    assert row_labels[last_kept_row] == f"x{kept_count - 1}"
    assert row_labels[last_kept_row + 1] == f"x{kept_count}"
    expected_importance = coefficients[kept_count - 1] / (X @ coefficients).std()
    assert ax.patches[last_kept_row].get_width() == pytest.approx(expected_importance)
    assert len(row_labels) == 30
    assert sum(count_inputs_in_row(label) for label in row_labels) == 500


def test_derivatives_of_linear_network_are_its_standardized_coefficients(ax):
    network, X = make_linear_problem([1, -3, 2], input_names=["a", "_b", "c"])
    expected = np.array([-3, 2, 1]) / network.predict(X).std()
    plot.mean_spread(mlprune.sensitivity(network, X), ax=ax)
    points = np.vstack([line.get_xydata() for line in ax.lines[:3]])
    assert_allclose(points, np.column_stack([expected, np.zeros(3)]), atol=1e-9)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_b", "c", "a"]

    ax.clear()
    plot.derivatives(network, X, ax=ax)
    medians = [line.get_xdata()[0] for line in ax.lines if line.get_marker() == "o"]
    assert_allclose(medians, expected)
    assert get_row_labels(ax) == ["_b", "c", "a"]


def test_sensitivity_map_has_input_rows_and_output_columns(ax):
    coefficients = np.array([[0, 1], [-5, 0], [0, 2]])
    network, X = make_linear_problem(coefficients)
    plot.sensitivity_map(mlprune.sensitivity(network, X), measure="mean", scale=None, ax=ax)
    assert get_row_labels(ax) == ["x1", "x2", "x0"]
    assert_allclose(ax.images[0].get_array(), coefficients[[1, 2, 0]])


def test_error_path_marks_chosen_network(estimator, ax):
    plot.error_path(estimator, ax=ax)
    (chosen_marker,) = (line for line in ax.lines if line.get_label() == "chosen")
    chosen_error = estimator.path_[estimator.path_.chosen].error
    assert chosen_marker.get_xydata().tolist() == [[estimator.network_.n_parameters, chosen_error]]


def test_pruned_network_diagram_is_labeled_with_kept_columns(ax):
    X = np.random.default_rng(0).normal(size=(300, 4))
    X[:, 0] = np.nan
    estimator = mlprune.PrunedMLPRegressor((4,), max_iter=10, random_state=0).fit(X, X[:, 2])
    assert list(estimator.get_feature_names_out()) == ["x2"]
    assert get_row_labels(plot.networks(estimator, ax=ax))[-1] == "x2"


def test_shortened_labels_remain_distinct():
    names = [f"{'a' * 30}{middle}{'z' * 30}" for middle in ("1", "2", "21", "")]
    labels, _ = prepare_labels(names)
    assert len(set(labels)) == 4
    assert max(map(len, labels)) <= 24


def test_errors_identify_invalid_argument(ax):
    network, X = make_linear_problem([1, 2])
    sensitivity = mlprune.sensitivity(network, X)
    with pytest.raises(ValueError, match="output must be one of"):
        plot.mean_spread(sensitivity, output="price", ax=ax)
    with pytest.raises(ValueError, match="top must be"):
        plot.sensitivity_map(sensitivity, top=0, ax=ax)
    with pytest.raises(TypeError, match="fitted pruned estimator"):
        plot.error_path(mlprune.PrunedMLPRegressor(), ax=ax)
