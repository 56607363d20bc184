"""Small models that go wrong in half precision. Each function gives one, and its inputs."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Chain(nn.Module):
    """Runs `net` on the first input, and gives its result and the other inputs to `head`."""

    def __init__(self, net, head):
        super().__init__()
        self.net, self.head = net, head

    def forward(self, x, *rest):
        return self.head(self.net(x), *rest)


def linear(n_in, n_out, std=None, bias=None):
    layer = nn.Linear(n_in, n_out)
    if std is not None:
        nn.init.normal_(layer.weight, std=std)
    if bias is not None:
        nn.init.constant_(layer.bias, bias)
    return layer


class CosineScores(nn.Module):
    def forward(self, queries, documents):
        return F.normalize(queries, dim=1) @ F.normalize(documents, dim=1).T


class Retriever(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.scores = linear(32, 64, bias=2.0), CosineScores()

    def forward(self, queries, documents):
        return self.scores(self.encoder(queries), self.encoder(documents))


def cosine_ties():
    """Scores in a narrow band round to a few values, so the best match is decided by ties."""
    return Retriever(), (torch.randn(32, 32), torch.randn(200, 32))


class GaussianKL(nn.Module):
    def forward(self, mean, log_variance):
        return 0.5 * (mean.pow(2) + log_variance.exp() - 1 - log_variance).mean()


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.log_variance = linear(16, 4), linear(16, 4, std=1.3)
        self.decoder, self.kl = linear(4, 16), GaussianKL()

    def forward(self, x, noise):
        mean, log_variance = self.mean(x), self.log_variance(x)
        z = mean + noise * (0.5 * log_variance).exp()
        return F.l1_loss(self.decoder(z), x) + self.kl(mean, log_variance)


def vae():
    """exp of a log variance over 11.09."""
    model, x = VAE(), torch.randn(16, 16)
    with torch.no_grad():
        model.log_variance.weight *= 12 / model.log_variance(x).max()
    return model, (x, torch.randn(16, 4))


class FocalLoss(nn.Module):
    def forward(self, p, target):
        p = p.clamp(1e-4, 1 - 1e-4)
        missed = torch.where(target == 1, 1 - p, p)
        entropy = -(target * p.log() + (1 - target) * (1 - p).log())
        return (0.25 * missed.pow(2) * entropy).mean()


def focal_clamp():
    """1 - 1e-4 is 1 in float16, so the clamp lets log(0) through."""
    net = nn.Sequential(linear(16, 8, std=1.0), nn.Sigmoid())
    return Chain(net, FocalLoss()), (torch.randn(32, 16), (torch.rand(32, 8) < 0.2).float())


class NoisyOr(nn.Module):
    def forward(self, logits, group, target):
        none = torch.log1p(-logits.sigmoid().clamp(max=1 - 1e-6))
        total = torch.zeros(target.shape, dtype=none.dtype).scatter_add(1, group, none)
        return F.mse_loss(1 - total.exp(), target)


def noisy_or():
    """The clamp is void, log1p(-1) is -inf, the loss stays finite, and only backward is NaN."""
    group = torch.arange(4).repeat_interleave(3).repeat(16, 1)
    model = Chain(linear(16, 12, std=0.7), NoisyOr())
    return model, (torch.randn(16, 16), group, torch.rand(16, 4))


class ChunkedHeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, labels):
        ctx.save_for_backward(hidden, weight, labels)
        return F.cross_entropy((hidden @ weight.T).float(), labels)

    @staticmethod
    def backward(ctx, upstream):
        hidden, weight, labels = ctx.saved_tensors
        narrow = weight.to(hidden.dtype)
        weight_grad, hidden_grads = torch.zeros_like(narrow), []
        for rows, wanted in zip(hidden.split(2), labels.split(2), strict=False):
            slope = (rows @ narrow.T).float().softmax(1) - F.one_hot(wanted, len(weight))
            slope = (slope * upstream / len(hidden)).to(hidden.dtype)
            weight_grad += slope.T @ rows
            hidden_grads.append(slope @ narrow)
        return torch.cat(hidden_grads), weight_grad.to(weight.dtype), None


class FusedHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(0.1 * torch.randn(8, 8))

    def forward(self, hidden, labels):
        return ChunkedHeadLoss.apply(hidden, self.weight, labels)


def chunked_backward():
    """A custom backward sums the weight's gradient over 1,024 chunks in bfloat16."""
    labels = torch.multinomial(1 / torch.arange(1.0, 9.0) ** 2, 2048, replacement=True)
    return Chain(linear(8, 8, bias=1.0), FusedHead()), (torch.randn(2048, 8), labels)


class PolicyLoss(nn.Module):
    def forward(self, logits, tokens, old_log_probs, advantages):
        log_probs = logits.log_softmax(-1).gather(-1, tokens[..., None]).squeeze(-1)
        ratio = (log_probs - old_log_probs).exp()
        return -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()


