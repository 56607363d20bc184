"""The first code cell of every lesson. It runs before amptutor exists, so each holds a copy.

`amptutor @ URL` keeps pip from looking the name up in an index, and with no extra it brings no
CuPy. A clone named `amptutor` in the working folder is found too, but has no `origin`.
"""

TAG = "install-amptutor"
SOURCE = """\
# If amptutor is missing, as in Colab, upload its wheel or give the wheel's URL here.
WHEEL_URL = ""

from importlib.util import find_spec
from pathlib import Path

from IPython.core.error import UsageError

if not getattr(find_spec("amptutor"), "origin", None):
    uploaded = sorted(Path.cwd().glob("amptutor-*-any.whl"))
    if not (WHEEL_URL or uploaded):
        raise UsageError("Upload amptutor's wheel or set WHEEL_URL, and run this again.")
    wheel = WHEEL_URL or uploaded[-1].as_uri()
    get_ipython().run_line_magic("pip", f'install --quiet "amptutor @ {wheel}"')
    if not getattr(find_spec("amptutor"), "origin", None):
        raise UsageError(f"pip could not install {wheel}. Its reason is above.")"""
