"""The manual's examples run, and its API reference is complete."""

import doctest
import re
from pathlib import Path

import numpy as np
import pytest

import mlprune

ROOT = Path(__file__).parent.parent
PYTHON_BLOCK_PATTERN = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES_WITH_EXAMPLES = [
    page
    for page in sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/**/*.md")])
    if PYTHON_BLOCK_PATTERN.search(page.read_text("utf-8"))
]
NAMES_WITH_DOCTESTS = [name for name in mlprune.__all__ if ">>>" in getattr(mlprune, name).__doc__]


@pytest.mark.parametrize(
    "page", PAGES_WITH_EXAMPLES, ids=lambda page: page.relative_to(ROOT).as_posix()
)
def test_page_examples_run_in_order(page, tmp_path, monkeypatch):
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    monkeypatch.chdir(tmp_path)
    page_text = page.read_text("utf-8")
    namespace = {"__name__": "__main__"}
    try:
        for block in PYTHON_BLOCK_PATTERN.finditer(page_text):
            # The padding makes the line numbers in a traceback match those of the page.
            padding = "\n" * page_text.count("\n", 0, block.start(1))
            exec(compile(padding + block[1], str(page), "exec"), namespace)
    finally:
        pyplot.close("all")


@pytest.mark.parametrize("public_name", NAMES_WITH_DOCTESTS)
def test_docstring_examples_pass_doctest(public_name):
    docstring = getattr(mlprune, public_name).__doc__
    namespace = {"mlprune": mlprune, "np": np}
    example = doctest.DocTestParser().get_doctest(docstring, namespace, public_name, "", 0)
    assert doctest.DocTestRunner().run(example).failed == 0


def test_every_public_name_is_exported_and_has_a_docstring():
    for public_name in mlprune.__all__:
        assert getattr(mlprune, public_name).__doc__, public_name
    # Type checkers treat only `import name as name` as a re-export.
    package_source = Path(mlprune.__file__).read_text("utf-8")
    assert sorted(re.findall(r"import \w+ as (\w+)", package_source)) == mlprune.__all__


def test_api_reference_lists_every_public_name():
    reference_text = (ROOT / "docs/api.md").read_text("utf-8")
    documented_names = re.findall(r"\.\. auto\w+:: (\S+)", reference_text)
    assert set(mlprune.__all__) - set(documented_names) == set()
