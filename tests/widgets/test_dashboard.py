"""The dashboard's Python side: what it sends to the browser, and how it obeys commands."""

import asyncio
import itertools

import ipykernel
import numpy as np
import pytest

import amptutor as flow
from amptutor.widgets import TrainingDashboard, dashboard, trainer
from tests.widgets.graphs import digits_graph

TRAIN, _ = flow.data.digits()


def sent(board, field, curve=0):
    return np.frombuffer(board._frame["curves"][curve]["rows"][field])


def weights(graph):
    return np.concatenate([p.numpy().ravel() for p in graph.model.parameters()])


def press(board, *commands):
    for command in commands:
        board._handle_custom_msg({"command": command}, [])


def train_and_press(board, batches, *commands):
    """Start paused, press these buttons in order, and wait for training to end."""

    async def session():
        training = asyncio.create_task(board.train(batches, paused=True))
        await asyncio.sleep(0)
        press(board, *commands)
        await asyncio.wait_for(training, timeout=60)

    asyncio.run(session())


@pytest.fixture
def end_cell(monkeypatch):
    """Does what the end of a notebook cell would."""
    actions = []

    def after_each_cell(action):
        actions.append(action)
        return lambda: actions.remove(action)

    monkeypatch.setattr(dashboard, "after_each_cell", after_each_cell)
    return lambda: [action() for action in actions]


def test_it_follows_a_plain_loop(end_cell):
    graph = digits_graph()
    board, run = TrainingDashboard(graph), flow.record(graph)
    for x, y in TRAIN.batches(batch_size=32, steps=60):
        graph(x, y)
    assert len(sent(board, "step")) >= 1
    end_cell()
    for field in ("step", "updates", "loss", "loss_scale", "lr", "grad_norm"):
        np.testing.assert_array_equal(sent(board, field), getattr(run, field))
    np.testing.assert_array_equal(sent(board, "kind") > 0, run.skipped)
    assert (board._frame["state"], board._frame["device"]) == ("following", "cpu")


@pytest.fixture
def late_graph(monkeypatch):
    """A graph that, as one on a GPU may, holds its events back until it is flushed."""
    graph, hooks, held = digits_graph(), [], []
    handle = graph.register_step_hook(held.append)

    def flush(self):
        while held:
            hooks[0](held.pop(0))

    monkeypatch.setattr(type(graph), "register_step_hook", lambda _, f: hooks.append(f) or handle)
    monkeypatch.setattr(type(graph), "flush", flush)
    return graph


def test_late_events_are_fetched_when_the_cell_ends(late_graph, end_cell):
    board = TrainingDashboard(late_graph)
    late_graph(TRAIN.x[:32], TRAIN.y[:32])
    assert sent(board, "step").size == 0
    end_cell()
    assert sent(board, "step").tolist() == [0]


def test_late_events_do_not_confuse_the_buttons(late_graph):
    board = TrainingDashboard(late_graph)
    batches = TRAIN.batches(batch_size=32, steps=12)
    train_and_press(board, batches, "step", "reset", *["step"] * 8, "inject", "resume")
    assert sent(board, "step").tolist() == list(range(12))
    assert np.flatnonzero(sent(board, "kind") == 4).tolist() == [8]


def test_train_gives_the_weights_of_a_plain_loop():
    batches = TRAIN.batches(batch_size=32, steps=30)
    plain, graphs = digits_graph(), [digits_graph(), digits_graph()]
    for x, y in batches:
        plain(x, y)
    board = TrainingDashboard(*graphs)
    asyncio.run(board.train(batches))
    assert board._frame["state"] == "finished"
    for index, graph in enumerate(graphs):
        np.testing.assert_array_equal(weights(graph), weights(plain))
        assert sent(board, "step", curve=index).tolist() == list(range(30))


def test_step_takes_one_step_and_stop_returns():
    board = TrainingDashboard(digits_graph())
    train_and_press(board, TRAIN.batches(batch_size=32, steps=30), "step", "step", "stop", "step")
    assert (board._frame["state"], sent(board, "step").tolist()) == ("stopped", [0, 1])


