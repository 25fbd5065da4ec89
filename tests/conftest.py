"""Fixtures shared by all the tests, and the deferral of those that need a missing ONNX Runtime."""

import re
from pathlib import Path

import numpy as np
import pytest

MISSING_LIBRARY_REGEX = re.compile("No module named 'onnxruntime'|package onnxruntime is required")
SKIP_REASON = "ONNX Runtime is not installed"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def pytest_addoption(parser):
    parser.addoption(
        "--defer-to",
        type=Path,
        help="skip the tests that fail for lack of ONNX Runtime, and list them in this file",
    )


def defer_failure(report, config):
    failure_text = report.longreprtext + report.capstderr if report.failed else ""
    if config.getoption("defer_to") and MISSING_LIBRARY_REGEX.search(failure_text):
        report.outcome = "skipped"
        report.longrepr = (report.fspath, 0, SKIP_REASON)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return defer_failure((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return defer_failure((yield), collector.config)


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("defer_to"):
        reports = terminalreporter.getreports("skipped")
        node_ids = {report.nodeid for report in reports if SKIP_REASON in report.longreprtext}
        path.write_text("".join(f"{node_id}\n" for node_id in sorted(node_ids)))