def policy_ratio():
    """Logits near 60 have a step of 0.25, so an on-policy ratio leaves the clip range."""
    head, hidden = nn.Linear(32, 64, bias=False), torch.randn(8, 16, 32) + 2
    nn.init.normal_(head.weight, mean=1.0, std=0.1)
    with torch.no_grad():
        log_probs = head(hidden).log_softmax(-1)
    tokens = torch.multinomial(log_probs.exp().flatten(0, 1), 1).view(8, 16)
    old = log_probs.gather(-1, tokens[..., None]).squeeze(-1)
    advantages = torch.randn(8, 1)
    return Chain(head, PolicyLoss()), (hidden, tokens, old, advantages - advantages.mean())


class Router(nn.Module):
    def __init__(self, top):
        super().__init__()
        self.gate, self.top = nn.Linear(16, 32, bias=False), top
        nn.init.normal_(self.gate.weight, std=0.02)

    def forward(self, x):
        logits = self.gate(x)
        shares = logits.softmax(-1, dtype=torch.float32).to(logits.dtype)
        weights, chosen = shares.topk(self.top) if self.top > 1 else shares.max(-1, True)
        return weights / weights.sum(-1, keepdim=True), chosen


class Mixture(nn.Module):
    def __init__(self, top):
        super().__init__()
        self.router, self.experts = Router(top), nn.Parameter(0.25 * torch.randn(32, 16, 16))

    def forward(self, x):
        weights, chosen = self.router(x)
        return (torch.einsum("td,tkde->tke", x, self.experts[chosen]) * weights[..., None]).sum(1)


def moe_top2():
    """The router's shares are bfloat16 at topk, and near ties pick other experts."""
    return Mixture(2), (torch.randn(128, 16),)


def moe_top1():
    """Few tokens change their expert, but each of them gets another result entirely."""
    return Mixture(1), (torch.randn(128, 16),)


class StateReadout(nn.Module):
    def forward(self, query, state):
        wide = (state * query.float()[:, None, :]).sum(-1)
        return wide.to(query.dtype)


class DeltaNetStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.readout, self.norm = linear(16, 16), StateReadout(), nn.RMSNorm(16)

    def forward(self, x, state):
        return self.norm(self.readout(self.query(x), state))


def state_readout():
    """A float32 recurrent state is read out into the query's dtype, before the norm."""
    return DeltaNetStep(), (torch.randn(4, 16), 2e4 * torch.randn(4, 16, 16))


class Residual(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.norm, self.conv = nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3, padding=1)
        nn.init.normal_(self.conv.weight, std=gain)

    def forward(self, x):
        return x + self.conv(F.silu(self.norm(x)))


class Upsample(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, padding=1)
        nn.init.normal_(self.conv.weight, std=4.0)

    def forward(self, x):
        return self.conv(F.interpolate(x, scale_factor=2.0))


def diffusion_decoder():
    """Values grow from one upsampling to the next, with no norm between them."""
    layers = [nn.Conv2d(3, 8, 3, padding=1), Residual(10.0), Upsample(), Residual(10.0), Upsample()]
    layers += [Residual(10.0), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 4, 3, padding=1)]
    return nn.Sequential(*layers), (torch.randn(1, 3, 4, 4),)


class Sinusoid(nn.Module):
    def forward(self, t):
        angles = torch.outer(t.float(), torch.exp(-math.log(1e4) * torch.arange(16) / 16))
        return torch.cat([angles.cos(), angles.sin()], 1).to(t.dtype)


class TimeEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.sinusoid = Sinusoid()
        self.mlp = nn.Sequential(linear(32, 32), nn.SiLU(), linear(32, 32))

    def forward(self, t):
        return self.mlp(self.sinusoid(t.to(self.mlp[0].weight.dtype)))


def timesteps():
    """Timesteps up to 1000 are cast to the model's dtype before the sinusoid."""
    return TimeEmbedding(), (torch.linspace(997.9, 522.3, 8),)


class Attention(nn.Module):
    def __init__(self, std=None):
        super().__init__()
        self.qk, self.v = linear(16, 32, std=std), linear(16, 16)

    def forward(self, x, padding=None):
        q, k = self.qk(x).chunk(2, -1)
        scores = (q @ k.transpose(1, 2)) * 0.25
        if padding is not None:
            scores = scores.masked_fill(padding[:, None, :], -1e9)
        return scores.softmax(-1) @ self.v(x)


def mask_minus_1e9():
    """PyTorch refuses to fill a float16 tensor with -1e9."""
    padding = torch.arange(8) >= torch.tensor([[8], [5]])
    return Chain(linear(16, 16), Attention()), (torch.randn(2, 8, 16), padding)


def scores_before_scaling():
    """QK^T overflows, and would fit once scaled."""
    return nn.Sequential(nn.LayerNorm(16), Attention(std=22.0)), (torch.randn(2, 8, 16),)


class PlainNorm(nn.Module):
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()


def norm_variance():
    """The squares overflow, and the output is silently zero."""
    return nn.Sequential(linear(16, 16, std=40.0), PlainNorm(), linear(16, 4)), (
        torch.randn(8, 16),
    )


def sigmoid_then_bce():
    """CUDA autocast refuses BCELoss, whatever the numbers."""
    net = nn.Sequential(linear(16, 1), nn.Sigmoid())
    return Chain(net, nn.BCELoss()), (torch.randn(32, 16), (torch.rand(32, 1) < 0.5).float())
