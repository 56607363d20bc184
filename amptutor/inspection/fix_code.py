"""Tested settings as the lines that give them to a graph."""

import glob
import math
from collections.abc import Sequence

from amptutor.amp.policy import Policy
from amptutor.amp.policy_code import UserNames, amp_code, recipe_code
from amptutor.amp.scaler import Scaler
from amptutor.observe.replays import Settings
from amptutor.runtime.members import Members
from amptutor.support.names import stored_attributes, user_namespaces

_SCALER_DEFAULTS = {
    "growth_factor": 2.0,
    "backoff_factor": 0.5,
    "growth_interval": 2000,
    "min_scale": 1.0,
}


def _scaler_code(scaler: Scaler | None, scale: float, names: UserNames) -> str:
    """The scaler that the graph has, with another scale. With none, a dynamic one."""
    number = f"2.0**{math.log2(scale):.0f}"
    setting = f"{names.graph}.set_grad_scaler({names.flow}.amp."
    if scaler is not None and scaler._rule is None:
        return f"{setting}StaticGradScaler(scale_factor={number}))"
    rule = scaler._rule._asdict() if scaler and scaler._rule else {}
    changed = "".join(f", {k}={v!r}" for k, v in rule.items() if v != _SCALER_DEFAULTS[k])
    return f"{setting}GradScaler(init_scale={number}{changed}))"


def fix_code(
    members: Members, policy: Policy, old: Settings, new: Settings, close: Sequence[str]
) -> str:
    """`policy` is the graph's, with `new.kept` in it."""

    def is_graph(value: object) -> bool:
        parts = stored_attributes(value).get("_graph_parts")
        return parts is not None and parts.counters is members.setup.counters

    names = UserNames.around(is_graph, user_namespaces())
    lines = list(names.preamble)
    if new.dtype is not None and (new.kept or new.dtype is not old.dtype):
        notes: dict[object, str] = {glob.escape(name): "close to overflow" for name in close}
        lines += amp_code(policy, new.dtype, names, notes)
    if new.scale != old.scale:
        lines.append(_scaler_code(members.scaler, new.scale, names))
    if new.recipe != old.recipe:
        lines.append(recipe_code(new.recipe, names))
    return "\n".join(lines)
