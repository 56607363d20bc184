"""The one way to write an HTML page that needs no other file, and asks no host for anything."""

import base64
import hashlib
import html

from amptutor.viz.scene import printable
from amptutor.viz.theme import page_variables

_STYLE = """
body.amp { margin: clamp(0.5rem, 3vw, 2rem); font: 14px/1.5 system-ui, sans-serif;
  color: var(--amp-ink); background: var(--amp-paper); }
"""


def as_text(text: str) -> str:
    """HTML that shows `text` as it is. Every name and line of the user's must pass through here."""
    return html.escape("\n".join(map(printable, text.split("\n"))))


def document(title: str, body: str, *, style: str = "", script: str = "") -> str:
    """A page in the reader's color scheme. `title` is text, and `body` is HTML.

    The browser is told to load nothing, and to run no script but the module `script`.
    """
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
    if script:
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy += f"; script-src 'sha256-{digest}'"
        body += f'<script type="module">{script}</script>'
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark">'
        f"<title>{as_text(title)}</title><style>{page_variables()}{_STYLE}{style}</style></head>"
        f'<body class="amp">{body}</body></html>\n'
    )
