"""Fashion-MNIST, by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (MIT license).

It is large enough to give a GPU some work, and too large to ship, so it is read from a folder or
downloaded once.
"""

import os
from pathlib import Path

import numpy as np

from amptutor.data.dataset import Dataset
from amptutor.data.idx import read_idx

_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
# As the data set's README publishes them. In order: images and labels to train on, then to test on.
_CHECKSUMS = {
    "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "md5:25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "md5:bb300cfdad3c16e7a12a480ee83cd310",
}


def fashion_mnist(
    folder: str | os.PathLike[str] | None = None, *, images: bool = False, url: str | None = None
) -> tuple[Dataset, Dataset]:
    """60,000 training and 10,000 test pictures of clothes, of 28 x 28 pixels, in 10 classes.

    `x` is float32 from 0 to 1, with shape (n, 784), or (n, 1, 28, 28) if `images` is set.

    With a `folder`, the four IDX files in it are read, gzipped or not, and nothing is downloaded.
    Without one they are downloaded (31 MB) from the authors or from the mirror at `url`, checked,
    and kept in the user's cache, or in the folder that the variable AMPTUTOR_DATA names.
    """
    if folder is None:
        paths = _download(url or _URL)
    elif url is None:
        paths = [_find(Path(folder).expanduser(), name) for name in _CHECKSUMS]
    else:
        raise ValueError("Give either a folder to read or a url to download from, not both.")
    return _read(paths[0], paths[1], images), _read(paths[2], paths[3], images)


def _find(folder: Path, name: str) -> Path:
    unpacked = name.removesuffix(".gz")
    for path in (folder / unpacked, folder / name):
        if path.is_file():
            return path
    raise FileNotFoundError(
        f"Found neither {name} nor {unpacked} in {folder}. Name the folder that holds the four "
        "IDX files, or call fashion_mnist() with no folder to download them."
    )


def _download(url: str) -> list[Path]:
    import pooch  # Slow to import, and needed only here.

    cache = pooch.create(
        path=pooch.os_cache("amptutor"),
        env="AMPTUTOR_DATA",
        base_url=url,
        registry={f"fashion-mnist/{name}": checksum for name, checksum in _CHECKSUMS.items()},
        urls={f"fashion-mnist/{name}": f"{url.rstrip('/')}/{name}" for name in _CHECKSUMS},
    )
    try:
        # pooch checks cached files too, and gives a download its name only once it has passed.
        return [Path(cache.fetch(name)) for name in cache.registry]
    except (OSError, ValueError) as error:
        raise OSError(
            f"Could not download Fashion-MNIST from {url}: {error}\n"
            "Try again, name a mirror with url=..., or get the four IDX files another way and "
            "call fashion_mnist(folder=...)."
        ) from error


def _read(pixel_path: Path, label_path: Path, images: bool) -> Dataset:
    pixels, labels = read_idx(pixel_path, rank=3), read_idx(label_path, rank=1)
    count, height, width = pixels.shape
    if count != len(labels):
        raise ValueError(
            f"{pixel_path} has {count:,} images but {label_path} has {len(labels):,} labels. "
            "Check that they are from the same data set."
        )
    x = np.divide(pixels, 255, dtype=np.float32)
    return Dataset(
        x.reshape((count, 1, height, width) if images else (count, height * width)), labels
    )
