"""Fixtures that run the command line in the test process."""

import io
import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from mlprune.cli import main

FAST_FIT_FLAGS = ["--hidden-layer-sizes", "6", "--solver", "lbfgs", "--max-iter", "60"]


@dataclass
class CommandResult:
    """The exit code and the captured output of one command."""

    exit_code: int
    stdout: str
    stderr: str

    def parse_json(self):
        """Assert that the command succeeded, and parse its output as strict JSON."""
        self.assert_success()
        return json.loads(self.stdout, parse_constant=pytest.fail)

    def parse_csv(self, **options):
        """Assert that the command succeeded, and parse its output as a data frame."""
        self.assert_success()
        return pd.read_csv(io.StringIO(self.stdout), **options)

    def assert_success(self):
        assert self.exit_code == 0, self.stderr

    def assert_error(self, message_fragment, exit_code=1):
        """Assert that the command wrote no result, and ended with the expected error message."""
        assert self.exit_code == exit_code, self.stderr
        assert self.stdout == ""
        last_line = self.stderr.splitlines()[-1]
        assert "error: " in last_line
        assert message_fragment in last_line


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Return a function that runs a command in an empty directory, with fast settings for `fit`."""
    monkeypatch.chdir(tmp_path)

    def run_command(command, *arguments):
        default_flags = FAST_FIT_FLAGS if command == "fit" else []
        try:
            exit_code = main([command, *default_flags, *map(str, arguments)])
        except SystemExit as error:
            exit_code = error.code
        captured = capfd.readouterr()
        return CommandResult(exit_code=exit_code, stdout=captured.out, stderr=captured.err)

    return run_command


@pytest.fixture
def report_stub(monkeypatch):
    """Replace `write_report`, which takes seconds, for tests that do not read the report."""

    def write_stub_report(subject, file, **options):
        file.write_text("<p>")

    monkeypatch.setattr("mlprune.report.write_report", write_stub_report)


@pytest.fixture(scope="session")
def table():
    """Return a frame in which y depends on a, b and color, but not on noise or flat."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(300, 3)).round(4), columns=["a", "b", "noise"])
    frame["flat"] = 7
    frame["color"] = rng.choice(["red", "blue"], 300)
    color_effect = np.where(frame.color == "red", 4, 0)
    frame["y"] = 3 * frame.a - 2 * frame.b + color_effect + 100
    frame["y"] += 0.05 * rng.normal(size=300)
    return frame


@pytest.fixture(scope="session")
def data_path(table, tmp_path_factory):
    """Return the path of a CSV file that contains `table`."""
    path = tmp_path_factory.mktemp("data") / "data.csv"
    table.to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def result_directory(data_path, tmp_path_factory):
    """Return the output directory of `mlprune fit` on `data_path`."""
    directory = tmp_path_factory.mktemp("fit") / "out"
    arguments = ["fit", str(data_path), "--target", "y", "--out", str(directory), *FAST_FIT_FLAGS]
    assert main(arguments) == 0
    return directory


@pytest.fixture(scope="session")
def model_path(result_directory):
    """Return the path of the model that `mlprune fit` saved."""
    return result_directory / "model.npz"
