"""The coloring algorithm: six sweeps that decide which ops run in half precision.

A sweep visits the ops in topological order, or in its reverse, and grows one set. An op joins if
it is a seed, or if it is admissible and has a neighbor in the set on the side already swept.
Nothing repeats, so the time is linear in the size of the graph.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from amptutor.ir.decisions import Sweep
from amptutor.ir.op import OpClass

Neighbors = Mapping[str, Sequence[str]]


class Membership(NamedTuple):
    sweep: int  # from 1 to 6
    cause: str | None  # the neighbor that brought the op in; None for a seed
    seed: str  # where the chain of causes ends


Members = dict[str, Membership]


class Sets(NamedTuple):
    reach: Members
    black: Members
    candidates: Members
    half: Members


_TEXTS = (
    (
        "Reach",
        "Backward from black and gray ops, through clear ones: the ops that black could spread to.",
    ),
    (
        "Black",
        "Forward from black ops, through the reach: these stay float32, whatever comes later.",
    ),
    (
        "Candidates",
        "Backward from white ops, through gray and clear ops that are not black: "
        "the ops that lead to a white op.",
    ),
    (
        "Half",
        "Forward from white ops, through the candidates: the ops between white ops become half.",
    ),
    ("Half grows forward", "A clear op that is not black becomes half if a half op feeds it."),
    ("Half grows backward", "A clear op that is not black becomes half if it feeds a half op."),
)


def run_sweeps(classes: Mapping[str, OpClass], inputs: Neighbors) -> Sets:
    """`classes` lists the ops in topological order, and `inputs` has the ops that feed each."""
    consumers: dict[str, list[str]] = {name: [] for name in classes}
    for name in classes:
        for source in inputs[name]:
            consumers[source].append(name)
    forward = (list(classes), inputs)
    backward = (list(reversed(list(classes))), consumers)

    def sweep(
        number: int,
        members: Members,
        direction: tuple[list[str], Neighbors],
        seeds: set[OpClass],
        admissible: Callable[[str], bool],
    ) -> None:
        order, already_swept = direction
        for name in order:
            if classes[name] in seeds:
                members[name] = Membership(number, None, name)
            elif name not in members and admissible(name):
                cause = next((other for other in already_swept[name] if other in members), None)
                if cause is not None:
                    members[name] = Membership(number, cause, members[cause].seed)

    def untainted(*admitted: OpClass) -> Callable[[str], bool]:
        return lambda name: classes[name] in admitted and name not in black

    reach, black, candidates, half = sets = Sets({}, {}, {}, {})
    sweep(1, reach, backward, {"black", "gray"}, lambda name: classes[name] == "clear")
    sweep(2, black, forward, {"black"}, lambda name: name in reach)
    sweep(3, candidates, backward, {"white"}, untainted("gray", "clear"))
    sweep(4, half, forward, {"white"}, lambda name: name in candidates)
    sweep(5, half, forward, set(), untainted("clear"))
    sweep(6, half, backward, set(), untainted("clear"))
    return sets


def describe_sweeps(sets: Sets) -> tuple[Sweep, ...]:
    """Each sweep's additions, in the order of its visits."""
    joined = [(name, member.sweep) for members in sets for name, member in members.items()]
    return tuple(
        Sweep(title, description, tuple(name for name, sweep in joined if sweep == number))
        for number, (title, description) in enumerate(_TEXTS, start=1)
    )
