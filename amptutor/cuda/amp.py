"""AMP under the names of PyTorch's older `torch.cuda.amp`."""

from amptutor.amp import autocasting
from amptutor.amp.autocasting import custom_bwd, custom_fwd
from amptutor.amp.scaler import GradScaler
from amptutor.formats.dtypes import DType

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]


class autocast(autocasting.autocast):
    """`amptutor.autocast("cuda", ...)`, with `enabled` as its first argument."""

    def __init__(
        self, enabled: bool = True, dtype: DType | None = None, cache_enabled: bool = True
    ) -> None:
        if callable(enabled):
            raise TypeError("autocast needs parentheses as a decorator: @autocast().")
        super().__init__("cuda", dtype, enabled, cache_enabled)
