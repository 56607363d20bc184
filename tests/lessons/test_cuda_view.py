"""The GPU's side of a plan, seen without a GPU."""

import re

import amptutor as flow
from amptutor.lessons.cuda_view import CudaView, commented


def view(*, amp, batch_size=64):
    layer = flow.nn.Linear(in_features=128, out_features=32, bias=False)
    sgd = flow.optim.SGD(layer.parameters(), lr=0.1, momentum=0.9)
    graph = flow.nn.TrainGraph(layer, flow.nn.functional.mse_loss, sgd, amp=amp)
    return CudaView(graph.explain(flow.zeros(batch_size, 128), flow.zeros(batch_size, 32)))


def test_the_table_numbers_every_launch_once():
    half = view(amp=flow.float16)
    spans = re.findall(r"^(\d+)(?:-(\d+))? ", repr(half), flags=re.MULTILINE)
    numbers = [n for first, last in spans for n in range(int(first), int(last or first) + 1)]
    assert numbers == list(range(1, len(half.launches) + 1))
    assert repr(half).count("matmul (tensor cores)") == half.tensor_core_launches == 2


def test_each_launch_is_named_by_its_ops_and_the_table_is_narrow():
    lines = repr(view(amp=flow.float16)).splitlines()
    matmuls = [line.split("  ")[-1] for line in lines if "matmul" in line]
    assert matmuls == ["linear", "∂ linear"]
    text = "\n".join(lines)
    places = [text.index(op) for op in ("cast", " mse_loss", "∂ mse_loss", "optimizer")]
    assert places == sorted(places) and "a copy" not in text
    assert max(map(len, lines)) <= 58


def test_comments_leave_the_kernel_as_it_was():
    source = view(amp=flow.float16).launches[0].source
    lines = commented(source).splitlines()
    assert [line for line in lines if not line.lstrip().startswith("//")] == source.splitlines()
    rounding = next(number for number, line in enumerate(lines) if "narrow<" in line)
    assert "Round to float16" in lines[rounding - 1]


def test_state_is_the_float32_weight_and_its_momentum():
    for amp in (None, flow.float16):
        counters = view(amp=amp).state_bytes - 2 * 128 * 32 * 4
        assert 0 <= counters < 256


def test_working_memory_holds_at_least_the_batch():
    small, large = (view(amp=None, batch_size=size).working_bytes for size in (64, 1064))
    assert large - small >= 1000 * (128 + 32) * 4
