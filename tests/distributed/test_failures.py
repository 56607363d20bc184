"""However a rank fails, the job ends, and says which rank it was. A hang is a timeout here."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

import amptutor as flow
from amptutor import nn
from amptutor.distributed import rank
from tests.distributed.jobs import attempt, needs_mpi, run, run_python
from tests.distributed.programs import parallel
from tests.engine import batch, classifier

pytestmark = needs_mpi


def outlive_the_parent():
    time.sleep(30)
    Path("still here").touch()


def fail(how, culprit):
    graph = parallel(classifier())
    for step in range(4):
        x, y = batch(seed=step)
        if (step, rank()) == (2, culprit):
            match how:
                case "raise":
                    raise OSError("the disk is full")
                case "label":
                    y[0] = 9
                case "return":
                    return
                case "exit":
                    sys.exit(3)
                case "_exit":
                    os._exit(3)
                case "barrier":
                    flow.distributed.barrier()
                case "killed with a worker":
                    multiprocessing.get_context("fork").Process(target=outlive_the_parent).start()
                    os.kill(os.getpid(), signal.SIGKILL)
                case "interrupted launch":
                    graph._parts.executor.latest.executable._launches[0] = sys.exit
                case _:
                    os.kill(os.getpid(), getattr(signal, how))
        graph(x, y)


@pytest.mark.parametrize(
    ("how", "culprit", "words"),
    [
        ("raise", 1, "rank 1 of 2 ends the job with OSError: the disk is full"),
        ("raise", 0, "rank 0 of 2 ends the job with OSError: the disk is full"),
        ("label", 1, "rank 1 has a bad label"),
        ("barrier", 1, "Rank 1 is in distributed.barrier(), but rank 0 is starting a step"),
        ("killed with a worker", 1, "rank 1 of 2 died"),
        ("SIGINT", 1, "rank 1 of 2 ends the job with KeyboardInterrupt"),
        ("interrupted launch", 1, "rank 1 of 2 ends the job with SystemExit"),
        ("return", 1, "Rank 1 has ended, but rank 0 is starting a step"),
        ("exit", 0, "Rank 0 has ended, but rank 1 is starting a step"),
        ("SIGKILL", 1, "rank 1 of 2 died"),
        ("SIGSEGV", 0, "rank 0 of 2 died"),
        ("_exit", 1, "rank 1 of 2 died"),
    ],
)
def test_the_job_ends_and_names_the_rank(tmp_path, how, culprit, words):
    job = attempt(tmp_path, fail, how=how, culprit=culprit)
    assert job.status != 0 and words in job.output, job.output
    assert f"rank {1 - culprit} of 2 died" not in job.output
    assert not (tmp_path / "still here").exists()


def interrupt_a_waiting_rank():
    graph = parallel(classifier())
    graph(*batch())
    if rank() == 1:
        time.sleep(1.5)
        graph(*batch())
    else:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            graph(*batch())
            time.sleep(60)  # On a busy machine the signal may be late.
    flow.distributed.barrier()
    return graph.state_dict()["graph.counters"]["calls"]


def test_an_interrupt_waits_for_the_step_and_can_be_handled(tmp_path):
    assert run(tmp_path, interrupt_a_waiting_rank) == [2, 2]


def test_a_rank_that_ends_early_keeps_what_it_wrote(tmp_path):
    code = (
        "import amptutor as flow; flow.distributed.init(); rank = flow.distributed.rank()\n"
        "log = open(f'log_{rank}', 'w'); log.write('kept')\n"
        "if rank == 1: flow.distributed.barrier()"
    )
    job = run_python(tmp_path, "-c", code, ranks=2)
    assert job.status != 0 and "Rank 0 has ended" in job.output
    assert (tmp_path / "log_0").read_text() == "kept"


def refusals():
    """Only the last rank differs. A refusal can be caught, and leaves the job in order."""

    def graph(width=8, activation=nn.ReLU, p=0.1, amp=flow.float16, momentum=0.9, **more):
        layers = [nn.Linear(4, width), activation(), nn.Dropout(p=p), nn.Linear(width, 3)]
        model = nn.Sequential(*layers)
        model[0].bias.requires_grad_(more.get("trains_bias", True))
        sgd = flow.optim.SGD(model.parameters(), lr=0.1, momentum=momentum)
        scaler = flow.amp.GradScaler(growth_interval=more.get("interval", 100))
        weight = more.get("weight", 1.0)
        loss_fn = more.get("loss_fn", lambda *pair: nn.functional.cross_entropy(*pair) * weight)
        flow.config.cpu_kernels = "numpy"
        return parallel(nn.TrainGraph(model, loss_fn, sgd, amp=amp, scaler=scaler))

    messages = []
    for change in [
        {"width": 9},
        {"activation": nn.Tanh},
        {"p": 0.5},
        {"amp": flow.bfloat16},
        {"momentum": 0.5},
        {"interval": 7},
        {"trains_bias": False},
        {"loss_fn": lambda scores, y: scores.mean()},
        {"weight": 2.0},
    ]:
        refused = graph(**change) if rank() == 2 else graph()
        with pytest.raises(flow.GraphError, match="ranks have different graphs") as caught:
            refused(*batch())
        assert refused.state_dict()["graph.counters"]["calls"] == 0
        messages.append(str(caught.value))
    graph()(*batch())
    return messages


def test_different_graphs_are_refused_on_every_rank_before_the_first_step(tmp_path):
    messages, *others = run(tmp_path, refusals, ranks=3)
    assert others == [messages, messages]
    expected = [
        "out_features=9",
        "Tanh",
        "p=0.5",
        "bfloat16",
        "0.5",
        "=7",
        "bias",
        "mean in",
        "2.0",
    ]
    for message, words in zip(messages, expected, strict=True):
        assert words in message and "rank 2 has" in message, message


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("flow.data.digits()[0].batches(batch_size=8)", "Call amptutor.distributed.init()"),
        ("flow.distributed.rank()", "Call amptutor.distributed.init()"),
        ("sys.modules['mpi4py'] = None; flow.distributed.init()", "pip install mpi4py"),
    ],
)
def test_ranks_never_train_apart_by_mistake(tmp_path, code, words):
    job = run_python(tmp_path, "-c", f"import sys, amptutor as flow; {code}", ranks=2)
    assert job.status != 0 and words in job.output


def test_an_mpiexec_of_another_mpi_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    job = run_python(tmp_path, "-c", "import amptutor; amptutor.distributed.init()", ranks=None)
    assert job.status != 0 and "do not find each other" in job.output
