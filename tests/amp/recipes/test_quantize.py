import math

import ml_dtypes
import numpy as np
import pytest

import amptutor as flow
from amptutor.amp import Quantizer, Recipe, quantize
from amptutor.formats.float_format import FORMATS
from tests.amp.recipes import recorded
from tests.amp.recipes.recorded import PRESETS
from tests.engine import FunctionGraph

ML_DTYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
    "bfloat16": ml_dtypes.bfloat16,
    "float16": np.float16,
}
RANDOM = np.random.default_rng(0).standard_normal((40, 200)).astype(np.float32)


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("case", recorded.CASES, ids=lambda case: case["name"])
def test_recorded_results(case, mode, device):
    recorded.check(case, mode, device)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_recorded_results_on_numba(mode):
    flow.config.cpu_kernels = "numba"
    for case in recorded.CASES:
        recorded.check(case, mode)


def all_values(name):
    bits = FORMATS[name].bits
    codes = np.arange(2**bits, dtype=np.uint8 if bits <= 8 else np.uint16)
    with np.errstate(invalid="ignore"):
        return codes.view(ML_DTYPES[name]).astype(np.float32)


@pytest.mark.parametrize("name", ML_DTYPES)
def test_every_code_means_what_it_does_in_ml_dtypes(name):
    expected, own = all_values(name), FORMATS[name]
    np.testing.assert_array_equal([own.decode(code) for code in range(len(expected))], expected)
    finite = expected[np.isfinite(expected)]
    assert (own.largest, own.smallest) == (finite.max(), finite[finite > 0].min())


@pytest.mark.parametrize("name", [name for name in ML_DTYPES if name != "e8m0"])
def test_every_code_round_trips_and_every_tie_goes_to_even(name):
    values, unscaled = all_values(name), Quantizer(name, scale=None)
    np.testing.assert_array_equal(quantize(values, unscaled).numpy(), values)
    grid = np.unique(values[np.isfinite(values)]).astype(np.float64)
    ties = ((grid[1:] + grid[:-1]) / 2).astype(np.float32)
    near = np.concatenate([ties, np.nextafter(ties, -math.inf), np.nextafter(ties, math.inf)])
    expected = near.astype(ML_DTYPES[name]).astype(np.float32)
    np.testing.assert_array_equal(quantize(near, unscaled).numpy(), expected)


def test_every_reachable_e8m0_scale_is_exact():
    scales = all_values("e8m0")[:-9]  # Above these, 448 times the scale is no float32.
    blocks = np.outer(scales, [448, -1.125]).astype(np.float32)
    np.testing.assert_array_equal(quantize(blocks, "mxfp8").numpy(), blocks)


def test_tf32_has_the_digits_of_float16_and_the_range_of_float32():
    x = (1 + np.abs(RANDOM)).astype(np.float32)
    for factor in np.float32([2.0**-100, 1, 2.0**100]):
        expected = x.astype(np.float16).astype(np.float32) * factor
        np.testing.assert_array_equal(quantize(x * factor, "tf32").numpy(), expected)


def test_finite_values_saturate():
    assert quantize([1e9, -460.0, 3e38], "fp8_unscaled").tolist() == [448, -448, 448]


@pytest.mark.parametrize("preset", PRESETS)
def test_zeros_stay_zeros_and_inf_and_nan_stay_where_they_are(preset):
    assert not quantize(np.zeros((3, 70), np.float32), preset).numpy().any()
    holed, faulty = RANDOM.copy(), RANDOM.copy()
    holed[1, :3], faulty[1, :3] = 0, [math.inf, -math.inf, math.nan]
    expected = quantize(holed, preset).numpy().copy()
    expected[1, :3] = faulty[1, :3]
    np.testing.assert_array_equal(quantize(faulty, preset).numpy(), expected)


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("factor", [1e-44, 1e-37, 1e-20, 5e37])
def test_finite_values_of_any_size_stay_finite(preset, factor):
    assert np.isfinite(quantize(RANDOM * np.float32(factor), preset).numpy()).all()


@pytest.mark.parametrize("preset", PRESETS)
def test_a_last_short_block_is_as_if_filled_with_zeros(preset):
    padded = np.pad(RANDOM, ((0, 88), (0, 56)))
    for quantizer in (Recipe.preset(preset).input, Recipe.preset(preset).weight):
        expected = quantize(padded, quantizer).numpy()[:40, :200]
        np.testing.assert_array_equal(quantize(RANDOM, quantizer).numpy(), expected)


@pytest.mark.parametrize("shape", [(), (5,), (0, 3), (3, 0), (2, 3, 40)])
@pytest.mark.parametrize("dtype", [flow.float16, flow.bfloat16, flow.float64])
def test_the_result_has_the_inputs_shape_and_dtype(shape, dtype):
    x = flow.randn(shape).to(dtype)
    result = quantize(x, "nvfp4")
    assert (result.shape, result.dtype) == (shape, dtype)
    expected = quantize(x.float(), "nvfp4").to(dtype)
    assert result.tolist() == expected.tolist()


def test_stochastic_rounding_is_unbiased_and_draws_anew_in_each_step():
    quantizer = Quantizer("e2m1", scale=None, rounding="stochastic")
    graph = FunctionGraph(lambda x: quantize(x, quantizer))
    x = np.tile(np.float32([0.1, -2.25, 3.0, 7.0]), (20_000, 1))
    first, second = graph(x).numpy(), graph(x).numpy()
    assert [sorted(set(column)) for column in first.T] == [[0, 0.5], [-3, -2], [3], [6]]
    np.testing.assert_allclose(first.mean(0), [0.1, -2.25, 3, 6], atol=0.01)
    assert (first != second).any()


def test_the_gradient_passes_straight_through():
    x = flow.tensor(RANDOM, requires_grad=True)
    (3 * quantize(x, "mxfp4")).sum().backward()
    assert (x.grad.numpy() == 3).all()


@pytest.mark.parametrize("preset", PRESETS)
def test_a_recipes_text_is_code_that_makes_it(preset):
    recipe = Recipe.preset(preset)
    for each in (recipe, recipe.replace(exclude="head"), recipe.replace(input=None, hadamard=True)):
        assert eval(repr(each), vars(flow.amp)) == each
    assert (recipe.replace(exclude=["a"]).name, recipe.replace(input=None).name) == (
        preset,
        "custom",
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Recipe.preset("fp8"), "fp8_tensorwise"),
        (lambda: Recipe(), "quantizes nothing"),
        (lambda: Recipe(input="e4m3"), "amp.Quantizer"),
        (lambda: Recipe.preset("mxfp8").replace(margin=1), "for delayed scaling"),
        (lambda: Recipe.preset("mxfp8").replace(exclude=[flow.nn.ReLU()]), "takes names"),
        (lambda: Quantizer("e8m0"), "only scales"),
        (lambda: Quantizer("tf32"), "scale=None"),
        (lambda: Quantizer("e4m3", 32), r"\(1, 32\)"),
        (lambda: Quantizer("e4m3", (1, 0)), "at least 1"),
        (lambda: Quantizer("e4m3", "row", "delayed"), "has no blocks"),
        (lambda: quantize(flow.tensor([1]), "mxfp8"), "floating-point"),
        (lambda: flow.amp.use_recipe(Quantizer("e4m3")), "Recipe.uniform"),
    ],
)
def test_bad_settings_name_their_fix(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
