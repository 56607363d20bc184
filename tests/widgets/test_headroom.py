"""Headroom over time: what the engine measures, what is kept of it, and what is drawn."""

import math

import numpy as np
import pytest

import amptutor as flow
from amptutor.observe.headroom import HeadroomLog
from amptutor.viz import headroom
from amptutor.viz.curves import plot_run
from amptutor.viz.figures import to_png
from amptutor.widgets import TrainingDashboard
from tests.engine import FunctionGraph, batch, bits, classifier, compilations
from tests.widgets.graphs import digits_graph


def samples_of(graph):
    samples = {}
    graph._step_source.register_headroom_hook(samples.__setitem__)
    return samples


def test_it_is_the_largest_half_over_the_peak_that_a_tensor_hook_sees():
    graph, peaks = digits_graph(), {}

    def note_peaks(step, entries):
        for entry in entries:
            if "/linear" in entry.name and entry.phase == "forward" and entry.origin is None:
                peaks[step, entry.module] = entry.max_abs

    samples = samples_of(graph)
    graph.register_tensor_hook(note_peaks, every=20)
    for x, y in flow.data.digits()[0].batches(batch_size=32, steps=41):
        graph(x, y)
    assert list(samples) == [*range(20), 20, 40]
    assert samples[40] == {name: 65504 / peaks[40, name] for name in ("model.fc1", "model.fc2")}


def test_measuring_changes_no_bit_and_does_not_run_build_again(device):
    watched, plain = classifier(device), classifier(device)
    plain.load_state_dict(watched.state_dict())
    samples, traces = samples_of(watched), compilations(watched)
    for step in range(22):
        for graph in (watched, plain):
            graph(*batch(seed=step))
    assert bits(watched.state_dict()) == bits(plain.state_dict())
    assert (list(samples), len(traces)) == ([*range(21)], 1) and all(samples.values())


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, -16], 4094),
        ([1e5, 1], 0),
        ([math.nan, 1], 0),
        ([0, 0], math.inf),
        ([-math.inf, -65504, 2], 32752),  # Masks.
    ],
)
def test_overflows_and_masks(values, expected, device):
    graph = FunctionGraph(lambda x: x.half())
    samples = samples_of(graph)
    graph(flow.tensor(values, dtype=flow.float32, device=device))
    graph.flush()
    assert samples == {0: {"": expected}}


@pytest.mark.parametrize(("amp", "wanted"), [(None, True), (flow.float16, False)])
def test_there_is_no_panel_in_float32_or_when_it_is_not_wanted(amp, wanted):
    graph = digits_graph(amp=amp)
    board = TrainingDashboard(graph, headroom=wanted)
    graph(np.ones((2, 64), np.float32), [0, 1])
    board._complete()
    assert board._frame["headroom"] is None


def test_a_long_log_stays_small_and_keeps_its_dips():
    log = HeadroomLog()
    for step in range(5000):
        log.add(step, {"a": 2.0 if step == 1234 else 100.0} | ({"b": 7.0} if step > 4000 else {}))
    steps, values = log.table()
    assert len(steps) <= 256 and steps[-1] == 4999 and np.diff(steps).max() < 150
    assert 1234 <= steps[values[:, 0].argmin()] < 1400 and values[:, 0].min() == 2
    assert np.isnan(values[steps <= 4000, 1]).all()
    log.add(1000, {"a": 3.0})
    assert [*log][-1] == (1000, {"a": 3.0})


def test_the_module_that_overflows_first_is_named_first():
    log, crowd = HeadroomLog(), {f"block{number}": 1000.0 + number for number in range(300)}
    log.add(0, {"$after$": 50, "culprit": 90, "idle": math.inf} | crowd)
    log.add(20, {"$after$": 50, "culprit": 0} | crowd)
    log.add(40, {"$after$": 0, "culprit": 0} | crowd)
    room = headroom.view([log], [""])
    assert [(line.label, line.summary) for line in room.lines[:3]] == [
        ("culprit", "inf or NaN by step 20"),
        ("$after$", "inf or NaN by step 40"),
        ("block0", "now 1,000×, least 1,000×"),
    ]
    assert (len(room.lines), room.note) == (48, "faint: the next 43 of 303 modules")
    figure = plot_run(flow.record(digits_graph()), log, title="")
    assert figure.axes[4].lines[-1].get_ydata().tolist() == [90, 0.3, 0.3]
    assert to_png(figure).startswith(b"\x89PNG")
