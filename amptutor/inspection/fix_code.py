"""Tested settings as the lines that give them to a graph."""

import glob
import math
from collections.abc import Sequence

from amptutor.amp.scaler import Scaler
from amptutor.observe.replays import Settings

_SCALER_DEFAULTS = {
    "growth_factor": 2.0,
    "backoff_factor": 0.5,
    "growth_interval": 2000,
    "min_scale": 1.0,
}


def _scaler_code(scaler: Scaler | None, scale: float) -> str:
    """The scaler that the graph has, with another scale. With none, a dynamic one."""
    number = f"2.0**{math.log2(scale):.0f}"
    if scaler is not None and scaler._rule is None:
        return f"graph.set_grad_scaler(flow.amp.StaticGradScaler(scale_factor={number}))"
    rule = scaler._rule._asdict() if scaler and scaler._rule else {}
    changed = "".join(f", {k}={v!r}" for k, v in rule.items() if v != _SCALER_DEFAULTS[k])
    return f"graph.set_grad_scaler(flow.amp.GradScaler(init_scale={number}{changed}))"


def fix_code(old: Settings, new: Settings, close: Sequence[str], scaler: Scaler | None) -> str:
    lines = []
    if new.kept or new.dtype is not old.dtype:
        lines.append("policy = graph.config.policy")
        if new.kept:
            note = dict.fromkeys(close, "  # close to overflow")
            names = (f"    {glob.escape(name)!r},{note.get(name, '')}" for name in new.kept)
            lines += ["keep = [", *names, "]"]
            lines.append("policy = policy.replace(keep_fp32=[*policy.keep_fp32, *keep])")
        lines.append(f"graph.config.enable_amp(True, dtype=flow.{new.dtype}, policy=policy)")
    if new.scale != old.scale:
        lines.append(_scaler_code(scaler, new.scale))
    return "\n".join(lines)
