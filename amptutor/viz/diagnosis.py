"""A diagnosis as HTML: a fragment for a notebook, or a page that needs no other file.

It holds no script. Every name and line of the user's passes through `as_text`, and so stays text.
"""

import base64
from collections.abc import Sequence

from amptutor.diagnosis.layer_errors import excess
from amptutor.diagnosis.quantization_wording import error_text
from amptutor.diagnosis.report import COLUMNS, MATMUL_COLUMNS, MATMULS_TITLE, Report, TensorReport
from amptutor.diagnosis.wording import number, percent
from amptutor.viz.drawing import Drawing, Overlay, Paint
from amptutor.viz.engine import GraphvizMissing
from amptutor.viz.page import as_text, document
from amptutor.viz.theme import css_variables, page_variables

_MOST_LINES_UNFOLDED = 40
# The upper end of each band of error, and its fill. Darker is worse, in any kind of color vision.
_BANDS = ((1e-3, "#e8f3fa"), (1e-2, "#fdf0cc"), (1e-1, "#f9d487"), (float("inf"), "#f2ab63"))
_BROKEN = "#ec8272"
_LEGEND = [
    *zip((fill for _, fill in _BANDS), ("< 0.1%", "< 1%", "< 10%", "more"), strict=True),
    (_BROKEN, "inf or NaN"),
]
_GRADIENT_VERDICTS = ("scale_too_high", "backward_overflow", "gradient_underflow")
_ROWS_IN_NOTEBOOK = 12

_STYLE = """
.amp.diagnosis { color: var(--amp-ink); font: 14px/1.5 system-ui, sans-serif; max-width: 60rem; }
.amp.diagnosis .verdict { border-left: 5px solid var(--amp-alert); padding: 8px 14px;
  background: var(--amp-panel); }
.amp.diagnosis .verdict.healthy { border-color: var(--amp-green); }
.amp.diagnosis .verdict b { font-size: 17px; display: block; }
.amp.diagnosis h4 { font-size: 14px; font-weight: 700; margin: 14px 0 4px; }
.amp.diagnosis p, .amp.diagnosis ul { margin: 4px 0; overflow-wrap: anywhere; }
.amp.diagnosis dl { display: grid; grid-template-columns: max-content 1fr; gap: 2px 14px;
  margin: 12px 0; }
.amp.diagnosis dt, .amp.diagnosis dd { float: none; width: auto; margin: 0; padding: 0; }
.amp.diagnosis dt { color: var(--amp-muted); font-weight: 400; }
.amp.diagnosis dd { overflow-wrap: anywhere; }
.amp.diagnosis pre { background: var(--amp-panel); margin: 6px 0; padding: 8px 12px;
  overflow-x: auto; font-size: 13px; white-space: pre; }
.amp.diagnosis .warning { white-space: pre-wrap; border-left: 5px solid var(--amp-orange);
  background: var(--amp-panel); padding: 6px 14px; }
.amp.diagnosis .scrolls { overflow: auto; }
.amp.diagnosis .scrolls :is(img, svg) { max-width: 100%; height: auto; }
.amp.diagnosis summary { cursor: pointer; font-weight: 700; margin: 14px 0 4px; }
.amp.diagnosis table { border-collapse: collapse; font-size: 13px; margin: 0; }
.amp.diagnosis th, .amp.diagnosis td { text-align: right; padding: 2px 10px; white-space: nowrap;
  border-bottom: 1px solid var(--amp-grid); }
.amp.diagnosis tr > :first-child { text-align: left; }
.amp.diagnosis tr.broken { color: var(--amp-alert); font-weight: 600; }
"""


def _fill(share: float) -> str:
    return next((fill for end, fill in _BANDS if share < end), _BANDS[-1][1])


def _forward_paint(tensor: TensorReport) -> Paint:
    if tensor.nonfinite:
        overflows = tensor.headroom < 1
        note = f"reaches {number(tensor.max_abs)}" if overflows else "inf or NaN"
        return Paint(_BROKEN, note, rank=1e30 * (1 + overflows))
    return Paint(_fill(tensor.error), f"error {percent(tensor.error)}", rank=tensor.error)


def _backward_paint(tensor: TensorReport) -> Paint:
    if tensor.nonfinite:
        return Paint(_BROKEN, "gradient inf or NaN", rank=1e30)
    note = f"gradient {percent(tensor.flushed)} lost" if tensor.flushed >= _BANDS[0][0] else ""
    return Paint(_fill(tensor.flushed), note, rank=tensor.flushed)


def _facts(tensor: TensorReport) -> list[tuple[str, str]]:
    if tensor.phase == "backward":
        lost = "inf or NaN" if tensor.nonfinite else f"{percent(tensor.flushed)} lost"
        return [("gradient", f"{lost}, peak {number(tensor.max_abs)}")]
    return [fact for fact in zip(COLUMNS[2:], tensor.cells()[2:], strict=True) if fact[1] != "-"]


