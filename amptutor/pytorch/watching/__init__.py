"""`watch` follows a PyTorch training loop that knows nothing of it.

hooks                  hear of module calls, backward passes, the scaler and the optimizers
loop                   works out where each step ends, and what it did
tape                   keeps a step's batch and the ops of its loss, to run them again
snapshot               keeps the attributes and random states that each call began with
sampling               on a few steps, sees every op: `ranges` and `updates` judge them
shield                 keeps an error of ours from ending the run
readback               brings numbers from a GPU without waiting for it
alerts                 the rules that say when to warn
monitor, state         apply them, and look after buffers and half weights
evidence, diagnosis    keep the first bad step, and run it again
run, page              what the user gets

Only `watch` itself imports PyTorch, when it is called.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from amptutor.pytorch.watching.run import WatchedRun


def watch(
    model: Any = None, optimizer: Any = None, scaler: Any = None, *, every: int | None = None
) -> "WatchedRun":
    """Records the PyTorch training inside a `with` block, and warns when it heads for trouble.

    `optimizer` may be a list. Whatever is None is found when the loop uses it, so a framework that
    makes its own optimizer and scaler needs only `watch(model)`. Ranges are sampled every `every`
    steps; by default every 50, and more often at the start and while headroom is running out.
    """
    from amptutor.pytorch.watching.run import WatchedRun

    return WatchedRun(model, optimizer, scaler, every=every)
