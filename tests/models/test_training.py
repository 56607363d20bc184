"""The small models reach, under AMP, the accuracy that their docstrings state."""

import numpy as np
import pytest

import amptutor as flow
from amptutor import models, nn


def train_graph(model, *, lr, steps, amp, loss_fn=nn.functional.cross_entropy):
    adam = flow.optim.Adam(model.parameters(), lr=lr)
    decay = flow.optim.lr_scheduler.CosineDecayLR(adam, decay_steps=steps)
    scaler = flow.amp.GradScaler()
    return nn.TrainGraph(
        model, loss_fn=loss_fn, optimizer=adam, lr_sch=decay, scaler=scaler, amp=amp
    )


@pytest.mark.parametrize(
    "amp", [flow.float16, pytest.param(flow.bfloat16, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize(
    ("kind", "lr", "percent"),
    [
        (models.SmallCNN, 0.01, 98),
        (models.MaxoutNet, 0.01, 97),
        (models.SmallTransformer, 0.005, 94),
    ],
)
def test_digits(kind, lr, percent, amp, device):
    assert f"passes {percent}%" in " ".join(kind.__doc__.split())
    train, test = flow.data.digits(images=True)
    model = kind().to(device)
    graph = train_graph(model, lr=lr, steps=300, amp=amp)
    for x, y in train.batches(batch_size=32, steps=300):
        graph(x, y)
    assert test.accuracy(model) > percent / 100


def test_a_causal_transformer_learns_only_what_earlier_tokens_tell(device):
    """The second half of a sequence repeats the first, which is random."""
    rng = np.random.default_rng(0)

    def sequences(count):
        tokens = np.tile(rng.integers(8, size=(count, 3)), 2)
        return tokens[:, :-1], tokens[:, 1:]

    def loss_fn(logits, labels):
        return nn.functional.cross_entropy(logits.flatten(end_dim=1), target=labels.flatten())

    model = models.CausalTransformer(vocabulary_size=8, depth=1, dropout=0.05).to(device)
    graph = train_graph(model, lr=0.01, steps=150, amp=flow.float16, loss_fn=loss_fn)
    for _ in range(150):
        graph(*sequences(count=32))
    tokens, labels = sequences(count=300)
    is_right = model.eval()(tokens).argmax(dim=-1).numpy() == labels
    assert is_right[:, 2:].mean() > 0.98
    assert is_right[:, :2].mean() < 0.2
