"""What an optimizer does to one parameter group, as a value that later edits do not reach.

Eager code runs it and the compiler traces it, so the two cannot differ.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from amptutor.formats.dtypes import TensorType, int64
from amptutor.frontend import Tensor
from amptutor.frontend.writes import Writes
from amptutor.optim.clipping import clip, total_norm
from amptutor.optim.half_weights import COMPENSATION, round_weight

Settings = Mapping[str, Any]
Slots = dict[str, Tensor]  # one parameter's moments and counts, by name


def slot_type(parameter: Tensor, slot: str) -> TensorType:
    if slot == "step":
        return TensorType((), int64)
    dtype = parameter.dtype if slot == COMPENSATION else parameter.dtype.compute
    return TensorType(parameter.shape, dtype)


class UpdateRule(NamedTuple):
    params: tuple[Tensor, ...]
    settings: Settings
    base_lr: Tensor
    slots: tuple[str, ...]
    next_weight: Callable[[Tensor, Tensor, Tensor, Slots, Settings], Tensor]

    def writes(
        self, lr: Tensor, gradients: Mapping[Tensor, Tensor], slots_of: Callable[[Tensor], Slots]
    ) -> Writes:
        """One step for the group's parameters that have a gradient."""
        settings = self.settings
        params = [parameter for parameter in self.params if parameter in gradients]
        chosen = [gradients[parameter].to(parameter.dtype.compute) for parameter in params]
        if params and settings["clip_grad_max_norm"] is not None:
            norm = total_norm(chosen, settings["clip_grad_norm_type"])
            chosen = clip(chosen, norm, settings["clip_grad_max_norm"])
        targets = dict.fromkeys((p.device, p.dtype.compute) for p in params)
        lrs = {target: lr.to(*target) for target in targets}
        writes = []
        for parameter, gradient in zip(params, chosen, strict=True):
            owned = slots_of(parameter)
            slots, dtype = dict(owned), gradient.dtype
            weight = self.next_weight(
                parameter.to(dtype), gradient, lrs[parameter.device, dtype], slots, settings
            )
            rounded = round_weight(weight, parameter.dtype, settings["weight_rounding"], slots)
            writes.append((parameter, rounded))
            writes += [(owned[slot], slots[slot]) for slot in owned]
        return writes
