"""Cutting arrays into batches, in an order that depends on the seed alone."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amptutor.ranks.world import Place
from amptutor.support.checks import check_flag, check_integer

Batch = tuple[NDArray[Any], NDArray[Any]]


class Batches:
    """Pairs (x, y). Like a DataLoader it has a length, and each loop over it starts afresh."""

    def __init__(
        self,
        x: NDArray[Any],
        y: NDArray[Any],
        batch_size: int,
        *,
        steps: int | None,
        epochs: int | None,
        seed: int,
        shuffle: bool,
        place: Place,
    ) -> None:
        if steps is not None and epochs is not None:
            raise ValueError(f"Give steps or epochs, not both; got {steps=} and {epochs=}.")
        self._x, self._y = x, y
        self._rank, self._ranks = place.rank, place.size
        # That of all ranks together. They cut the same batches, and each takes its share.
        self._batch_size = check_integer("batch_size", batch_size, at_least=1) * place.size
        self._steps = None if steps is None else check_integer("steps", steps, at_least=0)
        self._epochs = 1 if epochs is None else check_integer("epochs", epochs, at_least=0)
        self._seed = check_integer("seed", seed, at_least=0)
        self._shuffle = check_flag("shuffle", shuffle)
        self._cursor: Iterator[Batch] | None = None

    def __len__(self) -> int:
        if self._steps is not None:
            return self._steps
        return self._epochs * len(range(0, len(self._x), self._batch_size))

    def __iter__(self) -> Iterator[Batch]:
        chosen = self._by_epochs() if self._steps is None else self._by_steps(self._steps)
        return ((self._x[rows], self._y[rows]) for rows in map(self._share, chosen))

    def __next__(self) -> Batch:
        """One batch after another, for stepping by hand. Loops keep their own place."""
        self._cursor = self._cursor or iter(self)
        return next(self._cursor)

    def __repr__(self) -> str:
        return f"<{len(self):,} batches of {self._batch_size // self._ranks:,}>"

    def _share(self, rows: NDArray[np.intp]) -> NDArray[np.intp]:
        """A last batch that does not divide evenly repeats its first examples."""
        if self._ranks == 1:
            return rows
        shares = np.resize(rows, (self._ranks, -(-len(rows) // self._ranks)))
        return np.asarray(shares[self._rank])

    def _orders(self) -> Iterator[NDArray[np.intp]]:
        generator = np.random.default_rng(self._seed)
        while True:
            yield generator.permutation(len(self._x)) if self._shuffle else np.arange(len(self._x))

    def _by_epochs(self) -> Iterator[NDArray[np.intp]]:
        for _, order in zip(range(self._epochs), self._orders(), strict=False):
            for start in range(0, len(order), self._batch_size):
                yield order[start : start + self._batch_size]

    def _by_steps(self, steps: int) -> Iterator[NDArray[np.intp]]:
        # A batch runs on into the next epoch, so that all have one shape and a graph compiles once.
        orders = self._orders()
        waiting = next(orders)
        for _ in range(steps):
            while len(waiting) < self._batch_size:
                waiting = np.concatenate([waiting, next(orders)])
            yield waiting[: self._batch_size]
            waiting = waiting[self._batch_size :]
