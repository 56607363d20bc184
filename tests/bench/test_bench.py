import json

import numpy as np
import pytest
import torch

import amptutor as flow
from amptutor.bench import race, watching
from amptutor.bench.pytorch import copy_model
from amptutor.bench.worker import Contestant, FirstStep
from amptutor.bench.workloads import WORKLOADS
from amptutor.cli import main
from tests.distributed.jobs import needs_mpi


@pytest.mark.parametrize("name", ["mlp", "cnn", "transformer"])
def test_pytorch_runs_the_same_model(name):
    model, x, _ = WORKLOADS[name].set_up()
    counterpart = copy_model(model)
    assert all(isinstance(module, torch.nn.Module) for module in counterpart.modules())
    expected = counterpart(torch.from_numpy(x[:4])).detach().numpy()
    np.testing.assert_allclose(model(flow.tensor(x[:4])).numpy(), expected, atol=1e-4)


@pytest.mark.parametrize("loss", [2.4, float("nan")])
def test_a_different_loss_stops_the_race(loss):
    entries = [Contestant("PyTorch", "float32"), Contestant("amptutor", "float16")]
    race.check_agreement(entries, [FirstStep(0, 2.3, ""), FirstStep(0, 2.301, "")], device="cpu")
    with pytest.raises(race.BenchmarkError, match="amptutor float16 computes"):
        race.check_agreement(entries, [FirstStep(0, 2.3, ""), FirstStep(0, loss, "")], device="cpu")


def test_only_on_a_gpu_may_pytorchs_float32_be_as_coarse_as_tf32():
    entries = [Contestant("PyTorch", "float32"), Contestant("amptutor", "float32")]
    near, far = ([FirstStep(0, 2.3, ""), FirstStep(0, loss, "")] for loss in (2.32, 2.4))
    race.check_agreement(entries, near, device="cuda")
    for firsts, device in ((near, "cpu"), (far, "cuda")):
        with pytest.raises(race.BenchmarkError, match="amptutor float32 computes"):
            race.check_agreement(entries, firsts, device=device)


def test_without_pytorch_our_dtypes_race_each_other(monkeypatch):
    monkeypatch.setattr(race, "has_pytorch", lambda device: False)
    entries = race.line_up("cnn", device="cpu", kernels="auto")
    assert [entry.dtype for entry in entries] == ["float32", "float16", "bfloat16"]


def test_bad_options_fail_before_any_timing(tmp_path, capsys):
    assert main(["bench", "--threads", "0"]) == 2
    assert main(["bench", "--device", "cpu", "--json", str(tmp_path / "missing" / "a.json")]) == 1
    assert "does not exist" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_prints_and_saves_its_figures(tmp_path, capsys):
    path = tmp_path / "bench.json"
    options = ["--device", "cpu", "--kernels", "numpy", "--rounds", "2", "--threads", "1"]
    options += ["--no-compile"]
    assert (
        main(["bench", *options, "--model", "mlp", "--model", "maxout", "--json", str(path)]) == 0
    )
    workloads, printed = json.loads(path.read_text())["workloads"], capsys.readouterr().out
    assert [len(workloads[name]) for name in ("mlp", "maxout")] == [5, 2]
    assert workloads["mlp"][0]["label"] == "PyTorch float32"
    assert min(workloads["mlp"][:2], key=lambda row: row["median_seconds"])["ratio"] == 1
    assert "our fastest half step / PyTorch's fastest step" in printed
    for row in workloads["mlp"] + workloads["maxout"]:
        low, high = row["quartile_seconds"]
        assert 0 < low <= row["median_seconds"] <= high and row["label"] in printed


@pytest.mark.slow
@needs_mpi
def test_two_ranks_race_distributed_data_parallel(tmp_path, capfd):
    path = tmp_path / "bench.json"
    options = ["--model", "parallel-cnn", "--kernels", "numpy", "--rounds", "2", "--no-compile"]
    assert main(["bench", *options, "--json", str(path)]) == 0
    rows = json.loads(path.read_text())["workloads"]["parallel-cnn"]
    assert len(rows) == 5 and "DDP on gloo" in rows[0]["description"]
    assert "died" not in capfd.readouterr().err
    # The second rank has a batch of its own.
    model, x, y = WORKLOADS["parallel-cnn"].set_up()
    alone = flow.nn.functional.cross_entropy(model(x), flow.tensor(y)).item()
    assert abs(rows[2]["first_loss"] - rows[0]["first_loss"]) < 1e-4
    assert abs(rows[2]["first_loss"] - alone) > 1e-3


def test_without_mpi_the_ranks_row_says_what_it_needs(monkeypatch, capsys):
    monkeypatch.setattr("amptutor.cli.bench.find_mpiexec", lambda: None)
    assert main(["bench", "--device", "cpu", "--model", "parallel-cnn"]) == 1
    assert "pip install mpi4py" in capsys.readouterr().out


@pytest.mark.slow
def test_the_cost_of_watching(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(watching, "_WORKLOADS", [watching._TINY._replace(title="tiny")])
    path, threads = tmp_path / "bench.json", str(torch.get_num_threads())
    options = ["--model", "watch", "--rounds", "2", "--threads", threads, "--json", str(path)]
    assert main(["bench", "--device", "cpu", *options]) == 0
    figures = {
        row["what"]: row["value"] for row in json.loads(path.read_text())["workloads"]["watch"]
    }
    assert figures["growth of tensors"] == 0 and 0 < figures["growth of all else"] < 200
    assert figures["synchronizations added to an unsampled step"] is None
    assert "time: tiny" in capsys.readouterr().out
