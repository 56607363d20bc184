"""Each graph that OneFlow colored is built again from real ops, and colored by `explain`."""

import pytest

import amptutor as flow
from amptutor import nn
from tests.engine import explain, reference_cases, weights

# OneFlow's op, as our op. Inputs are 2 x 2, since shapes play no part in the coloring.
OPS = {
    **dict.fromkeys(("matmul", "broadcast_matmul", "batch_matmul"), flow.matmul),
    **dict.fromkeys(("add_n", "broadcast_add", "bias_add"), flow.add),
    "amp_white_identity": flow._C.amp_white_identity,
    "amp_black_identity": flow._C.amp_black_identity,
    "broadcast_sub": flow.sub,
    "broadcast_mul": flow.mul,
    "broadcast_div": flow.div,
    "scalar_add": lambda x: x + 2,
    "scalar_mul": lambda x: x * 2,
    "scalar_div": lambda x: x / 2,
    "scalar_pow": lambda x: x**3,
    "negative": flow.neg,
    "relu": flow.relu,
    "tanh": flow.tanh,
    "sigmoid": flow.sigmoid,
    "gelu": nn.functional.gelu,
    "exp": flow.exp,
    "softmax": lambda x: x.softmax(dim=-1),
    "reduce_sum": lambda x: x.sum(dim=0, keepdim=True),
    "concat": lambda *tensors: flow.cat(tensors, dim=0),
    "slice": lambda x: x[:2],
    "tril": flow.tril,
    "transpose": lambda x: x.transpose(0, 1),
    "reshape": lambda x: x.reshape(x.shape),
    "conv1d": flow.maximum,  # We have no conv1d. Any unlisted op of two inputs will do.
}
CASES = reference_cases("coloring_oneflow")


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_every_set_and_cast_is_oneflows(case):
    nodes = case["nodes"]
    half = flow.bfloat16 if case["name"].endswith("bf16") else flow.float16
    indices = {
        kind: [i for i, n in enumerate(nodes) if n[0] == kind] for kind in ("input", "variable")
    }
    model = weights(**{f"v{index}": flow.ones(2, 2) for index in indices["variable"]})

    def build(*inputs):
        values = dict(zip(indices["input"], inputs, strict=True))
        values |= dict(zip(indices["variable"], model.parameters(), strict=True))
        outputs = []
        for index, (op, _, sources) in enumerate(nodes):
            if op == "output":
                outputs.append(values[sources[0]])
            elif index not in values:
                values[index] = OPS[op](*(values[source] for source in sources))
        return outputs

    plan = explain(
        build, *[flow.ones(2, 2)] * len(indices["input"]), amp=half, policy="oneflow", model=model
    )

    computed = [index for index, (op, _, _) in enumerate(nodes) if op in OPS]
    number = dict(zip((op.name for op in plan.ops), computed, strict=True))
    number |= {f"input_{position}": index for position, index in enumerate(indices["input"])}
    number |= {f"model.v{index}": index for index in indices["variable"]}
    added = [{number[name] for name in sweep.added} for sweep in plan.sweeps]
    assert [op.op_class for op in plan.ops] == [nodes[index][1] for index in computed]
    assert added[:4] == [set(case[key]) for key in ("reach", "black", "candidates", "between")]
    assert sorted([*added[3], *added[4], *added[5]]) == case["half"]
    assert [number[op.name] for op in plan.ops if op.dtype is half] == case["half"]
    casts = [[number[cast.source], "half" if cast.to is half else "float32"] for cast in plan.casts]
    assert sorted(casts) == sorted(case["casts"])
