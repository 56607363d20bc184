from dataclasses import replace

import numpy as np
import pytest

from amptutor.viz.series import outline, skip_kinds
from tests.viz.runs import scripted_run


def letters(curve):
    """A letter for each step: calibrating, probing, stuck, injected, diverging, or a dot."""
    return "".join(".cpsid"[kind] for kind in skip_kinds(curve))


@pytest.mark.parametrize(
    ("story", "scale"),
    [
        ("", 8.0),
        ("....", 8.0),
        ("cc...p...p", 1024.0),
        ("cc.c...p", 1024.0),  # The first update does not end calibration; the first growth does.
        ("ccc..", 8.0),  # Reaching the floor is not being stuck there.
        ("sssss", 8.0),  # The skips that lead to the floor belong to the same collapse.
        ("c...p..sssss", 8.0),
        ("ss...p", 2.0),
    ],
)
def test_skips_are_labeled(story, scale):
    run = scripted_run([letter != "." for letter in story], scale=scale, interval=3)
    assert letters(run) == story


def test_an_injected_overflow_is_not_blamed_on_the_scale():
    run = scripted_run([1, 0, 1, 0], scale=8.0, interval=3, injected=(2, 3))
    assert letters(run) == "c.i."


@pytest.mark.parametrize(
    ("story", "losses"),
    [
        ("cc.ddd..d..", [14, 15, 15, 66, 64, 66, 68, 18, 120, 120, 2.3]),
        ("c..c.", [2, 2, 1, 9, 1]),  # One hard batch.
        ("ccc..", [1, 5, 5, 5, 4]),  # The weights have not moved yet.
        ("c..c.", [-1, -1, -3, -5, -6]),
        ("." * 21 + "c.", [0.1, *[1] * 22]),  # The first batch was an easy one.
        ("c..d.", [2, 2, 1, np.nan, 1]),
    ],
)
def test_a_loss_that_blows_up_is_not_blamed_on_the_scale(story, losses):
    run = scripted_run([letter != "." for letter in story], scale=2.0**16, interval=50)
    run["loss"][:] = losses
    assert letters(run) == story


def test_a_curve_that_joins_late_does_not_claim_calibration():
    run = scripted_run([0, 0, 0, 0, 1, 0], scale=8.0, interval=3)
    late = replace(run, columns={field: column[3:] for field, column in run.columns.items()})
    assert letters(late) == ".p."


def test_a_short_run_is_kept_whole():
    shown = outline(scripted_run([0] * 100, scale=8.0, interval=50))
    assert shown.curve["step"].tolist() == list(range(100))
    assert (shown.window, shown.means, shown.skip_counts) == (1, {}, {})


def test_a_long_run_keeps_its_ends_its_spikes_and_every_skip():
    overflows = np.arange(100_003) % 1001 == 1000
    run = scripted_run(overflows, scale=1024.0, interval=1000)
    run["loss"][[54_321, 54_322, 54_323]] = 99.0, np.nan, 1e-9
    shown = outline(run)
    steps = shown.curve["step"]
    assert len(steps) < 4000
    assert {0, 54_321, 54_322, 54_323, 100_002} <= set(steps.tolist())
    assert steps[shown.kinds > 0].tolist() == np.flatnonzero(overflows).tolist()
    assert shown.skip_counts == {"probing": 99}
    np.testing.assert_array_equal(shown.curve["loss"], run["loss"][steps])


def test_a_run_that_only_skips_stays_small_and_is_counted_in_full():
    shown = outline(scripted_run([1] * 100_000, scale=2.0**16, interval=50))
    assert len(shown.curve) < 4000
    assert shown.skip_counts == {"stuck": 100_000}
    assert set(shown.curve["loss_scale"]) == {2.0**power for power in range(17)}


def test_means_leave_out_what_is_not_finite():
    run = scripted_run([0] * 199, scale=8.0, interval=50)
    run["loss"][:6] = 1, 3, np.inf, 5, np.nan, np.nan
    shown = outline(run)
    assert shown.window == 2
    np.testing.assert_array_equal(shown.means["loss"][:3], [2, 5, np.nan])
    assert shown.means["step"][[0, -1]].tolist() == [0.5, 198]
