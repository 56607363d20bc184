"""What the explorer's search box finds. It knows PyTorch's spellings as well as ours."""

import re
from collections.abc import Iterable

from amptutor.amp.policy import paths_of
from amptutor.observe.steps import ObservedStep
from amptutor.viz.hierarchy import Hierarchy, Unit
from amptutor.viz.scene import decision_for

SPELLINGS = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "crossentropyloss": "crossentropy",
    "mm": "matmul",
    "bmm": "matmul",
}


def _plain(text: str) -> str:
    """`BatchNorm` and `batch_norm` are one word."""
    return text.casefold().replace("_", "")


def _spellings(word: str) -> set[str]:
    word = re.sub(r"^(torch\.|flow\.)?(nn\.)?(functional\.|f\.)?(?=.)", "", _plain(word))
    return {word, SPELLINGS.get(word, word), re.sub(r"(?<=norm)[123]d$", "", word)}


def texts(units: Iterable[Unit], hierarchy: Hierarchy, step: ObservedStep) -> dict[Unit, str]:
    """What a search looks through: names, op types, classes, dtypes and quantizations."""
    after_casts = {wire.target for wire in hierarchy.wires if wire.casts}

    def text(unit: Unit) -> str:
        parts = [unit.label, *(row.label for row in unit.rows)]
        if unit in after_casts or any(row.casts for row in unit.rows):
            parts.append("cast")
        parts += [f"quantization quantized {each.text}" for each in unit.quantizations]
        for node in unit.nodes:
            decision = decision_for(node, step.coloring)
            parts += [node.name, node.op, str(node.dtype), "half" * node.dtype.is_half]
            parts.append(decision.op_class if decision else "")
            parts += [step.module_classes.get(path, "") for path in paths_of(node)[1:]]
        return _plain(" ".join(parts))

    return {unit: text(unit) for unit in units if unit.nodes}


def find(query: str, units: Iterable[Unit], hierarchy: Hierarchy, step: ObservedStep) -> list[Unit]:
    """The units whose text has each word of the query."""
    words = [_spellings(word) for word in query.split()]
    if not words:
        return []
    return [
        unit
        for unit, text in texts(units, hierarchy, step).items()
        if all(any(spelling in text for spelling in word) for word in words)
    ]
