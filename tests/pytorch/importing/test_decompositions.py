"""Ops that have no translation of their own, against PyTorch: values, gradients and dtypes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amptutor as flow
from tests.pytorch.importing.comparing import Function, Inference, assert_same_results

pytestmark = pytest.mark.filterwarnings("error:Under torch.autocast")


def activations(x):
    return [
        *(F.mish(x), F.selu(x), F.celu(x), F.glu(x), F.logsigmoid(x), F.softsign(x)),
        *(F.prelu(x, x[0, :, 0]), F.hardshrink(x), F.threshold(x, 0.1, 2.0), F.softmin(x, 1)),
        *(x.lerp(x.flip(0), 0.3), x.nan_to_num(), x.logaddexp(x * 2), x.clone().addcdiv_(x, x + 9)),
    ]


def formulas(x):
    small, positive = x.tanh() * 0.99, x.abs() + 0.1
    return [
        *(x.sign(), x.trunc(), x.fmod(0.7), x.expm1(), (x * 1e-5).expm1(), x.exp2(), x.erfc()),
        *(small.tan(), x.sinh(), x.cosh(), x.atan2(x.flip(0)), (9 * x).atan(), small.asin()),
        *(small.acos(), x.asinh(), (positive + 1).acosh(), small.atanh(), x.lgamma()),
        *(positive.digamma(), x.prod(), x.prod(1), x.relu().cumprod(2), (x > 0) ^ (x > 1)),
        *(x.median(), *x.median(2), *x.kthvalue(2, 1, keepdim=True), x.logcumsumexp(1)),
        F.bilinear(x[0, :, :3], x[1], x, x[0, 0, :2]),
        torch.bucketize(x.detach(), torch.tensor([-1.0, 0.0, 1.0])),
    ]


def losses(x):
    a, b, signs = x[0], x[1], torch.tensor([1.0, -1.0, 1.0])
    return [
        *(F.kl_div(a.log_softmax(1), b.softmax(1), reduction="batchmean"), F.huber_loss(a, b)),
        *(F.cosine_similarity(a, b), F.triplet_margin_loss(a, b, a.flip(0)), torch.cdist(a, b)),
        *(F.margin_ranking_loss(a[:, 0], b[:, 0], signs), F.poisson_nll_loss(a, b.abs())),
        *(*torch.var_mean(x, 1), x.norm(p="fro", dim=(1, 2)), torch.tensordot(a, b.T, 1)),
    ]


def rearrangements(x):
    image = x.reshape(1, 4, 2, 3)
    return [
        *(F.pixel_shuffle(image, 2), F.unfold(image, 2, padding=1), x.unfold(2, 2, 1)),
        *(x.diagonal(1, 1, 2), x[0, 0].diag(), x.tile(2), *x.tensor_split(3, 2), x.rot90()),
        *(*torch.meshgrid(x[0, 0], x[1, 1], indexing="ij"), x.mT.as_strided((2, 2), (1, 5), 2)),
        *(x * torch.hann_window(4), torch.einsum("bii->b", x[..., :3]), x.movedim((0, 1), (2, 0))),
        F.fold(x.reshape(1, 4, 6), (3, 4), 2),
    ]


def scatters(x):
    index, rows = torch.tensor([[[2, 0, 2, 1]], [[1, 1, 0, 1]]]), torch.tensor([2, 0, 2])
    twice, written = index.expand(2, 3, 4), x.clone()
    written[:, rows[:2]] = x[:, :2] * 3
    return [
        *(*x.sort(1, descending=True), *x.topk(2), x.argsort(0), (3 * x).round(), written),
        *(x.scatter_add(1, twice, x), x.index_add(1, rows, x, alpha=2), x.scatter(1, twice, 5.0)),
        *(
            x.scatter(1, index, x[:, 1:2]),
            x.index_copy(1, rows[:2], x[:, :2]),
            x.index_fill(1, rows, 1),
        ),
        *(x.scatter_reduce(1, twice, x * 2, how) for how in ("sum", "mean", "amax", "amin")),
        x.scatter_reduce(1, twice, x * 2, "amax", include_self=False),
        x[0].index_put((rows,), x[1], accumulate=True),
        *(x.masked_scatter(x > 0, x * 2), x.detach().histc(5, -2, 2)),
    ]


def layers(x):
    image, volume = x.reshape(1, 2, 3, 4), x.reshape(1, 1, 2, 3, 4)
    kernel = volume[..., :2, :2]
    return [
        *(F.interpolate(image, scale_factor=1.5, mode=m) for m in ("nearest", "bilinear", "area")),
        F.interpolate(image, size=(5, 2), mode="bicubic", align_corners=True),
        F.interpolate(image, size=2, mode="bilinear", antialias=True),
        *(F.interpolate(x, size=7, mode="linear"), F.conv_transpose1d(x[:, :2], x, stride=2)),
        F.conv_transpose2d(image, image.transpose(0, 1), stride=2, padding=1, output_padding=1),
        F.conv3d(volume, kernel, x[0, 0, :1], stride=(1, 2, 1), padding=1),
        F.conv_transpose3d(volume, kernel, stride=2, padding=(0, 1, 1)),
        *(F.max_pool1d(x, 2), F.avg_pool1d(x, 2), F.adaptive_avg_pool1d(x, 3), F.instance_norm(x)),
        *(F.max_pool3d(volume, 2, ceil_mode=True), F.avg_pool3d(volume, 2, 1, 1)),
        *(*F.adaptive_max_pool2d(image, (2, 3), True), F.adaptive_avg_pool3d(volume, (1, 2, 3))),
        F.grid_sample(image, x.reshape(1, 3, 4, 2).tanh(), align_corners=False),
        *(
            F.embedding_bag(torch.tensor([2, 0, 1]), x[0], torch.tensor([0, 1, 1]), mode=mode)
            for mode in ("mean", "max")
        ),
    ]


@pytest.mark.parametrize(
    "function", [activations, formulas, losses, rearrangements, scatters, layers]
)
def test_values_and_gradients(function):
    model = Function(function, shape=(2, 3, 4))
    imported = flow.from_torch(model, example_args=(torch.randn(2, 3, 4),))
    assert_same_results(imported, model, torch.randn(2, 3, 4))


def corners(x):
    zeros = torch.zeros(3, dtype=torch.int32)
    return [
        *(F.relu6(x), F.hardtanh(x), F.hardsigmoid(x), F.hardswish(x), F.selu(x), F.celu(x, 2.0)),
        *(x.sinc(), x.xlogy(x.flip(0).abs() + 1), x.median(), x.fmax(x.flip(1)), x.fmin(x.flip(0))),
        *(F.pdist(x), x.hypot(x + 1), torch.fake_quantize_per_tensor_affine(x, 0.4, 1, -8, 7)),
        torch.fake_quantize_per_channel_affine(x, torch.tensor([0.1, 0.3, 0.7]), zeros, 0, -8, 7),
    ]


def test_gradients_at_ties_bounds_and_large_values():
    x = torch.tensor([[0.0, 0, 0, 0], [-3, 3, 6, 1], [100, -100, -1, 1]])
    model = Function(corners, shape=x.shape)
    model.weight.data = x  # So that the gradient of the weight is that of the function.
    imported = flow.from_torch(model, example_args=(torch.ones(3, 4),))
    assert_same_results(imported, model, torch.ones(3, 4))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kind):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = kind(3, 2, num_layers=2, bidirectional=True, batch_first=True)

        def forward(self, x):
            sequence, state = self.layer(x)
            return sequence, state[-1]

    model, x = Recurrent(), torch.randn(2, 2, 3)
    imported = flow.from_torch(model, example_args=(x,))
    assert_same_results(imported, model, x)
    ops = Inference(imported).explain(x).ops
    assert {str(op.dtype) for op in ops if op.op == "linear"} == {"float16"}
    assert {op.module for op in ops if op.op == "linear"} == {"model.layer"}


def test_a_kernel_stays_one_op_with_the_class_that_cuda_gives_it():
    def function(x):
        half = x @ torch.eye(2)
        # In half, the squares inside the last two would overflow.
        return F.prelu(x, x[0, :1]), F.mish(half), half.asinh(), F.cosine_similarity(half, half)

    x = torch.full((2, 2), 1000.0)
    graph = Inference(flow.from_torch(Function(function, shape=()), example_args=(x,)))
    found = {op.op: str(op.dtype) for op in graph.explain(x).ops if op.op.startswith("aten.")}
    assert found == {
        "aten.prelu": "float16",
        "aten.mish": "float16",
        "aten.asinh": "float16",
        "aten.cosine_similarity": "float32",
    }
    assert [r.flatten()[0].item() for r in graph(x)] == pytest.approx([1000, 1000, 7.6, 1], 1e-3)


def test_random_ops_pass_the_check_and_have_their_distributions():
    def function(x):
        chances = torch.tensor([0.1, 0.9]).expand(len(x), 2)
        return (
            x.new_empty(x.shape).bernoulli_(0.8),
            torch.bernoulli(x.detach() / 4),
            torch.empty_like(x).uniform_(2, 4),
            torch.distributions.Normal(5 * x, 2.0).rsample(),
            torch.randint(3, 6, x.shape),
            torch.multinomial(chances, 1),
            torch.empty_like(x).exponential_(4),
            torch.randperm(len(x)),
            F.alpha_dropout(0 * x, 0.2, training=True),
        )

    x = torch.ones(4000)
    flow.manual_seed(0)
    results = flow.from_torch(Function(function, shape=()), example_args=(x,))(x)
    means = [result.float().mean().item() for result in results[:7]]
    assert means == pytest.approx([0.8, 0.25, 3, 5, 4, 0.9, 0.25], rel=0.08)
    assert sorted(results[7].tolist()) == list(range(4000)) != results[7].tolist()
    assert all(result.float().std().item() > 0.1 for result in results)
