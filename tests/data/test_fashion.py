"""Fashion-MNIST from small files made here. Every download is from a server on loopback."""

import gzip
import hashlib
import http.server
import struct
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from amptutor.data import fashion, fashion_mnist

RANDOM = np.random.default_rng(seed=0)
ARRAYS = {
    "train-images-idx3-ubyte": RANDOM.integers(256, size=(300, 28, 28), dtype=np.uint8),
    "train-labels-idx1-ubyte": RANDOM.integers(10, size=300, dtype=np.uint8),
    "t10k-images-idx3-ubyte": RANDOM.integers(256, size=(5, 28, 28), dtype=np.uint8),
    "t10k-labels-idx1-ubyte": RANDOM.integers(10, size=5, dtype=np.uint8),
}
IMAGES, LABELS = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def assert_is_the_data(parts, shape=(784,)):
    for part, prefix in zip(parts, ["train", "t10k"], strict=True):
        assert (part.x.dtype, part.y.dtype) == (np.float32, np.int64)
        pixels = ARRAYS[f"{prefix}-images-idx3-ubyte"].reshape(-1, *shape)
        np.testing.assert_allclose(part.x, pixels / 255, rtol=1e-7)
        np.testing.assert_array_equal(part.y, ARRAYS[f"{prefix}-labels-idx1-ubyte"])


@pytest.fixture
def folder(tmp_path):
    for name, array in ARRAYS.items():
        (tmp_path / name).write_bytes(idx(array))
    return tmp_path


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """Stands in for the authors' server in every test, so that none can reach the real one."""
    files = {f"{name}.gz": gzip.compress(idx(array)) for name, array in ARRAYS.items()}
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            content = files.get(self.path.rpartition("/")[2])
            self.send_response(404 if content is None else 200)
            self.end_headers()
            self.wfile.write(content or b"")

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listener:
        url = f"http://127.0.0.1:{listener.server_port}"
        sums = {name: f"md5:{hashlib.md5(files[name]).hexdigest()}" for name in fashion._CHECKSUMS}
        monkeypatch.setattr(fashion, "_CHECKSUMS", sums)
        monkeypatch.setattr(fashion, "_URL", f"{url}/authors/")
        monkeypatch.setenv("AMPTUTOR_DATA", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=listener.serve_forever, kwargs={"poll_interval": 0.01}).start()
        cache = tmp_path / "cache" / "fashion-mnist"
        yield SimpleNamespace(url=url, files=files, requests=requests, cache=cache)
        listener.shutdown()


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_folder_is_read_whatever_is_gzipped(tmp_path, server, suffix, pack):
    for name, array in ARRAYS.items():
        (tmp_path / f"{name}{suffix}").write_bytes(pack(idx(array)))
    assert_is_the_data(fashion_mnist(folder=str(tmp_path)))
    assert server.requests == []


def test_images_have_a_channel_axis(folder):
    assert_is_the_data(fashion_mnist(folder=folder, images=True), shape=(1, 28, 28))


def test_a_missing_file_is_named_and_not_downloaded(folder, server):
    (folder / LABELS).unlink()
    with pytest.raises(FileNotFoundError, match=f"neither {LABELS}.gz nor {LABELS}"):
        fashion_mnist(folder=folder)
    assert server.requests == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(b"", "not an IDX file", id="empty"),
        pytest.param(b"<html>Please log in</html>", "not an IDX file", id="a web page"),
        pytest.param(idx(ARRAYS[LABELS]), "not an IDX file .* rank 3", id="labels for images"),
        pytest.param(idx(ARRAYS[IMAGES])[:-1], "takes 3,920 bytes, but it has 3,919", id="short"),
        pytest.param(gzip.compress(idx(ARRAYS[IMAGES]))[:-20], "is damaged", id="short gzip"),
        pytest.param(idx(ARRAYS[IMAGES][:4]), "has 4 images but .* has 5 labels", id="too few"),
    ],
)
def test_a_bad_file_is_named(folder, content, message):
    (folder / IMAGES).write_bytes(content)
    with pytest.raises(ValueError, match=f"{IMAGES}.*{message}"):
        fashion_mnist(folder=folder)


def test_a_folder_and_a_url_exclude_each_other(folder, server):
    with pytest.raises(ValueError, match="not both"):
        fashion_mnist(folder=folder, url=server.url)


def test_each_file_is_downloaded_once(server):
    assert_is_the_data(fashion_mnist())
    assert_is_the_data(fashion_mnist())
    assert server.requests == [f"/authors/{name}" for name in server.files]


def test_a_mirror_is_used(server):
    assert_is_the_data(fashion_mnist(url=f"{server.url}/mirror"))
    assert server.requests == [f"/mirror/{name}" for name in server.files]


def test_a_damaged_cache_is_mended(server):
    fashion_mnist()
    (server.cache / f"{LABELS}.gz").write_bytes(gzip.compress(idx(np.zeros(5, dtype=np.uint8))))
    assert_is_the_data(fashion_mnist())
    assert server.requests[4:] == [f"/authors/{LABELS}.gz"]


def test_a_download_with_the_wrong_checksum_is_not_kept(server):
    server.files[f"{LABELS}.gz"] = gzip.compress(idx(np.zeros(5, dtype=np.uint8)))
    with pytest.raises(OSError, match="MD5 hash .* does not match"):
        fashion_mnist()
    assert {path.name for path in server.cache.iterdir()} == set(server.files) - {f"{LABELS}.gz"}


def test_a_failed_download_names_the_ways_out(server):
    server.files.clear()
    with pytest.raises(OSError, match=r"(?s)404.*url=.*folder="):
        fashion_mnist()
