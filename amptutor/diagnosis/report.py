"""What `diagnose` returns: plain data that prints as text, and saves as JSON or HTML."""

from __future__ import annotations

import json
import math
import os
import textwrap
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

from amptutor.diagnosis.fix import Fix
from amptutor.diagnosis.layer_errors import MatmulError, excess
from amptutor.diagnosis.quantization_wording import error_text
from amptutor.diagnosis.verdicts import Verdict
from amptutor.diagnosis.wording import SUMMARIES, number, percent, wrapped
from amptutor.formats.dtypes import DType
from amptutor.ir.program import OUTPUT
from amptutor.observe import display
from amptutor.observe.plan import Plan, PlannedOp
from amptutor.observe.replays import Replay
from amptutor.observe.sources import StepSource
from amptutor.support.files import replacing
from amptutor.support.source import Source
from amptutor.support.tables import counted, format_table

COLUMNS = ("tensor", "dtype", "float32 peak", "headroom", "error", "inf/NaN")
MATMUL_COLUMNS = ("layer", "matmul", "error", "limit", "worse operand", "flushed")
MATMULS_TITLE = "The quantized matmuls with the largest errors for their limits"
_ROWS_IN_TEXT = 5


@dataclass(frozen=True)
class TensorReport:
    """One activation, cast or gradient beside its float32 reference."""

    name: str
    op: str | None  # the name of the entry of `plan.ops` that it belongs to
    phase: str  # "forward" or "backward"
    dtype: DType
    size: int
    max_abs: float  # the reference's largest finite magnitude; for a gradient, times the loss scale
    headroom: float  # the dtype's largest number over `max_abs`: under 1, it does not fit
    error: float  # the relative L2 distance from the reference, over the elements finite in both
    nonfinite: int  # the elements that are inf or NaN, and are not so in the reference
    flushed: float  # for a gradient, the share of the reference's norm that is zero here

    def cells(self) -> tuple[str, ...]:
        headroom = "-" if math.isinf(self.headroom) else f"{number(self.headroom)}x"
        error = "-" if self.nonfinite else percent(self.error)
        peak = number(self.max_abs)
        return self.name, str(self.dtype), peak, headroom, error, f"{self.nonfinite:,}"


def tensor_reports(replay: Replay) -> tuple[TensorReport, ...]:
    reports = []
    for node in replay.program.nodes:
        tensor = replay.tensors.get(node.name)
        if tensor is None or node.op == OUTPUT or not node.dtype.is_floating_point:
            continue
        peak = tensor.peak * (replay.settings.scale if node.phase == "backward" else 1)
        reports.append(
            TensorReport(
                name=node.name,
                op=replay.blamed_op(node, past_views=node.op == "cast")
                if node.definition
                else None,
                phase=node.phase,
                dtype=node.dtype,
                size=node.type.size,
                max_abs=peak,
                headroom=node.dtype.format.largest / peak if peak else math.inf,
                error=tensor.error,
                nonfinite=int(tensor.faults),
                flushed=tensor.share(tensor.zeroed_squares),
            )
        )
    return tuple(reports)


def _plain(value: Any) -> Any:
    """As JSON has it. That has no inf or NaN, so they become null."""
    match value:
        case PlannedOp():
            source = {**value.source._asdict(), "code": value.source.code}
            return _members(value, skip=("source",)) | {"source": source}
        case Fix():
            kept = list(value.policy.keep_fp32) if value.policy else None
            hidden = tuple(f.name for f in fields(value) if not f.repr)
            dtype = value.dtype and str(value.dtype).removeprefix("torch.")
            return _members(value, skip=hidden) | {"keep_fp32": kept, "dtype": dtype}
        case Source():
            return value._asdict()
        case _ if is_dataclass(value):
            return _members(value)
        case tuple():
            return [_plain(item) for item in value]
        case DType():
            return str(value)
        case float() if not math.isfinite(value):
            return None
    return value


def _members(record: Any, skip: tuple[str, ...] = ()) -> dict[str, Any]:
    return {f.name: _plain(getattr(record, f.name)) for f in fields(record) if f.name not in skip}


