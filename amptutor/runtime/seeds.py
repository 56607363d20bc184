"""Gives each graph random numbers of its own, which `manual_seed` still decides.

The first graph to be called takes the seed itself, and each later one a seed derived from it. Two
graphs that were each made after the same `manual_seed(n)` take the same, as two runs of one script.
"""

import numpy as np

from amptutor.frontend.creation import randomness


class GraphSeed:
    # Each call of `manual_seed` makes a new generator, which so stands for that call.
    _seeding: object = None
    _taken: dict["GraphSeed", int] = {}  # noqa: RUF012  Since that call: each graph's number.

    def __init__(self) -> None:
        self._made_under = randomness.seed, randomness.generator

    def _repeats(self, other: "GraphSeed") -> bool:
        (seed, seeding), (other_seed, other_seeding) = self._made_under, other._made_under
        return seed == other_seed and seeding is not other_seeding

    def value(self, *, take: bool) -> int:
        if GraphSeed._seeding is not randomness.generator:
            GraphSeed._seeding, GraphSeed._taken = randomness.generator, {}
        number = self._taken.get(self)
        if number is None:
            used = {n for other, n in self._taken.items() if not self._repeats(other)}
            number = min(set(range(len(used) + 1)) - used)
        if take:
            self._taken[self] = number
        derived = np.random.SeedSequence([randomness.seed, number]).generate_state(1, np.uint64)
        return int(derived[0] >> 1) if number else randomness.seed
