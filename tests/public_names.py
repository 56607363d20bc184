"""The public signatures. `python -m tests.public_names` adds new ones to the committed snapshot."""

import importlib
import inspect
import json
from pathlib import Path

import amptutor as flow
from tests.reference_pages import NAMESPACES

SNAPSHOT = Path(__file__).parent / "reference" / "public_signatures.json"


def _results():
    """An object of each kind that a public call returns, wherever its class is defined."""
    model, x = flow.nn.Linear(2, 2), flow.full((1, 2), 1e5)
    sgd = flow.optim.SGD(model.parameters(), lr=0.1)
    graph = flow.nn.TrainGraph(model, flow.nn.functional.mse_loss, sgd, amp=flow.float16)
    plan, report, heard = graph.explain(x, x), flow.diagnose(graph, x, x), []
    handle = graph.register_step_hook(heard.append)
    graph.register_tensor_hook(lambda step, entries: heard.append(entries[0]))
    graph(x, x)
    stage, cost = plan.stages["cast"], plan.cost()
    return [
        *(flow.config, graph.config, sgd.param_groups[0], flow.record(graph), handle, *heard),
        *(plan, plan.ops[0], plan.ops[0].source, plan.casts[0], plan.sweeps[0], plan.draw()),
        *(stage, stage[0], cost, cost.with_amp, report, report.fix, report.tensors[0]),
    ]


def _signature(thing):
    """None for what is not called. Else each parameter's name, kind and default."""
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return None

    def spell(default):
        return getattr(default, "__name__", None) or repr(default)

    return [
        f"{p.kind.name.lower()} {p.name}" + ("" if p.default is p.empty else f"={spell(p.default)}")
        for p in parameters
    ]


def _members(path, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("amptutor")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    public = (name for name in names if not name.startswith("_") or name == "__call__")
    return {f"{path}.{name}": _signature(getattr(kind, name, None)) for name in public}


def public_signatures():
    found = {}
    for namespace in (*NAMESPACES, ".backends.cuda"):
        module = importlib.import_module("amptutor" + namespace)
        for name in module.__all__:
            thing, path = getattr(module, name), f"amptutor{namespace}.{name}"
            found[path] = None if thing is flow.DType else _signature(thing)
            found |= _members(path, thing) if inspect.isclass(thing) else {}
    # Notebooks that users have copied call these.
    for file in sorted(Path(flow.__file__).with_name("lessons").glob("[a-z]*.py")):
        for name, thing in vars(importlib.import_module(f"amptutor.lessons.{file.stem}")).items():
            if name.startswith("check_") and thing.__module__.endswith(file.stem):
                found[f"amptutor.lessons.{file.stem}.{name}"] = _signature(thing)
    for result in _results():
        found |= _members(type(result).__name__, type(result))
    return found


def accepts_all_calls(old, new):
    """Whether every call that fitted `old` still fits, with the same defaults."""
    if old is None or new is None:
        return old == new

    def fits(before, after):
        return before == after or after.startswith(before + "=")  # It may gain a default.

    positional = [[p for p in side if p.startswith("positional")] for side in (old, new)]
    added = [p for p in new if not any(fits(before, p) for before in old)]
    return (
        all(any(fits(before, after) for after in new) for before in old)
        and all(map(fits, *positional))
        and all("=" in p or p.startswith("var_") for p in added)
    )


if __name__ == "__main__":
    known = json.loads(SNAPSHOT.read_text()) if SNAPSHOT.exists() else {}
    entries = sorted((public_signatures() | known).items())
    lines = (f"{json.dumps(name)}: {json.dumps(signature)}" for name, signature in entries)
    SNAPSHOT.write_text("{\n" + ",\n".join(lines) + "\n}\n")
