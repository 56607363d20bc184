"""The exercises on the coloring algorithm. Right answers come from the engine itself."""

import copy
import itertools
import random
import re
from collections.abc import Callable, Collection, Iterable, Iterator

import amptutor as flow
from amptutor.amp.sweeps import run_sweeps
from amptutor.ir.op import OpClass
from amptutor.lessons.checking import (
    Mistake,
    exercise,
    given,
    given_as,
    require,
)
from amptutor.lessons.graphs import Forward

_WHY = {
    "transpose": "is clear. Is either of its neighbors half?",
    "mul": "is gray. Is there a white op on both sides of it?",
    "gelu": "is gray. Is there a white op on both sides of it?",
    "softmax": "is black.",
    "dropout": "is gray. What comes just before it?",
    "reshape": "is clear, and only ops in the reach of sweep 1 can be tainted. Is it in the reach?",
    "relu": "is clear, so one half neighbor is enough.",
}


class _Layers(flow.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc = flow.nn.Linear(in_features=4, out_features=4)


class _Chain(_Layers):
    def forward(self, x: flow.Tensor) -> flow.Tensor:
        x = flow.nn.functional.gelu(self.fc(x.transpose(0, 1) * 2))
        x = flow.nn.functional.dropout(self.fc(x).softmax(dim=-1), p=0.5)
        return flow.relu(self.fc(x.reshape(2, 2, 4)))


class _Unlisted(_Layers):
    def forward(self, x: flow.Tensor) -> flow.Tensor:
        result: flow.Tensor = self.fc(self.fc(x).abs().clamp(max=6) + 1)
        return result


@exercise
def check_colors(in_half: Collection[str]) -> str:
    """The half ops of the chain."""
    parts = in_half if isinstance(in_half, Iterable) and not isinstance(in_half, str) else [in_half]
    text = " ".join(given_as(part, str, "a list of names in quotes") for part in parts)
    in_half = re.findall(r"\w+", text.lower())
    for name in in_half:
        require(name in (*_WHY, "linear"), f"The chain has no op called {name!r}.")
    for op in Forward(_Chain()).explain(flow.ones(4, 4)).ops:
        if op.op != "linear":
            is_right = (op.op in in_half) == (op.dtype is flow.float16)
            require(is_right, f"Look again at `{op.op}`. It {_WHY[op.op]}")
    return "That is what the six sweeps decide."


@exercise
def check_policy(policy: flow.amp.Policy) -> str:
    """A policy under which half flows through abs and clamp."""
    policy = given_as(policy, flow.amp.Policy, "a `flow.amp.Policy`")
    require(
        policy != flow.amp.Policy.preset("default"),
        "This is still the default policy, in which `abs` is unlisted. `with_class` returns a "
        "changed copy: assign it.",
    )
    plan = Forward(_Unlisted(), policy).explain(flow.ones(4, 4))
    for op in plan.ops:
        require(
            op.op == "linear" or op.op_class != "white",
            f"`{op.op}` is white, so it would be half even between black ops.",
        )
    # An op that stops half is the cause, and the float32 ops around it only the effect.
    for op in sorted(plan.ops, key=lambda op: op.op_class not in ("unlisted", "black")):
        require(op.dtype is flow.float16, f"`{op.op}` runs in float32: {op.reason}")
    before = len(Forward(_Unlisted()).explain(flow.ones(4, 4)).casts)
    return f"The path is open: {len(plan.casts)} casts, where there were {before}."


_Graph = tuple[dict[str, OpClass], dict[str, list[str]]]
_EXAMPLES: dict[OpClass, str] = {
    "black": "exp",
    "gray": "mul",
    "clear": "relu",
    "white": "linear",
    "unlisted": "abs",
}


def _graph(classes: Collection[OpClass], edges: Collection[tuple[int, int]]) -> _Graph:
    names = [f"{_EXAMPLES[op_class]}_{number}" for number, op_class in enumerate(classes)]
    inputs = {name: [names[a] for a, b in edges if names[b] == name] for name in names}
    return dict(zip(names, classes, strict=True)), inputs


def _graphs() -> Iterator[_Graph]:
    """Every graph of up to three ops, so that a counterexample is small, and then larger ones."""
    for size in (1, 2, 3):
        pairs = list(itertools.combinations(range(size), 2))
        for classes in itertools.product(_EXAMPLES, repeat=size):
            for chosen in itertools.product((False, True), repeat=len(pairs)):
                yield _graph(classes, list(itertools.compress(pairs, chosen)))
    yield _graph(["black", "gray", "clear", "gray", "gray"], list(itertools.pairwise(range(5))))
    generator, pairs = random.Random(0), list(itertools.combinations(range(7), 2))
    for _ in range(100):
        yield _graph(generator.choices(list(_EXAMPLES), k=7), generator.sample(pairs, k=8))


@exercise
def check_sweep(black_set: Callable[..., Collection[str]]) -> str:
    """Sweep 2, against the engine's."""
    graphs = list(_graphs())
    for classes, inputs in graphs:
        sets = run_sweeps(classes, inputs)
        answer = given(black_set(dict(classes), copy.deepcopy(inputs), set(sets.reach)))
        require(answer is not None, "`black_set` returns nothing. Return the set.")
        found = set(answer)
        require(found <= classes.keys(), f"Return names of ops, not `{found - classes.keys()}`.")
        for name, op_class in classes.items():
            if (name in found) == (name in sets.black):
                continue
            if op_class == "black":
                why = "is missing. Black ops are the seeds."
            elif name not in found:
                cause = sets.black[name].cause
                why = f"is missing. It is in `reach`, and its input `{cause}` is in your set."
            elif name not in sets.reach:
                why = "does not belong. Only members of `reach` can be tainted."
            else:
                why = "does not belong. It is in `reach`, but no input of it is black or tainted."
            raise Mistake(
                f"For `classes={classes}` and `inputs={inputs}` you return `{sorted(found)}`. "
                f"`{name}` {why}"
            )
    return f"It agrees with the engine on {len(graphs):,} graphs."
