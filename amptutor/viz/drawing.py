"""`plan.draw()` returns a `Drawing`: the colored graph, for a notebook or a file.

    program -> hierarchy (what belongs together) -> scene (what is unfolded) -> dot -> engine

Other views can paint their own findings on the same picture, in place of the precision fills:

    overlay = Overlay(
        paints={"model.fc1/linear_0": Paint("#f6c9a8", note="error 3%", rank=0.03, outlined=True)},
        title="Fill: the error against float32",
        legend=[("#f6c9a8", "above 1%")],
        reveal=["model.fc1/linear_0"],
    )
    text = Drawing(plan._step, overlay=overlay).svg()

An op with no paint is blank, and a folded module takes the paint of highest rank inside it. With
`stage="train_step"`, backward ops can be painted too. `svg()` is an `<svg>` element with no ids,
so several can lie in one HTML page; it raises `engine.GraphvizMissing` if nothing can draw.
"""

import base64
import io
import os
import re
from pathlib import Path
from typing import Any

import graphviz

from amptutor.observe.steps import ObservedStep
from amptutor.support.checks import check_choice, check_integer
from amptutor.support.files import replacing
from amptutor.support.tables import counted
from amptutor.viz import engine
from amptutor.viz.dot import to_digraph
from amptutor.viz.hierarchy import Hierarchy
from amptutor.viz.labels import SAME_IN_THE_DARK, Overlay, Paint
from amptutor.viz.lettering import FONT_FAMILY, lettered
from amptutor.viz.scene import Scene, opened_around, opened_at_first, opened_to
from amptutor.viz.theme import darkened

__all__ = ["Drawing", "Overlay", "Paint"]

MOST_CARDS = 3000  # Beyond this a layout takes minutes.
_SUFFIXES = (".svg", ".png", ".pdf", ".dot")
_PIXELS_PER_POINT = 96 / 72
_PNG_DOTS_PER_INCH = 144
_LARGEST_PNG = 30_000  # Pixels on a side; Cairo's limit is a little more.
_SMALLEST_SHARE = 0.35  # Of its width, to which a picture shrinks before it scrolls.
_WIDEST_TO_FIT = 1300  # In pixels. The same for a PNG, which either fits or scrolls.
_TALLEST_WITH_PNG = 4000


def _rounded(outline: str) -> str:
    """Tenths of a point are fine enough."""
    return re.sub(r"(\.\d)\d+", r"\1", outline)


def _styled(svg: str) -> str:
    """Adds the font and the dark theme. In an `<img>`, the page's scheme is the preferred one."""
    used = sorted(set(re.findall(r' (fill|stroke)="(#[0-9a-f]{6})"', svg)))
    rules = "".join(
        f'.amp-drawing [{kind}="{color}"]{{{kind}:{darkened(color)}}}'
        for kind, color in used
        if color not in SAME_IN_THE_DARK
    )
    style = f"<style>@media (prefers-color-scheme:dark){{{rules}}}</style>"
    root = (
        f'<svg class="amp-drawing" font-family="{FONT_FAMILY}" text-rendering="geometricPrecision"'
    )
    return svg.replace("<svg", root, 1).replace("</svg>", f"{style}</svg>")


