"""Histograms against a format's range, with a slider for the loss scale.

The shares for every position of the slider are sent once, so it answers without the kernel.
"""

import math
from dataclasses import asdict
from typing import Any

import anywidget
import numpy as np
import traitlets

from amptutor.diagnosis.report import Report
from amptutor.formats.dtypes import check_half
from amptutor.observe.measurements import LOWEST, RANGE_FORMATS, Format
from amptutor.observe.ranges import ACTIVATIONS, Layer, Values
from amptutor.observe.sources import source_of
from amptutor.support.checks import check_choice, check_number
from amptutor.viz import ranges as view
from amptutor.viz.figures import display_width, to_png
from amptutor.widgets.base import StaticPicture, script, stylesheet

_HIGHEST_EXPONENT = 40
_FORMATS = {str(dtype): dtype for dtype in RANGE_FORMATS}


class RangeExplorer(StaticPicture, anywidget.AnyWidget):
    """Each layer's activations and gradients in one step, and what a half format loses of them.

    The inputs are those of a call of the graph. The step is replayed in float32, so values that
    half would flush to zero can be seen. The graph is not changed, and none of its hooks is called.
    With AMP off, the explorer shows what turning it on would do. In place of a graph and its
    inputs, it takes the report of a diagnosis.

    It opens at the graph's own loss scale and format; `loss_scale` and `dtype` are its controls.
    """

    _esm = script("dom.js", "axes.js", "controls.js", "ranges.js")
    _css = stylesheet("controls.css", "ranges.css")

    _table = traitlets.Dict().tag(sync=True)
    _exponent = traitlets.Int().tag(sync=True)
    _format = traitlets.Enum(list(_FORMATS)).tag(sync=True)
    _only_losses = traitlets.Bool(False).tag(sync=True)

    def __init__(self, graph: object, *inputs: Any, **keyword_inputs: Any) -> None:
        self.comm = None  # A widget whose arguments are refused is still closed when collected.
        source = source_of(
            graph,
            "Expected an nn.Graph or a diagnosis's report, but got {}. Wrap a model in "
            "nn.TrainGraph(model, loss_fn, optimizer), and pass that with a batch. "
            "For a PyTorch model, pass the report of flow.pytorch.diagnose(model, inputs).",
        )
        self._ranges = source.ranges((inputs, keyword_inputs))
        self._owner, self._finding, self._culprit = "Graph", "", None
        if isinstance(graph, Report):
            self._owner, self._finding = "Step", view.finding(graph, self._ranges)
            self._culprit = graph.culprit.name if graph.culprit else None
        own = round(math.log2(self._ranges.loss_scale))
        self._exponents = range(min(own, 0), max(own, _HIGHEST_EXPONENT) + 1)
        super().__init__(_table=self._make_table(), _exponent=own, _format=self._ranges.dtype.name)

    @property
    def loss_scale(self) -> float:
        """The slider's value, a power of two."""
        return 2.0**self._exponent

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        exponent = math.log2(check_number("loss_scale", value, above=0))
        if exponent not in self._exponents:
            raise ValueError(
                f"loss_scale must be a power of two from 2**{self._exponents[0]} to "
                f"2**{self._exponents[-1]}, but got {value}."
            )
        self._exponent = int(exponent)
        self._refresh_picture()

    @property
    def dtype(self) -> Format:
        """What the values are held against: a half dtype, or "e5m2", "e4m3" or "e2m1"."""
        return _FORMATS[str(self._format)]

    @dtype.setter
    def dtype(self, value: Format) -> None:
        name = value.lower() if isinstance(value, str) else check_half(value).name
        self._format = check_choice("dtype", name, tuple(_FORMATS))
        self._refresh_picture()

    @property
    def flushed(self) -> float:
        """The share of the nonzero half gradients that become zero at `loss_scale`."""
        gradients = self._ranges.gradients
        return gradients.flushed(self.dtype, self._exponent) / max(gradients.nonzero, 1)

    @property
    def overflowed(self) -> float:
        """The share of the nonzero half gradients that overflow or are clipped at `loss_scale`."""
        gradients = self._ranges.gradients
        return gradients.overflowed(self.dtype, self._exponent) / max(gradients.nonzero, 1)

    def _make_table(self) -> dict[str, Any]:
        ranges = self._ranges
        return {
            "columns": {kind: view.TITLES[kind] for kind in view.kinds_in(ranges)},
            "rows": [self._row(layer) for layer in (ranges.total, *ranges.layers)],
            "exponents": [self._exponents[0], self._exponents[-1]],
            "ownScale": ranges.loss_scale,
            "owner": self._owner,
            "finding": self._finding,
            "culprit": self._culprit,
            "firstOverflow": view.first_overflow(ranges, ranges.dtype),
            "caption": view.caption(ranges),
            "formats": {
                name: {
                    "zones": [asdict(zone) for zone in view.zones(dtype)],
                    "ticks": view.ticks(dtype),
                    "verdicts": [view.verdict(ranges, dtype, k) for k in self._exponents],
                }
                for name, dtype in _FORMATS.items()
            },
        }

    def _row(self, layer: Layer) -> dict[str, Any]:
        cells = {kind: self._cell(kind, values) for kind, values in layer.values.items()}
        return {"name": layer.name, "cells": cells}

    def _cell(self, kind: str, values: Values) -> dict[str, Any]:
        histogram, is_scaled = values.magnitudes.histogram, kind != ACTIVATIONS
        exponents = self._exponents if is_scaled else [0]
        return {
            "bars": [[int(i) + LOWEST, int(histogram[i])] for i in np.flatnonzero(histogram)],
            "isHalf": values.is_half,
            "isScaled": is_scaled,
            "lost": {
                name: [view.lost_shares(values, dtype, k) for k in exponents]
                for name, dtype in _FORMATS.items()
            },
        }

    def _picture(self) -> bytes:
        figure = view.plot_ranges(self._ranges, self.dtype, self._exponent, self._finding)
        self._picture_width = display_width(figure)
        return to_png(figure)

    def _picture_text(self) -> str:
        verdict = view.verdict(self._ranges, self.dtype, self._exponent)
        title = f"RangeExplorer at a loss scale of 2**{self._exponent}."
        return " ".join(filter(None, [title, self._finding, verdict]))
