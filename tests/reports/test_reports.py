import re
from html.parser import HTMLParser
from itertools import combinations
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from scipy import stats

from surrogates import IDW, Curves, calibrate, compare, design, sensitivity
from surrogates.models.baselines import Linear
from surrogates.reports.rendering import TEMPLATES, write_report

MARKUP = '<b onclick="x">café & {co}</b>'


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.texts = []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


def render_report_text(result, directory):
    result.report(directory / "page.html")
    return " ".join(" ".join(ParsedPage(directory / "page.html").texts).split())


def write_page(path, section, cautions, **values):
    """A page of one section, with `name` as its title and heading."""
    source = """{% extends "page.html" %}{% import "parts.html" as parts %}
        {% block title %}{{ name }}{% endblock %}
        {% block sections %}{% call parts.section(name) %}SECTION{% endcall %}{% endblock %}"""
    template = TEMPLATES.from_string(source.replace("SECTION", section))
    write_report(path, template, result=SimpleNamespace(cautions=cautions), **values)


def test_markup_is_escaped_and_the_page_is_self_contained(tmp_path):
    section = "{{ parts.text_and_tables(blocks) }}{% call parts.figure(plot) %}{{ name }}{% endcall %}"
    blocks = [MARKUP, pd.DataFrame({MARKUP: [MARKUP]})]
    write_page(
        tmp_path / "r.html",
        section,
        [MARKUP],
        name=MARKUP,
        blocks=blocks,
        plot=lambda ax: ax.set_xlabel(MARKUP),
    )
    page = ParsedPage(tmp_path / "r.html")
    assert page.texts.count(MARKUP) == 8  # title, two headings, caution, paragraph, column, cell and caption
    assert not {"b", "script", "link"} & {tag for tag, _ in page.tags}
    assert not any("onclick" in attrs for _, attrs in page.tags)
    (image,) = [attrs for tag, attrs in page.tags if tag == "img"]
    assert MARKUP in image["alt"]
    assert image["src"].startswith("data:image/png;base64,")


def test_cautions_come_first_and_names_do_not_change_the_glossary(tmp_path):
    glossaries = []
    for name in "height", "wave height", "vaccine coverage", "GP":
        sensitivity(lambda x: 0 * x, {name: (0, 1)}, 64).report(tmp_path / "r.html")
        page = (tmp_path / "r.html").read_text("utf-8")
        assert page.index("is constant") < page.index("Summary")
        glossaries.append(re.findall("<dfn>(.*?)</dfn>", page))
    assert "total index" in glossaries[0]
    assert glossaries == glossaries[:1] * 4


YEARS = {"year": (2019, 2021)}
RUNS = design(YEARS, 30)


def test_the_calibration_page_keeps_significant_digits_and_names_the_excluding_wave(tmp_path):
    model = Linear().fit(RUNS, RUNS["year"].rename("seen"))
    first = calibrate(model, 2020.3, observation_error=0.05, bounds=YEARS)
    # 2020.3 ± 1.645 × 0.05
    assert re.search(
        r"year 2019 to 2021 2020\.30 2020\.2[12] to 2020\.3[89] ", render_report_text(first, tmp_path)
    )
    with pytest.warns(UserWarning, match="Everything is ruled out"):
        second = calibrate(model, 2019.2, observation_error=0.05, within=first)
    text = render_report_text(second, tmp_path)
    assert "Wave 1 matched seen = 2020.3, and left 15%" in text
    assert "The bounds are not the cause: wave 1 is" in text


def test_the_sensitivity_page_gives_the_surrogates_error_and_its_effects_have_a_band(tmp_path):
    y = RUNS["year"] + np.random.default_rng(0).normal(0, 0.3, 30)
    residuals = [
        y[i] - np.polyval(np.polyfit(RUNS["year"].drop(i), y.drop(i), 1), RUNS["year"][i]) for i in y.index
    ]
    result = sensitivity(Linear().fit(RUNS, y.rename("y")), YEARS, 64)
    assert f"y Linear() 30 {np.sqrt(np.mean(np.square(residuals))):.2f} " in render_report_text(
        result, tmp_path
    )
    top = result.plot_effects()[0].collections[0].get_paths()[0].vertices[:, 1].max()
    assert top == (result.effects["year"] + result.effect_margins["year"])["y"].max() > 2021
    plt.close("all")


def test_a_posterior_far_in_the_priors_tail_is_within_the_axis_limits():
    model = Linear().fit(RUNS, RUNS["year"])
    result = calibrate(model, 2020.7, observation_error=0.01, bounds={"year": stats.norm(2020, 0.2)})
    assert result.plot()[0, 0].get_xlim()[1] > 2020.7
    plt.close("all")


def test_a_curve_gets_its_indices_by_step_and_all_three_reports(tmp_path):
    bounds = {"early": (0, 1), "late": (0, 1)}
    X = design(bounds, 30)
    Y = pd.DataFrame({f"c[{t}]": (1 - t / 4) * X["early"] + t / 4 * X["late"] for t in range(5)})
    model = Curves(Linear()).fit(X, Y)
    result = sensitivity(model, bounds, 1024)
    lines = result.plot_steps(ax=Figure().subplots()).lines
    late = max((line.get_ydata() for line in lines), key=lambda totals: totals[-1])
    assert late == pytest.approx([0, 0.1, 0.5, 0.9, 1], abs=0.03)
    assert "a held-out run at each step" in render_report_text(result, tmp_path)
    assert "The fit and the forecast" in render_report_text(calibrate(model, Y.iloc[0], 0.1), tmp_path)
    assert "ten simulated curves" in render_report_text(compare(X, Y, []), tmp_path)


