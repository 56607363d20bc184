"""ATen's random ops, from uniform and normal numbers.

Each function takes a source of those in the shape of the result, and then the op's arguments.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from amptutor.formats.dtypes import Shape, float32
from amptutor.frontend import Tensor, creation
from amptutor.frontend.functions import sorting


class DrawRequest(NamedTuple):
    """With `is_expected`, no number is random, so that a run can be compared with PyTorch's."""

    shape: Shape
    device: str
    is_expected: bool

    def uniform(self) -> Tensor:
        if self.is_expected:
            return creation.full(self.shape, 0.5, dtype=float32, device=self.device)
        return creation.rand(self.shape, device=self.device)

    def normal(self) -> Tensor:
        make = creation.zeros if self.is_expected else creation.randn
        return make(self.shape, device=self.device)


def _bernoulli(draws: DrawRequest, x: Tensor, p: Any = None) -> Any:
    chance = x.detach() if p is None else p
    return 2 * draws.uniform() * chance if draws.is_expected else draws.uniform() < chance


def _integers(draws: DrawRequest, *args: Any) -> Tensor:
    low, high = (0, *(bound for bound in args if isinstance(bound, int)))[-2:]
    if high - low > 2**24:
        raise ValueError("it draws from more than 2**24 integers")
    return (draws.uniform() * (high - low)).floor().long() + low


def _normal(draws: DrawRequest, mean: Any = 0.0, std: Any = 1.0, *size: Any) -> Any:
    return (draws.normal() * std + mean).detach()


def _exponential(draws: DrawRequest, x: Tensor | None = None, lambd: float = 1.0) -> Any:
    return -(-draws.uniform()).log1p().clamp(max=-1e-30) / lambd


def _multinomial(draws: DrawRequest, weights: Tensor, count: int, replacement: bool = False) -> Any:
    """The first to arrive, of exponential waiting times with these rates."""
    if not replacement:
        waits = _exponential(draws._replace(shape=weights.shape))
        return sorting.topk(weights.float() / waits, count)[1]
    waits = _exponential(draws._replace(shape=(*draws.shape, weights.shape[-1])))
    return (weights.float().unsqueeze(-2) / waits).argmax(-1)


RANDOM: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("rand", "rand_like"), lambda draws, *_: draws.uniform()),
    **dict.fromkeys(("randn", "randn_like"), lambda draws, *_: draws.normal()),
    **dict.fromkeys(("randint", "randint_like"), _integers),
    "randperm": lambda draws, *_: sorting.argsort(draws.uniform()),
    "uniform": lambda draws, x, low=0.0, high=1.0: draws.uniform() * (high - low) + low,
    "normal": _normal,
    "normal.default": lambda draws, x, *args: _normal(draws, *args),  # x.normal_(mean, std)
    "bernoulli": _bernoulli,
    "exponential": _exponential,
    "multinomial": _multinomial,
}
