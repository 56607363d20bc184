"""A saved widget as one HTML file."""

from dataclasses import fields
from typing import Any

from amptutor.viz.page import as_text, document
from amptutor.widgets.saving.packing import packed
from amptutor.widgets.saving.replies import Saved, answered_traits, state_of
from amptutor.widgets.static_files import read


def page(widget: Any, saved: Saved, *, text: str) -> str:
    """`text` is for a reader whose browser runs no script."""
    data = {each.name: getattr(saved, each.name) for each in fields(saved)}
    data |= {"state": state_of(widget) | data["state"], "answered": answered_traits(widget)}
    body = (
        f"<noscript><pre>{as_text(text)}</pre><p>This view needs JavaScript.</p></noscript>"
        f'<main class="amp" data-saved="{packed(data)}"></main>'
    )
    host = read("saved_model.js", *filter(None, [saved.responder]), "saved_page.js")
    # In a block, so that the widget's names cannot clash with these.
    script = f"{widget._esm}\n{{\n{host}}}\n"
    style = getattr(widget, "_css", "") + read("saved.css")
    return document(f"{type(widget).__name__} · amptutor", body, style=style, script=script)