def test_reset_repeats_the_run_bit_for_bit_and_keeps_earlier_steps():
    batches = TRAIN.batches(batch_size=32, steps=20)
    graph, unbroken = digits_graph(), digits_graph()
    board, reference = TrainingDashboard(graph), TrainingDashboard(unbroken)
    for each in (reference, reference, board):
        asyncio.run(each.train(batches))
    train_and_press(board, batches, *["step"] * 9, "inject", "step", "reset", "step", "inject",
                    "reset", "resume")  # fmt: skip
    np.testing.assert_array_equal(weights(graph), weights(unbroken))
    assert board._frame == reference._frame


def test_an_overflow_is_injected_only_where_a_scaler_will_skip_it():
    scaled, unscaled, static = digits_graph(), digits_graph(scaled=False), digits_graph()
    static.set_grad_scaler(flow.amp.StaticGradScaler(scale_factor=8))
    board = TrainingDashboard(scaled, unscaled, static)
    batches = TRAIN.batches(batch_size=32, steps=11)
    train_and_press(board, batches, *["step"] * 8, "inject", "resume")
    assert board._frame["curves"][0]["skipCounts"]["injected"] == 1
    assert sent(board, "loss_scale")[9] == sent(board, "loss_scale")[8] / 2
    assert all(np.isfinite(weights(graph)).all() for graph in (scaled, unscaled, static))


def test_an_overflow_injected_by_code_is_marked_even_if_nothing_skips_it(end_cell):
    graphs = digits_graph(), digits_graph(scaled=False)
    board, run = TrainingDashboard(*graphs), flow.record(graphs[1])
    for step, batch in enumerate(TRAIN.batches(batch_size=32, steps=4)):
        for graph in graphs:
            if step == 2:
                graph.inject_overflow()
            graph(*batch)
    end_cell()
    scaled, unscaled = board._frame["curves"]
    assert (scaled["skipCounts"]["injected"], scaled["ruinedAt"]) == (1, None)
    assert (unscaled["skipCounts"], unscaled["ruinedAt"]) == ({}, 2)
    assert "step 2: inf injected" in run.plot().legends[0].get_texts()[0].get_text()


def test_reset_takes_steps_back_from_recordings_that_still_run():
    graph = digits_graph()
    board, run, stopped = TrainingDashboard(graph), flow.record(graph), flow.record(graph)
    batches = TRAIN.batches(batch_size=32, steps=3)
    asyncio.run(board.train(batches))
    stopped.stop()
    train_and_press(board, batches, "inject", "step", "step", "reset", "stop")
    assert run.step.tolist() == sent(board, "step").tolist() == [0, 1, 2]
    asyncio.run(board.train(batches))
    assert (len(run.lrs), run.injected.any(), len(stopped)) == (6, False, 3)
    assert [event.loss for event in run.events()] == sent(board, "loss").tolist()


def test_stop_leaves_no_overflow_behind():
    graph = digits_graph()
    train_and_press(TrainingDashboard(graph), TRAIN.batches(batch_size=32), "inject", "stop")
    with flow.record(graph) as run:
        graph(TRAIN.x[:32], TRAIN.y[:32])
    assert run.injected.tolist() == [False]


def test_loading_an_earlier_state_rewinds_the_curve(end_cell):
    graph = digits_graph()
    board, run = TrainingDashboard(graph), flow.record(graph)
    batches = TRAIN.batches(batch_size=32, steps=4)
    asyncio.run(board.train(batches))
    state = graph.state_dict()
    asyncio.run(board.train(batches))
    graph.load_state_dict(state)
    graph(*next(batches))
    end_cell()
    assert sent(board, "step").tolist() == [0, 1, 2, 3, 4]
    assert run.plot().axes[0].lines[0].get_xdata().tolist() == [0, 1, 2, 3, 4]
    assert repr(run).startswith("<Recording of 5 steps") and "4 more that a loaded" in repr(run)


