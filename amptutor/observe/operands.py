"""What a linear layer was given in one step. Every source hands it over in this form."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from amptutor.amp.recipes.recipe import Recipe
from amptutor.formats.dtypes import HostArray


@dataclass(frozen=True, eq=False)
class LayerOperands:
    """One call of a linear layer, before any quantization of its own."""

    name: str  # the shortest entry of `Recipe.exclude` that leaves out this call and no other
    paths: Sequence[str]  # all that such an entry can match, the op's name first
    # Float32 matrices: "input", "weight" and, in training, "grad_output" with its loss scale.
    tensors: Mapping[str, HostArray]
    matmuls: tuple[str, ...]  # Those that ran. A first layer has no "grad_input".
    recipe: Recipe | None = None  # the one that it ran under
    histories: Mapping[str, HostArray] = field(default_factory=dict)  # of amaxes, by operand


def as_matrix(array: HostArray) -> HostArray:
    """A float32 copy, with all leading axes as rows."""
    *leading, columns = array.shape or (1,)
    with np.errstate(over="ignore"):
        return np.array(array, np.float32).reshape(math.prod(leading), columns)


def layer_names(paths: Sequence[Sequence[str]]) -> list[str]:
    """A layer goes by its module if that holds no other, and else by its op."""
    holds = Counter(path for each in paths for path in each)
    return [each[1] if len(each) > 1 and holds[each[1]] == 1 else each[0] for each in paths]
