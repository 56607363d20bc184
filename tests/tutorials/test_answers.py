"""Every exercise against its tables of right and wrong answers."""

import ast
import importlib

import pytest

from tests.tutorials.running import exercises_of, ready_for_exercises
from tests.tutorials.test_notebooks import LESSONS, speed

EXERCISES = [(path, exercise) for path in LESSONS for exercise in exercises_of(path)]
RAW_ERROR = "Trying your answer raised"


def each_exercise(marks):
    cases = [
        pytest.param(path, exercise, id=f"{path.stem}-{exercise.name}", marks=marks(path))
        for path, exercise in EXERCISES
    ]
    return pytest.mark.parametrize(("path", "exercise"), cases)


each_tried = each_exercise(lambda path: [pytest.mark.xdist_group("tutorials-seed-0"), *speed(path)])


def table(path, exercise, name):
    tests = importlib.import_module(f"tests.tutorials.test_{path.stem}")
    return getattr(tests, name, {}).get(exercise.name, [])


def spellings(answers):
    return {ast.dump(ast.parse(code)) for code in answers}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@each_exercise(lambda path: [])
def test_it_has_its_tables(path, exercise):
    right, wrong = (table(path, exercise, name) for name in ("RIGHT_ANSWERS", "WRONG_ANSWERS"))
    assert len(spellings(right) - spellings([exercise.solution])) >= 3
    assert len(spellings(code for code, _ in wrong)) >= 5
    assert all(words for _, words in wrong)


@each_tried
def test_right_answers_solve_it(path, exercise):
    lesson = ready_for_exercises(path)
    answers = [exercise.solution, *table(path, exercise, "RIGHT_ANSWERS")]
    judged = [(code, lesson.answer(exercise, code)) for code in answers]
    assert [(code, feedback) for code, feedback in judged if feedback.status != "solved"] == []


@each_tried
def test_wrong_answers_are_told_what_is_wrong(path, exercise):
    lesson = ready_for_exercises(path)
    untouched = lesson.answer(exercise, "")
    assert untouched.status != "solved" and RAW_ERROR not in untouched.message

    misjudged = []
    for code, words in table(path, exercise, "WRONG_ANSWERS"):
        feedback = lesson.answer(exercise, code)
        is_raw = RAW_ERROR in feedback.message and "raised" not in words
        if feedback.status != "mistaken" or words not in feedback.message or is_raw:
            misjudged.append(f"{code}\n    {feedback}")
    assert not misjudged, "\n".join(misjudged)
