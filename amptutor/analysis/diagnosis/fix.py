"""A tested cure as the user gets it: in words, as settings, with its cost, and as code."""

import glob
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from amptutor.amp.policy import Policy
from amptutor.amp.scaler import Scaler
from amptutor.analysis.diagnosis.replay import Replay, Replayer
from amptutor.analysis.diagnosis.search import Cure
from amptutor.analysis.diagnosis.wording import counted, scale_text
from amptutor.analysis.flops import half_share
from amptutor.analysis.plan import Plan, PlannedOp
from amptutor.core.dtypes import DType
from amptutor.interop.pytorch_fix import pytorch_code

_MOST_NAMES = 4
_SCALER_DEFAULTS = {
    "growth_factor": 2.0,
    "backoff_factor": 0.5,
    "growth_interval": 2000,
    "min_scale": 1.0,
}


@dataclass(frozen=True)
class Fix:
    """Settings under which a replay found every batch healthy. What is None stays as it is."""

    text: str
    code: str  # to paste, for a graph named `graph`
    policy: Policy | None = field(repr=False)
    dtype: DType | None
    scale: float | None
    needed: tuple[PlannedOp, ...]  # the ops that fail in half, as they are before the fix
    close: tuple[PlannedOp, ...]  # those that come within a factor of 2 of overflow
    casts: tuple[int, int]  # in the forward pass, before and after
    half_flops: tuple[float, float]  # the share of the forward pass in half, before and after
    # The same fix for other frameworks, by their names. Every view shows these after `code`.
    other_code: Mapping[str, str] = field(default_factory=dict)

    @property
    def kept(self) -> tuple[PlannedOp, ...]:
        """All the ops that the fix keeps in float32."""
        return (*self.needed, *self.close)

    def __repr__(self) -> str:
        others = (f"In {framework}:\n\n{code}" for framework, code in self.other_code.items())
        return "\n\n".join([self.text, self.code, *others])


def _listed(names: tuple[str, ...]) -> str:
    shown = list(names[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        shown.append(f"{len(names) - _MOST_NAMES} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def _policy_code(cure: Cure) -> str:
    lines = ["policy = graph.config.policy", "keep = ["]
    lines += [f"    {glob.escape(name)!r}," for name in cure.needed]
    lines += [f"    {glob.escape(name)!r},  # close to overflow" for name in cure.close]
    lines += ["]", "policy = policy.replace(keep_fp32=[*policy.keep_fp32, *keep])"]
    return "\n".join(lines)


def _scaler_code(scaler: Scaler | None, scale: float) -> str:
    """The scaler that the graph has, with another scale. With none, a dynamic one."""
    number = f"2.0**{math.log2(scale):.0f}"
    if scaler is not None and scaler._rule is None:
        return f"graph.set_grad_scaler(flow.amp.StaticGradScaler(scale_factor={number}))"
    rule = scaler._rule._asdict() if scaler and scaler._rule else {}
    changed = "".join(f", {k}={v!r}" for k, v in rule.items() if v != _SCALER_DEFAULTS[k])
    return f"graph.set_grad_scaler(flow.amp.GradScaler(init_scale={number}{changed}))"


def describe_cure(replayer: Replayer, cure: Cure, shown: Replay) -> Fix:
    """The cost is counted for the batch of `shown`, which the report describes."""
    old, new = replayer.settings, cure.settings
    variants = [replayer.variant(batch, old) for batch in replayer.batches]
    # A batch of another shape may run ops that the report's batch does not.
    plans = [Plan(variant.compilation) for variant in [*dict.fromkeys(variants), shown.variant]]
    ops = {op.name: op for plan in plans for op in plan.ops}
    before, after = shown.variant, replayer.variant(shown.batch, new)
    casts = len(plans[-1].casts), len(Plan(after.compilation).casts)
    flops = half_share(before.forward), half_share(after.forward)

    steps, code = [], []
    if cure.needed:
        steps.append(f"Keep {_listed(cure.needed)} in float32.")
        if cure.close:
            steps.append(f"Keep {_listed(cure.close)} too, for less than 2x of headroom.")
        code.append(_policy_code(cure))
    elif new.dtype is not old.dtype:
        steps.append(f"Use {new.dtype}.")
        code.append("policy = graph.config.policy")
    if code:
        code.append(f"graph.config.enable_amp(True, dtype=flow.{new.dtype}, policy=policy)")
    if new.scale != old.scale:
        verb = "Set the loss scale to" if replayer.setup.scaler else "Add a scaler that starts at"
        steps.append(f"{verb} {scale_text(new.scale)}.")
        code.append(_scaler_code(replayer.setup.scaler, new.scale))
    count = replayer.batches[-1].number + 1
    batches = {1: "the batch", 2: "both batches"}.get(count, f"all {count} batches")
    steps.append(f"With that, a replay of {batches} is healthy.")
    if cure.needed:
        steps.append(
            f"The forward pass then has {counted(casts[1], 'cast')} (now {casts[0]}), and runs "
            f"{flops[1]:.1%} of its FLOPs in half (now {flops[0]:.1%})."
        )
    else:
        steps.append(f"It adds no cast, and {flops[1]:.1%} of the forward FLOPs stay in half.")
    dtype = new.dtype if new.dtype is not old.dtype else None
    scale = new.scale if new.scale != old.scale else None
    return Fix(
        text=" ".join(steps),
        code="\n".join(code),
        policy=new.policy if cure.needed else None,
        dtype=dtype,
        scale=scale,
        needed=tuple(ops[name] for name in cure.needed),
        close=tuple(ops[name] for name in cure.close),
        casts=casts,
        half_flops=flops,
        other_code=pytorch_code([v.compilation for v in variants], new.policy, dtype, scale),
    )
