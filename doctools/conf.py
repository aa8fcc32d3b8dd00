"""Sphinx's settings for the manual. The site loads nothing from any other host."""

from importlib import metadata
from typing import Any

from sphinx.application import Sphinx

project = html_title = "auxfed"
release = metadata.version("auxfed")
root_doc = "docs/index"
extensions = ["myst_parser"]
myst_heading_anchors = 4
highlight_language = "none"
smartquotes = False  # or --out, in a command's help, would get a dash

html_theme = "furo"
html_theme_options = {"light_css_variables": {"code-font-size": "73%"}}  # for 100 columns
html_copy_source = html_show_copyright = html_use_index = False


def _without_navigation(app: Sphinx, page: str, _: str, context: dict[str, Any], __: Any) -> None:
    """Leaves the sidebar empty beside a source file. Filling it would double the build's time."""
    if "orphan" in app.env.metadata.get(page, ()):
        context["toctree"] = lambda **_: ""


def setup(app: Sphinx) -> None:
    app.connect("html-page-context", _without_navigation, priority=400)  # before the theme's
