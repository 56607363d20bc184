import errno
import json
import math
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import amptutor as flow
from tests.engine import REFERENCE, FunctionGraph, batch, bits, classifier, full_graph

ROOT = Path(__file__).parents[2]
# Written once, after six steps of `full_graph`. Never write it again: users have such files.
VERSION_1 = REFERENCE / "checkpoint_version_1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def train(graph, steps):
    with flow.record(graph) as run:
        for step in steps:
            graph(*batch(seed=step))
    return run


def test_any_nest_comes_back_with_its_types_and_bits(path, device):
    values = [0.0, -0.0, 1e-7, math.inf, math.nan]
    floats = (flow.float16, flow.bfloat16, flow.float32, flow.float64)
    state = {
        "floats": [flow.tensor(values, dtype=dtype, device=device) for dtype in floats],
        "others": (flow.tensor([2**62]), flow.tensor([1], dtype=flow.int32), flow.tensor([True])),
        "scalar": flow.tensor(3.0, dtype=flow.bfloat16),
        "empty": [flow.zeros(0, 3), flow.zeros(0, dtype=flow.bfloat16), {}, [], ()],
        "arrays": [np.arange(6, dtype=np.uint8).reshape(2, 3).T, np.array(1.5)],
        "plain": [None, True, 1, 1.0, 0.1, -0.0, math.inf, -math.inf, math.nan, 2**100, 'ü\n"'],
        "dtype": flow.bfloat16,
        1: flow.ones(1),
        "1": flow.zeros(1),
        (2, None): {"tensor": "a user's key that the format also uses"},
        "a/b": flow.ones(2),
        "a": {"b": flow.zeros(2)},
        "__metadata__": flow.ones(3),
    }
    flow.save(state, path)
    loaded = flow.load(str(path))
    assert bits(loaded) == bits(state)
    assert list(loaded) == list(state)
    assert loaded["floats"][0].device == "cpu"


@pytest.mark.parametrize("state", [None, {}, 3, flow.ones(2)])
def test_the_top_level_need_not_be_a_dict(path, state):
    flow.save(state, path)
    assert bits(flow.load(path)) == bits(state)


def test_numpy_scalars_and_other_byte_orders_keep_their_values(path):
    flow.save([np.float32(0.5), np.int8(3), np.array([1.5, 2.5], dtype=">f4")], path)
    assert bits(flow.load(path)) == bits([0.5, 3, np.array([1.5, 2.5], dtype=np.float32)])


def test_a_loaded_state_outlives_its_file(path):
    flow.save({"tensor": flow.ones(1000), "array": np.ones(1000)}, path)
    loaded = flow.load(path)
    path.write_bytes(bytes(path.stat().st_size))
    loaded["array"] += 1
    assert (loaded["tensor"].sum().item(), loaded["array"].sum()) == (1000, 2000)


def test_weights_go_to_and_come_from_pytorch(path):
    import safetensors.torch
    import torch

    theirs = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3)).bfloat16()
    ours = flow.nn.Sequential(flow.nn.Linear(4, 3), flow.nn.BatchNorm1d(3))
    safetensors.torch.save_file(theirs.state_dict(), path, metadata={"format": "pt"})
    loaded = flow.load(path)
    assert loaded["0.weight"].dtype is flow.bfloat16
    ours.load_state_dict(loaded)
    assert ours[0].weight.tolist() == theirs[0].weight.tolist()

    flow.nn.init.ones_(ours[0].weight)
    flow.save(ours.state_dict(), path)
    theirs.load_state_dict(safetensors.torch.load_file(path))
    assert theirs[0].weight.tolist() == [[1.0] * 4] * 3

    safetensors.torch.save_file({"w": torch.ones(2).to(torch.complex64)}, path)
    with pytest.raises(flow.CheckpointError, match="'w' has the dtype C64"):
        flow.load(path)
    torch.save(theirs.state_dict(), path)
    with pytest.raises(flow.CheckpointError, match=r"torch\.save.*save_file"):
        flow.load(path)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"])
