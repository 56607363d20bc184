"""A step is run again with all that it began with, or gets no verdict."""

import random
import types

import numpy as np
import pytest
import torch
from torch import nn

import amptutor as flow
from tests.pytorch.watching.loops import autocast, bits, troubled
from tests.pytorch.watching.test_alerts import scaler, sgd
from tests.pytorch.watching.test_diagnosing import blamed

BAD_STEP = 5


class Model(nn.Module):
    def __init__(self, forward, **attributes):
        super().__init__()
        self.first, self.last, self.body = nn.Linear(8, 8), nn.Linear(8, 8), forward
        vars(self).update(attributes)

    def forward(self, x):
        return self.body(self, x)


def plain(self, x):
    return self.last(self.first(x))


def watched(model, loss_of, steps=8):
    """`loss_of` gets a batch, and whether this is the step to go wrong."""
    optimizer, scaling = sgd(model), scaler()
    with troubled(model, optimizer, scaling) as run:
        for step in range(steps):
            optimizer.zero_grad()
            with autocast():
                loss = loss_of(torch.randn(16, 8), step == BAD_STEP)
            scaling.scale(loss).backward()
            scaling.step(optimizer)
            scaling.update()
    return run


def size(output):
    return output.float().abs().mean()


def with_a_large_batch(model):
    return watched(model, lambda x, is_bad: size(model(x * 1e5 if is_bad else x)))


def in_an_attribute(self, x):
    hidden = self.first(x) + self.hidden / 2
    self.hidden = hidden.detach()
    return hidden


def in_a_list(self, x):
    hidden = self.first(x) + self.memory[0] / 2
    self.memory[0] = hidden.detach()
    return hidden


@pytest.mark.parametrize("place", ["attribute", "buffer", "list"])
def test_a_carried_state_is_the_one_from_before_the_step(place):
    model = Model(in_a_list if place == "list" else in_an_attribute, memory=[torch.zeros(8)])
    if place == "buffer":
        model.register_buffer("hidden", torch.zeros(16, 8))
    else:
        model.hidden = torch.zeros(8)
    run = with_a_large_batch(model)
    hidden, memory = model.hidden, model.memory[0]
    assert blamed(run.diagnose()) == ("forward_overflow", "first")
    assert model.hidden is hidden and model.memory[0] is memory


def test_a_state_that_the_step_spoiled_in_place_is_named():
    def forward(self, x):
        output = self.first(x) + self.total
        self.total += (output - output).detach().mean()
        return output

    report = with_a_large_batch(Model(forward, total=torch.zeros(8))).diagnose()
    assert report.warnings[0].startswith("total holds NaN")


class Batch:
    def __init__(self, x):
        self.x = x


class GraphBatch:
    """Like torch_geometric's: it can be called, and keeps its tensors in another object."""

    def __init__(self, x):
        self.store = Batch(x)

    x = property(lambda self: self.store.x, lambda self, x: setattr(self.store, "x", x))

    def __call__(self):
        return self.x


class AttributeDict(dict):
    def __init__(self, x=None):
        self["x"] = x

    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class Forwarding:
    def __init__(self, x):
        self.fields = {"x": x}

    def __getattr__(self, name):
        if name not in self.fields:
            raise AttributeError(name)
        return self.fields[name]


def namespace(x):
    return types.SimpleNamespace(x=x)


@pytest.mark.parametrize("kind", [Batch, GraphBatch, AttributeDict, Forwarding, namespace])
def test_a_batch_that_the_model_assigns_to(kind):
    def forward(self, batch):
        batch.x = self.first(batch.x)
        batch.x = (batch.x @ batch.x.T).softmax(-1) @ batch.x
        return self.last(batch.x)

    model = Model(forward)
    run = watched(model, lambda x, is_bad: size(model(kind(x * 300 if is_bad else x))))
    report = run.diagnose()
    assert (report.verdict, report.culprit.op) == ("forward_overflow", "matmul")
    assert blamed(run.diagnose(latest=True)) == ("healthy", None)