class Drawing:
    """A picture of one stage of a step. A notebook shows it; `save` writes it to a file."""

    def __init__(
        self,
        step: ObservedStep,
        *,
        stage: str = "colored",
        depth: int | None = None,
        overlay: Overlay | None = None,
    ) -> None:
        if stage == "train_step" and stage not in step.stages and step.policy is None:
            raise ValueError(
                "A step that ran in PyTorch is drawn as its forward pass, so leave out stage. "
                "RangeExplorer(report) shows its gradients."
            )
        check_choice("stage", stage, tuple(step.stages))
        if depth is not None:
            depth = check_integer("depth", depth, at_least=0)
        focus = overlay.reveal if overlay else ()
        if depth is None:
            hierarchy = Hierarchy.of(step, stage, *focus[:1])
            opened = opened_at_first(hierarchy, focus)
        else:
            hierarchy = Hierarchy.of(step, stage)
            opened = opened_to(hierarchy, depth) | opened_around(hierarchy, focus)
        self._scene = Scene(hierarchy, step.coloring, opened)
        if len(self._scene.cards) > MOST_CARDS:
            raise ValueError(
                f"At depth={depth} this picture has {len(self._scene.cards):,} boxes, and at most "
                f"{MOST_CARDS:,} can be laid out. Pass a smaller depth, or leave it out."
            )
        self._step, self._stage, self._overlay = step, stage, overlay
        self._svg: str | None = None

    def to_graphviz(self) -> graphviz.Digraph:
        """A new `graphviz.Digraph` of the picture, which is yours to change."""
        return to_digraph(self._scene, self._step, self._overlay)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a .svg, .png, .pdf or .dot file. The last needs no Graphviz."""
        suffix = Path(path).suffix.lower()
        if suffix not in _SUFFIXES:
            raise ValueError(
                f"The file's name must end in one of {', '.join(_SUFFIXES)}, but got {str(path)!r}."
            )
        with replacing(path) as temporary:
            if suffix == ".png":
                content = self.png()
            elif suffix == ".pdf":
                content = engine.render(self.to_graphviz().source, "pdf")
            else:
                content = (self.svg() if suffix == ".svg" else self.to_graphviz().source).encode()
            temporary.write_bytes(content)

    def svg(self) -> str:
        """The picture as the text of an `<svg>` element."""
        if self._svg is None:
            text = lettered(
                self.to_graphviz().source, lambda dot: engine.render(dot, "svg").decode()
            )
            text = text[text.index("<svg") :]
            # Graphviz's ids would clash on a page, and its titles are the nodes' numbers.
            text = re.sub(r"<!--.*?-->\n|<title>.*?</title>\n", "", text)
            text = re.sub(r' (?:d|points)="[^"]*"', lambda outline: _rounded(outline[0]), text)
            self._svg = _styled(re.sub(r'<g id="[^"]*"', "<g", text))
        return self._svg

    def png(self) -> bytes:
        """The picture as the bytes of a PNG file."""
        graph = self.to_graphviz()
        graph.attr(dpi=str(min(_PNG_DOTS_PER_INCH, 96 * _LARGEST_PNG // max(self.size))))
        return engine.render(graph.source, "png")

    def _small_png(self) -> bytes:
        """With a palette, which takes a third of the room in a notebook."""
        from PIL import Image

        buffer = io.BytesIO()
        image = Image.open(io.BytesIO(self.png())).convert("RGB")
        image.quantize(method=Image.Quantize.FASTOCTREE).save(buffer, "png")
        return buffer.getvalue()

    @property
    def size(self) -> tuple[int, int]:
        """The width and height in CSS pixels at which the text has its intended size."""
        found = re.search(r'width="([\d.]+)pt" height="([\d.]+)pt"', self.svg())
        assert found is not None
        width, height = (round(float(points) * _PIXELS_PER_POINT) for points in found.groups())
        return width, height

    def _image(self) -> str:
        """HTML that fits a narrow page, which JupyterLab does not do for a bare SVG."""
        source = f"data:image/svg+xml;base64,{base64.b64encode(self.svg().encode()).decode()}"
        width = self.size[0]
        style = f"width:{width}px;max-width:100%;min-width:{round(_SMALLEST_SHARE * width)}px"
        image = f'<img src="{source}" style="{style}" alt="The colored graph">'
        return f'<div style="overflow-x:auto">{image}</div>'

    def __repr__(self) -> str:
        ops = counted(len(self._step.coloring.decisions), "op")
        return f"<Drawing of {ops} at the stage {self._stage!r}; save('graph.svg') writes it>"

    def _repr_mimebundle_(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return self._bundle(repr(self), self._step.coloring_table())

    def _bundle(self, plain: str, table: str) -> tuple[dict[str, Any], dict[str, Any]]:
        try:
            width, height = self.size
        except engine.GraphvizMissing as error:
            return {"text/plain": f"{table}\n\n{error}"}, {}
        data: dict[str, Any] = {"text/plain": plain, "image/svg+xml": self.svg()}
        data["text/html"] = self._image()
        if max(width, height) <= _TALLEST_WITH_PNG:
            # For viewers that show no SVG.
            data["image/png"] = self._small_png()
        shown = {"width": width, "unconfined": width > _WIDEST_TO_FIT}
        return data, {kind: shown for kind in data if kind.startswith("image/")}
