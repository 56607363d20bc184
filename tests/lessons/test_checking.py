"""A check always answers with feedback."""

import math

import numpy as np
import pytest

import amptutor as flow
from amptutor.lessons.checking import Mistake, exercise, given_as, given_number, require


@exercise
def check_double(function):
    result = given_as(function(2), int, "a whole number")
    require(result == 4, f"Twice 2 is not `{result}`.")
    return "It doubles."


@pytest.mark.parametrize(
    ("answer", "status", "words"),
    [
        (lambda x: 2 * x, "solved", "It doubles."),
        (lambda x: x, "mistaken", "Twice 2 is not `2`."),
        (lambda x: "4", "mistaken", "should be a whole number, but it is `'4'`"),
        (lambda x: x / 0, "mistaken", "raised `ZeroDivisionError`: division by zero"),
        (lambda x: ..., "unanswered", "Replace each `...`"),
        (..., "unanswered", "Replace each `...`"),
        ({"a": 1, "b": ...}, "unanswered", "Replace each `...`"),
        ([1, ...], "unanswered", "Replace each `...`"),
    ],
)
def test_feedback(answer, status, words):
    for feedback in (check_double(answer), check_double(function=answer)):
        assert feedback.status == status and words in repr(feedback)
        assert bool(feedback) == (status == "solved")


def test_an_interrupt_is_not_swallowed():
    def interrupted(x):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        check_double(interrupted)


def test_a_learners_text_stays_text():
    def raising(x):
        raise ValueError("<script>alert(1)</script>")

    shown = check_double(raising)._repr_html_()
    assert "<script>" not in shown and "&lt;script&gt;" in shown
    assert "<code>ValueError</code>" in shown


def test_a_number_may_be_written_in_any_way():
    for answer in (65504, "65,504", "6.5504e4", np.float16(65504), flow.tensor([65504.0])):
        assert given_number(answer) == 65504
    assert given_number("inf") == given_number("∞") == math.inf


@pytest.mark.parametrize("answer", [None, "many", "0,5", [1, 2], np.ones(2), flow.ones(2)])
def test_what_is_not_one_number_is_a_mistake(answer):
    with pytest.raises(Mistake, match="should be one number"):
        given_number(answer)


def test_an_answer_that_turns_gradients_off_does_not_harm_the_notebook():
    check_double(lambda x: flow.set_grad_enabled(False))
    assert flow.is_grad_enabled()


def test_an_error_names_the_learners_line(tmp_path):
    cell = tmp_path / "cell.py"
    cell.write_text("def double(x):\n    return x + 'x'\n")
    notebook = {"__name__": "__main__"}
    exec(compile(cell.read_text(), cell, "exec"), notebook)
    assert check_double(notebook["double"]).message.endswith("at `return x + 'x'`")
