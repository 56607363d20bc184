"""Examples and their targets, as two NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from amptutor.data.batches import Batches
from amptutor.data.evaluation import count_correct
from amptutor.nn import Graph, Module
from amptutor.ranks.world import Place, world
from amptutor.support.checks import check_flag


class Dataset:
    """Inputs `x` and targets `y`, with one example along the first axis of each.

    float64 becomes float32, and integer or boolean targets become int64. Other arrays are kept as
    they are, without a copy.
    """

    def __init__(self, x: ArrayLike, y: ArrayLike) -> None:
        self.x = _examples("x", x)
        self.y = _examples("y", y)
        if self.y.dtype.kind in "biu":
            self.y = self.y.astype(np.int64, copy=False)
        if len(self.x) != len(self.y):
            raise ValueError(
                f"x has {len(self.x):,} examples (shape {self.x.shape}) but y has {len(self.y):,} "
                f"(shape {self.y.shape}). Put the examples along the first axis of both."
            )

    def __len__(self) -> int:
        return len(self.x)

    def __repr__(self) -> str:
        return f"Dataset(x: {self.x.dtype} {self.x.shape}, y: {self.y.dtype} {self.y.shape})"

    def batches(
        self,
        batch_size: int,
        *,
        steps: int | None = None,
        epochs: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        shard: bool = True,
    ) -> Batches:
        """Pairs (x, y) for so many `steps`, or so many `epochs`, or else for one epoch.

        With `steps` every batch is full. With `epochs` the last of each epoch may be shorter.
        Among several ranks each gets `batch_size` examples of its own, unless `shard` is off.
        """
        place = world.known_place() if check_flag("shard", shard) else Place()
        order = {"steps": steps, "epochs": epochs}
        return Batches(self.x, self.y, batch_size, **order, seed=seed, shuffle=shuffle, place=place)

    def accuracy(self, model: Module | Graph, *, batch_size: int = 512) -> float:
        """The share of examples, from 0 to 1, whose highest score is at their label.

        `model` is a module, or a graph with no optimizer. It runs in evaluation mode, without
        gradients, on its own device, and then each module is back in the mode that it had.
        """
        if self.y.dtype != np.int64:
            raise TypeError(
                f"accuracy needs class numbers in y, but y is {self.y.dtype}. "
                "If they are class numbers, make the dataset with y.astype(int)."
            )
        batches = self.batches(batch_size, shuffle=False, shard=False)
        return count_correct(model, batches) / self.y.size


def _examples(name: str, values: ArrayLike) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"The examples in {name} differ in shape. Pad them to one.") from error
    # The kind of bfloat16 is "V", which it shares with records.
    if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
        raise TypeError(
            f"{name} must hold real numbers, got {array.dtype}. To number named classes, use "
            "np.unique(names, return_inverse=True)."
        )
    if array.ndim == 0 or len(array) == 0:
        raise ValueError(f"{name} must hold at least one example, got shape {array.shape}.")
    return array.astype(np.float32) if array.dtype == np.float64 else array
