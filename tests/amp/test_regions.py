from concurrent.futures import ThreadPoolExecutor

import pytest

import amptutor as flow
from amptutor import nn
from amptutor.amp import auto_cast
from tests.engine import FunctionGraph, explain

X = flow.ones(2, 2)


def is_half_now():
    return (X @ X).dtype is flow.float16


def nested(x):
    products = [x @ x]
    with auto_cast(enable=False):
        products.append(x @ x)
        with auto_cast(enable=True):
            products.append(x @ x)
            with auto_cast(enable=False):
                products.append(x @ x)
            products.append(x @ x)
        products.append(x @ x)
    return [*products, x @ x]


ALTERNATING = [True, False, True, False, True, False, True]


@pytest.mark.parametrize("policy", ["default", "pytorch"])
def test_the_innermost_of_three_regions_decides(policy):
    plan = explain(nested, X, policy=policy)
    assert [op.should_auto_cast for op in plan.ops] == ALTERNATING
    assert [op.dtype is flow.float16 for op in plan.ops] == ALTERNATING
    assert "inside auto_cast(enable=False)" in plan.ops[1].reason


def test_eager_regions_nest_alike_and_inherit_the_dtype():
    with auto_cast(enable=True, dtype=flow.bfloat16):
        assert [product.dtype is flow.bfloat16 for product in nested(X)] == ALTERNATING


def test_with_amp_off_the_flag_has_no_effect():
    plan = explain(nested, X, amp=None)
    assert [op.should_auto_cast for op in plan.ops] == [False, *ALTERNATING[1:-1], False]
    assert {op.dtype for op in plan.ops} == {flow.float32} and not plan.casts


class Exact(nn.Linear):
    @auto_cast(enable=False)
    def forward(self, input):
        return super().forward(input)


def test_a_region_in_a_module_is_black_in_both_passes_and_taints_what_follows():
    model = nn.Sequential(nn.Linear(2, 2), Exact(2, 2), nn.Tanh(), nn.Linear(2, 2))
    sgd = flow.optim.SGD(model.parameters())
    plan = nn.TrainGraph(model, nn.functional.mse_loss, sgd, amp=flow.float16).explain(X, X)
    assert [op.dtype.is_half for op in plan.ops] == [True, False, False, True, False]
    assert "model.1/linear_0 taints it" in plan.ops[2].reason
    gradients = [node for node in plan.stages["train_step"] if node.op == "linear_grad"]
    assert {(node.name.split("/")[0], node.dtype.name) for node in gradients} == {
        ("model.0", "float16"),
        ("model.1", "float32"),
        ("model.3", "float16"),
    }


def test_a_region_left_by_an_exception_is_over():
    def recovering(x):
        with pytest.raises(KeyError), auto_cast(enable=False):
            raise KeyError
        return x @ x

    assert explain(recovering, X).ops[0].should_auto_cast
    with pytest.raises(KeyError), auto_cast(enable=True):
        raise KeyError
    assert not is_half_now()


def test_only_a_region_around_the_matmul_cures_its_overflow(device):
    def build(x):
        product = x @ x
        with auto_cast(enable=False):
            after, around = product * 1, x @ x
        return after, x.float() @ x.float(), flow.amp.black_identity(x) @ x, around

    results = FunctionGraph(build, amp=flow.float16)(flow.tensor([[300.0]], device=device))
    assert [result.item() for result in results] == [float("inf")] * 3 + [90000]


def test_custom_lists_hold_inside_the_region_and_its_children():
    def build(x):
        with auto_cast(custom_white_list=["exp"], custom_black_list=["matmul"]):
            inside = [x.exp(), x @ x]
            with auto_cast(custom_white_list=["matmul"]):
                inside += [x.exp(), x @ x]
        return [*inside, x.exp(), x @ x]

    expected = [True, False, True, True, False, True]
    plan = explain(build, X)
    assert [op.dtype.is_half for op in plan.ops] == expected
    assert [op.op_class == "white" for op in plan.ops] == expected
    with auto_cast(enable=True):
        assert [result.dtype.is_half for result in build(X)] == expected


def test_in_a_graph_a_regions_dtype_must_be_the_graphs():
    build = auto_cast(dtype=flow.bfloat16)(lambda x: x @ x)
    assert explain(build, X, amp=flow.bfloat16).ops[0].dtype is flow.bfloat16
    with pytest.raises(flow.GraphError, match=r"(?s)asks for bfloat16.*test_regions\.py"):
        explain(build, X, amp=flow.float16)


@pytest.mark.parametrize(("amp", "expected"), [(None, 90000), (flow.float16, float("inf"))])
def test_a_region_around_a_call_does_not_reach_into_it(amp, expected):
    with auto_cast(enable=amp is None):
        assert FunctionGraph(lambda x: x @ x, amp=amp)([[300.0]]).item() == expected
        assert is_half_now() is (amp is None)


def test_regions_are_per_thread():
    with ThreadPoolExecutor(max_workers=1) as other, auto_cast(enable=True):
        assert is_half_now() and not other.submit(is_half_now).result()


def test_a_generator_that_yields_inside_a_block_leaks_no_region():
    @auto_cast(enable=True)
    def generate():
        yield is_half_now()
        with auto_cast(enable=False):
            yield is_half_now()
        yield is_half_now()

    assert [(item, is_half_now()) for item in generate()] == [(on, False) for on in ALTERNATING[:3]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"enable": "cuda"}, TypeError, "takes no device"),
        ({"enable": nested}, TypeError, "needs parentheses"),
        ({"dtype": flow.float32}, ValueError, "float16 or amptutor.bfloat16"),
        ({"custom_white_list": ["matmull"]}, ValueError, "Did you mean 'matmul'"),
        ({"custom_white_list": ["exp"], "custom_black_list": ["exp"]}, ValueError, "both"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        auto_cast(**arguments)
