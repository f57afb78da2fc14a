"""Sphinx's settings. The pages are staged by tools.site.pages."""

import re

from sphinx.application import Sphinx
from sphinx.search.en import SearchEnglish

from pacgibbs import __version__

project, release, html_title = "pacgibbs", __version__, "pacgibbs"
extensions = ["myst_nb", "sphinx-mathjax-offline"]
extensions += ["sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
nb_execution_mode = "off"  # the committed outputs are those that nbval checks
nb_render_markdown_format = "myst"  # CommonMark has no tables
myst_enable_extensions = ["dollarmath"]
myst_dmath_double_inline = True
myst_heading_anchors = 3
default_role = "code"
autodoc_typehints, autodoc_member_order, napoleon_use_ivar = "none", "bysource", True
autodoc_inherit_docstrings = False
html_theme = "furo"
html_static_path, html_css_files, html_js_files = ["static"], ["site.css"], ["site.js"]
html_show_copyright = html_show_sourcelink = html_copy_source = False


class WithHyphens(SearchEnglish):
    """Otherwise a search for "hold-out" finds every "holds"."""

    js_splitter_code = (
        r"var splitQuery = (query) => query.match(/[\p{L}\d_]+(-[\p{L}\d_]+)*/gu) ?? [];"
    )

    def split(self, text: str) -> list[str]:
        return [*super().split(text), *re.findall(r"\w+(?:-\w+)+", text)]


def setup(app: Sphinx) -> None:
    app.add_search_language(WithHyphens)
