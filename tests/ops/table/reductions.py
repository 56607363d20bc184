"""Reductions, the softmax family and the losses."""

import math

from tests.ops.table.rows import (
    call,
    frozen,
    given,
    integers,
    mask,
    normal,
    row,
    ties,
    uniform,
)

INF = math.inf
REDUCTIONS = ("mean", "sum", "none")


def _reduction(op, name=None, *, data=normal, poisoned="all", of_empty=True, **settings):
    name = name or op
    label = " ".join([name, *(f"{key}={value}" for key, value in settings.items())])

    def over(**dims):
        return call(name, **settings, **dims)

    yield row(op, f"{label} all", over(dim=(0, 1, 2)), data(3, 4, 5))
    yield row(op, f"{label} last", over(dim=-1), data(9, 5), poisoned=poisoned)
    yield row(op, f"{label} two, kept", over(dim=[0, 2], keepdim=True), data(3, 4, 5))
    yield row(op, f"{label} size 1", over(dim=1), data(3, 1))
    yield row(op, f"{label} 0-dim", over(dim=0), data())
    yield row(op, f"{label} no rows", over(dim=1), data(0, 3))
    if of_empty:
        yield row(op, f"{label} of nothing", over(dim=0), data(0, 3))


def _extremum(op):
    yield from _reduction(op, f"a{op}", data=ties, of_empty=False, poisoned="values")
    yield row(op, "of all, with ties", call(op), ties(4, 5), poisoned="all")
    yield row(op, "with indices", call(op, dim=1), ties(9, 5), poisoned="all")
    yield row(op, "with indices, kept", call(op, dim=0, keepdim=True), ties(4, 5))
    yield row(op, "integers", call(op, dim=-1), integers(4, 5))
    yield row(f"arg{op}", "flat", call(f"arg{op}"), ties(4, 5), poisoned="all")
    yield row(f"arg{op}", "flat, kept", call(f"arg{op}", keepdim=True), ties(4, 5))
    yield row(f"arg{op}", "along", call(f"arg{op}", dim=-2), ties(2, 4, 5), poisoned="all")
    yield row(f"arg{op}", "0-dim", call(f"arg{op}"), normal())
    yield row(f"arg{op}", "integers", call(f"arg{op}", dim=1), integers(4, 5))


def _softmax(op):
    yield row(op, "last", call(op, dim=-1), normal(9, 7, scale=3), poisoned="all")
    yield row(op, "middle", call(op, dim=1), normal(2, 5, 3))
    yield row(op, "large", call(op, dim=0), given([60000.0, 59968.0, -60000.0]))
    yield row(op, "masked", call(op, dim=1), given([[0.0, -INF, 1.0], [-INF, -INF, -INF]]))
    yield row(op, "0-dim", call(op, dim=0), normal())
    yield row(op, "no rows", call(op, dim=1), normal(0, 3))
    yield row(op, "of nothing", call(op, dim=0), normal(0, 3))


def _classification(op):
    scores, labels, weights = normal(9, 4, scale=2), integers(9), frozen(uniform(4))
    for reduction in REDUCTIONS:
        plain = call(op, reduction=reduction)
        yield row(op, reduction, plain, scores, labels)
        ignoring = call(op, ignore_index=2, reduction=reduction)
        yield row(op, f"{reduction}, weighted, ignoring", ignoring, scores, labels, weights)
    yield row(op, "each example", call(op, reduction="none"), scores, labels, poisoned="all")
    yield row(op, "images", call(op), normal(2, 4, 3, 2), integers(2, 3, 2))
    yield row(op, "unbatched", call(op), normal(4), integers())
    yield row(op, "all ignored", call(op), normal(2, 4), given([-100, -100]))
    yield row(op, "a class ruled out", call(op), given([[0.5, -INF, 1.0]]), given([2]))
    yield row(
        op,
        "int32 labels",
        call(op),
        scores,
        integers(9, dtype="int32"),
        reference=lambda m, x, labels: call(op)(m, x, labels.long()),
    )


def _distance(op, **settings):
    label = "".join(f" {key}={value}" for key, value in settings.items())
    for reduction in REDUCTIONS:
        function = call(op, reduction=reduction, **settings)
        yield row(op, reduction + label, function, normal(4, 5), normal(4, 5), poisoned="all")
    yield row(op, f"equal{label}", call(op, **settings), ties(17), ties(17))
    yield row(op, f"0-dim{label}", call(op, **settings), normal(), normal())


def _binary_cross_entropy(op, data):
    for reduction in REDUCTIONS:
        function = call(op, reduction=reduction)
        target = uniform(4, 5, low=0, high=1)
        yield row(op, reduction, function, data, target)
        yield row(op, f"{reduction}, weighted", function, data, target, frozen(uniform(5)))


def _with_flat_labels(op, reduction):
    def reference(m, x, labels):
        losses = call(op, reduction=reduction)(m, x, labels.squeeze(1))
        return losses.unsqueeze(1) if losses.ndim else losses

    return reference


