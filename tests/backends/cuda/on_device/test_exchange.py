"""DLPack, with CuPy on streams of its own as the other side."""

import cupy
import numpy as np
import pytest

from amptutor.formats.dtypes import DType, float32, int64
from amptutor.support.errors import DeviceError
from tests.backends.cuda.launch_plans import Accumulator


class Exported:
    """As much of a tensor as a consumer sees."""

    def __init__(self, backend, array, *, shape, dtype):
        self.backend, self.description = backend, (array, shape, dtype)

    def __dlpack__(self, **options):
        return self.backend.export(*self.description, **options)

    def __dlpack_device__(self):
        return self.backend.dlpack_device()


def queue_upload(values):
    """A CuPy array whose contents are still queued on the current stream."""
    array = cupy.empty(shape=values.shape, dtype=values.dtype)
    array.data.copy_from_host_async(values.ctypes.data, values.nbytes)
    return array


@pytest.mark.parametrize("dtype", DType, ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 4)], ids=str)
def test_a_round_trip_keeps_shape_dtype_and_values(backend, dtype, shape):
    values = np.random.default_rng(seed=0).integers(low=0, high=5, size=shape).astype(dtype.numpy)
    ours = Exported(backend, backend.upload(values, dtype=dtype), shape=shape, dtype=dtype)
    theirs = cupy.from_dlpack(ours, copy=True)
    assert (theirs.shape, theirs.dtype) == (shape, dtype.numpy)
    array, *description = backend.adopt(theirs)
    assert description == [shape, dtype]
    assert backend.download(array, dtype=dtype).tobytes() == values.tobytes()


def test_a_consumer_waits_for_our_queued_work(backend):
    accumulator = Accumulator(backend)
    accumulator.add(np.full(shape=8, fill_value=3))
    with cupy.cuda.Stream(non_blocking=True):
        theirs = cupy.from_dlpack(Exported(backend, accumulator.state, shape=(8,), dtype=float32))
        accumulator.add(np.ones(shape=8))  # They have a copy.
        assert theirs.get().tolist() == [3] * 8


def test_exported_memory_is_not_reused_while_a_consumer_reads_it(backend):
    ours = backend.upload(np.full(shape=8, fill_value=3), dtype=float32)
    with cupy.cuda.Stream(non_blocking=True):
        theirs = cupy.from_dlpack(Exported(backend, ours, shape=(8,), dtype=float32))
        result = cupy.empty(shape=8, dtype=np.float32)
        result.data.copy_from_device_async(theirs.data, theirs.nbytes)
        del theirs
        later = [backend.upload(np.zeros(shape=8), dtype=float32) for _ in range(50)]
        backend.download(later[-1], dtype=float32)
        assert result.get().tolist() == [3] * 8


def test_we_wait_for_a_producer_which_may_then_overwrite_its_array(backend):
    values = np.arange(8, dtype=np.float32)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        theirs = queue_upload(values)
        array, _, _ = backend.adopt(theirs)
        theirs.data.memset_async(0, theirs.nbytes)
        stream.synchronize()
    np.testing.assert_array_equal(backend.download(array, dtype=float32), values)


@pytest.mark.parametrize("name", ["float16", "bool", "uint8", "int16", "uint32"])
def test_views_and_narrow_integers_are_gathered(backend, name):
    values = (np.arange(60).reshape(3, 4, 5) * 7 - 20).astype(name)
    theirs = queue_upload(values)
    for view in (lambda x: x, lambda x: x.transpose(2, 0, 1)[1:, ::-1, ::2]):
        array, shape, dtype = backend.adopt(view(theirs))
        assert dtype is int64 if "int" in name else dtype.name == name
        found = backend.download(array, dtype=dtype).reshape(shape)
        np.testing.assert_array_equal(found, view(values))


def test_what_we_cannot_hold_is_refused(backend):
    with pytest.raises(TypeError, match="complex64"):
        backend.adopt(cupy.empty(shape=3, dtype=np.complex64))
    with pytest.raises(DeviceError, match="ndarray on cuda:0, but it is on another kind"):
        backend.adopt(np.zeros(shape=3))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32"])
def test_pytorch_on_a_side_stream(backend, emulated_gpu, name):
    if emulated_gpu is not None:
        pytest.skip("needs a real GPU")
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        theirs = torch.arange(12, device="cuda").to(dtype=getattr(torch, name)).reshape(3, 4).T
        array, shape, dtype = backend.adopt(theirs)
        assert torch.equal(
            torch.from_dlpack(Exported(backend, array, shape=shape, dtype=dtype)), theirs
        )
