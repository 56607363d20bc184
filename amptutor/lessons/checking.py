"""Turns a function that examines an answer into an exercise that tells the learner how they did."""

import difflib
import functools
import html
import linecache
import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal, ParamSpec, TypeVar

import amptutor as flow

Answer = ParamSpec("Answer")
Value = TypeVar("Value")
Status = Literal["solved", "mistaken", "unanswered"]

# The colors read on light and dark pages alike, and the words say the same without them.
_HEADINGS = {
    "solved": ("✓ Right.", "#009e73"),
    "mistaken": ("✗ Not yet.", "#d55e00"),
    "unanswered": ("○ Your turn.", "#8c959f"),
}


@dataclass(frozen=True)
class Feedback:
    """What a check makes of an answer. Text between backticks is shown as code."""

    status: Status
    message: str

    def __bool__(self) -> bool:
        return self.status == "solved"

    def __repr__(self) -> str:
        return f"{_HEADINGS[self.status][0]} {self.message}"

    def _repr_html_(self) -> str:
        heading, color = _HEADINGS[self.status]
        text = re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(self.message))
        style = f"border-left: 4px solid {color}; padding: 6px 12px; white-space: pre-wrap"
        return f'<div class="mathjax_ignore" style="{style}"><b>{heading}</b> {text}</div>'


class Mistake(Exception):
    """Ends a check. Its text says what is wrong and where to look, but not the answer."""


class _Unanswered(Exception):
    pass


def require(condition: object, mistake: str) -> None:
    """Ends the check with this feedback, unless the condition holds."""
    if not condition:
        raise Mistake(mistake)


def given(value: Value) -> Value:
    """The value, unless it is still the `...` of the exercise's cell, or a container with one."""
    parts: object = list(value.values()) if isinstance(value, dict) else value
    if any(part is ... for part in (parts if isinstance(parts, list | tuple | set) else [parts])):
        raise _Unanswered
    return value


def given_as(value: object, kind: type[Value], description: str) -> Value:
    """Like `given`, and a mistake if the value is not of this type."""
    given(value)
    if not isinstance(value, kind):
        raise Mistake(f"The answer should be {description}, but it is {_shown(value)}.")
    return value


def _shown(value: object) -> str:
    text = repr(value)
    return f"`{text}`" if len(text) <= 40 else f"of the type `{type(value).__name__}`"


def given_number(value: Any) -> float:
    """A number however it is written: 512, "inf", "65,504", a NumPy scalar, a tensor of one."""
    given(value)
    try:
        if isinstance(value, str):
            plain = re.sub(r"(?<=\d),(?=\d{3}\b)", "", value)
            return float(plain.replace("−", "-").replace("∞", "inf"))
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        advice = " Python works a formula out only without quotes." if _is_formula(value) else ""
        raise Mistake(f"The answer should be one number, but it is `{value!r}`.{advice}") from None


def _is_formula(value: object) -> bool:
    return isinstance(value, str) and bool(re.search(r"\d *[*/+]", value))


def given_numbers(values: Any) -> list[float]:
    """The numbers of a list, a tuple, a generator, an array or a tensor."""
    given(values)
    items = values.tolist() if hasattr(values, "tolist") else values
    require(
        isinstance(items, list | tuple | Iterator), f"Give a list of numbers, not `{values!r}`."
    )
    return [given_number(item) for item in items]


def returned_tensor(value: object, function: str) -> flow.Tensor:
    """What the learner's function returned, which must be one tensor."""
    require(given(value) is not None, f"`{function}` returns nothing. Return the result.")
    if not isinstance(value, flow.Tensor):
        raise Mistake(f"`{function}` should return a tensor, but returns {type(value).__name__}.")
    return value


def exercise(check: Callable[Answer, str]) -> Callable[Answer, Feedback]:
    """Decorates a check, which returns its praise or raises `Mistake`."""

    @functools.wraps(check)
    def judge(*args: Answer.args, **kwargs: Answer.kwargs) -> Feedback:
        try:
            for answer in (*args, *kwargs.values()):
                given(answer)
            # An earlier cell may have left gradients off, and an answer may turn them off.
            with flow.enable_grad():
                return Feedback("solved", check(*args, **kwargs))
        except _Unanswered:
            return Feedback("unanswered", "Replace each `...` and run this cell again.")
        except Mistake as mistake:
            return Feedback("mistaken", str(mistake))
        except Exception as error:  # The check runs the learner's code, which may raise anything.
            return Feedback("mistaken", _explained(error))

    return judge


def _explained(error: Exception) -> str:
    """The error, and the learner's line that led to it, since feedback has no traceback."""
    text = _what_amptutor_lacks(error) or (
        f"Trying your answer raised `{type(error).__name__}`: {error}"
    )
    lines = [
        linecache.getline(frame.f_code.co_filename, number).strip()
        for frame, number in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__") == "__main__"
    ]
    return f"{text}\n  at `{lines[-1]}`" if lines and lines[-1] not in text else text


def _what_amptutor_lacks(error: Exception) -> str | None:
    """An answer may be sound PyTorch, and use a name that we do not have."""
    if not isinstance(error, AttributeError) or error.name is None:
        return None
    owner = error.obj if isinstance(error.obj, ModuleType | type) else type(error.obj)
    module = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
    if module.partition(".")[0] != "amptutor" or module.startswith("amptutor.lessons"):
        return None
    public = [name for name in dir(error.obj) if not name.startswith("_")]
    similar = difflib.get_close_matches(error.name, public, n=1, cutoff=0.75)
    advice = f"Did you mean `{similar[0]}`?" if similar else "Write it another way."
    return f"`{owner.__name__}` has no `{error.name}` here, so your answer cannot run. {advice}"
