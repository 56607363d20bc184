"""What the dashboard sends to the browser."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from amptutor.observe.sources import StepSource
from amptutor.viz import delayed_scales, headroom, series


def _packed(columns: dict[str, NDArray[Any]]) -> dict[str, bytes]:
    """Numbers travel to the browser as bytes, since JSON has no inf and no NaN."""
    return {field: np.asarray(column, "<f8").tobytes() for field, column in columns.items()}


def encode_curve(outline: series.Outline, color: str) -> dict[str, Any]:
    drawn = ["step", "updates", *(panel.field for panel in series.PANELS)]
    return {
        "name": outline.curve.name,
        "color": color,
        "rows": _packed({"kind": outline.kinds} | {field: outline.curve[field] for field in drawn}),
        "means": _packed(outline.means),
        "window": outline.window,
        "skipCounts": outline.skip_counts,
        "ruinedAt": outline.ruined_at,
    }


def encode_headroom(room: headroom.HeadroomView) -> dict[str, Any]:
    """All lines share two buffers, since each buffer costs a message part of its own."""
    return {
        "lines": [
            {
                "label": line.label,
                "color": line.color,
                "summary": line.summary,
                "length": len(line.steps),
            }
            for line in room.lines
        ],
        "rows": _packed(
            {
                "step": np.concatenate([line.steps for line in room.lines]),
                "headroom": np.concatenate([line.heights for line in room.lines]),
            }
        ),
        "limits": room.limits,
        "note": room.note,
    }


def encode_scales(shown: delayed_scales.ScalesView) -> dict[str, Any]:
    fields = {"step": "steps", "amaxes": "amaxes", "scales": "scales", "fills": "fills"}
    return {
        "lines": [
            {"label": label, "color": color, "summary": summary, "length": len(samples.steps)}
            for label, color, samples, summary in shown.lines
        ],
        "rows": _packed(
            {
                name: np.concatenate([getattr(line.samples, field) for line in shown.lines])
                for name, field in fields.items()
            }
        ),
        "note": shown.note,
    }


def encode_legend(sources: Sequence[StepSource]) -> dict[str, Any]:
    diagnose = " or ".join(dict.fromkeys(source.diagnose_call for source in sources))
    return {
        "panels": [asdict(panel) for panel in series.PANELS],
        "skips": {
            kind: text.format(diagnose=diagnose) for kind, text in series.SKIP_MEANINGS.items()
        },
        "nonfinite": f"marked along a panel's top edge; normal on a skip, else try {diagnose}",
        "headroom": headroom.MEANING,
        "delayedScales": {
            "titles": delayed_scales.TITLES,
            "meaning": delayed_scales.MEANING,
            "markedAbove": delayed_scales.MARKED_ABOVE,
            "markMeaning": delayed_scales.MARK_MEANING,
        },
    }
