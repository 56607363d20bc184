import numpy as np
import pytest
import torch

import amptutor as flow
from amptutor import nn


@pytest.mark.parametrize(
    ("make", "expected", "dtype"),
    [
        (lambda: flow.tensor([1, 2]), [1, 2], flow.int64),
        (lambda: flow.tensor([1.5]), [1.5], flow.float32),
        (lambda: flow.tensor(True), True, flow.bool),
        (lambda: flow.tensor(np.ones(1)), [1], flow.float64),
        (lambda: flow.tensor(np.ones(1, dtype=np.uint8)), [1], flow.int64),
        (lambda: flow.tensor([70000], dtype=flow.bfloat16), [70144], flow.bfloat16),
        (lambda: flow.tensor(torch.ones(1, dtype=torch.int32)), [1], flow.int32),
        (lambda: flow.Tensor([1, 2]), [1, 2], flow.float32),
        (lambda: flow.Tensor(1, 2), [[0, 0]], flow.float32),
        (lambda: flow.Tensor(2), [0, 0], flow.float32),
        (lambda: flow.zeros(1, 2), [[0, 0]], flow.float32),
        (lambda: flow.ones((2,), dtype=flow.int32), [1, 1], flow.int32),
        (lambda: flow.full((1,), 7), [7], flow.int64),
        (lambda: flow.arange(3), [0, 1, 2], flow.int64),
        (lambda: flow.arange(0, 1, step=0.5), [0, 0.5], flow.float32),
    ],
)
def test_creation(make, expected, dtype):
    tensor = make()
    assert (tensor.tolist(), tensor.dtype, tensor.numpy().dtype.name) == (
        expected,
        dtype,
        dtype.name,
    )


def test_the_seed_decides_random_tensors():
    def draw(seed):
        flow.manual_seed(seed)
        return flow.rand(4000).numpy(), flow.randn(4000).numpy()

    uniform, normal = draw(seed=1)
    assert np.array_equal((uniform, normal), draw(seed=1)) and (normal != draw(seed=2)[1]).all()
    assert [uniform.mean(), normal.mean(), normal.std()] == pytest.approx([0.5, 0, 1], abs=0.05)
    assert flow.rand(4000, dtype=flow.bfloat16).max().item() < 1


def test_tensors_are_values(device):
    source = np.ones(2, dtype=np.float32)
    x = alias = flow.tensor(source, device=device)
    source[0] = x.numpy()[0] = np.asarray(x)[0] = 9
    x += 1
    assert (x.tolist(), alias.tolist()) == ([2, 2], [1, 1])


def test_dlpack_copies_both_ways():
    theirs = torch.arange(6.0).reshape(2, 3).T
    ours = flow.from_dlpack(theirs)
    theirs.zero_()
    torch.from_dlpack(ours).zero_()
    assert torch.from_dlpack(ours).tolist() == [[0, 3], [1, 4], [2, 5]]
    assert (ours + theirs).tolist() == ours.tolist()
    with pytest.raises(TypeError, match="no gradient would reach it"):
        ours + torch.ones(2, requires_grad=True)


def test_what_was_taken_from_a_parameter_outlives_a_write(device):
    w = nn.Parameter(flow.tensor([3.0], device=device))
    taken, loss = [w.detach(), w.reshape(1, 1), w.clone(), w.data], (w * w).sum()
    with pytest.raises(RuntimeError, match="no_grad"):
        w.copy_([5.0])
    with flow.no_grad():
        w.copy_([5.0])
    loss.backward()
    assert ([t.item() for t in taken], w.item(), w.grad.item()) == ([3] * 4, 5, 6)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.__setitem__(0, 1.0),
        lambda x: x.add_(1),
        lambda x: x.masked_fill_(x > 0, 0),
        lambda x: x.data.copy_(x),
        lambda x: setattr(x, "data", x),
    ],
)
def test_any_other_write_names_the_alternative(write):
    with pytest.raises(TypeError, match="where, masked_fill.*copy_"):
        write(nn.Parameter([1.0]))


def test_the_usual_hand_written_update_warns_that_it_only_rebinds():
    w = nn.Parameter([1.0])
    with flow.no_grad(), pytest.warns(UserWarning, match=r"p\.copy_\(p - step\)"):
        w -= 0.5


def test_gradients_sum_over_uses_calls_and_broadcasts(device):
    x = flow.tensor([1.0, 2.0], requires_grad=True)
    y = (x * x + x.detach() * x).to(device) * flow.ones(3, 1, device=device)
    y.sum().backward(retain_graph=True)
    assert (x.grad.tolist(), x.grad.device) == ([9, 18], "cpu")
    y.backward(gradient=np.ones((3, 2)))
    assert x.grad.tolist() == [18, 36]
    with pytest.raises(RuntimeError, match="retain_graph=True"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: flow.ones(2, requires_grad=True).backward(), ValueError, r"\.mean\(\)"),
        (lambda: flow.ones(1).backward(), RuntimeError, "requires_grad=True"),
        (lambda: flow.tensor([1], requires_grad=True), TypeError, "Only floating-point"),
        (lambda: flow.ones(2).item(), ValueError, "one element"),
        (lambda: flow.ones(2) + flow.ones(3), ValueError, r"(?s)float32\[2\].*test_tensor\.py"),
        (lambda: flow.ones(2) + "1", TypeError, "expected a tensor"),
        (lambda: flow.ones(2).half() @ flow.ones(2), TypeError, "one dtype"),
        (lambda: flow.tensor(["a"]), TypeError, "real numbers"),
        (lambda: flow.ones(1, dtype=np.float16), TypeError, "such as amptutor.float16"),
        (lambda: flow.ones(-1), ValueError, "at least 0"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
