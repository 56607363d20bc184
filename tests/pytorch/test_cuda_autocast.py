"""`cuda_autocast` against PyTorch's own CUDA autocast, which fake tensors can ask with no GPU."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import amptutor as flow
from amptutor.pytorch import internals
from amptutor.pytorch.autocast_lists import CUDA_RULES

aten = torch.ops.aten
UNARY = """acos asin cosh erfinv exp expm1 log log10 log1p log2 reciprocal rsqrt sinh tan softplus
    sum prod pdist linalg_vector_norm linalg_matrix_norm norm.Scalar relu sigmoid tanh gelu silu
    sqrt mean var neg trace"""
BINARY = """mm matmul linear linalg_vecdot atan2 cosine_similarity dist cdist huber_loss kl_div
    mse_loss smooth_l1_loss soft_margin_loss hinge_embedding_loss binary_cross_entropy_with_logits
    l1_loss pow.Tensor_Tensor cross add mul div"""
TERNARY = "addmm addcdiv addcmul margin_ranking_loss triplet_margin_loss"
M, V, B, IMAGE, VOLUME = (3, 3), (3,), (3, 3, 3), (3, 3, 3, 3), (3, 3, 3, 3, 3)
CONVOLUTION = None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1
LABELS = object()


def on(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload) if overload else getattr(aten, packet)


# Each op's arguments. A tuple is the shape of a floating tensor.
ARGUMENTS = {
    **dict.fromkeys(UNARY.split(), (M,)),
    **dict.fromkeys(BINARY.split(), (M, M)),
    **dict.fromkeys(TERNARY.split(), (M, M, M)),
    **dict.fromkeys(["cumprod", "cumsum", "softmax.int", "log_softmax.int"], (M, 1)),
    **dict.fromkeys(["prod.dim_int"], (M, 1)),
    **dict.fromkeys(["sum.dim_IntList", "logsumexp", "frobenius_norm.dim"], (M, [1])),
    **dict.fromkeys(["layer_norm", "rms_norm"], (M, [3], V)),
    **dict.fromkeys(["conv1d", "conv_transpose1d", "bmm"], (B, B)),
    **dict.fromkeys(["conv2d", "conv_transpose2d.input"], (IMAGE, IMAGE)),
    **dict.fromkeys(["conv3d", "conv_transpose3d.input"], (VOLUME, VOLUME)),
    **dict.fromkeys(["dot", "vdot"], (V, V)),
    **dict.fromkeys(["mv", "prelu"], (M, V)),
    **dict.fromkeys(["nll_loss", "multi_margin_loss", "cross_entropy_loss"], (M, LABELS)),
    **dict.fromkeys(["upsample_nearest1d", "_upsample_nearest_exact1d"], (B, [4])),
    **dict.fromkeys(["upsample_nearest2d", "_upsample_nearest_exact2d"], (IMAGE, [4, 4])),
    **dict.fromkeys(["upsample_nearest3d", "_upsample_nearest_exact3d"], (VOLUME, [4] * 3)),
    **dict.fromkeys(["upsample_bilinear2d", "upsample_bicubic2d"], (IMAGE, [4, 4], False)),
    **dict.fromkeys(["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"], (IMAGE, [4, 4], False)),
    **dict.fromkeys(["rnn_relu_cell", "rnn_tanh_cell"], (M, M, M, M)),
    **dict.fromkeys(["chain_matmul", "linalg_multi_dot", "cat", "stack"], ([M, M, M],)),
    **dict.fromkeys(["avg_pool3d", "max_pool3d", "adaptive_avg_pool3d"], (VOLUME, [2] * 3)),
    **dict.fromkeys(["reflection_pad2d", "replication_pad2d"], (IMAGE, [1] * 4)),
    "_convolution": (IMAGE, IMAGE, *CONVOLUTION, False, False, False, False),
    "_convolution.deprecated": (IMAGE, IMAGE, *CONVOLUTION, False, False, False),
    "convolution": (IMAGE, IMAGE, *CONVOLUTION),
    "conv2d.padding": (IMAGE, IMAGE, None, [1, 1], "same"),
    "addbmm": (M, B, B),
    "addmv": (V, M, V),
    "addr": (M, V, V),
    "baddbmm": (B, B, B),
    "bilinear": (M, M, B),
    "cosine_embedding_loss": (M, M, V),
    "einsum": ("ij,jk", [M, M]),
    "grid_sampler": (VOLUME, VOLUME, 0, 0, False),
    "group_norm": (B, 1, V, V),
    "index_put": (M, [LABELS], M),
    "linalg_matrix_norm.str_ord": (M, "fro"),
    "lstm_cell": (M, [M, M], (12, 3), (12, 3), (12,), (12,)),
    "multilabel_margin_loss": (V, LABELS),
    "native_layer_norm": (M, [3], V, V, 1e-5),
    "norm.ScalarOpt_dim": (M, 2, [1]),
    "nuclear_norm": (M,),
    "nuclear_norm.dim": (M, [0, 1]),
    "poisson_nll_loss": (M, M, True, False, 1e-8, 1),
    "pow.Scalar": (2.0, M),
    "pow.Tensor_Scalar": (M, 2.0),
    "renorm": (M, 2, 0, 1.0),
    "scaled_dot_product_attention": (IMAGE, IMAGE, IMAGE),
    "scatter_add": (V, 0, LABELS, V),
    "tensordot": (M, M, [1], [0]),
    "upsample_linear1d": (B, [4], False),
    "upsample_trilinear3d": (VOLUME, [4] * 3, False),
}


def result_dtype(name, dtypes, device):
    """The first floating argument has the first of `dtypes`, and the others the second."""
    first = iter(dtypes[:1])

    def make(argument):
        if argument is LABELS:
            return torch.zeros(3, dtype=torch.int64, device=device)
        if isinstance(argument, tuple):
            return torch.ones(argument, dtype=next(first, dtypes[1]), device=device)
        return list(map(make, argument)) if isinstance(argument, list) else argument

    return internals.tree_leaves(on(name)(*map(make, ARGUMENTS[name])))[0].dtype


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_each_op_has_the_dtype_that_it_has_on_cuda(half):
    mixes = [(half, half), (half, torch.float32), (torch.float32, torch.float32)]
    calls = [(name, dtypes) for name in ARGUMENTS for dtypes in mixes]
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", half)
    try:
        with FakeTensorMode():
            expected = {call: result_dtype(*call, "cuda") for call in calls}
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)
    with flow.pytorch.cuda_autocast(half):
        assert {call: result_dtype(*call, "cpu") for call in calls} == expected


def test_the_lists_are_pytorchs():
    assert set(CUDA_RULES) == set(internals.autocast_ops("AutocastCUDA"))
    not_compared = {name for name in CUDA_RULES if name not in ARGUMENTS}
    only_on_a_gpu = {n for n in not_compared if n.startswith(("cudnn", "_thnn", "_scaled_dot"))}
    assert not_compared - only_on_a_gpu == {
        "binary_cross_entropy",
        "conv_tbc",
        "gru_cell",
        "nll_loss2d",
    }


def test_bce_is_refused_and_a_given_dtype_is_kept():
    x = torch.rand(3)
    with flow.pytorch.cuda_autocast(torch.float16):
        assert x.softmax(0, torch.float16).dtype == x.sum(dtype=torch.float16).dtype == torch.half
        assert torch.arange(3).sum().dtype == torch.int64
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(x, x)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_model_can_opt_out_in_the_name_of_either_device(device):
    x = torch.ones(2, 2)
    with flow.pytorch.cuda_autocast(torch.float16):
        with torch.autocast(device, enabled=False):
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.float16


def test_an_lstm_trains_in_half():
    lstm = torch.nn.LSTM(4, 4)
    with flow.pytorch.cuda_autocast(torch.float16):
        output, _ = lstm(torch.ones(3, 2, 4))
    output.sum().backward()
    assert output.dtype == torch.float16 and lstm.weight_ih_l0.grad.any()


def test_other_threads_and_later_code_keep_the_cpus_lists():
    seen = []

    def native():
        with torch.autocast("cpu", dtype=torch.float16):
            seen.append((torch.ones(2, 2) @ torch.ones(2, 2)).exp().dtype)

    with pytest.raises(KeyError), flow.pytorch.cuda_autocast(torch.float16):
        thread = threading.Thread(target=native)
        thread.start()
        thread.join()
        raise KeyError
    native()
    assert seen == [torch.float16] * 2
    assert not torch.is_autocast_enabled("cuda")


def test_a_private_name_that_is_gone_is_named():
    with pytest.raises(RuntimeError, match="needs torch._C._gone, which PyTorch"):
        internals.private("torch._C", "_gone")
