"""Each translation against PyTorch: values and gradients. One export serves a whole family."""

import pytest
import torch
import torch.nn.functional as F

import amptutor as flow
from tests.pytorch.importing.comparing import (
    Function,
    Inference,
    assert_close,
    assert_same_results,
)

pytestmark = pytest.mark.filterwarnings("ignore:Under torch.autocast")


def arithmetic(x):
    y, positive = x.flip(0), x.abs() + 0.5
    return [
        *(torch.add(x, y, alpha=2), torch.sub(x, 1, alpha=3), 2 - x, torch.rsub(x, y, alpha=2)),
        *(x / positive, 2 / positive, torch.div(x, 0.3, rounding_mode="trunc").detach(), x % 0.7),
        *(torch.div(x, 0.3, rounding_mode="floor").detach(), torch.addcmul(x, x, y, value=0.5)),
        *(2**x, positive**y, x.ceil(), x.floor(), -x, x.square(), x.exp(), x.sin(), x.cos()),
        *(positive.log2(), positive.log10(), positive.log1p(), positive.sqrt(), x.erf()),
        *(x.clamp(min=0), x.clamp_max(0.1), x.clamp_min(0.1), x.clip(-1, 1), x.maximum(y)),
        *(F.hardtanh(x), F.relu6(x), F.hardswish(x), F.hardsigmoid(x), F.elu(x, 0.5), F.silu(x)),
        *(F.gelu(x, approximate="tanh"), F.leaky_relu(x, 0.2), F.softplus(x, 2), x.sigmoid()),
        *((x > 0) & (y <= 0) | ~(x != y), x.isnan(), torch.where(x > 0, 1.0, y), x.long()),
    ]


def reductions(x):
    return [
        *(x.sum(), x.sum((0, 2), keepdim=True), x.mean(), x.amax(), x.amin(1), x.max()),
        *(*x.max(1), *x.min(0, keepdim=True), x.argmax(), x.argmin(1), x.logsumexp((0, 1))),
        *(x.var(), x.var(unbiased=False), x.var(1, unbiased=False, keepdim=True), x.std(1)),
        *(x.var(dim=1, correction=2), x.norm(), x.norm(p=1, dim=1), F.normalize(x), x.cumsum(2)),
        *((x > 0).any(), (x > 0).all(1), (x > 0).sum(1), x.softmax(0), x.log_softmax(-1)),
        *(x.softmax(1, dtype=torch.float64), x.diff(prepend=x[..., :1])),
    ]


def products(x):
    a, b = x[0], x[1].T
    return [
        *(a @ b, a.mm(b), x.bmm(x.mT), a.mv(b[:, 0]), torch.outer(a[0], b[0])),
        *(torch.addmm(b[0], a, b), torch.addmm(a[:, :3], a, b, beta=2, alpha=3)),
        *(torch.baddbmm(a[:, :3], x, x.mT, alpha=0.5), torch.einsum("bij,bkj->bki", x, x + 1)),
        *(torch.einsum("...j,jk", x, b), torch.einsum("bij->j", x), torch.einsum("ij,ij", a, a)),
        torch.einsum("bij,jk,kl->lb", x, b, a),
    ]


def views(x):
    index = torch.tensor([2, 0, 2])
    return [
        *(x[:, 1:, ::2], x[-1, None, ..., -2], x[:, index], x[:, index, index], x.narrow(1, 1, 2)),
        *(x.unflatten(2, (2, -1)), x.movedim(0, -1), x.swapaxes(0, 1), x.roll(1, 2), x.roll(5)),
        *(*x.split(3, dim=2), *x.split([1, 2], dim=1), *x.chunk(2, dim=1), *x.unbind()),
        *(torch.cat([x, x], 1), torch.stack([x, x], -1), x.repeat(1, 2, 1), x.tril(), x.triu(1)),
        *(x.repeat_interleave(2, dim=1), x[:1].expand_as(x), x[:1].squeeze(), x.flatten(1)),
        *(x.index_select(1, index), x.gather(1, index.expand(2, 1, 3)), F.one_hot(index, 4)),
        *(F.pad(x, (1, 2), value=3.0), F.pad(x, (1, 1), mode="reflect"), x + torch.eye(3, 4)),
        *(x + torch.linspace(0, 1, 4), x + torch.arange(1, 3, 0.5), x.new_full((2,), 7)),
    ]