def test_an_argument_that_cleans_up_is_not_copied():
    class Recorder(Batch):
        def __del__(self):
            ends.append(self.x)

    ends, recorder = [], Recorder(torch.ones(8))
    model = Model(lambda self, pair: self.first(pair[0] * pair[1].x))
    watched(model, lambda x, _: size(model((x, recorder))))
    assert ends == []


def test_a_list_that_others_share_stays_one_list():
    skips, calls = [], []
    down = Model(lambda self, x: self.skips.append(self.first(x)) or x, skips=skips, calls=calls)
    up = Model(lambda self, x: self.last(x) + self.skips.pop(), skips=skips)
    down.register_forward_hook(lambda *_: calls.append(None))
    report = with_a_large_batch(nn.Sequential(down, up)).diagnose()
    assert (report.verdict, len(calls)) == ("forward_overflow", 8)


def test_a_model_that_is_its_own_frozen_teacher():
    def loss_of(x, is_bad):
        target = model.eval().requires_grad_(False)(x)
        return size(model.train().requires_grad_(True)(x * 1e4 if is_bad else x) - target)

    model = Model(lambda self, x: self.first(x) * (100 if self.training else 1))
    report = watched(model, loss_of).diagnose()
    assert (report.verdict, report.culprit.op) == ("forward_overflow", "mul")


@pytest.mark.parametrize("generator", [random, np.random])
def test_a_branch_that_the_hosts_generator_chose(generator):
    def forward(self, x):
        return self.last(x) * (1e6 if generator.random() < 0.1 else 1)

    generator.seed(0)
    model = Model(forward)
    run = watched(model, lambda x, _: size(model(x)), steps=40)
    generator.seed(0)  # Its first number takes the other branch.
    assert blamed(run.diagnose()) == ("forward_overflow", "")
    drawn = generator.random()
    generator.seed(0)
    assert drawn == generator.random()


def test_an_attribute_that_the_loop_sets():
    def loss_of(x, is_bad):
        model.temperature = 1e-6 if is_bad else 1
        output = model(x)
        model.temperature = 1
        return size(output)

    model = Model(lambda self, x: self.first(x) / self.temperature, temperature=1)
    assert watched(model, loss_of).diagnose().culprit.op == "div"
    assert model.temperature == 1


def test_a_write_through_a_view_of_the_output():
    def loss_of(x, is_bad):
        boxes = model(x * 2000 if is_bad else x)
        boxes[:, :2].mul_(640)
        return size(boxes)

    report = watched(model := Model(plain), loss_of).diagnose()
    assert report.verdict == "forward_overflow"
    assert report.culprit.source.code == "boxes[:, :2].mul_(640)"


AFTERWARDS = {
    "half": lambda model: model.half(),
    "frozen": lambda model: model.requires_grad_(False),
    "new layer": lambda model: setattr(model, "last", nn.Linear(3, 3)),
}


@pytest.mark.parametrize("change", AFTERWARDS)
def test_what_is_done_to_the_model_after_a_bad_run(change):
    run = with_a_large_batch(model := Model(plain))
    AFTERWARDS[change](model)
    before = bits(model), [weight.requires_grad for weight in model.parameters()]
    assert blamed(run.diagnose()) == ("forward_overflow", "first")
    assert (bits(model), [weight.requires_grad for weight in model.parameters()]) == before


@pytest.mark.parametrize("change", ["half", "frozen"])
def test_what_is_done_to_the_model_after_a_healthy_run(change):
    run = watched(model := Model(plain), lambda x, _: size(model(x)))
    AFTERWARDS[change](model)
    report = run.diagnose()
    assert (report.verdict, report.warnings) == ("healthy", ())


def test_the_cell_that_diagnoses_and_fixes_can_run_twice():
    run = with_a_large_batch(model := Model(plain))
    for _ in range(2):
        report = run.diagnose()
        assert blamed(report) == ("forward_overflow", "first")
        report.fix.apply(model)


