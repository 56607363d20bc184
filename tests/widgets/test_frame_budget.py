from types import SimpleNamespace

import pytest

from amptutor.widgets import frame_budget


@pytest.mark.parametrize(
    ("frame_cost", "processor_share", "gap"),
    [
        pytest.param(0.0001, 1.0, 0.125, id="cheap frames"),
        pytest.param(0.003, 1.0, 0.3, id="costly frames"),
        pytest.param(0.003, 0.5, 0.6, id="a crowded machine"),
        pytest.param(0.003, 0.01, 1.0, id="a loop that waits"),
    ],
)
def test_the_gap_between_frames(monkeypatch, frame_cost, processor_share, gap):
    clock = SimpleNamespace(wall=10.0, processor=5.0)
    clock.perf_counter = lambda: clock.wall
    clock.process_time = clock.thread_time = lambda: clock.processor
    monkeypatch.setattr(frame_budget, "time", clock)
    budget = frame_budget.FrameBudget()
    assert budget.is_due()
    with budget.spending():
        clock.processor += frame_cost
    for seconds, due in [(0.98 * gap, False), (0.04 * gap, True)]:
        clock.wall += seconds
        clock.processor += seconds * processor_share
        assert budget.is_due() == due
