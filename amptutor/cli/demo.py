"""`amptutor demo`: the main job with no notebook. Train on the digits, and save what happened."""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import amptutor as flow


@dataclass(frozen=True)
class Demo:
    """A model for the digits, and how to train it."""

    build: Callable[[], flow.nn.Module]
    example_shape: tuple[int, ...]
    steps: int
    lr: float


def _resnet(kind: Callable[..., flow.nn.Module], last_norm: str) -> flow.nn.Module:
    model = kind(in_channels=1, num_classes=10)
    # Blocks that start close to the identity let a deep network learn within a short run.
    for name, parameter in model.named_parameters():
        if name.endswith(f".{last_norm}.weight"):
            flow.nn.init.constant_(parameter, 0.1)
    return model


_IMAGE = (1, 8, 8)
DEMOS = {
    "mlp": Demo(lambda: flow.models.MLP([64, 64, 64, 10]), (64,), steps=1000, lr=0.05),
    "cnn": Demo(flow.models.SmallCNN, _IMAGE, steps=300, lr=0.05),
    "maxout": Demo(flow.models.MaxoutNet, _IMAGE, steps=300, lr=0.05),
    "transformer": Demo(flow.models.SmallTransformer, _IMAGE, steps=500, lr=0.05),
    "resnet18": Demo(lambda: _resnet(flow.models.ResNet18, "bn2"), _IMAGE, steps=100, lr=0.02),
    "resnet50": Demo(lambda: _resnet(flow.models.ResNet50, "bn3"), _IMAGE, steps=100, lr=0.01),
}
_BATCH_SIZE = 32


def describe(parser: argparse.ArgumentParser) -> None:
    """Declare the subcommand's options."""
    parser.description = (
        "Train a model on real handwritten digits, print its test accuracy, and write graph.svg "
        "(which ops run in half), curves.png and steps.csv."
    )
    default_steps = ", ".join(f"{name} {demo.steps}" for name, demo in DEMOS.items())
    parser.add_argument("--model", choices=DEMOS, default="mlp", help="(default: mlp)")
    parser.add_argument(
        "--steps", type=_positive, metavar="N", help=f"training steps (default: {default_steps})"
    )
    parser.add_argument(
        "--dtype",
        choices=["float32", "float16", "bfloat16"],
        default="float16",
        help="float32 turns AMP off; only float16 needs a loss scale (default: float16)",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="(default: cuda where it works)")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("amptutor-demo"),
        metavar="DIR",
        help="the folder for the three files (default: amptutor-demo)",
    )


def run(options: argparse.Namespace) -> int:
    """Train, report and save."""
    from tqdm import tqdm

    demo = DEMOS[options.model]
    steps = options.steps or demo.steps
    device = options.device or flow.default_device()
    train, test = (
        flow.data.Dataset(part.x.reshape(-1, *demo.example_shape), part.y)
        for part in flow.data.digits()
    )
    flow.manual_seed(0)
    model = demo.build().to(device)
    graph = _training_graph(model, options.dtype, lr=demo.lr, steps=steps)
    folder = _writable_folder(options.out)

    print(f"Training {options.model} in {options.dtype} on {device}", flush=True)
    recording = flow.record(graph)
    start = time.perf_counter()
    for x, y in tqdm(train.batches(_BATCH_SIZE, steps=steps), unit="step", leave=False):
        graph(x, y)
    graph.flush()
    seconds = time.perf_counter() - start
    print(f"Steps: {steps:,} in {seconds:.1f} s, {recording.skipped.sum()} skipped for overflow")
    if recording.skipped.all():
        print("Nothing was learned: the loss scale had yet to fall far enough. Give more --steps.")
    print(f"Test accuracy: {test.accuracy(model):.1%}")

    recording.to_csv(folder / "steps.csv")
    recording.plot().savefig(folder / "curves.png")
    graph.explain().draw().save(folder / "graph.svg")
    print(f"Wrote graph.svg, curves.png and steps.csv to {folder}")
    return 0


def _training_graph(model: flow.nn.Module, dtype: str, *, lr: float, steps: int) -> flow.nn.Graph:
    sgd = flow.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    schedule = flow.optim.lr_scheduler.WarmUpLR(
        flow.optim.lr_scheduler.CosineDecayLR(sgd, decay_steps=steps, alpha=0.1),
        warmup_factor=0.1,
        warmup_iters=max(1, steps // 20),
        warmup_method="linear",
    )
    # A scale that starts too high and grows often shows its opening skips and its saw-tooth within
    # a short run. For real work, GradScaler's defaults waste fewer steps.
    scaler = flow.amp.GradScaler(
        init_scale=2.0**24, growth_factor=2.0, backoff_factor=0.5, growth_interval=50
    )
    return flow.nn.TrainGraph(
        model,
        flow.nn.functional.cross_entropy,
        sgd,
        lr_sch=schedule,
        scaler=scaler if dtype == "float16" else None,
        amp={"float32": None, "float16": flow.float16, "bfloat16": flow.bfloat16}[dtype],
    )


def _writable_folder(path: Path) -> Path:
    """Make the folder and try it out, so that a bad one is found before the training is spent."""
    try:
        folder = path.expanduser()
    except RuntimeError:
        raise OSError(
            f"There is no home folder for {path.parts[0]}. Give --out a full path."
        ) from None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(
            f"Cannot write to {folder} ({error.strerror}). Name another folder with --out."
        ) from error
    return folder


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)
