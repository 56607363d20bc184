import numpy as np
import pytest

import amptutor as flow


def test_the_names_that_other_frameworks_scripts_use():
    array = np.arange(3)
    x = flow.from_numpy(array)
    array[0] = 7
    assert (x.tolist(), x.dtype) == ([0, 1, 2], flow.long)
    assert x.to(device=flow.device("cpu"), dtype=flow.half).dtype is flow.float16
    assert (flow.float, flow.double, flow.int) == (flow.float32, flow.float64, flow.int32)
    with pytest.raises(flow.DeviceError, match="'cpu', 'cuda'"):
        flow.device("tpu")
