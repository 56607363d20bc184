"""Guards: all that a trace depends on apart from its inputs, so that a change is never missed."""

from collections.abc import Iterable

from amptutor.compiler.compilation import Compilation
from amptutor.frontend import Tensor
from amptutor.frontend.dependencies import Dependencies
from amptutor.frontend.dependencies.walk import Same
from amptutor.ir.program import Node
from amptutor.ir.regions import Region
from amptutor.ranks.world import world
from amptutor.runtime.members import Members
from amptutor.support.config import config

Facts = list[tuple[str, object]]  # Each under what to tell the user when it changes.


def settings_of(members: Members) -> Facts:
    """What the stages after the trace depend on."""
    setup, scaler = members.setup, members.scaler
    optimizers = [
        (
            Same(optimizer),
            advances_schedule,
            [
                (dict(group.settings), [*map(Same, group.params)])
                for group in optimizer.param_groups
            ],
            (schedule := optimizer._schedule) and (Same(schedule), schedule._describe()),
        )
        for optimizer, advances_schedule in members.optimizations
    ]
    return [
        ("an optimizer or a schedule", optimizers),
        ("a trained tensor", [(Same(p._array), p.requires_grad) for p in setup.trained]),
        ("the scaler", scaler and (Same(scaler), scaler._rule)),
        ("the config", (setup.amp_dtype, setup.policy, setup.accumulation_steps, setup.fusion)),
        ("the recipe", setup.recipe),
        ("data parallelism", setup.place),
        ("config.cpu_kernels", config.cpu_kernels),
    ]


def watch_settings(dependencies: Dependencies, members: Members, state: Iterable[Tensor]) -> None:
    """Makes the watchlist notice what `settings_of` would, and state that moves."""
    watchlist, parts = dependencies.watchlist, members.graph._parts
    watchlist.add_collections(parts.optimizations, parts.histories.values())
    watchlist.add_attributes(config, "_cpu_kernels")
    watchlist.add_attributes(world, "place")
    watchlist.add_attributes(parts, "scaler")
    watchlist.add_attributes(parts.config, *parts.config.__slots__)
    if members.scaler is not None:
        watchlist.add_attributes(members.scaler, "_rule")
    for optimizer, _ in members.optimizations:
        watchlist.add_attributes(optimizer, "param_groups", "_schedule", "_state")
        watchlist.add_collections(optimizer.param_groups, optimizer._state.values())
        watchlist.add_collections(*(slots.values() for slots in optimizer._state.values()))
        for group in optimizer.param_groups:
            watchlist.add_attributes(group, "params")
            watchlist.add_collections(group.params, group.settings.values())
        schedules = [optimizer._schedule] if optimizer._schedule else []
        while schedules:
            schedule = schedules.pop()
            watchlist.add_collections(vars(schedule).values())
            schedules += schedule._inner()
    for tensor in {*members.setup.trained, *state}:
        if not dependencies.has_seen(tensor):
            watchlist.add_tensor(tensor)
    watchlist.start()


def first_difference(old: Facts, new: Facts) -> str | None:
    changed = (after[0] for before, after in zip(old, new, strict=False) if before != after)
    return next(changed, None)


def _regions(region: Region | None) -> list[object]:
    found: list[object] = []
    while region is not None:
        found.append((region.enable, region.dtype, region.classes, region.source))
        region = region.parent
    return found


def is_same_trace(first: Compilation, second: Compilation) -> bool:
    """Whether the change that led to a second trace has made no difference to it."""

    def spelled(node: Node) -> object:
        # 1, 1.0 and True are equal, but their texts are not.
        return node._replace(region=None), repr(node.attributes), _regions(node.region)

    def outline(traced: Compilation) -> object:
        program = traced.program
        roots = program.outputs, program.losses, program.updates
        return [*map(spelled, program.nodes)], roots, traced.result, traced.warnings

    def holds_the_same(one: Tensor, other: Tensor) -> bool:
        if one is other or one._is_state or other._is_state:
            return one is other
        return one.numpy().tobytes() == other.numpy().tobytes()

    if outline(first) != outline(second):
        return False
    tensors = first.bindings.tensors
    return all(holds_the_same(tensors[name], t) for name, t in second.bindings.tensors.items())
