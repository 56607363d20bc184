"""The exercises on the coloring algorithm. Right answers come from the engine itself."""

from collections.abc import Callable, Collection

import amptutor as flow
from amptutor.amp.sweeps import run_sweeps
from amptutor.ir.op import OpClass
from amptutor.lessons.checking import exercise, given, given_as, require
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
    require(not isinstance(in_half, str), "Give a list of names, with one name in each string.")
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
    default = flow.amp.Policy.preset("default")
    for name in sorted(policy.white):
        require(name in default.white, f"`{name}` is white, so it is half even between black ops.")
    plan = Forward(_Unlisted(), policy).explain(flow.ones(4, 4))
    for op in plan.ops:
        require(
            op.op_class not in ("unlisted", "black"),
            f"`{op.op}` is {op.op_class}, and half cannot pass through it. `with_class` returns a "
            "changed copy of a policy.",
        )
    for op in plan.ops:
        require(op.dtype is flow.float16, f"`{op.name}` is still float32: {op.reason}")
    before = len(Forward(_Unlisted()).explain(flow.ones(4, 4)).casts)
    return f"The path is open: {len(plan.casts)} casts, where there were {before}."


_Graph = dict[str, tuple[OpClass, list[str]]]
_SWEEP_CASES: list[tuple[_Graph, str]] = [
    ({"exp": ("black", [])}, "Black ops are the seeds."),
    ({"mul": ("gray", []), "exp": ("black", ["mul"])}, "Taint needs a black op before it."),
    ({"exp": ("black", []), "mul": ("gray", ["exp"])}, "A black input taints a gray op."),
    (
        {"exp": ("black", []), "mul": ("gray", ["exp"]), "add": ("gray", ["mul"])},
        "A tainted op taints too: ask whether an input is in your set, not what its class is.",
    ),
    (
        {"exp": ("black", []), "linear": ("white", []), "add": ("gray", ["linear", "exp"])},
        "One black input is enough, whichever it is.",
    ),
    (
        {"exp": ("black", []), "relu": ("clear", ["exp"]), "linear": ("white", ["relu"])},
        "Only members of `reach` can be tainted.",
    ),
    (
        {"exp": ("black", []), "relu": ("clear", ["exp"]), "add": ("gray", ["relu"])},
        "Any member of `reach` can be tainted, a clear op too.",
    ),
]


@exercise
def check_sweep(black_set: Callable[..., Collection[str]]) -> str:
    """Sweep 2, on small graphs that each turn on one part of the rule."""
    for graph, rule in _SWEEP_CASES:
        classes = {name: op_class for name, (op_class, _) in graph.items()}
        inputs = {name: sources for name, (_, sources) in graph.items()}
        sets = run_sweeps(classes, inputs)
        answer = given(black_set(classes, inputs, set(sets.reach)))
        require(answer is not None, "`black_set` returns nothing. Return the set.")
        require(
            set(answer) == set(sets.black),
            f"For `inputs={inputs}` you return `{sorted(answer)}`, and the engine "
            f"`{sorted(sets.black)}`. {rule}",
        )
    return f"It agrees with the engine on {len(_SWEEP_CASES)} graphs."
