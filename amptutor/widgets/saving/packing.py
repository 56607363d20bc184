"""Many similar states of a widget in little room: a part that occurs twice is stored once.

The result is a list of entries, each of which refers only to earlier ones. `unpack` in
static/saved_model.js reads it.
"""

import base64
import gzip
import json
import math
from typing import Any

# A run's curves begin alike in every frame of its replay. A multiple of 3 needs no padding.
_CHUNK_BYTES = 480
_SHORT_TEXT = 24
_to_json = json.JSONEncoder(separators=(",", ":")).encode


def packed(whole: dict[str, Any]) -> str:
    """In Base64, so that no name in it can be taken for HTML. The last entry is `whole` itself."""
    places: dict[str, int] = {}
    known: dict[int, list[int]] = {}  # By `id`, to spare a second walk through the same object.

    def entry(kind: str, content: object) -> list[int]:
        text = _to_json([kind, content])
        return [places.setdefault(text, len(places))]

    def add(value: object) -> object:
        """A scalar as it is, and anything else as `[place]`."""
        if isinstance(value, str):
            return value if len(value) <= _SHORT_TEXT else entry("text", value)
        if isinstance(value, dict):
            if id(value) not in known:
                known[id(value)] = entry("object", {key: add(part) for key, part in value.items()})
            return known[id(value)]
        if isinstance(value, list | tuple):
            return entry("array", [add(part) for part in value])
        if isinstance(value, bytes | bytearray | memoryview):
            data = bytes(value)
            chunks = (data[at : at + _CHUNK_BYTES] for at in range(0, len(data), _CHUNK_BYTES))
            return entry("bytes", [add(base64.b64encode(chunk).decode()) for chunk in chunks])
        if isinstance(value, float) and not math.isfinite(value):
            return entry("number", json.dumps(value))
        return value

    add(whole)
    return base64.b64encode(gzip.compress(f"[{','.join(places)}]".encode(), mtime=0)).decode()
