"""A watched run as one HTML page that needs no other file, and holds no script."""

import base64
from collections.abc import Sequence

from amptutor.diagnosis.report import Report
from amptutor.observe.headroom import HeadroomLog
from amptutor.pytorch.watching.alerts import Alert
from amptutor.pytorch.watching.thinning import ThinnedRecording
from amptutor.viz.curves import plot_run
from amptutor.viz.diagnosis import section
from amptutor.viz.figures import display_width, to_png
from amptutor.viz.page import as_text, document

_STYLE = """
body { max-width: 60rem; }
h1 { font-size: 22px; margin: 0; overflow-wrap: anywhere; }
h2 { font-size: 17px; margin: 24px 0 8px; }
img { max-width: 100%; }
.alert, .note { border-left: 5px solid var(--amp-alert); background: var(--amp-panel);
  margin: 6px 0; padding: 6px 14px; overflow-wrap: anywhere; white-space: pre-wrap; }
.note { border-color: var(--amp-muted); }
"""
_NO_REPORT = (
    "<p>Your script has no <code>report</code>, so take the fix from the code under "
    '"In PyTorch", which needs no amptutor.</p>'
)


def page(
    run: ThinnedRecording,
    *,
    title: str,
    headrooms: HeadroomLog,
    alerts: Sequence[Alert],
    notes: Sequence[str],
    diagnosis: Report | str,
) -> str:
    """In the place of a diagnosis there may be the reason why there is none."""
    steps, skips = run._totals()
    parts = [
        f"<h1>{as_text(title)}</h1><p>{steps:,} steps, {skips:,} skipped.</p>",
        *(f'<p class="note">{as_text(note)}</p>' for note in notes),
        "<h2>Alerts</h2>" + "<p>None.</p>" * (not alerts),
        *(f'<p class="alert"><b>Step {a.step}.</b> {as_text(a.text)}</p>' for a in alerts),
    ]
    if len(run):
        figure = plot_run(run, headrooms, title="")
        picture = f"data:image/png;base64,{base64.b64encode(to_png(figure)).decode()}"
        parts.append(
            f'<h2>Curves</h2><img src="{picture}" width="{display_width(figure)}" '
            'alt="Loss, loss scale, gradient norm, learning rate and headroom, by step">'
        )
    parts.append("<h2>Diagnosis</h2>")
    if not isinstance(diagnosis, str) and diagnosis.fix is not None:
        parts.append(_NO_REPORT)
    parts.append(
        f"<p>{as_text(diagnosis)}</p>" if isinstance(diagnosis, str) else section(diagnosis)
    )
    return document(title, "".join(parts), style=_STYLE)
