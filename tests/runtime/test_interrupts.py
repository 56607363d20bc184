"""Ctrl-C at any line of a call leaves the state as it was before the call or after it."""

import itertools
import linecache
import os
import sys
import threading

import pytest

import amptutor as flow
from tests.engine import batch, bits, classifier, full_graph

PACKAGE = os.path.dirname(flow.__file__)


def trace_lines(function, on_line, under=PACKAGE):
    def tracer(frame, event, argument):
        file = frame.f_code.co_filename
        if not file.startswith(under):
            return None
        # Python looks for signals at calls and loops, so none can land on entering `finally`.
        if event == "line" and "finally:" not in linecache.getline(file, frame.f_lineno - 1):
            on_line((file, frame.f_lineno))
        return tracer

    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        function()
    finally:
        sys.settrace(previous)


def lines_of(function):
    lines = []
    trace_lines(function, lines.append)
    return lines


def interrupt(function, line, visit=0):
    """Returns whether `function` came to that visit of the line."""
    visits = itertools.count()

    def on_line(here):
        if here == line and next(visits) == visit:
            raise KeyboardInterrupt

    try:
        trace_lines(function, on_line, under=line[0])
    except KeyboardInterrupt:
        return True
    return False


def first_and_last_visits(lines):
    return [(line, visit) for line in dict.fromkeys(lines) for visit in {0, lines.count(line) - 1}]


@pytest.mark.parametrize("overflows", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_at_every_line_of_a_compiled_call(overflows, device):
    graph, (x, y) = full_graph(device), batch()
    graph.set_grad_scaler(flow.amp.GradScaler(init_scale=2.0**30 if overflows else 8.0))
    run = flow.record(graph)

    def call():
        graph(x, y)
        graph.flush()

    call()
    start = graph.state_dict()
    call()
    before, after, outcomes = bits(start), bits(graph.state_dict()), set()
    graph.load_state_dict(start)
    for line, visit in first_and_last_visits(lines_of(call)):
        graph.load_state_dict(start)
        recorded = len(run)
        interrupt(call, line, visit)
        state = bits(graph.state_dict())
        assert state in (before, after), line
        assert len(run.loss) == len(run.step) == len(run.lrs) == recorded + (state == after), line
        outcomes.add(state == after)
    assert outcomes == {False, True}


@pytest.mark.parametrize("stride", [97, pytest.param(1, marks=pytest.mark.slow)])
def test_at_the_lines_of_a_call_that_compiles(stride):
    x, y = batch()

    def fresh():
        flow.manual_seed(0)
        return classifier(scaler=flow.amp.GradScaler(init_scale=8.0))

    graph = fresh()
    before = bits(graph.state_dict())
    graph(x, y)
    after, graph = bits(graph.state_dict()), fresh()
    lines = lines_of(lambda: graph(x, y))
    # What sets the thread's trace, region and grad mode is always tried, on entry and on exit.
    sources = {line: linecache.getline(*line) for line in lines}
    risky = [
        line
        for line in lines
        if "current.trace," in sources[line] or "_mode.enabled =" in sources[line]
    ]
    targets = [(line, 0) for line in list(sources)[::stride]] + first_and_last_visits(risky)
    for line, visit in targets:
        graph = fresh()
        assert interrupt(lambda graph=graph: graph(x, y), line, visit), line
        assert flow.is_grad_enabled() and (flow.ones(1) + 1).item() == 2, line
        if bits(graph.state_dict()) == before:
            graph(x, y)
        assert bits(graph.state_dict()) == after, line


def test_at_every_line_of_an_eager_optimizer_step():
    model = flow.nn.Linear(2, 1)
    sgd = flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(flow.ones(1, 2)).sum().backward()
    start = [model.state_dict(), sgd.state_dict()]
    sgd.step()
    after = bits([model.state_dict(), sgd.state_dict()])
    for line, visit in first_and_last_visits(lines_of(sgd.step)):
        model.load_state_dict(start[0])
        sgd.load_state_dict(start[1])
        with flow.enable_grad():
            assert interrupt(sgd.step, line, visit), line
        assert bits([model.state_dict(), sgd.state_dict()]) in (bits(start), after), line


def test_two_threads_each_train_their_own_graph(device):
    def train(graph, barrier=None):
        for step in range(12):
            if barrier:
                barrier.wait(timeout=120)
            graph(*batch(seed=step, rows=8 + step // 6))  # Both compile twice, at the same time.

    alone, together = ([full_graph(device, width=width) for width in (8, 6)] for _ in range(2))
    for graph, counterpart in zip(alone, together, strict=True):
        counterpart.load_state_dict(graph.state_dict())
        train(graph)
    barrier, interval = threading.Barrier(2), sys.getswitchinterval()
    threads = [threading.Thread(target=train, args=(graph, barrier)) for graph in together]
    sys.setswitchinterval(1e-4)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert bits([g.state_dict() for g in together]) == bits([g.state_dict() for g in alone])
