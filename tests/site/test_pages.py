"""The built site: its links, its size, and what the theme does."""

import re
from html.parser import HTMLParser
from urllib.parse import unquote, urlsplit

import pytest
from playwright.sync_api import expect

from tests.tutorials.rebuild import ROOT, find_notebooks
from tests.tutorials.running import cells_of, tags

MOST_BYTES = 2_000_000
PAGES = [
    "index.html",
    "README.html",
    *(f"docs/{path.stem}.html" for path in sorted(ROOT.glob("docs/*.md"))),
    *(f"tutorials/{path.stem}.html" for path in find_notebooks()),
]
each_notebook = pytest.mark.parametrize("path", find_notebooks(), ids=lambda path: path.stem)


class Parsed(HTMLParser):
    """A page's ids, its links, and the files that it loads."""

    def __init__(self, path):
        super().__init__()
        self.ids, self.links, self.loads = {""}, [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        found = dict(attributes)
        self.ids.add(found.get("id"))
        address = found.get("href") or found.get("src") or "data:"
        is_link = tag == "a" or found.get("rel") in ("next", "prev", "search")
        if not address.startswith(("data:", "#svg-")):
            (self.links if is_link else self.loads).append(urlsplit(address))


def test_every_link_leads_somewhere_inside_the_site(built):
    pages = {path: Parsed(path) for path in built.rglob("*.html")}
    broken = []
    for path, page in pages.items():
        for url in [*page.loads, *(link for link in page.links if not link.scheme)]:
            target = (path.parent / unquote(url.path or path.name)).resolve()
            ids = pages[target].ids if target in pages else {""}
            is_there = not url.netloc and target.is_relative_to(built) and target.is_file()
            if not is_there or url.fragment not in ids:
                broken.append(f"{path.name}: {url.geturl()}")
    assert broken == []
    assert {built / name for name in PAGES} <= set(pages)


@each_notebook
def test_a_lesson_is_small_offers_its_notebook_and_folds_its_solutions(built, path):
    file = built / "tutorials" / f"{path.stem}.html"
    text, loads = file.read_text(encoding="utf-8"), Parsed(file).loads
    assert (
        sum((file.parent / url.path).stat().st_size for url in loads) + len(text.encode())
        < MOST_BYTES
    )
    assert f'href="{path.name}" download' in text
    assert file.with_name(path.name).read_bytes() == path.read_bytes()
    solutions = sum("solution" in tags(cell) for cell in cells_of(path))
    assert text.count("<details><summary>Solution") == solutions
    assert "to use the live" not in text, "A widget is only a picture."
    assert str(ROOT) not in text and not re.search(r"ipykernel_\d", text)


@pytest.mark.parametrize("name", PAGES)
def test_a_page_fits_a_phone_and_its_widgets_appear(page, site, name):
    page.set_viewport_size({"width": 400, "height": 800})
    page.goto(site + name)
    for frame in page.frames[1:]:
        frame.locator(".amp-saved-note").wait_for()
        assert frame.locator("main > div .amp").count() > 0
    overflow = "document.documentElement.scrollWidth - innerWidth"
    assert [frame.url for frame in page.frames if frame.evaluate(overflow) > 0] == []


def test_search_finds_lessons_and_manual_pages(page, site):
    page.goto(site)
    page.get_by_placeholder("Search").fill("subnormal")
    page.keyboard.press("Enter")
    results = page.locator("#search-results")
    results.locator('a[href*="02_number_formats"]').first.wait_for()
    results.get_by_role("link", name="Glossary").first.click()
    expect(page.locator("h1")).to_contain_text("Glossary")


@pytest.mark.parametrize("system", ["light", "dark"])
def test_widgets_follow_the_theme_that_the_reader_picks(page, site, system):
    papers = {"light": "rgb(255, 255, 255)", "dark": "rgb(21, 24, 28)"}
    page.emulate_media(color_scheme=system)
    page.goto(site)
    card = page.frame_locator("iframe").locator(".amp-card")
    card.wait_for()
    expect(card).to_have_css("background-color", papers.pop(system))
    page.locator(".theme-toggle-content button").click()
    (other,) = papers.values()
    expect(page.locator("body")).to_have_css("background-color", other)
    expect(card).to_have_css("background-color", other)
