"""Diagnoses of small PyTorch models, for the tests of their pictures."""

import torch
from torch import nn

import amptutor as flow


class Block(nn.Module):
    """Autocast casts `memory` anew for each of its three readers."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x, memory):
        return x + self.out(self.query(memory) * self.key(memory) + self.value(memory) + x) / 64


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.blocks = nn.LayerNorm(8), nn.ModuleList(Block() for _ in range(8))

    def forward(self, x):
        memory = self.norm(x)
        for block in self.blocks:
            x = block(x, memory)
        return x


def overflow_report():
    torch.manual_seed(0)
    model = Decoder().eval()
    nn.init.constant_(model.blocks[6].out.weight, 30_000)
    return flow.pytorch.diagnose(model, torch.randn(4, 8))


class Saturated(nn.Module):
    """Every value fits float16, but 1 - 1e-4 rounds to 1."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return (1 - (self.layer(x) + 12).sigmoid().clamp(max=1 - 1e-4)).log()


def rounding_report():
    torch.manual_seed(0)
    return flow.pytorch.diagnose(Saturated().eval(), torch.randn(4, 8))
