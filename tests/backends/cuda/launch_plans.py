"""Things to run: a training graph, and a small launch plan with every part that its step has."""

from collections import deque

import numpy as np

import amptutor as flow
from amptutor.backends.cuda.planning import TARGET
from amptutor.compiler.pipeline import resume
from amptutor.formats.dtypes import float32, float64
from amptutor.kernels import contractions
from amptutor.kernels.kernel_list import KernelList
from amptutor.kernels.lazy import Lazy
from amptutor.kernels.primitives import Buffer, Commit, LaunchPlan

DIGITS, _ = flow.data.digits()


def make_graph(*, sizes=(64, 64, 10), seed=0):
    flow.manual_seed(seed)
    model = flow.models.MLP(sizes=list(sizes)).to(device="cuda")
    return flow.nn.TrainGraph(
        model=model,
        loss_fn=flow.nn.functional.cross_entropy,
        optimizer=flow.optim.SGD(model.parameters(), lr=0.05, momentum=0.9),
        scaler=flow.amp.GradScaler(init_scale=1024.0),
        amp=flow.float16,
    )


def accumulating_launch_plan(*, size=8, dtype=float32):
    """total += x, unless an x is negative. It outputs the new total and reports its sum."""
    kernels = KernelList()
    kernels.subject = "add"
    x_buffer, total_buffer = Buffer(size=size, dtype=dtype), Buffer(size=size, dtype=dtype)
    x, total = (Lazy.load(kernels, shape=(size,), source=b) for b in (x_buffer, total_buffer))
    x.require(holds=x >= 0, message="got {value}")
    new_total = (total + x).stored(dtype=dtype)
    ((worst_buffer, message),) = kernels.checks.items()
    worst = Lazy.load(kernels, shape=(1,), source=worst_buffer)
    pieces = [
        (lambda whole: whole.narrow(0, 0, 1), worst),
        (lambda whole: whole.narrow(0, 1, 1), new_total.to(dtype=float64).sum(keep=True)),
    ]
    result = new_total.dense()
    report = contractions.paste(shape=(2,), dtype=float64, pieces=pieces).dense()
    fault = worst.differs(-np.inf).dense()
    return LaunchPlan(
        inputs=(x_buffer,),
        state=(total_buffer,),
        kernels=kernels.needed_for(results=[result, report, fault]),
        outputs=(result,),
        commits=(Commit(state=total_buffer, source=result),),
        checks=(message,),
        fault=fault,
        report=report,
    )


class Accumulator:
    """That launch plan, loaded on a back end."""

    def __init__(self, backend, *, size=8, dtype=float32):
        self.backend, self.dtype = backend, dtype
        self.state = backend.upload(np.zeros(shape=size), dtype=dtype)
        launch_plan = accumulating_launch_plan(size=size, dtype=dtype)
        self.executable = backend.load(launch_plan, state=[self.state])
        self.reports = deque()

    def add(self, x, *, tag=None):
        return self.executable.launch([x], reports=self.reports, tag=tag)[0]

    def total(self):
        return self.backend.download(self.state, dtype=self.dtype)

    def sums(self):
        return [report.read()[1] for _, report in self.reports]


def gpu_plan_of(graph, *inputs):
    """The launch plan that a GPU would get for this call."""
    compilation = graph._parts.executor.explain(graph, inputs, {})
    return resume(compilation.at(compilation.stage, target=TARGET)).launch_plan


def step_plan_of(model, *, shape):
    """That of a classifier's training step in float16."""
    graph = flow.nn.TrainGraph(
        model,
        loss_fn=flow.nn.functional.cross_entropy,
        optimizer=flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        scaler=flow.amp.GradScaler(),
        amp=flow.float16,
    )
    return gpu_plan_of(graph, np.zeros(shape, np.float32), np.zeros(shape[0], np.int64))
