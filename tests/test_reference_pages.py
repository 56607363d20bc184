import pytest

from tests.reference_pages import DOCS, PAGES


@pytest.mark.parametrize("file", PAGES)
def test_the_page_is_current(file):
    current = (DOCS / file).read_text(encoding="utf-8") == PAGES[file]()
    assert current, "Run `python -m tests.reference_pages`."