@dataclass(frozen=True, eq=False)
class Report:
    """A diagnosis. `print` gives text, and a notebook also paints the error on the graph."""

    verdict: Verdict
    culprit: PlannedOp | None
    evidence: tuple[str, ...]  # the numbers behind the verdict, and what the scaler does next
    fix: Fix | None
    batch: int  # the one that the report describes: 0 for the inputs, then `more_batches`
    scale: float | None  # the loss scale of the replay that `tensors` come from
    usable_scales: tuple[float, float] | None  # the lowest and highest that suit every batch
    warnings: tuple[str, ...]
    tensors: tuple[TensorReport, ...]
    plan: Plan = field(repr=False)
    # The same step, for `ColoringExplorer(report)` and `RangeExplorer(report)`.
    _step_source: StepSource | None = field(default=None, repr=False)
    matmuls: tuple[MatmulError, ...] = ()  # those that a recipe quantizes, each judged alone

    @property
    def summary(self) -> str:
        """What the verdict means, in a sentence."""
        return SUMMARIES[self.verdict]

    @property
    def _headline(self) -> str:
        if self.verdict != "healthy" or not self.warnings:
            return self.verdict
        return f"healthy, with {counted(len(self.warnings), 'warning')} below"

    def _tightest(self, count: int) -> list[TensorReport]:
        # A peak of just the largest number is a mask that was made to fit.
        half = (t for t in self.tensors if t.dtype.is_half and t.headroom != 1)
        return sorted(half, key=lambda tensor: tensor.headroom)[:count]

    def _worst_matmuls(self, count: int) -> list[tuple[str, ...]]:
        return [
            (e.layer, e.matmul, error_text(e), percent(e.limit), e.operand, percent(e.flushed))
            for e in sorted(self.matmuls, key=excess, reverse=True)[:count]
        ]

    def _culprit_lines(self) -> list[tuple[str, str]]:
        if (op := self.culprit) is None:
            return []
        place = f"{op.source}: {op.source.code}" if op.source.code else str(op.source)
        module = [("Module", op.module)] if op.module else []
        why = f"Why {op.dtype}"
        reason = [] if self.verdict == "quantization_loss" else [(why, op.reason)]
        return [("Culprit", op.name), *module, ("Line", place), *reason]

    def _without_fix(self) -> str | None:
        if self.fix is not None or self.verdict in ("healthy", "not_amp"):
            return None
        if self.verdict == "quantization_loss":
            return "No recipe of the graph's that was tried made every batch healthy."
        return "No loss scale, dtype or set of float32 ops that was tried made every batch healthy."

    def __repr__(self) -> str:
        parts = [wrapped(f"{self._headline}: {self.summary}")]
        if lines := self._culprit_lines():
            width = max(len(label) for label, _ in lines) + 2
            labeled = (wrapped(text, f"{label}:".ljust(width)) for label, text in lines)
            parts.append("\n".join(labeled))
        parts.append("\n".join(wrapped(sentence, "- ") for sentence in self.evidence))
        if self.fix is not None:
            parts.append(wrapped(self.fix.text, "Fix: "))
            parts.append(textwrap.indent(self.fix.code, "    "))
            for heading, code in self.fix._sections():
                parts += [heading, textwrap.indent(code, "    ")]
        elif text := self._without_fix():
            parts.append(wrapped(text, "Fix: "))
        if rows := self._worst_matmuls(_ROWS_IN_TEXT):
            parts.append(f"{MATMULS_TITLE}:\n{format_table(MATMUL_COLUMNS, rows)}")
        if tightest := self._tightest(_ROWS_IN_TEXT):
            table = format_table(COLUMNS, [tensor.cells() for tensor in tightest])
            parts.append(f"The half tensors with the least headroom:\n{table}")
        return "\n\n".join([*parts, *(f"Warning: {warning}" for warning in self.warnings)])

    def to_dict(self) -> dict[str, Any]:
        """All but the plan, as plain values: what `save` writes to a .json file."""
        return {"verdict": self.verdict, "summary": self.summary} | _members(
            self, skip=("plan", "_step_source")
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .json file, or a .html file that needs nothing else."""
        suffix = Path(path).suffix.lower()
        if suffix == ".json":
            text = json.dumps(self.to_dict(), indent=1, allow_nan=False)
        elif suffix == ".html":
            text = display.report_html(self, is_page=True)
        else:
            raise ValueError(f"The file's name must end in .html or .json, but got {str(path)!r}.")
        with replacing(path) as temporary:
            temporary.write_text(text, encoding="utf-8")

    def _repr_html_(self) -> str:
        return display.report_html(self, is_page=False)

    def _ipython_display_(self) -> None:
        display.show_report(self)