def layers(x):
    image, labels, chances = x.reshape(1, 2, 3, 4), torch.tensor([0, 3, 1]), x.detach().sigmoid()
    return [
        F.conv1d(x, x[:, :, :2], stride=2, padding=1),
        F.conv2d(image, image[:, :, :, :3], padding="same"),
        *(F.max_pool2d(image, 2), F.avg_pool2d(image, 2, stride=1, padding=1)),
        *(F.group_norm(x, 3, x[0, :, 0]), F.rms_norm(x, (4,)), F.layer_norm(x, (3, 4), eps=0.1)),
        F.embedding(labels % 3, x[0], padding_idx=1),
        F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.3),
        F.cross_entropy(x[0], labels, reduction="sum", ignore_index=3, label_smoothing=0.1),
        *(
            F.nll_loss(x[0], labels, reduction="none"),
            F.mse_loss(x[0], x[1]),
            F.l1_loss(x[0], x[1]),
        ),
        F.smooth_l1_loss(x[0], x[1], beta=0.5),
        F.binary_cross_entropy((2 * x).sigmoid(), chances, reduction="sum"),
        F.binary_cross_entropy_with_logits(2 * x, chances, pos_weight=chances[0]),
    ]


def writes(x):
    shifted = x.new_zeros(2, 3, 4)
    earlier_view = shifted[1]
    shifted[..., 1:] = x[..., :-1]
    shifted[..., 0] = 7
    shifted.transpose(0, 2)[1].mul_(3)
    scaled = x * 2
    flat = scaled.view(-1)
    scaled += 1
    scaled[x > 1] = -1
    flat[3] = x[0, 0, 0]
    mask = x > 0
    mask &= x < 1
    return [shifted, earlier_view, scaled, flat, (x + 1).unsqueeze_(0).relu_(), mask]


@pytest.mark.parametrize("function", [arithmetic, reductions, products, views, layers, writes])
def test_values_and_gradients(function, device):
    model = Function(function, shape=(2, 3, 4))
    imported = flow.from_torch(model, example_args=(torch.randn(2, 3, 4),)).to(device)
    x = torch.randn(2, 3, 4)
    assert_same_results(imported, model, x)
    if function is writes:
        for ours, theirs in zip(Inference(imported, amp=None)(x), model(x), strict=True):
            assert_close(ours, theirs)


def test_products_are_half_as_under_cuda_autocast():
    def function(x):
        return [torch.einsum("bij,bkj->bik", x, x), torch.baddbmm(x, x, x), F.conv1d(x, x)]

    x = torch.randn(2, 3, 3)
    imported = flow.from_torch(Function(function, shape=()), example_args=(x,))
    with flow.amp.auto_cast(enable=True, dtype=flow.float16):
        assert [result.dtype for result in imported(x)] == [flow.float16] * 3


def test_random_ops_pass_the_check_and_stay_random():
    def function(x):
        return F.dropout(x, p=0.5), F.dropout2d(x, p=0.5), x + torch.randn_like(x)

    x = torch.ones(8, 8, 2, 2)
    before = torch.get_rng_state()
    imported = flow.from_torch(Function(function, shape=()), example_args=(x,))
    assert torch.equal(torch.get_rng_state(), before)
    dropped, channels, noisy = imported(x)
    assert set(dropped.flatten().tolist()) == {0, 2}
    assert set(channels.sum(dim=(2, 3)).flatten().tolist()) == {0, 8}
    assert 0.7 < noisy.std().item() < 1.3
