"""The launcher refuses what CuPy would pass on."""

import numpy as np
import pytest

from amptutor.backends.cuda import describe_launches, launches
from amptutor.backends.cuda.launches import Address, KernelParameter, define, divisor
from amptutor.formats.dtypes import float16, float32
from amptutor.kernels.primitives import Buffer, LaunchPlan, Matmul, Operand
from amptutor.support.errors import DeviceError

DATA = Buffer(size=64, dtype=float16)
PARAMETERS = {
    KernelParameter("const Pack<__half, 8>*", "data"): Address(DATA, offset=8),
    KernelParameter("unsigned", "count"): 7,
    KernelParameter("float", "factor"): np.float32(2),
    KernelParameter("Divisor", "length"): divisor(3),
}
FUNCTION = define(kind="test", parameters=tuple(PARAMETERS), body="", files=(), bounds=(128,))


def call(*, grid=(1, 1), block=128, **changes):
    arguments = [changes.get(name, argument) for (_, name), argument in PARAMETERS.items()]
    return FUNCTION.call(grid=grid, block=block, arguments=arguments)


def test_arguments_get_the_declared_types():
    data, count, factor, length = call().arguments(addresses={DATA: 4096})
    assert [x.tobytes() for x in (data, count, factor, length)] == [
        np.uint64(4096 + 16).tobytes(),
        np.uint32(7).tobytes(),
        np.float32(2).tobytes(),
        np.uint32([3, 0x55555556, 2]).tobytes(),
    ]


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("data", 4096),
        ("data", Address(Buffer(size=64, dtype=float32))),
        ("data", Address(DATA, offset=4)),
        ("data", Address(DATA, offset=64)),
        ("count", -1),
        ("count", 1 << 32),
        ("count", 7.0),
        ("factor", 2.0),
        ("factor", np.float64(2)),
        ("length", 3),
        ("length", {"value": 3}),
    ],
)
def test_a_wrong_argument_is_refused(name, argument):
    with pytest.raises(TypeError, match=f"cannot take .* {name}`"):
        call(**{name: argument})


def test_a_missing_argument_and_a_misaligned_buffer_are_refused():
    with pytest.raises(TypeError, match="takes 4 arguments, but got 1"):
        FUNCTION.call(grid=(1, 1), block=32, arguments=[None])
    with pytest.raises(TypeError, match="data aligned to 16 bytes"):
        call().arguments(addresses={DATA: 4104})


@pytest.mark.parametrize(
    ("grid", "block"), [((0, 1), 32), ((1, 65536), 32), ((1, 1), 256), ((1, 1), 48)]
)
def test_an_impossible_grid_is_refused(grid, block):
    with pytest.raises(ValueError, match="cannot run as"):
        call(grid=grid, block=block)


def test_parameters_stop_at_four_kilobytes():
    parameters = tuple(KernelParameter("double", f"p{i}") for i in range(513))
    define(kind="test", parameters=parameters[:512], body="", files=(), bounds=(32,))
    with pytest.raises(launches.TooManyParametersError):
        define(kind="test", parameters=parameters, body="", files=(), bounds=(32,))


def test_a_divisor_divides_every_position_exactly():
    values = [*range(1, 300), 641, 65537, 2**30 + 1, 2**31 - 1]
    for value, multiplier, shift in (divisor(value).values() for value in values):
        last_multiple = (2**31 - 1) // value * value
        for n in (0, value - 1, value, last_multiple - 1, last_multiple, 2**31 - 1):
            assert ((n * multiplier >> 32) + n) % 2**32 >> shift == n // value


def test_a_matrix_too_long_to_index_is_refused():
    left, right, target = (Buffer(size=n, dtype=float16) for n in (1 << 31, 1, 1 << 31))
    operands = (Operand(left, strides=(0, 1, 0)), Operand(right, strides=(0, 0, 0)))
    kernel = Matmul(1, 1 << 31, 1, 1, *operands, bias=None, target=target)
    launch_plan = LaunchPlan(inputs=(left, right), state=(), kernels=(kernel,), outputs=(target,))
    with pytest.raises(DeviceError, match="2,147,483,648. Use a smaller batch"):
        describe_launches(launch_plan)