def test_a_failing_batch_raises_and_the_dashboard_can_train_again():
    board = TrainingDashboard(digits_graph())
    good = (TRAIN.x[:32], TRAIN.y[:32])
    with pytest.raises(ValueError, match="63"):
        asyncio.run(board.train([good, good, (TRAIN.x[:32, :63], TRAIN.y[:32])]))
    assert (board._frame["state"], sent(board, "step").tolist()) == ("interrupted", [0, 1])
    asyncio.run(board.train([good]))
    assert sent(board, "step").tolist() == [0, 1, 2]


def test_a_second_training_is_refused_and_closing_ends_the_first(end_cell):
    graph = digits_graph()
    board = TrainingDashboard(graph)
    batch = (TRAIN.x[:32], TRAIN.y[:32])

    async def session():
        endless = asyncio.create_task(board.train(itertools.repeat(batch)))
        await asyncio.sleep(0.05)
        with pytest.raises(RuntimeError, match="already training"):
            await board.train([batch])
        board.close()
        await asyncio.wait_for(endless, timeout=60)
        with pytest.raises(RuntimeError, match="closed"):
            await board.train([batch])

    asyncio.run(session())
    steps = len(board._histories[0].curve())
    graph(*batch)
    assert len(board._histories[0].curve()) == steps
    assert end_cell() == []


def test_a_slow_pace_is_kept_and_each_step_is_shown():
    board = TrainingDashboard(digits_graph())

    async def session():
        batches = itertools.repeat((TRAIN.x[:32], TRAIN.y[:32]))
        training = asyncio.create_task(board.train(batches, steps_per_second=0.001))
        for _ in range(20):
            await asyncio.sleep(0.005)
        assert sent(board, "step").tolist() == [0]
        press(board, "stop")
        await asyncio.wait_for(training, timeout=60)

    asyncio.run(session())
    assert sent(board, "step").tolist() == [0]


def test_an_old_kernel_trains_without_buttons_and_says_why(monkeypatch):
    board, reasons = TrainingDashboard(digits_graph()), []
    monkeypatch.setattr(trainer, "notebook_shell", object)
    monkeypatch.setattr(ipykernel, "version_info", (6, 17, 1))
    board.observe(lambda change: reasons.append(change.new["deafBecause"]), names="_frame")
    train_and_press(board, TRAIN.batches(batch_size=32, steps=3))
    assert board._frame["state"] == "finished"
    assert "from ipykernel 7.4 on" in reasons[0]


def test_graphs_are_named_for_their_precision():
    board = TrainingDashboard(
        digits_graph(amp=None, scaled=False),
        digits_graph(amp=flow.float16, scaled=False),
        digits_graph(amp=flow.float16, scaled=True),
        digits_graph(amp=flow.bfloat16, scaled=False),
        digits_graph(amp=flow.bfloat16, scaled=False),
    )
    assert [curve["name"] for curve in board._frame["curves"]] == [
        "float32",
        "float16, unscaled",
        "float16, scaled",
        "bfloat16 (graph 4)",
        "bfloat16 (graph 5)",
    ]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda graph: TrainingDashboard(), TypeError, "needs a graph"),
        (lambda graph: TrainingDashboard([graph]), TypeError, "got list"),
        (lambda graph: TrainingDashboard(graph.model), TypeError, "got MLP"),
        (lambda graph: TrainingDashboard(flow.nn.Graph()), ValueError, "has no optimizer"),
        (lambda graph: TrainingDashboard(graph, graph), ValueError, "given twice"),
        (lambda graph: TrainingDashboard(graph, names="a"), ValueError, "a list of 1"),
        (lambda graph: TrainingDashboard(graph, names=["a", "b"]), ValueError, "a list of 1"),
        (
            lambda graph: asyncio.run(TrainingDashboard(graph).train([], steps_per_second=0)),
            ValueError,
            "steps_per_second must be a finite number above 0",
        ),
        (
            lambda graph: asyncio.run(TrainingDashboard(graph).train(TRAIN)),
            TypeError,
            r"got Dataset.*\.batches\(",
        ),
    ],
)
def test_mistakes_get_advice(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(digits_graph())
