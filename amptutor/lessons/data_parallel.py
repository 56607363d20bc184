"""The exercises on several ranks, and a way to start ranks from a notebook."""

import math
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from amptutor.lessons.checking import exercise, given, require
from amptutor.ranks.launching import python_on_ranks, run_job

_HAND_BACK = """
import pickle as _pickle, amptutor.distributed as _distributed
with open(f"{_distributed.rank()}.result", "wb") as _file:
    _pickle.dump(result, _file)
"""


def mpiexec(script: str, *, ranks: int, **constants: object) -> list[Any]:
    """Runs `mpiexec -n ranks python train.py`, and returns each rank's variable `result`.

    `constants` become assignments at the top of the script.
    """
    opening = "".join(f"{name} = {value!r}\n" for name, value in constants.items())
    on_the_cpu = {"CUDA_VISIBLE_DEVICES": ""}  # A GPU would serve only one of the ranks.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(opening + script + _HAND_BACK, encoding="utf-8")
        command = [*python_on_ranks(ranks), "train.py"]
        status, output = run_job(command, folder=folder, variables=on_the_cpu)
        print(output, end="")
        files = [Path(folder, f"{rank}.result") for rank in range(ranks)]
        if status or not all(file.exists() for file in files):
            raise RuntimeError("The job did not finish. Its output, above, says why.")
        return [pickle.loads(file.read_bytes()) for file in files]


@exercise
def check_scales(scales: list[float]) -> str:
    """Three ranks' scales, from 1024, after ranks 0 and 2 overflow in one step."""
    require(len(scales) == 3, f"Give one scale for each of the 3 ranks; you gave {len(scales)}.")
    require(len(set(scales)) == 1, "Each rank checks the sum, which is the same for all.")
    require(scales[0] != 256, "The sum is either finite or not, however many ranks overflowed.")
    require(scales[0] == 512, "An inf in the sum is an overflow: see `backoff_factor`.")
    return "One sum, one decision."


@exercise
def check_step(finish_step: Callable[..., object]) -> str:
    """A hand-written step, for two ranks, that returns the mean gradient or None for a skip."""

    def on_both_ranks(*gradients: float) -> list[object]:
        arrived: list[float] = []

        def all_reduce(own: float) -> float:
            arrived.append(own)
            return sum(gradients)

        results = [given(finish_step(own, all_reduce, 2)) for own in gradients]
        require(
            len(arrived) == 2,
            "Every rank must call `all_reduce` once, even after an overflow, or the others hang.",
        )
        return results

    require(on_both_ranks(1.0, 3.0) == [2.0, 2.0], "With no overflow, return the mean gradient.")
    require(
        on_both_ranks(1.0, math.inf) == [None, None],
        "Rank 1 overflowed, and rank 0 did not skip. Which value does it check?",
    )
    require(on_both_ranks(-math.inf, math.inf) == [None, None], "-inf + inf is NaN. Skip that too.")
    return "Reduce first, check second."
