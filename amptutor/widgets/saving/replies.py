"""Asks a widget what its front end may ask, and keeps the replies.

Any widget can be saved with none: what its script does alone still works, and a control that asks
the kernel says that it needs Python. To keep such a control alive, list its requests:

    def _saved(self) -> Saved:
        return Saved(replies=record(self, lambda: [Request("send", {"action": "zero"})]))

A reply must replace the widget's attributes and traits, and not change them in place.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import ipywidgets

State = dict[str, Any]  # The values of a widget's own synchronized traits.

_MOST_REPLIES = 1500
_ANYWIDGET_TRAITS = ("_esm", "_css", "_anywidget_id")


class Request(NamedTuple):
    kind: Literal["send", "set"]  # `model.send(content)`, or new values of traits.
    content: Mapping[str, Any]
    is_absolute: bool = False  # Its reply is the same in every state, so one serves them all.


@dataclass(frozen=True)
class Saved:
    """What a saved widget has beside its state. static/saved_model.js reads it."""

    needs_python: str = ""  # A sentence that names the controls that are left out.
    replies: dict[str, Any] = field(default_factory=dict)  # From `record`.
    replay: Sequence[State] = ()  # Changes of state to play one after another.
    responder: str = ""  # A file of static/ that defines `respond`, where replies would be many.
    responder_data: object = None
    state: Mapping[str, Any] = field(default_factory=dict)  # Traits to save with other values.


def state_of(widget: Any) -> State:
    inherited = {*ipywidgets.DOMWidget.class_trait_names(), *_ANYWIDGET_TRAITS}
    return dict(widget.get_state([name for name in widget.keys if name not in inherited]))


def answered_traits(widget: Any) -> list[str]:
    """The traits whose change Python answers. The front end may set the others by itself."""
    return [
        name for name in state_of(widget) if widget._trait_notifiers.get(name, {}).get("change")
    ]


@contextmanager
def on_trial(widget: Any) -> Iterator[None]:
    """What the block does to the widget is undone, and no live view of it hears a word."""
    before = _memento(widget)
    widget._trait_values["comm"] = None
    try:
        yield
    finally:
        _restore(widget, before)


def record(widget: Any, requests: Callable[[], Iterable[Request]]) -> dict[str, Any]:
    """The states that requests lead to, the nearest first, and which request leads where.

    `requests` gives those that the front end can make in the widget's present state.
    """
    with on_trial(widget):
        states, mementos = [state_of(widget)], [_memento(widget)]
        numbers = {repr(states[0]): 0}
        moves: dict[tuple[int | None, str], list[Any]] = {}

        def ask(origin: int, request: Request) -> int:
            start = None if request.is_absolute else origin
            if (key := (start, repr(request))) not in moves:
                _restore(widget, mementos[origin])
                if request.kind == "send":
                    widget._handle_custom_msg(dict(request.content), [])
                else:
                    widget.set_state(dict(request.content))
                state = state_of(widget)
                if (number := numbers.setdefault(repr(state), len(states))) == len(states):
                    states.append(state)
                    mementos.append(_memento(widget))
                    waiting.append(number)
                moves[key] = [start, request.kind, dict(request.content), number]
            return int(moves[key][-1])

        waiting = deque([0])
        while waiting and len(moves) < _MOST_REPLIES:
            origin = waiting.popleft()
            _restore(widget, mementos[origin])
            for request in list(requests()):
                # The likeliest click after any other is the same one again, to undo or go on.
                ask(ask(origin, request), request)
    return {"states": states, "moves": list(moves.values())}


def _memento(widget: Any) -> dict[str, Any]:
    return {**vars(widget)} | {"_trait_values": dict(widget._trait_values)}


def _restore(widget: Any, memento: dict[str, Any]) -> None:
    widget.__dict__ = memento | {"_trait_values": dict(memento["_trait_values"])}
