"""Warnings of what a graph cannot follow: the host's random numbers, and forgotten parameters."""

import gc
from collections.abc import Iterator
from dataclasses import replace
from random import SystemRandom

from amptutor.compiler.compilation import Compilation
from amptutor.frontend.dependencies import Dependencies
from amptutor.frontend.dependencies.journal import LARGEST_WATCHED_ARRAY
from amptutor.frontend.dependencies.randomness import Draws
from amptutor.ir.program import Node
from amptutor.optim.optimizer import Optimizer
from amptutor.support.source import locate

_MOST_NAMES = 4
_DRAWS = "build draws random numbers from"


def frozen_values(dependencies: Dependencies, draws: Draws) -> Iterator[str]:
    names = dependencies.names
    lines = {id(route.value): dependencies.line_of(route) for route in dependencies.generators}
    drawn = [(f"{library}'s generator", lines.get(key)) for key, library in draws.used().items()]
    if unseeded := dependencies.unseeded or names.unseeded:
        drawn.append(("a generator with no seed", unseeded))
    for route in dependencies.generators:
        if isinstance(route.value, SystemRandom) and route.name in names.loads:
            drawn.append(("the system's generator", dependencies.line_of(route)))
    for generator, line in drawn:
        yield (
            f"{_DRAWS} {generator}, but it runs only once, so every call "
            "uses the same ones. Draw with flow.rand, flow.randn or flow.randint, or draw outside "
            f"and pass the result as an input.{locate(line)}"
        )
    for route in dependencies.iterators:
        line = dependencies.line_of(route)
        if line is None and (names.reflects or not route.name):  # such as an argument
            line = names.lines.get("next")
        if line is not None:
            yield (
                f"build can take values from the iterator {route.path}, but it runs only once, so "
                f"every call uses the same ones. Pass each as an input.{locate(line)}"
            )
    for route in dependencies.unwatched:
        yield (
            f"build reads {route.path}, and the graph will not see edits inside it: it watches "
            f"arrays on the CPU of up to {LARGEST_WATCHED_ARRAY >> 20} MiB. Make it a buffer, or "
            f"call graph.recompile() after an edit.{locate(dependencies.line_of(route))}"
        )


def without_warnings_of_draws(traced: Compilation) -> Compilation:
    return replace(traced, warnings=tuple(w for w in traced.warnings if not w.startswith(_DRAWS)))


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
    return ", ".join(names[:_MOST_NAMES]) + more


def untrained_parameters(traced: Compilation) -> Iterator[str]:
    """Another graph may train them, as in a GAN, so any optimizer counts."""
    if not traced.setup.optimizers:
        return
    program, tensors, known = traced.program, traced.bindings.tensors, traced.bindings.known
    reached, users = set(program.losses), dict[str, Node]()
    for node in reversed(program.nodes):
        if node.name in reached and node.requires_grad:
            reached.update(node.inputs)
            users |= dict.fromkeys(node.inputs, node)
    own = {id(p) for each in traced.setup.optimizers for rule in each.groups for p in rule.params}
    forgotten = [
        name
        for name, tensor in tensors.items()
        if name in users and program.by_name[name].requires_grad and id(tensor) not in own
    ]
    if forgotten:
        gc.collect()  # An optimizer that a cell's second run replaced lives on in a cycle.
        trained = Optimizer._trained_by_any()
        forgotten = [name for name in forgotten if id(tensors[name]) not in trained]
    if forgotten:
        labels = [n if tensors[n] in known else f"a {tensors[n]._type}" for n in forgotten]
        is_unlisted = any(tensors[name] not in known for name in forgotten)
        yield (
            f"The loss depends on parameters that no optimizer trains: {listed(labels)}. "
            + "model.parameters() misses layers in a plain list or dict: use nn.ModuleList. "
            * is_unlisted
            + "Give them to the optimizer, as with add_param_group after swapping a layer, or "
            f"freeze them with requires_grad_(False).{locate(users[forgotten[0]].source)}"
        )
