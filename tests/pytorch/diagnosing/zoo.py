"""Tiny random models of the kinds that people train. Each one's output is its loss."""

import math

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

ZOO = {}


def entry(make):
    ZOO[make.__name__] = make
    return make


class OwnLoss(nn.Module):
    """Calls a transformers model with keywords, and returns its own loss."""

    def __init__(self, net, *names, **fixed):
        super().__init__()
        self.net, self.names, self.fixed = net, names, fixed

    def forward(self, *inputs):
        return self.net(**dict(zip(self.names, inputs, strict=False)), **self.fixed).loss


class Supervised(nn.Module):
    def __init__(self, net, loss=F.cross_entropy):
        super().__init__()
        self.net, self.loss = net, loss

    def forward(self, *inputs):
        return self.loss(self.net(*inputs[:-1]), inputs[-1])


def text(length=12):
    ids = torch.randint(4, 96, (2, length))
    mask = torch.ones_like(ids)
    mask[1, -3:] = 0
    return ids, mask, ids.masked_fill(mask == 0, -100)


def images(size=32):
    return torch.randn(2, 3, size, size), torch.tensor([0, 2])


SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
LM = dict(
    SMALL,
    vocab_size=96,
    num_key_value_heads=2,
    max_position_embeddings=64,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
SEQ2SEQ = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
}


def causal(config, **options):
    net = transformers.AutoModelForCausalLM.from_config(config, **options)
    return OwnLoss(net, "input_ids", "attention_mask", "labels", use_cache=False), text()


def classifier(config, size=32):
    net = transformers.AutoModelForImageClassification.from_config(config)
    return OwnLoss(net, "pixel_values", "labels"), images(size)


@entry
def llama():
    return causal(transformers.LlamaConfig(**LM))


@entry
def llama_eager_attention():
    return causal(transformers.LlamaConfig(**LM), attn_implementation="eager")


@entry
def llama_bfloat16():
    return causal(transformers.LlamaConfig(**LM), dtype=torch.bfloat16)


@entry
def llama_checkpointing():
    model, inputs = causal(transformers.LlamaConfig(**LM))
    model.net.gradient_checkpointing_enable()
    return model, inputs


class LoRA(nn.Module):
    def __init__(self, base, rank=4):
        super().__init__()
        self.base, self.drop = base, nn.Dropout(0.05)
        self.a = nn.Linear(base.in_features, rank, bias=False)
        self.b = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        y = self.base(x)
        return (y + 2.0 * self.b(self.a(self.drop(x.to(self.a.weight.dtype))))).to(y.dtype)


def with_lora(**options):
    model, inputs = causal(transformers.LlamaConfig(**LM), **options)
    model.requires_grad_(False)
    for layer in model.net.model.layers:
        attention = layer.self_attn
        attention.q_proj, attention.v_proj = LoRA(attention.q_proj), LoRA(attention.v_proj)
    return model, inputs


@entry
def lora():
    return with_lora()


@entry
def gemma2():
    return causal(transformers.Gemma2Config(**LM, head_dim=8, sliding_window=8))


@entry
def mixtral():
    return causal(transformers.MixtralConfig(**LM, num_local_experts=4, num_experts_per_tok=2))


@entry
def gpt2():
    return causal(
        transformers.GPT2Config(
            vocab_size=96,
            n_embd=32,
            n_layer=2,
            n_head=4,
            n_positions=64,
            bos_token_id=1,
            eos_token_id=2,
        )
    )


@entry
def bert():
    net = transformers.BertForMaskedLM(transformers.BertConfig(**SMALL, vocab_size=96))
    return OwnLoss(net, "input_ids", "attention_mask", "labels"), text()


@entry
def deberta_v3():
    config = transformers.DebertaV2Config(
        **SMALL,
        vocab_size=96,
        relative_attention=True,
        position_buckets=8,
        pos_att_type=["p2c", "c2p"],
        pooler_hidden_size=32,
        num_labels=3,
    )
    net = transformers.DebertaV2ForSequenceClassification(config)
    return OwnLoss(net, "input_ids", "attention_mask", "labels"), (
        *text()[:2],
        torch.tensor([0, 2]),
    )


@entry
def t5():
    config = transformers.T5Config(
        vocab_size=96,
        d_model=32,
        d_kv=8,
        d_ff=64,
        num_layers=1,
        num_heads=4,
        decoder_start_token_id=0,
    )
    net = transformers.T5ForConditionalGeneration(config)
    return OwnLoss(net, "input_ids", "attention_mask", "labels", use_cache=False), text()


@entry
def vit():
    return classifier(transformers.ViTConfig(**SMALL, image_size=32, patch_size=8, num_labels=3))


@entry
def convnext():
    return classifier(
        transformers.ConvNextConfig(
            num_stages=2, hidden_sizes=[16, 32], depths=[1, 1], num_labels=3
        )
    )


def tiny_resnet(**more):
    return transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", **more
    )


@entry
def resnet():
    return classifier(tiny_resnet(num_labels=3))


@entry
def segformer():
    config = transformers.SegformerConfig(
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[16, 32],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=16,
        num_labels=3,
    )
    net = transformers.SegformerForSemanticSegmentation(config)
    return OwnLoss(net, "pixel_values", "labels"), (images()[0], torch.randint(0, 3, (2, 32, 32)))


