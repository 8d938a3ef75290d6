"""Renders a result as one self-contained HTML page. The wording and layout are in templates/."""

import io
import tomllib
from base64 import b64encode
from collections.abc import Callable
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from platform import python_version
from typing import Any

import matplotlib.style
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from surrogates import __version__
from surrogates.io.atomic import atomic_write
from surrogates.plots.style import STYLE

GLOSSARY = tomllib.loads(files("surrogates.reports").joinpath("templates/terms.toml").read_text("utf-8"))
PACKAGES = ("numpy", "scipy", "pandas", "scikit-learn", "torch", "gpytorch")
PANEL_STYLE = {"figure.figsize": (3.5, 2.8), "font.size": 9}  # as wide as a phone, or half of A4
MAX_PANELS = 12  # of one kind


def _render_figure(plot: Callable, *args: Any, **options: Any) -> tuple[str, str]:
    """The plot's alt text, and its PNG in base 64."""
    png = io.BytesIO()
    with matplotlib.style.context(["default", STYLE, PANEL_STYLE]):
        figure = Figure()
        ax = figure.subplots()
        plot(*args, **options, ax=ax)
        figure.savefig(png, format="png", dpi=200)
    alt_text = " ".join(f"{ax.get_ylabel() or 'Plot'} against {ax.get_xlabel()}".split())
    return alt_text, b64encode(png.getvalue()).decode()


TEMPLATES = Environment(
    loader=PackageLoader("surrogates.reports"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
TEMPLATES.globals.update(render_figure=_render_figure, MAX_PANELS=MAX_PANELS, MODELS=GLOSSARY["models"])


def write_report(path: str | Path, template: Any, **values: Any) -> None:
    """Render a template that extends page.html, which adds `result.cautions` and the glossary."""
    dependencies = [f"{name} {version(name)}" for name in PACKAGES]
    versions = [f"simulation-surrogates {__version__}", *dependencies, f"Python {python_version()}"]
    glossary = GLOSSARY["shared"] | GLOSSARY.get(template, {})
    page = TEMPLATES.get_template(template).render(values, versions=versions, glossary=glossary)
    with atomic_write(path) as file:
        file.write(page.encode())
