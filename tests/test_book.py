"""The book builds without a warning, and works in a browser that can reach no other host."""

import subprocess
import sys
from pathlib import Path

import pytest

import surrogates

ROOT = Path(__file__).parents[1]
PHONE_VIEWPORT = {"width": 375, "height": 700}
LAPTOP_VIEWPORT = {"width": 1366, "height": 768}


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("book")
    options = ["--quiet", "--fail-on-warning", "--conf-dir", ROOT / "book"]
    command = [sys.executable, "-m", "sphinx", "-M", "html", ROOT, output_directory, *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return output_directory / "html"


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport=LAPTOP_VIEWPORT)
    page.set_default_timeout(120_000)
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    yield page
    page.close()
    assert [url for url in requested if url.startswith("http")] == []


def open_page(page, path):
    page.goto(path.as_uri())
    page.evaluate("window.MathJax?.startup?.promise")


def test_book_has_every_lesson_and_page_but_no_solution(book):
    sources = [*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("docs/*.md")]
    assert [p for p in sources if not (book / p.relative_to(ROOT).with_suffix(".html")).exists()] == []
    assert [*book.rglob("solutions"), *book.rglob("*.ipynb")] == []


def test_the_reference_has_every_public_name(book):
    reference = (book / "book" / "reference.html").read_text(encoding="utf-8")
    assert [name for name in surrogates.__all__ if f'id="surrogates.{name}"' not in reference] == []


def test_search_leads_from_the_first_page_to_a_lesson(book, page):
    page.goto((book / "index.html").as_uri())
    page.get_by_placeholder("Search").fill("implausibility")
    page.keyboard.press("Enter")
    page.locator("#search-results a[href*='09-policy-study']").first.click()
    assert "A policy study" in page.locator("article h1").inner_text()


def test_a_formula_is_typeset(book, page):
    open_page(page, book / "notebooks" / "09-policy-study.html")
    numerator, denominator = (
        page.locator(f"div.math mjx-{part}").first.bounding_box() for part in ("num", "den")
    )
    assert numerator["y"] + numerator["height"] <= denominator["y"]


def test_a_cell_that_checks_the_prose_is_collapsed(book, page):
    open_page(page, book / "notebooks" / "11-epidemic.html")
    cell = page.locator(".tag_hide-input").first
    assert not cell.locator("pre").is_visible()
    cell.locator("summary").click()
    assert cell.locator("pre").is_visible()


def test_every_page_fits_a_phone_with_all_its_formulas_typeset(book, page):
    page.set_viewport_size(PHONE_VIEWPORT)
    for path in sorted(book.glob("[!_]*/*.html")) + [book / "README.html", book / "CHANGELOG.html"]:
        open_page(page, path)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"], path.name
        assert page.locator(".math:not(:has(mjx-container)), mjx-merror").count() == 0, path.name
