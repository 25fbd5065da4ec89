"""Sphinx settings. The build needs no network: sphinx-build -W docs OUT."""

import re

project = "mlprune"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = "mlprune"
myst_heading_anchors = 3
default_role = "literal"

autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
napoleon_google_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]
strip_signature_backslash = True  # keeps the underscore of a fitted attribute


def _skip_sklearn(app, what, name, member, skip, options):
    """scikit-learn's own methods link to pages of its manual."""
    return str(getattr(member, "__module__", "")).startswith("sklearn") or None


def _keep_prose(app, what, name, member, options, lines):
    """Napoleon reads one side of a colon as a type, even where it is a sentence."""
    if what == "property":
        lines[:0] = ["..", ""]
    elif "Attributes" in lines:
        start = lines.index("Attributes")
        sentence = re.compile(r"^(\w[\w, ]*) : (.*\.|.{50,})$")
        lines[start:] = "\n".join(sentence.sub(r"\1\n    \2", s) for s in lines[start:]).split("\n")


def setup(app):
    app.connect("autodoc-process-docstring", _keep_prose, priority=400)
    app.connect("autodoc-skip-member", _skip_sklearn)
