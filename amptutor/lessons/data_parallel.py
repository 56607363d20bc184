"""The exercises on several ranks, and a way to start ranks from a notebook."""

import math
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from amptutor.lessons.checking import (
    Mistake,
    exercise,
    given,
    given_number,
    given_numbers,
    require,
)
from amptutor.ranks.launching import python_on_ranks, run_job

_MOST_ALL_REDUCES = 20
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
    scales = given_numbers(scales)
    require(len(scales) == 3, f"Give one scale for each of the 3 ranks; you gave {len(scales)}.")
    require(len(set(scales)) == 1, "Each rank checks the sum, which is the same for all.")
    require(scales[0] != 256, "The sum is either finite or not, however many ranks overflowed.")
    require(scales[0] != 1024, "An inf in the sum is an overflow, and that changes the scale.")
    require(scales[0] == 512, f"One overflow does not lead to {scales[0]:g}: see `backoff_factor`.")
    return "One sum, one decision."


class _Waiting(BaseException):
    """A rank has reached an all-reduce whose sum is not known yet. Its argument is its share."""


def _on_ranks(finish_step: Callable[..., object], gradients: list[float]) -> list[object]:
    """Each rank's result. All start again for each all-reduce, with the earlier sums known."""
    sums: list[Any] = []

    def run(gradient: float) -> object:
        known = list(sums)

        def all_reduce(share: Any) -> Any:
            if not known:
                raise _Waiting(share)
            return known.pop(0)

        try:
            return given(finish_step(gradient, all_reduce, len(gradients)))
        except _Waiting as waiting:
            return waiting

    for _ in range(_MOST_ALL_REDUCES):
        results = [run(gradient) for gradient in gradients]
        shares = [result.args[0] for result in results if isinstance(result, _Waiting)]
        if not shares:
            return results
        require(
            len(shares) == len(results),
            f"With the gradients {gradients}, one rank returns while another waits in "
            "`all_reduce`. Every rank must call it, even after an overflow, or the others hang.",
        )
        with np.errstate(invalid="ignore"):
            sums.append(sum(shares))
    raise Mistake("It calls `all_reduce` again and again. Once is enough.")


@exercise
def check_step(finish_step: Callable[..., object]) -> str:
    """A hand-written step that returns the mean gradient on every rank, or None on every rank."""
    for gradients in ([1.0, 3.0], [-1.0, -2.0, -6.0], [5.0, -5.0], [7e4, 9e4]):
        results, mean = _on_ranks(finish_step, gradients), sum(gradients) / len(gradients)
        require(
            all(
                r is not None and math.isclose(given_number(r), mean, abs_tol=1e-9) for r in results
            ),
            f"With the gradients {gradients}, the ranks return {results}. Nothing overflowed, so "
            f"each should return the mean gradient, {mean:g}.",
        )
    inf = math.inf
    for gradients in ([1.0, inf], [-inf, 1.0, 2.0], [-inf, inf], [math.nan, 1.0]):
        results = _on_ranks(finish_step, gradients)
        require(
            all(result is None for result in results),
            f"With the gradients {gradients}, the ranks return {results}. The sum is "
            f"{sum(gradients)}, so every rank must skip.",
        )
    return "All ranks take the same mean, or all skip."
