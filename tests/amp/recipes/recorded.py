"""torchao's and gfloat's recorded results, and our settings for each of them."""

import base64

import numpy as np

import amptutor as flow
from amptutor import nn
from amptutor.amp import Quantizer, Recipe
from amptutor.formats.float_format import FORMATS
from amptutor.frontend.dispatch import apply
from amptutor.ir.op import Op
from amptutor.ops import narrowing, quantizing
from tests.engine import FunctionGraph, reference_cases, weights

CASES = reference_cases("recipes_torchao")
PRESETS = [
    *("tf32", "fp8_unscaled", "fp8_tensorwise", "fp8_delayed", "fp8_rowwise"),
    *("fp8_blockwise", "mxfp8", "mxfp4", "nvfp4"),
]
_ROWWISE = Recipe.preset("fp8_rowwise")
_QUANTIZERS = {
    "tensorwise_e4m3": Recipe.preset("fp8_tensorwise").input,
    "tensorwise_e5m2": Recipe.preset("fp8_tensorwise").grad_output,
    "rowwise_e4m3": _ROWWISE.input,
    "mx_e4m3_rceil": Recipe.preset("mxfp8").input,
    "mx_e2m1_floor": Recipe.preset("mxfp4").input,
    "nvfp4_one_level": Quantizer("e2m1", (1, 16), "one_level"),
    "nvfp4_two_level": Recipe.preset("nvfp4").input,
    "block_1x128": Recipe.preset("fp8_blockwise").input,
    "block_16x16": Recipe.preset("fp8_blockwise").weight.replace(block=(16, 16)),
}
_RECIPES = {
    "tensorwise": "fp8_tensorwise",
    "rowwise": "fp8_rowwise",
    "rowwise_with_gw_hp": _ROWWISE.replace(
        weight_for_grad_input=_ROWWISE.weight.replace(block="tensor"),
        grad_output_for_grad_weight=None,
        input_for_grad_weight=None,
    ),
    "mx_e4m3_rceil": "mxfp8",
    "mx_e2m1_floor": "mxfp4",
}
_ROUND = Op("round_to", lambda x, to, noise=None: narrowing.saturate_to(x, FORMATS[to], noise))


def array(entry):
    return np.frombuffer(base64.b64decode(entry["f32"]), "<f4").reshape(entry["shape"])


def quantizer_for(name):
    if name in _QUANTIZERS:
        return _QUANTIZERS[name]
    _, element, rule = name.split("_")
    return Quantizer(element, (1, 32), f"mx_{rule}")


def rounded(x, to, **noise):
    return apply(_ROUND, x=x, to=to, **noise)


def _run(function, inputs, mode, device):
    tensors = [flow.tensor(each, device=device) for each in inputs]
    results = (FunctionGraph(function) if mode == "graph" else function)(*tensors)
    return {name: value.numpy() for name, value in results.items()}


def _check_quantizers(case, mode, device):
    def quantize(x):
        found = {}
        for name in case["results"]:
            quantizer = quantizer_for(name)
            found[name] = flow.amp.quantize(x, quantizer)
            for part in ("stored", "multiplier"):
                settings = {"quantizer": quantizer, "axis": 1, "part": part}
                found[name, part] = apply(quantizing.block_scales, x=x, **settings)
        return found

    found = _run(quantize, [array(case["inputs"]["x"])], mode, device)
    for name, recorded in case["results"].items():
        if (case["name"], name) == ("all_zero", "nvfp4_two_level"):  # torchao gives NaN.
            assert not found[name].any()
            continue
        np.testing.assert_array_equal(found[name], array(recorded["dequantized"]), name)
        if "scale_exponent" in recorded:  # A GPU flushes the scale 2^-127, but not its reciprocal.
            exponents = -np.log2(found[name, "multiplier"].astype(np.float64))
            assert exponents.ravel().tolist() == np.ravel(recorded["scale_exponent"]).tolist()
        for key in recorded.keys() & {"multiplier", "scale", "block_scale"}:
            stored = found[name, "stored"].ravel()
            np.testing.assert_array_equal(stored, array(recorded[key]).ravel(), name)


def _check_rounding(case, mode, device):
    inputs = [array(case["inputs"]["x"])]
    if case["kind"] == "stochastic":
        draws = array(case["inputs"]["random16"])
        # The two libraries take opposite ends of the draws for "away from zero".
        inputs.append((65535 - draws if "bf16_torchao" in case["results"] else draws) / 65536)

    def round_all(x, noise=None):
        names = {name: name.split("_")[0].replace("bf16", "bfloat16") for name in case["results"]}
        return {name: rounded(x, to, noise=noise) for name, to in names.items()}

    for name, found in _run(round_all, inputs, mode, device).items():
        np.testing.assert_array_equal(found, array(case["results"][name]["rounded"]), name)


def linear_results(x, w, grad_y, recipe, mode, device="cpu"):
    """The output and both gradients. In a graph the gradients are read off a momentum buffer."""
    model = weights(device, x=x, w=w)
    grad_y = flow.tensor(grad_y, device=device)

    def step():
        y = nn.functional.linear(model.x, model.w)
        (y * grad_y).sum().backward()
        return y

    if mode == "eager":
        with flow.amp.use_recipe(recipe):
            y = step()
        return y.numpy(), model.x.grad.numpy(), model.w.grad.numpy()
    optimizer = flow.optim.SGD(model.parameters(), lr=0.0, momentum=0.5)
    graph = FunctionGraph(step, model=model)
    graph.add_optimizer(optimizer)
    graph.config.set_recipe(recipe)
    y = graph()
    return y.numpy(), *(optimizer.state[p]["momentum_buffer"].numpy() for p in (model.x, model.w))


def _check_linear(case, mode, device):
    inputs = [array(case["inputs"][key]) for key in ("x", "w", "grad_y")]
    for name, recorded in case["results"].items():
        recipe = _RECIPES.get(name) or Recipe.uniform(quantizer_for(name))
        found = linear_results(*inputs, recipe, mode, device)
        for key, value in zip(("y", "grad_x", "grad_w"), found, strict=True):
            expected = array(recorded[key]).astype(np.float64)
            assert np.linalg.norm(value - expected) <= 1e-6 * np.linalg.norm(expected), (name, key)


def check(case, mode, device="cpu"):
    checks = {"quantize": _check_quantizers, "linear": _check_linear}
    checks.get(case["kind"], _check_rounding)(case, mode, device)
