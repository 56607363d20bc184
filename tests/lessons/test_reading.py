"""The source file at the end of a lesson."""

import inspect

import pytest

from amptutor.amp import sweeps
from amptutor.lessons.reading import SourceFile


def test_it_shows_the_installed_text_folded():
    shown = SourceFile("amptutor/amp/sweeps.py")._repr_markdown_()
    assert shown.startswith("<details>") and inspect.getsource(sweeps) in shown


def test_a_fence_in_the_file_does_not_end_the_listing():
    file = SourceFile("amptutor/lessons/__init__.py")
    assert "```" in file.text and "\n``````python\n" in file._repr_markdown_()


def test_a_wrong_name_gets_an_example():
    with pytest.raises(FileNotFoundError, match="no file 'sweeps.py'.*amptutor/amp/sweeps.py"):
        SourceFile("sweeps.py")
