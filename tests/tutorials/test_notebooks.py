"""What every tutorial must do: run, keep to one shape, and be stored fit for a reader."""

import re

import nbformat
import pytest

from amptutor.lessons.reading import SourceFile
from tests.tutorials.rebuild import METADATA, ROOT, execute, find_notebooks
from tests.tutorials.running import cells_of, exercises_of, tags

NOTEBOOKS = find_notebooks()
LESSONS = [path for path in NOTEBOOKS if path.stem not in ("00_index", "cheat_sheet")]
MOST_BYTES = 400_000
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
each_lesson = pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
# We say fix, float32 reference, tracer, learning rate and matmul. Released names are spared.
NOT_OUR_WORDS = re.compile(
    r"\b(?:mend(?:s|ed)?|cure[sd]?|twins?|stand-ins?|(?<!\.)(?<!dot[ -])products?(?!\()"
    r"|(?:the|a|base|full|which|same) rates?)\b",
    flags=re.IGNORECASE,
)


def speed(path):
    """Only the how-to runs in the default suite."""
    return [] if path.name.startswith("01_") else [pytest.mark.slow]


def assert_fit_for_a_reader(notebook):
    nbformat.validate(notebook)
    assert notebook.metadata == METADATA
    text = nbformat.writes(notebook)
    assert len(text.encode()) < MOST_BYTES
    assert str(ROOT) not in text
    assert not re.search(r"ipykernel_\d|site-packages|[\s\"'](/home|/Users|/tmp)/", text)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    counts = [cell.execution_count for cell in code]
    assert counts == list(range(1, len(code) + 1)), "Run `make notebooks`."
    for cell in code:
        for output in cell.outputs:
            assert output.output_type != "error"
            assert output.get("name") != "stderr" or "warns" in tags(cell), output.text
        shown = [output.get("data", {}) for output in cell.outputs]
        has_widget = any("to use the live" in data.get("text/plain", "") for data in shown)
        if has_widget or re.search(r"plt\.show\(|\.(plot|draw)\(.*\)$", cell.source):
            assert any("image/png" in d for d in shown), f"A cell has no picture:\n{cell.source}"


@pytest.mark.parametrize("path", [pytest.param(p, id=p.stem, marks=speed(p)) for p in LESSONS])
def test_runs_from_top_to_bottom_in_a_kernel(path):
    assert_fit_for_a_reader(execute(path))


@each_notebook
def test_is_stored_fit_for_a_reader(path):
    assert_fit_for_a_reader(nbformat.read(path, as_version=4))


@each_notebook
def test_links_lead_somewhere(path):
    prose = "\n".join(cell.source for cell in cells_of(path) if cell.cell_type == "markdown")
    for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", prose):
        # A learner's copy of the folder has nothing around it.
        assert (path.parent / target).is_file() and ".." not in target, target


def test_the_index_lists_every_lesson():
    (index,) = find_notebooks("00")
    text = "\n".join(cell.source for cell in cells_of(index))
    assert [path.name for path in NOTEBOOKS[1:] if f"]({path.name})" not in text] == []


@each_lesson
def test_opens_with_what_it_teaches_and_ends_with_exercises(path):
    cells = cells_of(path)
    assert cells[0].source.startswith(f"# {int(path.name[:2])}. ")
    assert "You will learn" in cells[0].source
    assert any("**Predict.**" in cell.source for cell in cells)
    assert any(cell.source.startswith("## Exercises") for cell in cells)
    assert exercises_of(path)


@each_lesson
def test_ends_with_a_recap_its_source_file_and_a_link(path):
    recap, source, link = cells_of(path)[-3:]
    assert recap.source.startswith("## Recap") and "**The source.**" in recap.source
    (name,) = re.findall(r'SourceFile\("(.*)"\)', source.source)
    # What the reader is told to look for must be there.
    for code in re.findall(r"`([^`]+)`", recap.source.partition("**The source.**")[2]):
        for word in re.findall(r"\w+", code):
            assert word in SourceFile(name).text, f"{name} has no {word}"
    assert ".ipynb)" in link.source


@each_notebook
def test_the_source_files_that_it_names_exist(path):
    text = "\n".join(cell.source for cell in cells_of(path))
    assert [n for n in re.findall(r"amptutor/[\w/]+\.py", text) if not (ROOT / n).is_file()] == []


def test_the_course_uses_the_words_that_readers_search_for():
    texts = {path.name: "\n".join(c.source for c in cells_of(path)) for path in NOTEBOOKS}
    texts |= {path.name: path.read_text() for path in (ROOT / "amptutor/lessons").glob("*.py")}
    found = {name: NOT_OUR_WORDS.findall(text) for name, text in texts.items()}
    assert {name: words for name, words in found.items() if words} == {}
