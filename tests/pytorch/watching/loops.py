"""Ordinary PyTorch training, which knows nothing of being watched."""

import contextlib
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import amptutor as flow


def autocast(dtype=torch.float16):
    return torch.autocast("cpu", dtype=dtype, enabled=dtype is not None)


def mlp():
    torch.manual_seed(0)
    layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 4)
    return nn.Sequential(*layers)


def batch():
    x = torch.randn(16, 8)
    return x, x[:, :4].argmax(1)


def train(model, optimizer, scaler=None, *, steps=6, dtype=torch.float16, parts=1, spoil=None):
    """Returns each step's loss, loss scale and gradient norm, as the loop itself sees them."""
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    seen = []
    for step in range(steps):
        optimizer.zero_grad()
        total = 0.0
        for _ in range(parts):
            x, y = batch()
            x = (x * 1e5 if step == spoil else x).to(next(model.parameters()).dtype)
            with autocast(dtype):
                loss = F.cross_entropy(model(x), y) / parts
            scaler.scale(loss).backward()
            total += loss.item()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm=0.1)
        seen.append((total, scaler.get_scale(), norm.item()))
        scaler.step(optimizer)
        scaler.update()
    return seen


def bits(*owners):
    """Of all that training changes."""

    def leaves(value):
        if isinstance(value, dict):
            return [leaf for item in value.values() for leaf in leaves(item)]
        is_tensor = isinstance(value, torch.Tensor)
        return [value.flatten().view(torch.uint8).tolist() if is_tensor else value]

    return [leaves(owner.state_dict()) for owner in owners], torch.get_rng_state().tolist()


@contextlib.contextmanager
def troubled(*arguments, **options):
    """A watch that is expected to warn."""
    with warnings.catch_warnings(action="ignore"), flow.pytorch.watch(*arguments, **options) as run:
        yield run
    assert not any("Watching stopped" in note for note in run.notes), run.notes


def found(run):
    return [(alert.step, alert.kind, alert.module) for alert in run.alerts]


class Scores(nn.Module):
    """Attention whose logits are scaled too late. Its loop makes `gain` grow."""

    def __init__(self, mask=None):
        super().__init__()
        self.query, self.key = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("gain", torch.tensor(1.0))
        self.mask = mask

    def forward(self, x):
        scores = self.query(x * self.gain) @ self.key(x * self.gain).T
        if self.mask is not None:
            scores = self.mask(scores)
        return (scores / self.gain**2).softmax(-1) @ x


def attention(mask=None):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), Scores(mask), nn.Linear(8, 4))