def double_conv(a, b):
    return nn.Sequential(
        nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm2d(b), nn.ReLU(inplace=True)
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.d1, self.d2, self.mid = double_conv(3, 8), double_conv(8, 16), double_conv(16, 16)
        self.up, self.u2, self.u1 = (
            nn.ConvTranspose2d(16, 16, 2, stride=2),
            double_conv(32, 8),
            double_conv(16, 8),
        )
        self.head = nn.Conv2d(8, 3, 1)

    def forward(self, x):
        a = self.d1(x)
        b = self.d2(F.max_pool2d(a, 2))
        h = self.u2(torch.cat([self.up(self.mid(F.max_pool2d(b, 2))), b], 1))
        h = F.interpolate(h, scale_factor=2, mode="bilinear", align_corners=False)
        return self.head(self.u1(torch.cat([h, a], 1)))


@entry
def unet():
    return Supervised(UNet()), (torch.randn(2, 3, 16, 16), torch.randint(0, 3, (2, 16, 16)))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed, self.rnn, self.head = (
            nn.Embedding(96, 16),
            kind(16, 16, 2, batch_first=True),
            nn.Linear(16, 96),
        )

    def forward(self, ids):
        return F.cross_entropy(
            self.head(self.rnn(self.embed(ids[:, :-1]))[0]).transpose(1, 2), ids[:, 1:]
        )


@entry
def lstm():
    return Recurrent(nn.LSTM), text()[:1]


class GNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.l1, self.l2 = nn.Linear(8, 16), nn.Linear(16, 3)

    def forward(self, x, edges):
        source, target = edges
        degree = torch.ones(len(x)).scatter_add(0, target, torch.ones(len(target)))
        h = self.l1(x)
        h = h + torch.zeros_like(h).index_add(0, target, h[source])
        return self.l2(F.relu(h / degree[:, None]))


@entry
def gnn():
    return Supervised(GNN()), (
        torch.randn(10, 8),
        torch.randint(0, 10, (2, 30)),
        torch.randint(0, 3, (10,)),
    )


class GPTBlock(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1)
        )
        self.register_buffer("bias", torch.tril(torch.ones(64, 64)).view(1, 1, 64, 64))

    def forward(self, x):
        B, T, C = x.size()
        q, k, v = (
            t.view(B, T, 4, C // 4).transpose(1, 2)
            for t in self.c_attn(self.ln_1(x)).split(C, dim=2)
        )
        att = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
        att = F.softmax(att.masked_fill(self.bias[:, :, :T, :T] == 0, float("-inf")), dim=-1)
        x = x + self.c_proj((att @ v).transpose(1, 2).contiguous().view(B, T, C))
        return x + self.mlp(self.ln_2(x))


class NanoGPT(nn.Module):
    def __init__(self, recompute=None):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(96, 32), nn.Embedding(64, 32)
        self.h, self.ln_f = nn.ModuleList(GPTBlock() for _ in range(2)), nn.LayerNorm(32)
        self.lm_head, self.recompute = nn.Linear(32, 96, bias=False), recompute
        self.wte.weight = self.lm_head.weight

    def forward(self, idx, targets):
        x = self.wte(idx) + self.wpe(
            torch.arange(0, idx.size(1), dtype=torch.long, device=idx.device)
        )
        for block in self.h:
            x = block(x) if self.recompute is None else checkpoint(block, x, **self.recompute)
        logits = self.lm_head(self.ln_f(x))
        return F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)


@entry
def nanogpt():
    return NanoGPT(), (text()[0], text()[0])


@entry
def checkpoint_reentrant():
    return NanoGPT({"use_reentrant": True}), (text()[0], text()[0])


@entry
def torch_transformer():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    net = nn.Sequential(
        nn.Embedding(96, 32), nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Linear(384, 3)
    )
    return Supervised(net), (text()[0], torch.tensor([0, 2]))


class CriticWithPenalty(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(
            nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 8)
        ).requires_grad_(False)
        self.critic = nn.Sequential(nn.Linear(8, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))

    def forward(self, real, z, mix):
        fake = self.generator(z)
        with torch.enable_grad():
            between = (mix * real + (1 - mix) * fake).detach().requires_grad_(True)
            (grad,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        return (
            self.critic(fake).mean()
            - self.critic(real).mean()
            + 10 * ((grad.norm(2, dim=1) - 1) ** 2).mean()
        )


@entry
def wgan_gp():
    return CriticWithPenalty(), (torch.randn(8, 8), torch.randn(8, 4), torch.rand(8, 1))


class StraightThroughSign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x > 0).to(x.dtype) * 2 - 1

    @staticmethod
    def backward(ctx, grad):
        return grad


class BinaryWeights(nn.Linear):
    def forward(self, x):
        return F.linear(x, 0.1 * StraightThroughSign.apply(self.weight), self.bias)


@entry
def custom_function():
    net = nn.Sequential(BinaryWeights(8, 16), nn.Tanh(), nn.Linear(16, 3))
    return Supervised(net), (torch.randn(8, 8), torch.randint(0, 3, (8,)))


class PPO(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))

    def forward(self, obs, action, old, advantage):
        policy = torch.distributions.Categorical(logits=self.actor(obs))
        ratio = (policy.log_prob(action) - old).exp()
        return (
            torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2)).mean()
            - 0.01 * policy.entropy().mean()
        )


@entry
def ppo():
    return PPO(), (
        torch.randn(8, 8),
        torch.randint(0, 4, (8,)),
        torch.full((8,), -1.4),
        torch.randn(8),
    )
