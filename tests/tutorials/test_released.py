"""Users keep their copies of released notebooks, and those call today's `amptutor.lessons`."""

import json
from importlib import import_module

import pytest

from tests.tutorials.rebuild import ROOT, TUTORIALS
from tests.tutorials.running import Exercise, ready_for_exercises

RELEASED = json.loads((ROOT / "tests/reference/released_exercises.json").read_text())["lessons"]


@pytest.mark.parametrize("name", RELEASED)
def test_the_names_that_it_uses_are_still_there(name):
    variables = {}
    exec("\n".join(RELEASED[name]["imports"]), variables)
    assert set(RELEASED[name]["uses"]) <= set(dir(variables["exercises"]))


@pytest.mark.slow
@pytest.mark.xdist_group("tutorials-seed-0")
@pytest.mark.parametrize("name", RELEASED)
def test_its_solutions_still_pass(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lesson = ready_for_exercises(TUTORIALS / f"{name}.ipynb")
    # Code for what the released notebook had, and today's lacks.
    context = getattr(import_module(f"tests.tutorials.test_{name}"), "RELEASED_CONTEXT", "")
    for exercise in (Exercise(**fields) for fields in RELEASED[name]["exercises"]):
        feedback = lesson.answer(exercise, f"{context}\n{exercise.solution}")
        assert feedback.status == "solved", (exercise.name, feedback)
