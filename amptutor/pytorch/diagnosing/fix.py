"""A tested fix for a PyTorch model."""

import warnings
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch

from amptutor.diagnosis.fix import Fix, describe_fix
from amptutor.diagnosis.search import Candidate
from amptutor.observe.replays import Replay
from amptutor.pytorch.diagnosing.edits import Edit, better_remedies, edits_for
from amptutor.pytorch.diagnosing.op_records import torch_dtype
from amptutor.pytorch.diagnosing.patches import Patch
from amptutor.pytorch.diagnosing.replayer import TorchReplayer


@dataclass(frozen=True, repr=False)
class TorchFix(Fix):
    """`dtype` is PyTorch's, for `torch.autocast`."""

    edits: tuple[Edit, ...] = ()
    loss_fn: Any = field(default=None, repr=False)  # the one that was given, with its ops fixed
    _patch: Patch = field(default=Patch(), repr=False)
    _optimizer: Any = field(default=None, repr=False)

    def apply(self, model: Any, optimizer: Any = None) -> Any:
        """Changes `model` in place, and returns it.

        The optimizer's state follows. By default that is the optimizer that was diagnosed, if it
        trains this model.
        """
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"apply takes a torch.nn.Module, but got {type(model).__name__}.")
        if replace(self._patch, loss_ops={}) == Patch():
            warnings.warn(
                f"This fix changes nothing in the model. It belongs in your loop:\n{self.code}",
                stacklevel=2,
            )
        elif self._patch.unreached_ops:
            warnings.warn(
                "A part of this fix is in your loss, and not in the model. Use fix.loss_fn if you "
                f"passed a loss_fn, or else this code:\n{self.code}",
                stacklevel=2,
            )
        self._patch.apply(model)
        if optimizer is None and self._optimizer is not None:
            trained = {id(p) for group in self._optimizer.param_groups for p in group["params"]}
            optimizer = self._optimizer if trained & set(map(id, model.parameters())) else None
        if optimizer is not None:
            self._patch.apply_to_optimizer(model, optimizer)
        return model

    def _sections(self) -> list[tuple[str, str]]:
        edits = [(f"Or by hand (not tested), at {e.source}:", e.replacement) for e in self.edits]
        return [*edits, *super()._sections()]


def describe_torch_fix(replayer: TorchReplayer, candidate: Candidate, shown: Replay) -> TorchFix:
    fix, settings, job = describe_fix(replayer, candidate, shown), candidate.settings, replayer.job
    patch, dtype, text = replayer.patch(settings), replayer.new_dtype(settings), fix.text
    if dtype is not None and fix.dtype is None:
        text += f" Run the model under autocast in {dtype}: these are its master weights."
    if patch.unreached_ops:
        text += " Part of this is in your loss, which fix.apply(model) cannot reach."
    sites = ((name, replayer.called[name].site) for name in candidate.needed)
    if remedies := dict.fromkeys(better_remedies(sites, shown)):
        text += f" Often better, but not tested here: {'; '.join(remedies)}."
    device = "cuda" if job.like_cuda else job.device.type
    common = {each.name: getattr(fix, each.name) for each in fields(fix)}
    common.update(text=text, dtype=dtype and torch_dtype(dtype))
    return TorchFix(
        **common,
        edits=edits_for(map(replayer.maker, settings.kept), device),
        loss_fn=patch.wrapped(job.loss_fn),
        _patch=patch,
        _optimizer=job.optimizer,
    )