NAMES = [f"probability_that_an_agent_adopts_after_meeting_a_neighbour_no_{i:03}" for i in range(13)]
LEVELS = [f"A Wide Name For The Kind Of Network That Joins The Agents, No. {i:02}" for i in range(12)]


@pytest.fixture(scope="module")
def long_label_results():
    """Results with a dozen names of 65 characters, a dozen such categories, and long ticks."""
    special_bounds = [(2019, 2021), (1e-5, 10, "log"), LEVELS, (1e6, 1e6 + 1), (10_000, 50_000, "log")]
    bounds = dict(zip(NAMES, special_bounds + [(10_000, 99_999)] * 7, strict=False))
    X = design(bounds, 80)
    y = 2e4 * (X[NAMES[0]] - 2017) + 2e3 * np.log(X[NAMES[1]]) + 4e3 * pd.factorize(X[NAMES[2]])[0]
    comparison = compare(X, y.rename(NAMES[12]), {NAMES[3]: IDW()}, log=True, folds=2)
    model = comparison.best
    return comparison, sensitivity(model, bounds, 64), calibrate(model, 110_000.5, 3000, bounds=bounds)


def find_overlaps(figure):
    """The texts that overlap each other or the figure's edge."""
    drawn = set()
    draw = Text.draw
    figure.draw_without_rendering()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Text, "draw", lambda text, renderer: (drawn.add(text), draw(text, renderer)))
        figure.set_layout_engine("none")
        figure.draw_without_rendering()
    visible = [text for text in drawn if text.get_text() and text.get_visible()]
    boxes = [(text.get_text(), text.get_window_extent().padded(-0.5)) for text in visible]
    assert boxes
    clipped = [text for text, box in boxes if figure.bbox.count_contains(box.corners()) < 4]
    return clipped + [(a, b) for (a, box_a), (b, box_b) in combinations(boxes, 2) if box_a.overlaps(box_b)]


def test_find_overlaps_detects_overlapping_ticks():
    ax = Figure(figsize=(3, 2), layout="constrained").subplots()
    ax.set_xticks(range(10_000, 20_000, 1000))
    assert find_overlaps(ax.figure)


def test_no_labels_overlap_in_the_plot_methods(long_label_results):
    comparison, indices, calibration = long_label_results
    axes = [comparison.plot(kind) for kind in ("ranking", "calibration", "predicted", "surface")]
    axes += [comparison.plot("slice", NAMES[2]), comparison.plot("slice", NAMES[1])]
    axes += [indices.plot(), indices.plot_effects()[0], calibration.plot(NAMES[1:5])[0, 0]]
    assert [overlap for ax in axes for overlap in find_overlaps(ax.figure)] == []
    plt.close("all")


@pytest.fixture(scope="module")
def reports(long_label_results, tmp_path_factory):
    """The three pages and, for each figure, its overlaps and its smallest font size over its width."""
    output_directory = tmp_path_factory.mktemp("pages")
    overlaps = []
    relative_font_sizes = []
    savefig = Figure.savefig

    def save_and_measure(figure, *args, **options):
        savefig(figure, *args, **options)
        texts = [text for text in figure.findobj(Text) if text.get_text()]
        overlaps.append(find_overlaps(figure))
        relative_font_sizes.append(min(text.get_fontsize() for text in texts) / 72 / figure.get_figwidth())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "savefig", save_and_measure)
        for index, result in enumerate(long_label_results):
            result.report(output_directory / f"{index}.html")
    pages = [path.read_text("utf-8") for path in output_directory.iterdir()]
    return SimpleNamespace(pages=pages, overlaps=overlaps, relative_font_sizes=relative_font_sizes)


def test_no_labels_overlap_in_the_reports(reports):
    assert len(reports.overlaps) > 24
    assert [overlaps for overlaps in reports.overlaps if overlaps] == []


# A4 less its margins is 180 mm by 267 mm, or 680 by 1,009 CSS pixels.
@pytest.mark.parametrize(
    ("media", "width"), [("screen", 360), ("screen", 900), ("screen", 1280), ("print", 680)]
)
def test_in_a_browser_nothing_overflows_and_figure_text_is_legible(reports, browser, media, width):
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.emulate_media(media=media)
    for html in reports.pages:
        page.set_content(html)
        overflows = page.evaluate("""[...document.querySelectorAll("h1, h2, p, td, th, img, figcaption")]
            .filter(e => e.getBoundingClientRect().right > innerWidth || e.scrollWidth > e.clientWidth + 1)
            .map(e => e.textContent)""")
        assert overflows == []
        widths, heights = np.transpose(page.evaluate("[...document.images].map(e => [e.width, e.height])"))
        assert widths.min() * min(reports.relative_font_sizes) > 11  # the height of the text, in pixels
        assert media == "screen" or heights.max() < 1009
