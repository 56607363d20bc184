"""The amax histories of a graph's delayed scaling. They are state, as running statistics are."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from amptutor.compiler.recipe import HistorySlot
from amptutor.formats.dtypes import HostArray, float32
from amptutor.frontend import Tensor, creation, state
from amptutor.frontend.state import Restoration
from amptutor.support.errors import CheckpointError


def _checked(key: object, saved: Any) -> HostArray:
    is_array = isinstance(saved, Tensor | np.ndarray)
    amaxes = np.asarray(saved, np.float32) if is_array else np.float32(-1)
    if amaxes.ndim != 1 or not np.all(np.isfinite(amaxes) & (amaxes >= 0)):
        raise CheckpointError(f"The amax history {key!r} must be a row of finite magnitudes.")
    return np.asarray(amaxes)


class Histories(dict[str, Tensor]):
    """By layer and tensor. Each has the latest amax first, and zeros until it is full."""

    def for_slot(self, slot: HistorySlot) -> Tensor:
        """Made on first use. With another `history_length`, the latest amaxes are kept."""
        (length,), kept = slot.shape, self.get(slot.key)
        if kept is None or kept.shape != slot.shape:
            known = np.zeros(0, np.float32) if kept is None else kept.numpy()[:length]
            padded = np.pad(known, (0, length - len(known)))
            self[slot.key] = state.make_state(creation.tensor(padded, float32))
        state.relocate(self[slot.key], slot.device)
        return self[slot.key]

    def state_dict(self) -> dict[str, Tensor]:
        return {key: history._snapshot() for key, history in self.items()}

    def _loading(self, saved: Mapping[str, Any]) -> Restoration:
        """A history that was not saved starts afresh. One may come before its layer is traced."""
        state.check_state_dict(saved)
        loaded = {key: creation.tensor(_checked(key, value)) for key, value in saved.items()}
        fitting = {k: v for k, v in loaded.items() if k in self and self[k].shape == v.shape}
        writes = [(old, fitting.get(key, creation.zeros_like(old))) for key, old in self.items()]
        new = {key: state.make_state(value) for key, value in loaded.items() if key not in fitting}
        return Restoration(writes, [lambda: self.update(new)])
