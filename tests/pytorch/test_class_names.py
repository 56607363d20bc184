"""The source is read as part of the course, so a name must mean one thing."""

import re
from collections import Counter
from pathlib import Path

import amptutor


def class_names(folder):
    sources = (path.read_text(encoding="utf-8") for path in folder.rglob("*.py"))
    return [name for text in sources for name in re.findall(r"^class (\w+)", text, re.MULTILINE)]


def test_no_class_of_the_bridge_has_a_namesake():
    package = Path(amptutor.__file__).parent
    counts, own = Counter(class_names(package)), class_names(package / "pytorch")
    assert own and [name for name in own if counts[name] > 1] == []