ROWS = [
    *_reduction("sum"),
    *_reduction("mean"),
    *_reduction("var"),
    *_reduction("var", correction=0),
    *_reduction("std"),
    *_reduction("logsumexp"),
    *_reduction("norm", p=2),
    *_reduction("norm", p=1),
    *_reduction("norm", p=3),
    *_reduction("norm", p=INF, of_empty=False),
    *_reduction("any", data=ties),
    *_reduction("all", data=ties),
    *_extremum("max"),
    *_extremum("min"),
    *_softmax("softmax"),
    *_softmax("log_softmax"),
    row("sum", "with no dim", call("sum"), normal(3, 4)),
    row("sum", "accumulates in float32", call("sum", dim=0), given([[1.0, 1.0]] * 4096)),
    row("sum", "overflows in half", call("sum"), given([40000.0, 40000.0])),
    row("sum", "booleans", call("sum"), mask(4, 5)),
    row("sum", "int32", call("sum", dim=0), integers(4, 5, dtype="int32")),
    row("sum", "dtype", lambda m, x: x.sum(dtype=m.float64), normal(9)),
    row("mean", "of a sum beyond half", call("mean"), given([40000.0, 40000.0])),
    row("mean", "integers, dtype", lambda m, x: x.mean(dtype=m.float32), integers(9)),
    row("var", "biased", call("var", dim=0, unbiased=False), normal(5, 3)),
    row("var", "far from 0", call("var"), given([1000.0, 1004.0, 1008.0, 1016.0])),
    row("std", "of equal values", call("std"), given([2.0, 2.0, 2.0])),
    row("logsumexp", "of -inf", call("logsumexp", dim=0), given([-INF, -INF])),
    row("logsumexp", "integers", call("logsumexp", dim=0), integers(5)),
    row("cumsum", "last", call("cumsum", dim=-1), normal(3, 9)),
    row("cumsum", "first", call("cumsum", dim=0), normal(4, 2, 3)),
    row("cumsum", "0-dim", call("cumsum", dim=0), normal()),
    row("cumsum", "no rows", call("cumsum", dim=1), normal(0, 3)),
    row("cumsum", "integers", call("cumsum", dim=0), integers(7, dtype="int32")),
    row("cumsum", "of a mask", lambda m, x: (x > 0).cumsum(dim=1), normal(2, 5)),
    row("norm", "default", lambda m, x: x.norm(), given([300.0, -400.0])),
    row("norm", "fro", call("norm", p="fro"), normal(3, 4)),
    row("norm", "of zeros", call("norm"), given([0.0, 0.0])),
    row("norm", "in normalize", call("normalize", dim=-1), normal(4, 5)),
    row("any", "booleans", call("any"), mask(9)),
    row("all", "booleans", call("all"), mask(9)),
    *_classification("cross_entropy"),
    *_classification("nll_loss"),
    row(
        "cross_entropy",
        "smoothed, weighted, ignoring",
        call("cross_entropy", label_smoothing=0.1, ignore_index=1),
        normal(9, 4),
        integers(9),
        frozen(uniform(4)),
    ),
    *(
        row(
            "cross_entropy",
            f"probabilities, {reduction}",
            call("cross_entropy", label_smoothing=0.1, reduction=reduction),
            normal(5, 4),
            uniform(5, 4, low=0, high=0.5),
            frozen(uniform(4)),
        )
        for reduction in REDUCTIONS
    ),
    *(
        row(
            op,
            f"a column of labels, {reduction}",
            call(op, reduction=reduction),
            normal(5, 4, 2),
            integers(5, 1, 2),
            reference=_with_flat_labels(op, reduction),
        )
        for op in ("cross_entropy", "nll_loss")
        for reduction in ("mean", "none")
    ),
    *(
        row("kl_div", reduction, call("kl_div", reduction=reduction), normal(3, 5), uniform(3, 5))
        for reduction in ("batchmean", "sum", "none")
    ),
    row(
        "kl_div",
        "one log target",
        call("kl_div", reduction="batchmean", log_target=True),
        normal(3, 5),
        normal(5),
    ),
    row(
        "kl_div",
        "zeros",
        call("kl_div", reduction="none"),
        normal(3),
        frozen(given([0.0, 1.0, 0.0])),
        poisoned="all",
    ),
    row("kl_div", "0-dim", call("kl_div", reduction="batchmean"), normal(), uniform()),
    *_distance("mse_loss"),
    *_distance("l1_loss"),
    *_distance("smooth_l1_loss"),
    *_distance("smooth_l1_loss", beta=0.25),
    *_distance("smooth_l1_loss", beta=0.0),
    *_binary_cross_entropy("binary_cross_entropy", uniform(4, 5, low=0.05, high=0.95)),
    *_binary_cross_entropy("binary_cross_entropy_with_logits", normal(4, 5, scale=3)),
    row(
        "binary_cross_entropy",
        "saturated",
        call("binary_cross_entropy", reduction="none"),
        given([0.0, 0.0, 1.0, 1.0])._replace(dtype="float32"),
        frozen(given([0.0, 1.0, 0.0, 1.0]))._replace(dtype="float32"),
    ),
    row(
        "binary_cross_entropy_with_logits",
        "pos_weight",
        lambda m, x, target, weight: m.nn.functional.binary_cross_entropy_with_logits(
            x, target, pos_weight=weight, reduction="none"
        ),
        normal(4, 5),
        uniform(4, 5, low=0, high=1),
        frozen(uniform(5)),
        poisoned="all",
    ),
]
