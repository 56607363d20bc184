"""Writes the pages of the manual that come from the code: `python -m tests.reference_pages`."""

import importlib
import inspect
import re
from pathlib import Path

import amptutor as flow
from amptutor import ops
from amptutor.amp.policy import class_of
from amptutor.amp.presets import PRESETS

DOCS = Path(__file__).parents[1] / "docs"
NOTICE = "This page is written from the code by `python -m tests.reference_pages`."
NAMESPACES = (
    *("", ".nn", ".nn.functional", ".nn.init", ".nn.utils", ".amp", "._C", ".optim"),
    *(".optim.lr_scheduler", ".models", ".data", ".cuda", ".distributed", ".boxing.nccl"),
    *(".autograd", ".cuda.amp", ".pytorch", ".widgets"),
)
PLUMBING = ("forward", "model_id", "add_class")
# What public calls return. Their members are public; the places where they are defined are not.
RESULTS = {
    "graph.config": "nn.graph_config.GraphConfig",
    "amptutor.config": "support.config.Config",
    "graph.explain(...)": "observe.plan.Plan",
    "plan.ops[i]": "observe.plan.PlannedOp",
    "plan.casts[i]": "observe.plan.PlannedCast",
    "plan.cost()": "observe.cost.Cost",
    "cost.with_amp": "observe.cost.Bytes",
    "record(graph)": "observe.recording.Recording",
    "A step hook's event": "observe.events.StepEvent",
    "A tensor hook's entry": "observe.measurements.TensorStatistics",
    "A hook's handle": "observe.events.HookHandle",
}


def arguments(function, is_method=False):
    def spell(default):
        return default.__name__ if callable(default) else repr(default)

    try:
        parameters = list(inspect.signature(function).parameters.values())[is_method:]
    except ValueError:
        return ""
    parts = []
    for p in parameters:
        if p.kind is p.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        parts.append(stars + p.name + ("" if p.default is p.empty else f"={spell(p.default)}"))
    return f"({', '.join(parts)})"


def summary(thing):
    first = inspect.cleandoc(thing.__doc__ or "").split("\n\n")[0].replace("\n", " ")
    if inspect.isclass(thing) and first.startswith(f"{thing.__name__}("):
        return ""
    pieces = first.split("`")  # Outside of code, these characters are Markdown's.
    return "`".join(p if i % 2 else re.sub(r"([*<|])", r"\\\1", p) for i, p in enumerate(pieces))


def item(label, thing, is_method=False):
    """Its name with the arguments, and its summary if it has one."""
    text = summary(thing) if callable(thing) or isinstance(thing, property) else ""
    return f"`{label}{arguments(thing, is_method) if callable(thing) else ''}`", text


def bullets(items):
    """Those that have no summary share the last line."""
    lines = [f"- {name}: {text}" for name, text in items if text]
    bare = ", ".join(name for name, text in items if not text)
    return [*lines, f"- {'Also ' if lines else ''}{bare}"] if bare else lines


def members(kind, documented):
    """Those that no base class lists. An override is listed again if it has a docstring."""
    names = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("amptutor") and (base is kind or base not in documented):
            names |= dict.fromkeys([*vars(base).get("__annotations__", ()), *vars(base)])
    bases = [base for base in kind.__mro__[1:] if base in documented]
    items, shared = [], []
    for name in (name for name in names if not name.startswith("_") and name not in PLUMBING):
        member = getattr(kind, name, None)
        inherited = [getattr(base, name) for base in bases if hasattr(base, name)]
        is_method = inspect.isfunction(inspect.getattr_static(kind, name, None))
        label, text = item(name, member, is_method)
        if "_refusing" in repr(member) or (inherited and (not text or member in inherited)):
            continue
        if kind is flow.Tensor and name in flow.__all__ and callable(getattr(flow, name)):
            shared.append(f"`{name}`")
        else:
            items.append((label, text))
    as_functions = [f"- As the functions above: {', '.join(sorted(shared))}"] if shared else []
    return [*bullets(items), *as_functions]


def api_page():
    lines = ["# API reference", "", f"{NOTICE} What is not listed here is private."]
    modules = {name: importlib.import_module("amptutor" + name) for name in NAMESPACES}
    classes = {
        v for m in modules.values() for n in m.__all__ if inspect.isclass(v := getattr(m, n))
    }
    first_names = {}
    for name, module in modules.items():
        lines += ["", f"## amptutor{name}", ""]
        things = {n: v for n in module.__all__ if not inspect.ismodule(v := getattr(module, n))}
        if values := [f"`{label}`" for label, thing in things.items() if not callable(thing)]:
            lines.append(f"- Values: {', '.join(values)}")
        called = [label for label, thing in things.items() if callable(thing)]
        for label in sorted(called, key=lambda n: (inspect.isclass(things[n]), n.lower())):
            thing, path = things[label], f"amptutor{name}.{label}"
            if thing is flow.DType:
                lines.append("- `DType`: A dtype's type.")
            elif inspect.isclass(thing) and first_names.setdefault(thing, path) != path:
                lines.append(f"- `{label}`: The same as `{first_names[thing]}`.")
            else:
                lines += bullets([item(label, thing)])
                if inspect.isclass(thing):
                    lines += [f"  {line}" for line in members(thing, classes)]
    lines += ["", "## What calls return"]
    for title, path in RESULTS.items():
        module, _, name = path.rpartition(".")
        kind = getattr(importlib.import_module(f"amptutor.{module}"), name)
        lines += ["", f"### {title}", "", *members(kind, classes)]
    lines += [
        "",
        "The members of [drawings](drawing.md), [reports](diagnosis.md#the-report), "
        "[watched runs](watching.md#the-run) and [stages](graphs.md#explain) are public too, "
        "as those pages list them.",
    ]
    return "\n".join(lines) + "\n"


def op_classes_page():
    policies = {name: flow.amp.Policy.preset(name) for name in PRESETS}
    rows = [["op type", *(f"`{name}`" for name in policies)], ["---"] * (len(policies) + 1)]
    order = ["white", "black", "gray", "clear", "unlisted"]
    for op in sorted(ops.BUILT_IN.values(), key=lambda op: (order.index(op.op_class), op.name)):
        classes = (class_of(policy, op) for policy in policies.values())
        rows.append([f"`{op.name}`", *("" if name == "unlisted" else name for name in classes)])
    text = (
        f"{NOTICE}\n\nAn empty cell means unlisted. Under `pytorch` and `paddle`, "
        "which decide op by op,\n"
        "such an op takes the dtype of its widest input; elsewhere it stays float32.\n"
        "[Concepts](concepts.md#coloring) explains the classes."
    )
    table = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join(["# Op classes", "", text, "", *table]) + "\n"


PAGES = {"api.md": api_page, "op_classes.md": op_classes_page}

if __name__ == "__main__":
    for file, write in PAGES.items():
        (DOCS / file).write_text(write(), encoding="utf-8")