def test_every_float8_code_loads_as_pytorch_reads_it(path, name):
    import safetensors.torch
    import torch

    codes = torch.arange(256).to(torch.uint8).view(getattr(torch, name)).reshape(8, 32)
    safetensors.torch.save_file({"w": codes, "scale": torch.tensor(0.5)}, path)
    loaded = flow.load(path)
    assert (loaded["w"].dtype, loaded["scale"].item()) == (flow.float32, 0.5)
    np.testing.assert_array_equal(loaded["w"].numpy(), codes.float().numpy())


def test_what_would_need_pickle_is_refused_by_its_place(path):
    with pytest.raises(TypeError, match=r"state\['run'\]\[1\] cannot be saved \(set\)"):
        flow.save({"run": [0, {1}]}, path)
    with pytest.raises(TypeError, match="array of object"):
        flow.save(np.array([None]), path)
    with pytest.raises(TypeError, match=r"whole Linear. Save its state_dict\(\)"):
        flow.save(flow.nn.Linear(2, 2), path)
    with pytest.raises(TypeError, match=r"save\(state, path\)"):
        flow.save(path, {})
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="contains itself"):
        flow.save(loop, path)
    with pytest.raises(FileNotFoundError, match="Create it first"):
        flow.save({}, path / "deeper")
    assert not list(path.parent.iterdir())


def test_a_file_cut_at_any_byte_is_called_truncated(path):
    flow.save({"w": flow.ones(4), "step": 3}, path)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(flow.CheckpointError, match="truncated"):
            flow.load(path)


def test_a_flipped_bit_in_a_tensor_is_found(path):
    flow.save({"w": flow.ones(4)}, path)
    path.write_bytes(path.read_bytes()[:-1] + b"\x3e")
    with pytest.raises(flow.CheckpointError, match="damaged: the values of 'w'"):
        flow.load(path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (pickle.dumps({"weights": [1.0, 2.0]}), "is a pickle"),
        (b"<!DOCTYPE html><title>Not found</title>", "not a safetensors file.*DOCTYPE"),
    ],
)
def test_a_foreign_file_is_named(path, contents, message):
    path.write_bytes(contents)
    with pytest.raises(flow.CheckpointError, match=message):
        flow.load(path)


def test_a_folder_and_a_missing_file(path):
    with pytest.raises(flow.CheckpointError, match="is a folder"):
        flow.load(path.parent)
    with pytest.raises(FileNotFoundError):
        flow.load(path)


@pytest.mark.parametrize(
    ("version", "structure", "message"),
    [
        ("2", "null", "version 2, newer .* Upgrade"),
        ("one", "null", "damaged: its format version is 'one'"),
        ("1", "{", "damaged"),
        ("1", '{"set": []}', "no part of the format"),
        ("1", '{"dict": [1]}', "damaged"),
        ("1", '{"tensor": "w", "crc32": 0}', "'w' is missing"),
    ],
)
def test_a_newer_or_damaged_description_is_named(path, version, structure, message):
    metadata = {"amptutor.version": version, "amptutor.structure": structure}
    safetensors.numpy.save_file({"v": np.ones(1)}, path, metadata=metadata)
    with pytest.raises(flow.CheckpointError, match=message):
        flow.load(path)


