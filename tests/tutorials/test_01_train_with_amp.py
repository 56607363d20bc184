"""The how-to's claims."""

import math

import numpy as np
import pytest

import amptutor as flow


def converted(
    dtype="float16",
    scaler="flow.amp.GradScaler()",
    warmup="WarmUpLR(sgd, warmup_factor=0.5, warmup_iters=4)",
    policy="'default'",
    first="pass",
    loss="flow.nn.functional.cross_entropy",
):
    return f"""
def MyGraph(model):
    {first}
    sgd = flow.optim.SGD(model.parameters(), lr=0.05)
    warmup = {warmup and f"flow.optim.lr_scheduler.{warmup}"}
    settings = dict(amp=flow.{dtype}, scaler={scaler}, lr_sch=warmup, policy={policy})
    return flow.nn.TrainGraph(model, {loss}, sgd, **settings)
"""


SCALED_AS_IN_PYTORCH = """
class MyGraph(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model, self.scaler = model, flow.cuda.amp.GradScaler()
        self.config.enable_amp()
        self.set_grad_scaler(self.scaler)
        adam = flow.optim.Adam(model.parameters())
        self.add_optimizer(adam, lr_sch=flow.optim.lr_scheduler.WarmUpLR(adam, 0.5, 4))

    def build(self, x, y):
        loss = flow.nn.functional.cross_entropy(self.model(x), y)
        self.scaler.scale(loss).backward()
        return loss
"""
SCALED_BY_HAND = "lambda scores, y: 1024 * flow.nn.functional.cross_entropy(scores, y)"
RIGHT_ANSWERS = {
    "check_scaler": [
        "scale, updates = 1024 * 0.5 * 0.5, 7 - 2",
        "scale, updates = '256', '5'",
        "scale, updates = flow.tensor(2.0**8), 5.0",
    ],
    "check_conversion": [
        converted(),
        converted(warmup="LinearLR(sgd, start_factor=0.5, total_iters=4)"),
        converted(scaler="flow.amp.GradScaler(init_scale=2.0**24, growth_interval=5)"),
        converted(policy="'pytorch'"),
        SCALED_AS_IN_PYTORCH,
    ],
}
WRONG_ANSWERS = {
    "check_scaler": [
        ("scale, updates = 512, 5", "restarts the count"),
        ("scale, updates = 1024, 5", "not 1024"),
        ("scale, updates = 5, 256", "not 5"),
        ("scale, updates = 256, 7", "applies no update"),
        ("scale, updates = 256, 2", "not skipped"),
    ],
    "check_conversion": [
        ("", "AMP is still off"),
        (converted(dtype="bfloat16"), "in bfloat16"),
        (converted(scaler=None), "no scaler"),
        (converted(scaler="flow.amp.StaticGradScaler(scale_factor=8)"), "let it into the weights"),
        (converted(scaler="flow.amp.GradScaler(enabled=False)"), "scaler"),
        (converted(scaler="flow.amp.GradScaler(init_scale=2.0**90)"), "Lower `init_scale`"),
        (converted(policy="flow.amp.Policy()"), "every layer in float32"),
        (converted(first="model = flow.models.MLP(sizes=[64, 10])"), "did not move"),
        (converted(warmup=None), "stays at 0.05"),
        (converted(warmup="WarmUpLR(sgd, 0.5, 10, 'constant')"), "jumps"),
        (converted(warmup="WarmUpLR(sgd, 0.5, 5)"), "0.025, 0.03, 0.035"),
        (converted(loss=SCALED_BY_HAND), "Leave `build` as it was"),
        ("MyGraph = MyGraph(flow.models.MLP(sizes=[64, 10]))", "the class itself"),
        (converted(warmup="WarmUp(sgd, 0.5, 4)"), "has no `WarmUp`"),
    ],
}


def test_all_but_the_loss_is_half_and_the_parameters_are_cast(lesson):
    assert [op.dtype for op in lesson.plan.ops] == [flow.float16] * 5 + [flow.float32]
    assert [cast.to for cast in lesson.plan.casts] == [flow.float16] * 7 + [flow.float32]
    assert "Parameters: {'float32'}" in lesson.printed


def test_a_scale_saves_a_small_gradient_and_overflows_a_large_one(lesson):
    assert (lesson.lost, lesson.too_large) == (0, math.inf)
    assert lesson.kept == pytest.approx(1e-8, rel=1e-3)


def test_the_scaler_is_seen_to_search_and_to_find(lesson):
    assert lesson.opening.skipped[:3].all() and not lesson.opening.skipped.all()


def test_the_curves_show_opening_skips_a_saw_tooth_and_the_warm_up(lesson):
    run = lesson.run
    first_growth = np.argmax(run.next_loss_scale > run.loss_scale)
    assert run.skipped[:3].all() and first_growth > 0
    assert run.skipped[first_growth:].sum() >= 5
    rates = run.lr[~run.skipped]
    assert (np.diff(rates[:101]) > 0).all() and (np.diff(rates[100:]) == 0).all()


def test_amp_is_as_accurate_as_float32(lesson):
    assert lesson.amp_accuracy > 0.95
    assert abs(lesson.amp_accuracy - lesson.float32_accuracy) < 0.02
