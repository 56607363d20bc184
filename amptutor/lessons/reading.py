"""Shows a file of amptutor in a notebook, since a learner's folder has no source beside it."""

import re
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]


class SourceFile:
    """The installed text of a file, such as "amptutor/amp/sweeps.py". A notebook folds it."""

    def __init__(self, name: str) -> None:
        self.name, self.path = name, _PACKAGE.parent / name
        if not self.path.is_file():
            raise FileNotFoundError(
                f"amptutor has no file {name!r}. A name looks like 'amptutor/amp/sweeps.py'."
            )
        self.text = self.path.read_text(encoding="utf-8")

    def __repr__(self) -> str:
        return f"{self.name}, {len(self.text.splitlines())} lines"

    def _repr_markdown_(self) -> str:
        fence = "```" + max(re.findall("`+", self.text), key=len, default="")
        summary = f"<summary>Read <code>{self.name}</code></summary>"
        return f"<details>{summary}\n\n{fence}python\n{self.text}{fence}\n\n</details>"
