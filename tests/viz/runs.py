"""Made-up training runs, for the cases that a real one would take too long to reach."""

import numpy as np

from amptutor.viz.series import Curve


def scripted_run(overflows, *, scale, interval, floor=1.0, name="", injected=()):
    """The curve of a scaler that meets an overflow at each true entry of `overflows`."""
    skipped = np.asarray(overflows, dtype=bool)
    scales, clean = [scale], 0
    for overflow in skipped.tolist():
        clean = 0 if overflow else clean + 1
        if overflow:
            scale = max(scale / 2, floor)
        elif clean == interval:
            scale, clean = scale * 2, 0
        scales.append(scale)
    steps = np.arange(len(skipped))
    noise = np.random.default_rng(seed=0).uniform(0.5, 1.5, size=len(steps))
    columns = {
        "step": steps,
        "updates": np.cumsum(~skipped),
        "loss": noise / np.sqrt(steps + 1),
        "loss_scale": np.array(scales[:-1]),
        "next_loss_scale": np.array(scales[1:]),
        "lr": np.minimum(steps + 1, 10) / 100,
        "grad_norm": np.where(skipped, np.inf, noise),
        "skipped": skipped,
    }
    return Curve(name, columns, injected)
