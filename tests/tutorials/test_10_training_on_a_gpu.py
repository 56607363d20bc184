"""The claims of the notebook on GPUs, as far as a CPU can show them."""

import pytest

from amptutor.backends.numba import processor
from amptutor.lessons.hardware import what_to_expect

pytestmark = pytest.mark.slow


def timing(before, after, steps=10):
    return f"""
def time_a_step(graph, batch, clock):
    {before}
    start = clock()
    for _ in range(10):
        loss = graph(*batch)
    {after}
    return (clock() - start) / {steps}
"""


WARM_UP, WAIT = "graph(*batch)", "graph.flush()"
SCALER = "flow.amp.GradScaler()"


def choice(condition="capability >= (8, 0)", new="flow.bfloat16, None", old=SCALER):
    return f"choose = lambda capability: ({new}) if {condition} else (flow.float16, {old})"


RIGHT_ANSWERS = {
    "check_timing": [
        timing(f"{WARM_UP}.item()", "loss.item()"),
        timing(f"float({WARM_UP})", "loss.detach().cpu().numpy()"),
        timing(f"{WARM_UP}; flow.cuda.synchronize()", "flow.cuda.synchronize()"),
        timing(f"{WARM_UP}.to('cpu')", "f'{loss:.3f}'"),
        timing(f"{WARM_UP}.item()", "sum([loss, loss]).item()"),
        """
def time_a_step(graph, batch, clock):
    times = []
    for _ in range(5):
        start = clock()
        graph(*batch)
        graph.flush()
        times.append(clock() - start)
    return min(times)
""",
    ],
    "check_choice": [
        choice("capability[0] >= 8"),
        choice(new="flow.bfloat16, flow.amp.GradScaler(enabled=False)"),
        choice("capability > (7, 5)", old="flow.amp.GradScaler(init_scale=1024)"),
    ],
}
WRONG_ANSWERS = {
    "check_timing": [
        ("", "which compiles, is inside your clock"),
        (timing("pass", "loss.item()"), "which compiles, is inside your clock"),
        (timing(WARM_UP, "pass"), "still in the queue"),
        (timing(WARM_UP, WAIT), "an earlier step is still running"),
        (timing(WARM_UP, WAIT).replace("10", "1000"), "an earlier step is still running"),
        (timing(WARM_UP, "loss.item()"), "an earlier step is still running"),
        (timing(f"{WARM_UP}; {WAIT}", WAIT, steps=11), "the number of steps"),
        (timing(f"{WARM_UP}; {WAIT}", WAIT, steps="10 * 1000"), "Return seconds"),
        ("time_a_step = lambda graph, batch, clock: 0.02", "Read `clock()`"),
        (timing(f"{WARM_UP}; {WAIT}", "loss / 10"), "still in the queue"),
        (
            timing(
                f"{WARM_UP}; {WAIT}", f"end = clock(); {WAIT}; clock(); return (end - start) / 10"
            ),
            "still in the queue",
        ),
        (timing(f"{WARM_UP}; {WAIT}", f"{WAIT}; return clock() - start / 10"), "minus the start"),
        (timing("return clock() - clock()", WAIT), "No step runs"),
        (timing(f"graph(batch); {WAIT}", WAIT), "`graph(*batch)`"),
    ],
    "check_choice": [
        ("", "(7, 5), bfloat16 gets no tensor cores"),
        (choice(old="None"), "underflow"),
        (choice(old="flow.amp.GradScaler(enabled=False)"), "underflow"),
        (choice(old="flow.amp.GradScaler"), "by calling"),
        (choice(old="flow.amp.StaticGradScaler(1024)"), "cannot back off"),
        (choice(new=f"flow.bfloat16, {SCALER}"), "Drop the scaler"),
        (choice("capability > (8, 0)"), "(8, 0) you choose float16"),
        (choice("capability[0] in (8, 9)"), "(10, 0) you choose float16"),
        (choice("capability != (7, 5)"), "(7, 0), bfloat16 gets no tensor cores"),
        (choice(new="'bfloat16', None"), "but it is `'bfloat16'`"),
    ],
}


def test_all_three_precisions_learn_alike(lesson):
    accuracies = lesson.accuracy.values()
    assert min(accuracies) > 0.96 and max(accuracies) - min(accuracies) < 0.02


def test_the_wide_step_takes_little_over_half_the_working_memory_in_either_format(lesson):
    plain = lesson.wide_bytes["float32"]
    assert lesson.wide_bytes["float16"] < 0.6 * plain > lesson.wide_bytes["bfloat16"]


def test_a_gain_in_time_is_promised_only_where_the_processor_can_give_it(lesson, monkeypatch):
    assert what_to_expect(lesson.wide) in lesson.printed
    if lesson.device == "cpu":
        assert "on NumPy" in what_to_expect(lesson.new_graph)
        for has_it in (True, False):
            monkeypatch.setattr(processor, "has_bfloat16", lambda has_it=has_it: has_it)
            assert ("can save time" in what_to_expect(lesson.wide).replace("\n", " ")) == has_it


def test_amp_saves_much_memory_only_at_a_large_batch(lesson):
    memory = lesson.memory
    assert memory[256, "float16"] / memory[256, "float32"] == pytest.approx(0.58, abs=0.04)
    assert memory[2, "float16"] / memory[2, "float32"] > 0.78


def test_the_first_kernel_is_a_cast(lesson):
    source = lesson.tiny_view.launches[0].source
    assert "narrow<__half>" in source and source in lesson.tiny_view.source


def test_a_t4_has_tensor_cores_only_for_float16(lesson):
    assert lesson.on_tensor_cores == {"float32": [0, 0], "float16": [2, 2], "bfloat16": [0, 2]}


def test_the_saving_is_in_the_activations(lesson):
    plain, mixed = lesson.cost.without_amp, lesson.cost.with_amp
    assert mixed.activations / plain.activations == pytest.approx(0.5, abs=0.02)
    assert mixed.total - mixed.activations - mixed.half_copies == plain.total - plain.activations
    assert mixed.half_copies > plain.half_copies == 0
