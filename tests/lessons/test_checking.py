"""A check always answers with feedback."""

import pytest

from amptutor.lessons.checking import exercise, given_as, require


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
        (lambda x: "4", "mistaken", "should be a whole number, but it is str"),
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
