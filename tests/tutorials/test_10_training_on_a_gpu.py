"""The claims of the notebook on GPUs, as far as a CPU can show them."""

import pytest

pytestmark = pytest.mark.slow


def timing(before, after, steps=10):
    return f"""
def time_a_step(graph, batch, clock):
    {before}
    start = clock()
    for _ in range(10):
        graph(*batch)
    {after}
    return (clock() - start) / {steps}
"""


WARM_UP, WAIT = "graph(*batch)", "graph.flush()"
WRONG_ANSWERS = {
    "check_timing": [
        ("", "which compiles, is inside your clock"),
        (timing(WARM_UP, "pass"), "still in the queue"),
        (timing(WARM_UP, WAIT), "the warm-up step is still running"),
        (timing(f"{WARM_UP}; {WAIT}", WAIT, steps=11), "Divide by"),
    ],
    "check_choice": [
        ("", "(7, 5), bfloat16 gets no tensor cores"),
        ("choose = lambda capability: (flow.float16, None)", "underflow"),
        ("choose = lambda capability: (flow.float16, flow.amp.GradScaler())", "needs no scaler"),
    ],
}


def test_all_three_precisions_learn_alike(lesson):
    accuracies = lesson.accuracy.values()
    assert min(accuracies) > 0.96 and max(accuracies) - min(accuracies) < 0.02


def test_cpu_times_come_with_their_disclaimer(lesson):
    assert ("show nothing about AMP" in lesson.printed) == (lesson.device == "cpu")


def test_amp_saves_much_memory_only_at_a_large_batch(lesson):
    memory = lesson.memory
    assert memory[256, "float16"] / memory[256, "float32"] == pytest.approx(2 / 3, abs=0.07)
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