def overlay(report: Report) -> Overlay:
    """Each forward op is painted by its error or, if they are at fault, its gradients."""
    of_gradients = report.verdict in _GRADIENT_VERDICTS
    phase, paint = ("backward", _backward_paint) if of_gradients else ("forward", _forward_paint)
    paints: dict[str, Paint] = {}
    facts: dict[str, list[tuple[str, str]]] = {}
    for tensor in report.tensors:
        # A cast counts only where it does harm; its op's own error says the rest.
        is_shown = of_gradients or tensor.name == tensor.op or tensor.nonfinite
        if tensor.op is not None and tensor.phase == phase and is_shown:
            new = paint(tensor)
            if tensor.op not in paints or new.rank > paints[tensor.op].rank:
                paints[tensor.op], facts[tensor.op] = new, _facts(tensor)
    for entry in sorted(report.matmuls, key=excess):  # Each layer ends with its worst.
        note = f"{entry.matmul} {error_text(entry)} off"
        paints[entry.op] = Paint(_fill(entry.error), note, rank=entry.error)
        facts.setdefault(entry.op, []).append((f"quantized {entry.matmul}", error_text(entry)))
    culprits = [report.culprit.name] if report.culprit else []
    for name in culprits:
        own = paints.get(name, Paint(_BANDS[0][1]))
        paints[name] = own._replace(note=f"CULPRIT\n{own.note}", rank=float("inf"), outlined=True)
    title = "the share of the gradient that is zero" if of_gradients else "error against float32"
    return Overlay(paints, title=f"Fill: {title}", legend=_LEGEND, reveal=culprits, facts=facts)


def drawing(report: Report) -> Drawing:
    return Drawing(report.plan._step, overlay=overlay(report))


def _picture(report: Report, *, as_png: bool) -> str:
    try:
        picture = drawing(report)
        if as_png:  # JupyterLab strips SVG from a notebook that it does not trust yet.
            source = f"data:image/png;base64,{base64.b64encode(picture._small_png()).decode()}"
            content = f'<img src="{source}" width="{picture.size[0]}" alt="The painted graph">'
        else:
            content = picture.svg()
    except (GraphvizMissing, ValueError) as error:  # The rest of the report is still of use.
        return f"<p>{as_text(str(error))}</p>"
    return f'<details open><summary>Graph</summary><div class="scrolls">{content}</div></details>'


def _folded(title: str, columns: Sequence[str], body: Sequence[tuple[Sequence[str], bool]]) -> str:
    if not body:
        return ""
    rows = [f"<tr>{''.join(f'<th>{column}</th>' for column in columns)}</tr>"]
    for row, is_broken in body:
        cells = "".join(f"<td>{as_text(cell)}</td>" for cell in row)
        rows.append(f'<tr class="broken">{cells}</tr>' if is_broken else f"<tr>{cells}</tr>")
    table = f'<div class="scrolls"><table>{"".join(rows)}</table></div>'
    return f"<details><summary>{title}</summary>{table}</details>"


def _table(title: str, tensors: Sequence[TensorReport]) -> str:
    return _folded(title, COLUMNS, [(each.cells(), bool(each.nonfinite)) for each in tensors])


def _fix(report: Report) -> str:
    if report.fix is None:
        return f"<h4>Fix</h4><p>{text}</p>" if (text := report._without_fix()) else ""
    parts = [f"<h4>Fix</h4><p>{as_text(report.fix.text)}</p>"]
    if report.fix.code:
        parts.append(f"<pre>{as_text(report.fix.code)}</pre>")
    for edit in getattr(report.fix, "edits", ()):  # A fix of a PyTorch model has them.
        parts.append(f"<p>Or by hand (not tested), at {as_text(str(edit.source))}:</p>")
        parts.append(f"<pre>{as_text(edit.replacement)}</pre>")
    for framework, code in report.fix.other_code.items():
        heading, listing = f"In {as_text(framework)}", f"<pre>{as_text(code)}</pre>"
        if (lines := code.count("\n") + 1) > _MOST_LINES_UNFOLDED:
            parts.append(f"<details><summary>{heading}: {lines} lines</summary>{listing}</details>")
        else:
            parts.append(f"<p>{heading}:</p>{listing}")
    return "".join(parts)


def _verdict(report: Report) -> str:
    """The warnings come with it: a step can be healthy, and its settings still a mistake."""
    lines = report._culprit_lines()
    culprit = "".join(f"<dt>{as_text(label)}</dt><dd>{as_text(text)}</dd>" for label, text in lines)
    heading = f"<b>{report._headline}</b>{as_text(report.summary)}"
    parts = [f'<div class="verdict {report.verdict}">{heading}</div>']
    parts += [f'<p class="warning"><b>Warning.</b> {as_text(text)}</p>' for text in report.warnings]
    return "".join(parts) + f"<dl>{culprit}</dl>" * bool(culprit)


def _findings(report: Report) -> str:
    evidence = "".join(f"<li>{as_text(sentence)}</li>" for sentence in report.evidence)
    return f"<h4>Evidence</h4><ul>{evidence}</ul>{_fix(report)}"


def _tightest(report: Report) -> str:
    half = _table("The half tensors with the least headroom", report._tightest(_ROWS_IN_NOTEBOOK))
    matmuls = report._worst_matmuls(_ROWS_IN_NOTEBOOK)
    return _folded(MATMULS_TITLE, MATMUL_COLUMNS, [(row, False) for row in matmuls]) + half


def _wrapped(*parts: str, style: str = "") -> str:
    sheet = f"<style>{style}{_STYLE}</style>" if style else ""
    return f'{sheet}<div class="amp diagnosis mathjax_ignore">{"".join(parts)}</div>'


def around_explorer(report: Report) -> tuple[str, str]:
    """What a notebook shows above the explorer, and what below it."""
    above = _wrapped(_verdict(report), style=css_variables())
    return above, _wrapped(_findings(report), _tightest(report))


def fragment(report: Report) -> str:
    parts = _verdict(report), _findings(report), _picture(report, as_png=True), _tightest(report)
    return _wrapped(*parts, style=css_variables())


def section(report: Report) -> str:
    """The whole report, for a page that follows the reader's color scheme."""
    parts = _verdict(report), _findings(report), _picture(report, as_png=False), _tightest(report)
    return _wrapped(*parts, _table("Every tensor", report.tensors), style=page_variables())


def page(report: Report) -> str:
    return document(f"amptutor diagnosis: {report._headline}", section(report))
