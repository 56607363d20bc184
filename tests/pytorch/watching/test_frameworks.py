"""Real trainers, DistributedDataParallel and `torch.compile`."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amptutor as flow
from tests.pytorch.watching.loops import attention, batch, bits, found, mlp, train, troubled

watch = flow.pytorch.watch
pytestmark = pytest.mark.slow


def test_the_transformers_trainer(tmp_path):
    import transformers

    def fit(watching):
        torch.manual_seed(0)
        sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "n_positions": 8, "vocab_size": 32}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (48, 8))]
        options = transformers.TrainingArguments(
            tmp_path,
            use_cpu=True,
            bf16=True,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            learning_rate=0.01,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
        )
        trainer = transformers.Trainer(model, options, train_dataset=rows)
        with watching(model) as run:
            trainer.train()
        return run, bits(model), trainer.state.log_history[:-1]

    run, watched, log = fit(watch)
    assert watched == fit(contextlib.nullcontext)[1]
    assert len(run) == 6 and run.alerts == [] and run.precision == "bfloat16"
    for ours, theirs in [("loss", "loss"), ("grad_norm", "grad_norm"), ("lr", "learning_rate")]:
        assert getattr(run, ours).tolist() == pytest.approx([row[theirs] for row in log], rel=1e-3)
    report = run.diagnose()
    assert report.verdict == "healthy"
    assert any(str(op.dtype) == "bfloat16" for op in report.plan.ops)


def fit_with_lightning(watching, *, scaled, spoil=None):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses = attention(), []

        def training_step(self, batch, number):
            x, y = batch
            loss = F.cross_entropy(self.net(x * (1000 if number == spoil else 1)), y)
            self.losses.append(loss.item())
            return loss

        def validation_step(self, batch, number):
            self.log("loss", F.cross_entropy(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01)

    model = Classifier()
    scaler = torch.amp.GradScaler("cpu", init_scale=256) if scaled else None
    trainer = lightning.Trainer(
        accelerator="cpu",
        plugins=MixedPrecision("16-mixed" if scaled else "bf16-mixed", "cpu", scaler),
        max_epochs=1,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        barebones=True,
    )
    loader = torch.utils.data.DataLoader([batch() for _ in range(12)], batch_size=None)
    with watching(model) as run:
        trainer.fit(model, loader, loader)
    return run, model


@pytest.mark.parametrize("scaled", [True, False])
def test_lightning(scaled):
    run, model = fit_with_lightning(watch, scaled=scaled)
    assert bits(model) == bits(fit_with_lightning(contextlib.nullcontext, scaled=scaled)[1])
    assert run.loss.tolist() == pytest.approx(
        torch.tensor(model.losses).view(6, 2).mean(1).tolist()
    )
    assert run.alerts == [] and run.precision == ("float16, scaled" if scaled else "bfloat16")


@pytest.mark.parametrize("watching", [troubled, lambda model: troubled()], ids=["given", "found"])
def test_an_overflow_under_lightning(watching):
    run, _ = fit_with_lightning(watching, scaled=True, spoil=6)
    assert found(run) == [(3, "not_finite", "net.1")]
    report = run.diagnose()
    assert (report.verdict, report.culprit.module) == ("forward_overflow", "net.1")


def one_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    results = []
    for watching in (contextlib.nullcontext, troubled):
        model = nn.parallel.DistributedDataParallel(attention())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        torch.manual_seed(rank)
        with watching(model) as run:
            scaler = torch.amp.GradScaler("cpu", init_scale=256)
            train(model, optimizer, scaler, parts=2, spoil=3 if rank == 1 else None)
        results.append(bits(model))
    assert results[0] == results[1]
    assert run.skipped.tolist() == [step == 3 for step in range(6)]
    assert found(run) == [(3, "not_finite", "0")] * rank
    assert run.diagnose().verdict == ("forward_overflow" if rank else "healthy")
    torch.distributed.destroy_process_group()


def test_two_ranks_of_which_one_overflows(tmp_path):
    torch.multiprocessing.spawn(one_rank, args=(tmp_path,), nprocs=2)


def compiled_model(model, backend):
    return torch.compile(model, backend=backend, fullgraph=True)


def compiled_parts(model, backend):
    model[1].compile(backend=backend)
    return model


def with_a_graph_break(model, backend):
    model[1].mask = lambda scores: (torch._dynamo.graph_break(), scores)[1]
    return torch.compile(model, backend=backend)


@pytest.mark.parametrize("compile", [compiled_model, compiled_parts, with_a_graph_break])
def test_the_same_graphs_are_compiled_and_run(compile):
    def fit(watching):
        def backend(graph, inputs):
            graphs.append(sum(node.op.startswith("call") for node in graph.graph.nodes))
            return lambda *arguments: (calls.append(None), graph(*arguments))[1]

        torch.compiler.reset()
        graphs, calls, model = [], [], attention()
        with watching(model) as run:
            compiled = compile(model, backend)
            trained = compiled, torch.optim.SGD(model.parameters(), lr=0.1)
            train(*trained, torch.amp.GradScaler("cpu", init_scale=256), steps=8, spoil=6)
        return run, (bits(model), graphs, len(calls))

    run, watched = fit(troubled)
    assert watched == fit(contextlib.nullcontext)[1]
    assert len(run) == 8 and found(run) == [(6, "not_finite", "0")] and len(run.history()[1]) > 2


def test_inductor_gives_the_same_bits():
    def fit(watching):
        torch.compiler.reset()
        model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Tanh(), nn.Linear(16, 4))
        compiled = torch.compile(model)
        with watching(compiled) as run:
            train(compiled, torch.optim.SGD(model.parameters(), lr=0.1), dtype=torch.bfloat16)
        return run, bits(model)

    torch.manual_seed(0)
    run, watched = fit(watch)
    torch.manual_seed(0)
    assert watched == fit(contextlib.nullcontext)[1]
    assert len(run) == 6 and len(run.history()[1]) > 2


def test_a_compiled_step_says_what_cannot_be_seen():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @torch.compile(backend="aot_eager")
    def step(x, y):
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    with pytest.warns(UserWarning, match="inside a compiled function"), watch(model) as run:
        losses = [step(*batch()).item() for _ in range(3)]
    assert run.loss.tolist() == losses
    with pytest.raises(RuntimeError, match="was not seen"):
        run.diagnose()
