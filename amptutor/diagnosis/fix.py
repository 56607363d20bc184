"""A tested fix as the user gets it: in words, as settings, with its cost, and as code."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from amptutor.amp.policy import Policy
from amptutor.amp.recipes.recipe import Recipe
from amptutor.diagnosis.search import Candidate
from amptutor.diagnosis.wording import listed, scale_text
from amptutor.formats.dtypes import DType
from amptutor.observe.plan import Plan, PlannedOp
from amptutor.observe.replays import Replay, Replayer
from amptutor.support.tables import counted

_MOST_LINES = 40


@dataclass(frozen=True)
class Fix:
    """Settings under which a replay found every batch healthy. What is None stays as it is."""

    text: str
    code: str  # to paste, under the user's name for the graph
    policy: Policy | None = field(repr=False)
    dtype: DType | None
    scale: float | None
    needed: tuple[PlannedOp, ...]  # the ops that fail in half, as they are before the fix
    close: tuple[PlannedOp, ...]  # those that come within a factor of 2 of overflow
    casts: tuple[int, int]  # in the forward pass, before and after
    half_flops: tuple[float, float]  # the share of the forward pass in half, before and after
    # The same fix for other frameworks, by their names. Every view shows these after `code`.
    other_code: Mapping[str, str] = field(default_factory=dict)
    recipe: Recipe | None = field(default=None, kw_only=True)  # for `set_recipe`
    removes_recipe: bool = field(default=False, kw_only=True)

    @property
    def kept(self) -> tuple[PlannedOp, ...]:
        """All the ops that the fix keeps in float32."""
        return (*self.needed, *self.close)

    def _sections(self) -> list[tuple[str, str]]:
        """What a report's text shows after `code`, each with its heading."""
        sections = []
        for framework, code in self.other_code.items():
            lines = code.count("\n") + 1
            pointer = f"# {lines} lines that need no amptutor: see fix.other_code[{framework!r}]"
            sections.append((f"In {framework}:", code if lines <= _MOST_LINES else pointer))
        return sections

    def __repr__(self) -> str:
        others = (f"In {framework}:\n\n{code}" for framework, code in self.other_code.items())
        return "\n\n".join([self.text, self.code, *others])


def _recipe_steps(old: Recipe | None, new: Recipe | None) -> list[str]:
    if old is None or new == old:
        return []
    if new is None:
        return ["Remove the recipe: no layer was found that can keep it."]
    if added := [name for name in new.exclude if name not in old.exclude]:
        return [f"Leave {listed(added)} out of the recipe."]
    return [f"Use the recipe {new.name}."]


def describe_fix(replayer: Replayer, candidate: Candidate, shown: Replay) -> Fix:
    """The cost is counted for the batch of `shown`, which the report describes."""
    old, (new, needed, close) = replayer.settings, candidate
    # A batch of another shape may run ops that the report's batch does not.
    observed = dict.fromkeys(replayer.step(batch, old) for batch in replayer.batches)
    plans = [Plan(step) for step in [replayer.step(shown.batch, new), *observed, shown.step]]
    ops = {op.name: op for plan in plans for op in plan.ops}
    casts = len(plans[-1].casts), len(Plan(replayer.step(shown.batch, new)).casts)
    flops = replayer.half_flops(shown.batch, old), replayer.half_flops(shown.batch, new)

    steps = ["Reset the state that holds inf or NaN."] * new.resets_state
    if new.widened:
        steps.append(f"Store {listed(new.widened)} in float32.")
    if needed:
        steps.append(f"Keep {listed(needed)} in float32.")
        if close:
            why = (
                "for values that are heading the same way"
                if replayer.explores
                else "for less than 2x of headroom"
            )
            steps.append(f"Keep {listed(close)} too, {why}.")
    elif new.dtype is not old.dtype:
        steps.append(f"Use {new.dtype}.")
    if new.scale != old.scale:
        verb = "Set the loss scale to" if replayer.has_scaler else "Add a scaler that starts at"
        steps.append(f"{verb} {scale_text(new.scale)}.")
    steps += _recipe_steps(old.recipe, new.recipe)
    count = replayer.batches[-1].number + 1
    batches = {1: "the batch", 2: "both batches"}.get(count, f"all {count} batches")
    steps.append(f"With that, a replay of {batches} is healthy.")
    if needed or casts[0] != casts[1] or new.widened:
        steps.append(
            f"The forward pass then has {counted(casts[1], 'cast')} (now {casts[0]}), and runs "
            f"{flops[1]:.1%} of its FLOPs in half (now {flops[0]:.1%})."
        )
    elif new.recipe == old.recipe:
        steps.append(f"It adds no cast, and {flops[1]:.1%} of the forward FLOPs stay in half.")
    remedy = replayer.remedy(new, close)
    return Fix(
        text=" ".join(filter(None, [*steps, remedy.note])),
        dtype=new.dtype if new.dtype is not old.dtype else None,
        scale=new.scale if new.scale != old.scale else None,
        needed=tuple(ops[name] for name in needed if name in ops),
        close=tuple(ops[name] for name in close if name in ops),
        casts=casts,
        half_flops=flops,
        code=remedy.code,
        policy=remedy.policy,
        other_code=remedy.other_code,
        recipe=new.recipe if new.recipe != old.recipe else None,
        removes_recipe=old.recipe is not None and new.recipe is None,
    )
