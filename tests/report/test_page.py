"""The HTML page that `write_report` writes."""

import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pandas as pd
import pytest

import mlprune
from mlprune import plot
from mlprune.report import write_report

FIRST_SECTION_TITLES = ("Comparison with baseline models", "Sensitivity to each input")


class ParsedPage(HTMLParser):
    """The tags, attributes and text nodes of an HTML document, in order."""

    def __init__(self, source):
        super().__init__()
        self.tags = []
        self.attributes = []
        self.texts = []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.extend(attrs)

    def handle_data(self, data):
        if data.strip() and self.tags[-1] != "style":
            self.texts.append(data)

    @property
    def summary(self):
        """The text between the main heading and the first section."""
        summary_lines = []
        # The first two text nodes are those of <title> and <h1>.
        for text in self.texts[2:]:
            if text in FIRST_SECTION_TITLES:
                break
            summary_lines.append(text)
        return "\n".join(summary_lines)


def render_report(subject, directory, **options):
    """Write the report of `subject` in `directory`, and return the parsed page."""
    path = directory / "report.html"
    write_report(subject, path, **options)
    return ParsedPage(path.read_text("utf-8"))


def run_analyses(model, X):
    """Return several analyses of `model`, as keyword arguments for `write_report`."""
    return {
        "sensitivity": mlprune.sensitivity(model, X),
        "ranks": mlprune.hidden_rank(model, X),
        "interactions": mlprune.interactions(model, X),
        "attributions": mlprune.attributions(model, X),
        "weights": mlprune.connection_weights(model),
    }


def assert_names_are_escaped(page, column_names):
    """Assert that `column_names` appear only as text, and that the page loads no resources."""
    assert not {"script", "img", "link", "iframe"} & set(page.tags)
    assert not [name for name, _ in page.attributes if name.startswith("on")]
    urls = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    assert all(url.startswith(("#", "data:image/png")) for url in urls)
    assert set(column_names) <= set(page.texts)
    assert page.texts[0] == f"</title>{column_names[0]}"
    assert page.tags.count("svg") == 12


@pytest.fixture(scope="module")
def full_report_path(estimator, dataset, column_names, tmp_path_factory):
    """Return the path of a report with additional analyses, and HTML in its title and notes."""
    X, _ = dataset
    path = tmp_path_factory.mktemp("report") / "report.html"
    analyses = run_analyses(estimator.result_.unpruned, X)
    title = f"</title>{column_names[0]}"
    write_report(estimator, path, title=title, notes=[column_names[1]], **analyses)
    return path


def test_report_escapes_names_and_has_no_external_urls(full_report_path, column_names):
    source = full_report_path.read_text("utf-8")
    assert_names_are_escaped(ParsedPage(source), column_names)
    assert "://" not in source
    svg_elements = re.findall("<svg.*?</svg>", source, re.DOTALL)
    svg_texts = ParsedPage("".join(svg_elements)).texts
    assert set(column_names[1:5]) <= set(svg_texts)


@pytest.mark.skipif(not shutil.which("chromium"), reason="requires chromium")
def test_browser_parses_names_as_text(full_report_path, column_names, tmp_path):
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path}", "--dump-dom"]
    process = subprocess.run(
        [*command, full_report_path.as_uri()], capture_output=True, check=True, timeout=120
    )
    assert_names_are_escaped(ParsedPage(process.stdout.decode()), column_names)


@pytest.mark.filterwarnings("error")
def test_summary_has_kept_columns_notes_and_metrics(estimator, column_names, tmp_path):
    summary = render_report(estimator, tmp_path, notes="A custom note.").summary
    assert summary.startswith(f"Keep 2 of 6 columns\n{column_names[3]}\n{column_names[0]}\n")
    assert "A custom note." in summary
    assert f"{estimator.evaluation_.scores['pruned'].error:#.3g}" in summary
    assert f"Parameters\n{estimator.network_.n_parameters}\n" in summary
    assert estimator.evaluation_.format_heading() in summary


def test_report_is_independent_of_rc_params(estimator, tmp_path):
    default_page = render_report(estimator.result_, tmp_path)
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "black"}):
        assert render_report(estimator, tmp_path).attributes == default_page.attributes
        assert matplotlib.rcParams["text.usetex"]


def test_summary_notes_step_that_differs_from_chosen_step(estimator, tmp_path):
    assert "uses step 0" in render_report(estimator.at_step(0), tmp_path).summary


def test_summary_reports_target_without_signal(dataset, tmp_path):
    X, _ = dataset
    y = np.random.default_rng(1).normal(size=400)
    with pytest.warns(mlprune.NoSignalWarning):
        estimator = mlprune.PrunedMLPRegressor((4,), max_iter=10, random_state=0).fit(X, y)
    analyses = run_analyses(estimator, X)
    summary = render_report(estimator, tmp_path, **analyses).summary
    assert summary.startswith("Keep no column")
    assert "noise" in summary
    assert "none of its inputs" in render_report(analyses["sensitivity"], tmp_path).summary


def test_report_supports_linear_network_pruned_without_target(tmp_path):
    network = mlprune.Network([[[1.0], [0.0], [2.0]]], [[0.0]], ["identity"])
    X = np.random.default_rng(0).normal(size=(200, 3))
    analyses = run_analyses(network, X)
    pruning_summary = render_report(mlprune.prune(network, X), tmp_path, **analyses).summary
    assert pruning_summary.startswith("Keep 2 of 3 columns\nx2\nx0\n")
    assert "Hidden units\nnone" in pruning_summary
    assert "%" not in pruning_summary
    sensitivity_summary = render_report(analyses["sensitivity"], tmp_path).summary
    assert sensitivity_summary.startswith("The largest gap keeps 2 of 3")


def test_classifier_report_has_error_rate_and_category_levels(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"size": rng.normal(size=300), "color": rng.choice(list("rgb"), 300)})
    y = X["color"].where(rng.random(300) < 0.9, "r")
    estimator = mlprune.PrunedMLPClassifier((6,), max_iter=10, random_state=0).fit(X, y)
    page = render_report(estimator, tmp_path, **run_analyses(estimator, X))
    assert f"Error rate\n{estimator.evaluation_.scores['pruned'].error_rate:.1%}" in page.summary
    assert "color=g" in page.texts


def test_report_without_matplotlib_has_only_tables(estimator, column_names, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    page = render_report(estimator, tmp_path)
    assert "svg" not in page.tags
    assert set(column_names) <= set(page.texts)
    assert "pip install matplotlib" in page.summary
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plot.importances(estimator)


def test_invalid_subject_preserves_existing_report(tmp_path):
    path = tmp_path / "report.html"
    path.write_text("old")
    with pytest.raises(TypeError, match="sensitivity"):
        write_report(mlprune.MLPRegressor(), path)
    assert path.read_text() == "old"