def test_a_failure_that_does_not_come_back_has_no_verdict():
    def loss_of(x, is_bad):
        settings["gain"] = 1e6 if is_bad else 1
        return size(model(x))

    settings = {}
    model = Model(lambda self, x: self.first(x) * settings["gain"])
    with pytest.raises(RuntimeError, match="no verdict.*Step 5: The loss is inf"):
        watched(model, loss_of).diagnose()


def test_an_overflow_in_a_penalty_is_not_blamed_on_float32():
    def loss_of(x, is_bad):
        weight = model.first.weight * (1000 if is_bad else 1)
        return size(model(x)) + size(weight @ weight.T)

    run = watched(model := Model(plain), loss_of)
    assert run.alerts[0].text == "The loss is inf."
    with pytest.raises(RuntimeError, match=r"penalty on the weights.*test_replaying\.py:\d+"):
        run.diagnose()


def test_a_learned_bias_with_a_mask_is_no_such_overflow():
    model = Model(lambda self, pair: (self.first(pair[0]) + pair[1]).softmax(-1))
    mask = torch.tensor([0.0] * 7 + [-torch.inf])
    run = watched(model, lambda x, is_bad: size(model((x * 1e5**is_bad, model.last.bias + mask))))
    assert run.alerts[0].module == "first"


def test_finite_gradients_whose_norm_overflows_are_a_divergence():
    with troubled(model := Model(plain), optimizer := sgd(model)) as run:
        with autocast(torch.bfloat16):
            loss = size(model(torch.randn(16, 8))) * 1e22
        loss.backward()
        optimizer.step()
    report = run.diagnose()
    assert report.verdict == "not_amp" and "lower the learning rate" in report._repr_html_()


class Wrapper(torch.optim.Optimizer):
    def __init__(self, base):
        super().__init__(base.param_groups, base.defaults)
        self.base = base

    def step(self):
        self.base.step()


def test_an_optimizer_inside_another_is_stepped_only_as_a_copy():
    model = nn.Linear(64, 8).bfloat16()
    optimizer = Wrapper(torch.optim.Adam(model.parameters(), lr=1e-5))
    with troubled(model, optimizer) as run:
        size(model(torch.randn(4, 64).bfloat16())).backward()
        optimizer.step()
    before = bits(model, optimizer.base)
    assert run.diagnose().verdict == "update_lost"
    assert bits(model, optimizer.base) == before


class OwnSGD(torch.optim.Optimizer):
    def __init__(self, parameters, rounding):
        super().__init__(parameters, {"lr": 1e-3, "rounding": rounding})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            state, update = self.state[weight], -group["lr"] * weight.grad.float()
            exact = weight.float() + update
            if group["rounding"] == "kahan":
                exact += state.get("lost", 0)
                state["lost"] = (exact - exact.to(weight.dtype)).to(weight.dtype)
            elif group["rounding"] == "stochastic" and weight.dtype == torch.bfloat16:
                code = exact.view(torch.int32)
                exact = ((code + torch.randint_like(code, 2**16)) & -(2**16)).view(torch.float32)
            weight.copy_(exact)


@pytest.mark.parametrize(
    ("rounding", "verdict"),
    [("kahan", "healthy"), ("stochastic", "healthy"), ("nearest", "update_lost")],
)
def test_an_optimizer_may_add_up_what_rounds_away(rounding, verdict):
    model = nn.Linear(8, 32).bfloat16()
    optimizer = OwnSGD(model.parameters(), rounding)
    with pytest.warns(UserWarning, match="fine if OwnSGD"), flow.pytorch.watch(model) as run:
        for _ in range(6):
            optimizer.zero_grad()
            model(torch.randn(16, 8).bfloat16()).float().square().mean().backward()
            optimizer.step()
    assert (run.alerts, run.diagnose().verdict) == ([], verdict)
