"""The `lesson` fixture: the notebook that the test file is named for, run on each seed."""

import pytest

from tests.tutorials.rebuild import TUTORIALS
from tests.tutorials.running import SEEDS, run_lesson


def _on(seed):
    # A run is cached in its process, so all that need it go to one worker.
    marks = [pytest.mark.xdist_group(f"tutorials-seed-{seed}")]
    return pytest.param(seed, id=f"seed{seed}", marks=marks + [pytest.mark.slow] * (seed != 0))


@pytest.fixture(params=[_on(seed) for seed in SEEDS])
def lesson(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = request.path.stem.removeprefix("test_")
    return run_lesson(TUTORIALS / f"{name}.ipynb", request.param)
