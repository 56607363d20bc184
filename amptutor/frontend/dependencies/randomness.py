"""Notices draws from Python's, NumPy's and PyTorch's generators, by their states."""

import pickle
import random
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np


class _Generator(NamedTuple):
    library: str
    read: Callable[[], Any]
    write: Callable[[Any], object]


def _access(generator: Any) -> _Generator | None:
    if isinstance(generator, random.Random) and not isinstance(generator, random.SystemRandom):
        return _Generator("Python", generator.getstate, generator.setstate)
    if isinstance(generator, np.random.RandomState):
        return _Generator("NumPy", partial(generator.get_state, legacy=False), generator.set_state)
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return _Generator("NumPy", partial(getattr, bits, "state"), partial(setattr, bits, "state"))
    if (torch := sys.modules.get("torch")) and isinstance(generator, torch.Generator):
        return _Generator(
            "PyTorch",
            lambda: generator.get_state().numpy(),
            lambda state: generator.set_state(torch.from_numpy(state)),
        )
    return None


def is_generator(value: object) -> bool:
    return isinstance(value, random.SystemRandom) or _access(value) is not None


def _global_generators() -> list[object]:
    """PyTorch's too, if the program has imported it: any of its objects may draw from them."""
    found = [getattr(draw, "__self__", None) for draw in (random.random, np.random.rand)]
    found.append(getattr(sys.modules.get("torch"), "default_generator", None))
    return [*found, *getattr(sys.modules.get("torch.cuda"), "default_generators", ())]


class Draws:
    """The states of these generators and of the global ones, from now on."""

    def __init__(self, generators: Iterable[object]) -> None:
        found = {id(each): _access(each) for each in (*generators, *_global_generators())}
        self._states = {key: (each, each.read()) for key, each in found.items() if each}

    def used(self) -> dict[int, str]:
        """The library of each generator that has been drawn from, by the generator's id."""
        return {
            key: generator.library
            for key, (generator, state) in self._states.items()
            if not _are_equal(generator.read(), state)
        }

    def undo(self) -> None:
        for key in self.used():
            generator, state = self._states[key]
            generator.write(state)


def _are_equal(first: object, second: object) -> bool:
    """States are nests of dicts, tuples and arrays."""
    return pickle.dumps(first) == pickle.dumps(second)
