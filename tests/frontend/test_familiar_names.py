import numpy as np
import pytest

import amptutor as flow
from tests.engine import FunctionGraph


def test_the_names_that_other_frameworks_scripts_use():
    array = np.arange(3)
    x = flow.from_numpy(array)
    array[0] = 7
    assert (x.tolist(), x.dtype) == ([0, 1, 2], flow.long)
    assert x.to(device=flow.device("cpu"), dtype=flow.half).dtype is flow.float16
    assert (flow.float, flow.double, flow.int) == (flow.float32, flow.float64, flow.int32)
    with pytest.raises(flow.DeviceError, match="'cpu', 'cuda'"):
        flow.device("tpu")


def test_short_forms():
    x = flow.arange(6.0).reshape(1, 2, 3)
    assert x.mT.tolist() == [[[0, 3], [1, 4], [2, 5]]]
    assert x.clamp_min(1).clamp_max(4).flatten().tolist() == [1, 1, 2, 3, 4, 4]
    for like, draw in ((flow.rand_like, flow.rand), (flow.randn_like, flow.randn)):
        flow.manual_seed(0)
        drawn = like(x.half())
        flow.manual_seed(0)
        assert drawn.tolist() == draw(1, 2, 3, dtype=flow.half).tolist()
    scaler = flow.amp.GradScaler(8.0, 4.0, 0.25, 7)
    settings = scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()
    assert settings == (4, 0.25, 7)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bihd,bjhd->bhij", [(2, 3, 2, 4), (2, 5, 2, 4)]),
        ("...j, jk", [(2, 3, 4), (4, 2)]),
        ("...ij,...jk->...ik", [(2, 1, 2, 3), (4, 3, 2)]),
        ("ij,jk", [(2, 1), (3, 2)]),
        ("bij,jk,kl->lb", [(2, 3, 4), (4, 2), (2, 3)]),
        ("i,j", [(2,), (3,)]),
        ("i,i", [(3,), (3,)]),
        (",i->i", [(), (3,)]),
        ("ii", [(3, 3)]),
        ("ibii->bi", [(3, 2, 3, 3)]),
        ("...i->i", [(2, 3)]),
        ("bA", [(2, 3)]),
    ],
)
def test_einsum_is_pytorchs(equation, shapes):
    torch, generator = pytest.importorskip("torch"), np.random.default_rng(0)
    arrays, results = [np.array(generator.normal(size=shape), "f") for shape in shapes], []
    for library in (flow, torch):
        tensors = [library.tensor(array, requires_grad=True) for array in arrays]
        (result := library.einsum(equation, *tensors)).square().sum().backward()
        results.append([result.detach().numpy(), *(tensor.grad.numpy() for tensor in tensors)])
    in_graph = FunctionGraph(lambda *tensors: flow.einsum(equation, tensors))(*arrays)
    for ours, theirs in [*zip(*results, strict=True), (in_graph.numpy(), results[1][0])]:
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij", "is for 1 tensors"),
        ("i,ij", "does not fit"),
        ("ij,jk", "'j' has the sizes 3 and 2"),
        ("ii,jk", "two sizes"),
        ("ij,ij->k", "must be an operand's"),
        ("i1,ij", "takes letters"),
    ],
)
def test_einsum_names_the_mistake(equation, message):
    with pytest.raises(ValueError, match=message):
        flow.einsum(equation, flow.ones(2, 3), flow.ones(2, 3))