def test_a_full_disk_leaves_the_old_file_and_no_other(path, monkeypatch):
    def write_half(self, contents):
        with open(self, "wb") as file:
            file.write(contents[: len(contents) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    flow.save({"step": 1}, path)
    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.raises(OSError, match="No space"):
        flow.save({"step": 2}, path)
    assert flow.load(path) == {"step": 1}
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX resource limits")
def test_a_kill_in_the_middle_of_the_write_leaves_the_old_file(path):
    flow.save({"step": 1}, path)
    code = """
import resource, signal, sys
import amptutor as flow
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # The system ends us at the 4096th byte.
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
flow.save({"step": 2, "w": flow.ones(10_000)}, sys.argv[1])
"""
    assert python(code, path).returncode == -signal.SIGXFSZ
    assert [file.stat().st_size for file in path.parent.glob(".*.partial")] == [4096]
    assert flow.load(path) == {"step": 1}


def test_a_run_resumed_in_a_new_process_equals_an_unbroken_one(path, tmp_path):
    graph = full_graph()
    first = train(graph, range(7))
    flow.save(graph.state_dict(), path)
    rest = train(graph, range(7, 20))
    assert first.skipped.any() and rest.skipped.any() and 0 < first.updates[-1] < 6
    code = """
import sys
import amptutor as flow
from tests.engine import batch, full_graph
graph = full_graph()
graph.load_state_dict(flow.load(sys.argv[1]))
run = flow.record(graph)
for step in range(7, 20):
    graph(*batch(seed=step))
flow.save([graph.state_dict(), run.step, run.loss, run.lr], sys.argv[2])
"""
    child = python(code, path, tmp_path / "resumed")
    assert child.returncode == 0, child.stderr
    expected = [graph.state_dict(), rest.step, rest.loss, rest.lr]
    assert bits(flow.load(tmp_path / "resumed")) == bits(expected)


@pytest.mark.parametrize("calls_before", [0, 2])
def test_state_loads_before_or_after_the_first_call(path, device, calls_before):
    graph = full_graph(device)
    train(graph, range(6))
    flow.save(graph.state_dict(), path)
    flow.manual_seed(1)
    other = full_graph(device)
    train(other, range(calls_before))
    other.load_state_dict(flow.load(path))
    assert bits(train(other, range(6, 9)).loss) == bits(train(graph, range(6, 9)).loss)
    assert bits(other.state_dict()) == bits(graph.state_dict())


def test_a_checkpoint_moves_from_the_cpu_to_the_device_and_back(path, device):
    graph = full_graph("cpu")
    train(graph, range(6))
    for place in (device, "cpu"):
        flow.save(graph.state_dict(), path)
        moved = full_graph(place)
        moved.load_state_dict(flow.load(path))
        assert moved.device == place
        assert bits(moved.state_dict()) == bits(graph.state_dict())
        expected, found = train(graph, [6]), train(moved, [6])
        assert found.loss == pytest.approx(expected.loss, rel=5e-3)
        assert (found.step, found.updates) == (expected.step, expected.updates)
        graph = moved


def test_an_eager_run_resumes_bit_for_bit(path):
    def parts():
        model = full_graph().model
        adam = flow.optim.Adam(model.parameters(), lr=0.01)
        warmup = flow.optim.lr_scheduler.WarmUpLR(adam, warmup_iters=4)
        return model, adam, warmup, flow.amp.GradScaler(init_scale=1024.0, growth_interval=3)

    def two_steps(model, adam, warmup, scaler):
        for x, y in (batch(seed=0), batch(seed=1)):
            adam.zero_grad()
            with flow.amp.auto_cast(enable=True):
                loss = flow.nn.functional.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.step(adam)
            scaler.update()
            warmup.step()
        return [part.state_dict() for part in (model, adam, warmup, scaler)]

    unbroken = parts()
    flow.save({"parts": two_steps(*unbroken), "random": flow.get_rng_state()}, path)
    expected = two_steps(*unbroken)
    resumed, saved = parts(), flow.load(path)
    for part, state in zip(resumed, saved["parts"], strict=True):
        part.load_state_dict(state)
    flow.set_rng_state(saved["random"])
    assert bits(two_steps(*resumed)) == bits(expected)
    with pytest.raises(flow.CheckpointError, match="get_rng_state"):
        flow.set_rng_state(saved)


MISMATCHES = {
    "Missing: graph.scaler": lambda state: state.pop("graph.scaler"),
    "Unexpected: teacher": lambda state: state.update(teacher={}),
    "not a graph's state": lambda state: state.pop("graph.counters"),
    "calls must be at least 0": lambda state: state["graph.counters"].update(calls=-1),
    "seed": lambda state: state["graph.counters"].update(seed=2**80),
    "'model'.*Missing: 4.bias": lambda state: state["model"].pop("4.bias"),
    r"4.bias has shape \(3,\) here": lambda state: state["model"].update({"4.bias": flow.ones(5)}),
    "4.bias cannot be read": lambda state: state["model"].update({"4.bias": "text"}),
    "is for SGD": lambda state: state["graph.optimizer_0"].update(type="SGD"),
    "no 'exp_avg'": lambda state: state["graph.optimizer_0"]["state"][4].pop("exp_avg"),
    "eps must be": lambda state: state["graph.optimizer_0"]["param_groups"][0].update(eps=-1),
    "StepLR": lambda state: state["graph.scheduler_0"].update(type="StepLR"),
    "last_step": lambda state: state["graph.scheduler_0"].update(last_step=2**70),
    "scale must be": lambda state: state["graph.scaler"].update(scale=math.nan),
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_a_mismatch_is_named_and_changes_nothing(message):
    state = flow.load(VERSION_1)
    MISMATCHES[message](state)
    graph = full_graph()
    before = bits(graph.state_dict())
    with pytest.raises(flow.CheckpointError, match=message):
        graph.load_state_dict(state)
    assert bits(graph.state_dict()) == before


def test_state_given_to_the_wrong_object_says_where_it_belongs():
    graph = classifier()
    with pytest.raises(flow.CheckpointError, match=r"as state\['model'\]"):
        graph.model.load_state_dict(graph.state_dict())
    with pytest.raises(flow.CheckpointError, match="that module's load_state_dict"):
        graph.load_state_dict(graph.model.state_dict())
    for owner in (graph, graph.model, flow.amp.GradScaler()):
        with pytest.raises(flow.CheckpointError, match=r"amptutor\.load\(path\)"):
            owner.load_state_dict("run.safetensors")


def test_statistics_that_the_graph_cannot_name_are_a_warning():
    norm = flow.nn.BatchNorm1d(4)
    graph = FunctionGraph(lambda x: norm(x))
    graph(batch()[0])
    with pytest.warns(UserWarning, match="not complete.*attribute of the graph"):
        graph.state_dict()


def test_the_version_1_file_opens_and_resumes(device):
    with safetensors.safe_open(VERSION_1, framework="numpy") as file:
        assert file.metadata()["amptutor.version"] == "1"
    expected = json.loads(VERSION_1.with_suffix(".json").read_text())
    graph = full_graph(device)
    graph.load_state_dict(flow.load(VERSION_1))
    run = train(graph, range(6, 12))
    for field in ("step", "updates", "loss_scale", "skipped"):
        assert getattr(run, field).tolist() == expected[field]
    assert run.lr == pytest.approx(expected["lr"], rel=1e-6)
    assert run.loss == pytest.approx(expected["loss"], rel=5e-3)


def test_todays_keys_are_those_of_version_1():
    def keys(state):
        return {key: keys(value) for key, value in state.items()} if isinstance(state, dict) else 0

    assert keys(full_graph().state_dict()) == keys(flow.load(VERSION_1))


def test_no_flipped_bit_loads_as_something_else(tmp_path):
    path, state = tmp_path / "state", {"lr": 0.125, "w": flow.ones(2, 1), "on": (True, None)}
    flow.save(state, path)
    whole = path.read_bytes()
    for bit in range(8 * len(whole)):
        damaged = bytearray(whole)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            assert repr(flow.load(path)) == repr(state), bit
        except flow.CheckpointError:
            continue


def test_a_long_name_and_a_pipe(tmp_path):
    flow.save({"a": 1}, file := tmp_path / ("模" * 80))
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        flow.save({"a": 1}, pipe)
        assert pipe.is_fifo() and len(reader.read()) == len(file.read_bytes())
