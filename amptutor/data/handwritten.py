"""Real handwritten digits, small enough to ship with the package and to learn in a second."""

import gzip
from importlib import resources

import numpy as np

from amptutor.data.dataset import Dataset

_TRAINING_EXAMPLES = 1437  # Four fifths.


def digits(*, images: bool = False) -> tuple[Dataset, Dataset]:
    """1,437 training and 360 test digits of 8 x 8 pixels, always the same ones.

    `x` is float32 from 0 to 1, with shape (n, 64), or (n, 1, 8, 8) if `images` is set.
    `y` is the digit. The data is E. Alpaydin and C. Kaynak's; see `digits_credit.txt`.
    """
    packed = (resources.files("amptutor.data") / "digits.csv.gz").read_bytes()
    rows = np.loadtxt(gzip.decompress(packed).decode().splitlines(), delimiter=",", dtype=np.int64)
    # Neighboring rows are alike, so without a shuffle the two parts would differ in kind.
    rows = rows[np.random.default_rng(0).permutation(len(rows))]
    x, y = rows[:, :64].astype(np.float32) / 16, rows[:, 64].copy()
    if images:
        x = x.reshape(-1, 1, 8, 8)
    split = _TRAINING_EXAMPLES
    return Dataset(x[:split], y[:split]), Dataset(x[split:], y[split:])
