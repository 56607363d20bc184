"""Bridges to PyTorch. It is imported only when one of them is first used."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from amptutor.pytorch.autocasting import cuda_autocast
    from amptutor.pytorch.diagnosing.compare_recipes import compare_recipes
    from amptutor.pytorch.diagnosing.diagnose import diagnose
    from amptutor.pytorch.float32_ops import ChosenOps, set_dtypes
    from amptutor.pytorch.watching import watch

__all__ = ["ChosenOps", "compare_recipes", "cuda_autocast", "diagnose", "set_dtypes", "watch"]

_HOMES = {
    "ChosenOps": "float32_ops",
    "compare_recipes": "diagnosing.compare_recipes",
    "cuda_autocast": "autocasting",
    "diagnose": "diagnosing.diagnose",
    "set_dtypes": "float32_ops",
    "watch": "watching",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError(
            f'flow.pytorch.{name} needs PyTorch. Install the extra: pip install "amptutor[torch]"',
            name="torch",
        )
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
