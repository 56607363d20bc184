"""Small graphs for the tests of `diagnose`, and the check that a fix is one."""

import numpy as np

import amptutor as flow
from amptutor import nn
from tests.engine import FunctionGraph, minimizing, weights


def inference(function, device, *, amp=flow.float16, policy="default", **values):
    """A graph of `function(model, *inputs)`, where the model has one parameter for each keyword."""
    model = weights(device, **(values or {"unused": [0.0]}))
    return FunctionGraph(
        lambda *inputs: function(model, *inputs), model=model, amp=amp, policy=policy
    )


def training(function, device, *, scaler, amp=flow.float16, policy="default", lr=0.1, **values):
    """As `inference`, but it minimizes the function."""
    model = weights(device, **values)
    sgd = flow.optim.SGD(model.parameters(), lr=lr)
    return minimizing(
        lambda *inputs: function(model, *inputs), model, sgd, scaler=scaler, amp=amp, policy=policy
    )


def classifying(model, *, scale=1024.0, amp=flow.float16, **scaler_settings):
    def loss_fn(logits, labels):
        return nn.functional.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.flatten())

    scaler = scale and flow.amp.GradScaler(init_scale=scale, **scaler_settings)
    sgd = flow.optim.SGD(model.parameters(), lr=0.05)
    return nn.TrainGraph(model, loss_fn, sgd, amp=amp, scaler=scaler)


def floats(values):
    return np.array(values, dtype=np.float32)


def names(ops):
    return [op.name for op in ops]


def paste_fix(graph, report):
    exec(report.fix.code, {"graph": graph, "flow": flow})


def diagnosed(graph, *inputs, verdict, culprit, **options):
    """The report, once its verdict and culprit are right, and the graph is healthy with its fix."""
    report = flow.diagnose(graph, *inputs, **options)
    assert (report.verdict, report.culprit and report.culprit.name) == (verdict, culprit), report
    if verdict in ("healthy", "not_amp"):
        assert report.fix is None
    else:
        paste_fix(graph, report)
        assert flow.diagnose(graph, *inputs, **options).verdict == "healthy"
    return report
