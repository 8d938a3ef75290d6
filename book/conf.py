"""Sphinx's settings for `make book`. The source directory is the repository, so relative links resolve."""

import json
import re
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
WIDGET = "application/vnd.jupyter.widget-view+json"
sys.path.insert(0, str(ROOT))

project = html_title = "surrogates"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx-mathjax-offline"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "book/*.rst", "data/*.md", "docs/*.md", "notebooks/*"]
exclude_patterns = [".*", "build", "notebooks/solutions", "**/.*"]

nb_execution_mode = "off"
nb_merge_streams = True
nb_code_prompt_show, nb_code_prompt_hide = "Show the code", "Hide the code"
myst_enable_extensions = ["amsmath", "dollarmath"]
myst_dmath_double_inline = True
myst_heading_anchors = 4

default_role = "code"  # docstrings put names between single backticks
autodoc_default_options = {"members": True, "undoc-members": True}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
add_module_names = False
toc_object_entries_show_parents = "hide"
napoleon_use_param = False

html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["book.css"]
html_extra_path = ["index.html"]
html_copy_source = html_show_copyright = False


def add_contents(app, docname, source):
    if docname == root_doc:
        source[0] += "\n" + (HERE / "contents.md").read_text(encoding="utf-8")


def adapt_links(app, docname, source):
    """Jupyter's anchors become MyST's, and a link to a solution or a directory becomes its text."""

    def adapt(link):
        text, path, anchor = link.groups()
        target = (ROOT / docname).parent / path
        if path and target.exists() and (target.is_dir() or target.parent.name == "solutions"):
            return text
        return f"[{text}]({path}#{re.sub(r'[^-0-9a-z_]', '', anchor.lower())})" if anchor else link[0]

    source[0] = re.sub(r"\[([^][]*)\]\(([-\w./]*)(?:#([^)\s]+))?\)", adapt, source[0])


def escape_markup(app, what, name, obj, options, lines):
    """In our docstrings, bars, stars and final underscores outside backticks are not markup."""
    marks = re.compile(r"(`[^`]*`)|(?<!\\)([|*]|_\b)")
    lines[:] = [marks.sub(lambda m: m[1] or "\\" + m[0], line) for line in lines]


def drop_widgets(app, docname, source):
    """A slider needs a kernel. Without this, its page would fetch scripts to draw one that does nothing."""
    if app.env.doc2path(docname).suffix == ".ipynb":
        notebook = json.loads(source[0])
        notebook["metadata"].pop("widgets", None)
        for cell in notebook["cells"]:
            if "outputs" in cell:
                cell["outputs"] = [each for each in cell["outputs"] if WIDGET not in each.get("data", {})]
        source[0] = json.dumps(notebook)


def setup(app):
    for change in (add_contents, adapt_links, drop_widgets):
        app.connect("source-read", change)
    app.connect("autodoc-process-docstring", escape_markup, priority=100)
