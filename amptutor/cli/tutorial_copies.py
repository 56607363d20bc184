"""Keeps a learner's copy of the tutorials up to date, and never overwrites their work.

A copy is unedited if its cells are those that were once copied. Running a notebook and saving it
changes its outputs and metadata, so those do not count.
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

# In the learner's folder: each file's digest when it was copied.
_RECORD = ".amptutor-tutorials.json"
# The tutorials of the release that kept no such record.
_UNRECORDED = {
    "00_index.ipynb": "6eaa09083462de8c",
    "01_train_with_amp.ipynb": "9830170b646f4b88",
    "02_number_formats.ipynb": "89803168e1115673",
    "03_coloring.ipynb": "371162e84453ddcb",
    "04_taking_control.ipynb": "be5998f84b5d5aac",
    "05_loss_scaling.ipynb": "81cdf87616874711",
    "06_master_weights.ipynb": "676974f6cdc4a2d6",
    "07_warmup.ipynb": "890c5e74979a1b70",
    "08_eager_and_graph.ipynb": "f6129a4cf582041a",
    "09_custom_ops.ipynb": "89ced5e71a66a756",
    "10_training_on_a_gpu.ipynb": "4d6ead689890ea1b",
    "11_my_loss_is_nan.ipynb": "72a25ab81aff0a23",
    "12_bring_your_own_model.ipynb": "b353471b5a39acbe",
    "13_data_parallel.ipynb": "db034283c05579f8",
}


class Refresh(NamedTuple):
    updated: list[Path]
    edited: list[Path]  # Kept.
    outdated: list[Path]  # Kept, although the original is new since they were copied.


def refresh_copies(source: Path, destination: Path) -> Refresh:
    """Copies the files that `destination` lacks, or has in an older version with no edits."""
    recorded = _read_record(destination / _RECORD)
    record, result = dict(recorded), Refresh([], [], [])
    for original in sorted(source.rglob("*")):
        relative = original.relative_to(source)
        if original.is_dir() or any(p.startswith((".", "__pycache__")) for p in relative.parts):
            continue
        name, copy, latest = relative.as_posix(), destination / relative, digest(original)
        copied = {recorded.get(name), _UNRECORDED.get(name)} - {None}
        own = digest(copy) if copy.is_file() else None
        if not os.path.lexists(copy):
            _write(copy, original.read_bytes())
        elif own != latest and own in copied and not copy.is_symlink():
            _write(copy, original.read_bytes())
            result.updated.append(relative)
        elif own != latest:
            is_current = recorded.get(name, _UNRECORDED.get(name)) == latest
            (result.edited if is_current else result.outdated).append(relative)
            continue
        record[name] = latest
    if record != recorded:
        with contextlib.suppress(PermissionError):  # A read-only copy can still be opened.
            _write(destination / _RECORD, json.dumps(record, indent=1).encode())
    return result


def digest(path: Path) -> str:
    """Of what a person wrote: a notebook's cells, or any other file's bytes."""
    content = path.read_bytes()
    with contextlib.suppress(ValueError, KeyError, TypeError):
        cells = [(c["cell_type"], "".join(c["source"])) for c in json.loads(content)["cells"]]
        # Shift+Enter in the last cell adds an empty one.
        content = json.dumps([cell for cell in cells if cell[1].strip()]).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def _read_record(path: Path) -> dict[str, str]:
    """With no readable record, a copy that differs counts as edited."""
    try:
        return {name: str(value) for name, value in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, AttributeError):
        return {}


def _write(path: Path, content: bytes) -> None:
    # Half a file would pass for an edited one ever after, so it gets its name when whole.
    # Only the bytes are copied, since an installed original may be read-only.
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    unfinished.write_bytes(content)
    unfinished.replace(path)
