"""ml_dtypes is slow to load, so only a use of bfloat16 loads it."""

import subprocess
import sys

import amptutor as flow
from tests.engine import REFERENCE

SCRIPT = """
import sys
import amptutor as flow
from tests.engine import batch, classifier

classifier(scaler=flow.amp.GradScaler())(*batch())
assert "ml_dtypes" not in sys.modules
loaded = flow.load(sys.argv[1])
assert (loaded.dtype, loaded.tolist()) == (flow.bfloat16, [1.5])
"""


def test_a_float16_run_does_without_it_and_a_bfloat16_file_still_loads(tmp_path):
    flow.save(flow.tensor([1.5], dtype=flow.bfloat16), tmp_path / "saved")
    command = [sys.executable, "-c", SCRIPT, tmp_path / "saved"]
    subprocess.run(command, cwd=REFERENCE.parents[1], check=True)


def test_each_dtype_has_the_size_of_numpys():
    assert all(dtype.itemsize == dtype.numpy.itemsize for dtype in flow.DType)
