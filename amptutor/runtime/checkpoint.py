"""`save` and `load`: nested state in one safetensors file. Nothing is ever pickled.

safetensors holds a flat set of named tensors, and some text. So each tensor is stored under its
path, such as `model/fc1.weight`, and all around the tensors is described in JSON in that text.
docs/checkpoints.md gives the format.
"""

import json
import math
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from amptutor.formats import dtypes
from amptutor.formats.dtypes import DType, HostArray
from amptutor.formats.float_format import FORMATS
from amptutor.frontend import Tensor, conversion, creation, tracing
from amptutor.ranks.writing import write_once
from amptutor.support.errors import CheckpointError
from amptutor.support.files import replacing

VERSION = 1
_VERSION_KEY, _STRUCTURE_KEY = "amptutor.version", "amptutor.structure"
_CHECKSUM_KEY = "amptutor.crc32"  # Files from before it was added have none.
_RESERVED_NAME = "__metadata__"
_LENGTH_BYTES = 8  # A safetensors file opens with the length of its JSON header.
_READABLE = {"BOOL", "F16", "BF16", "F32", "F64"} | {
    f"{s}{n}" for s in "IU" for n in (8, 16, 32, 64)
}
_FLOAT8 = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2", "F8_E8M0": "e8m0"}

Arrays = dict[str, HostArray]


def save(state: Any, path: str | os.PathLike[str]) -> None:
    """Writes a state dict, or any nest of dicts, lists and tuples, to one file.

    The leaves are tensors, NumPy arrays, numbers, text, dtypes and None. A file that was already
    there stays whole until the new one is complete. If all ranks save to one path, rank 0 writes.
    """
    import safetensors.numpy  # Here, so that the GPU tests run on a machine without it.

    tracing.refuse_inside_build("amptutor.save was called", "Save between calls of the graph.")
    _check_path(path, "save(state, path)")
    arrays: Arrays = {}
    try:
        structure = json.dumps(_encode(state, (), arrays), separators=(",", ":"))
    except RecursionError:
        raise ValueError("This state contains itself, so it cannot be saved.") from None
    contents = safetensors.numpy.save(
        arrays,
        {
            _VERSION_KEY: str(VERSION),
            _STRUCTURE_KEY: structure,
            _CHECKSUM_KEY: _header_checksum(structure, arrays),
        },
    )

    def write() -> None:
        with replacing(path) as temporary:
            temporary.write_bytes(contents)

    write_once(path, write)


def load(path: str | os.PathLike[str]) -> Any:
    """Reads what `save` wrote, or any plain safetensors file as a dict of tensors.

    Tensors arrive on the CPU; `load_state_dict` copies them to wherever the model is. Float8
    tensors arrive as float32, with their stored values: no scale is applied.
    """
    tracing.refuse_inside_build("amptutor.load was called", "Load before calling the graph.")
    _check_path(path, "load(path)")
    file = Path(os.path.expanduser(path))
    arrays, metadata = _read(file)
    if metadata.keys().isdisjoint((_VERSION_KEY, _STRUCTURE_KEY)):
        return {name: creation.tensor(array) for name, array in arrays.items()}
    try:
        structure = metadata[_STRUCTURE_KEY]
        state = _decode(json.loads(structure), arrays)
        if _CHECKSUM_KEY in metadata and metadata[_CHECKSUM_KEY] != _header_checksum(
            structure, arrays
        ):
            raise ValueError("its numbers, names or shapes are not those that were saved")
        return state
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{file} is damaged: {problem}. Use another copy.") from None


def _check_path(path: object, usage: str) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"In {usage}, path must be a file's name, but got {type(path).__name__}.")


def _checksum(array: HostArray) -> int:
    return zlib.crc32(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())


def _header_checksum(structure: str, arrays: Arrays) -> str:
    types = sorted([name, array.dtype.name, array.shape] for name, array in arrays.items())
    return str(zlib.crc32((structure + json.dumps(types, separators=(",", ":"))).encode()))


def _encode(value: Any, keys: tuple[object, ...], arrays: Arrays) -> Any:
    """JSON for `value`, which lies under `keys`. Its tensors go to `arrays`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if isinstance(value, int | float | str | None):
        return value
    if isinstance(value, DType):
        return {"dtype": value.name}
    if isinstance(value, list | tuple):
        items = [_encode(item, (*keys, index), arrays) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        pairs = [(key, item, (*keys, key)) for key, item in value.items()]
        return {"dict": [[_encode(k, at, arrays), _encode(v, at, arrays)] for k, v, at in pairs]}
    if isinstance(value, Tensor) or conversion.is_foreign(value):
        return _store("tensor", conversion.as_tensor(value).numpy(), keys, arrays)
    if isinstance(value, np.ndarray) and _is_storable(value):
        return _store(
            "array", np.array(value, value.dtype.newbyteorder("="), order="C"), keys, arrays
        )

    place = "state" + "".join(f"[{key!r}]" for key in keys)
    kind = f"array of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
    if hasattr(value, "state_dict"):
        raise TypeError(f"{place} is a whole {kind}. Save its state_dict() instead.")
    raise TypeError(
        f"{place} cannot be saved ({kind}). Nothing is pickled: convert it to tensors, numeric "
        "arrays, numbers, text or None, in dicts, lists and tuples."
    )


def _is_storable(array: HostArray) -> bool:
    try:
        dtypes.from_numpy(array.dtype)
    except TypeError:
        return False
    return True


def _store(tag: str, array: HostArray, keys: tuple[object, ...], arrays: Arrays) -> dict[str, Any]:
    name = "/".join(map(str, keys)) or tag
    while name in arrays or name == _RESERVED_NAME:  # The keys 1 and "1" print alike.
        name += "'"
    arrays[name] = array
    return {tag: name, "crc32": _checksum(array)}


def _decode(entry: Any, arrays: Arrays) -> Any:
    match entry:
        case None | int() | float() | str():
            return entry
        case list():
            return [_decode(item, arrays) for item in entry]
        case {"tuple": list(items)}:
            return tuple(_decode(items, arrays))
        case {"dict": list(pairs)}:
            return dict(_decode(pairs, arrays))
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case {"dtype": str(name)}:
            return DType[name]
        case {"tensor": str(name), "crc32": checksum} | {"array": str(name), "crc32": checksum}:
            if _checksum(arrays[name]) != checksum:
                raise ValueError(f"the values of {name!r} are not those that were saved")
            return creation.tensor(arrays[name]) if "tensor" in entry else arrays[name].copy()
    raise ValueError(f"{str(entry)[:80]} is no part of the format")


def _read(file: Path) -> tuple[Arrays, dict[str, str]]:
    import safetensors

    if file.is_dir():
        raise CheckpointError(f"{file} is a folder, but a checkpoint is one safetensors file.")
    with open(file, "rb") as stream:
        start = stream.read(_LENGTH_BYTES + 1)
    try:
        with safetensors.safe_open(file, framework="numpy") as opened:
            metadata = opened.metadata() or {}
            _check_version(file, metadata.get(_VERSION_KEY, "1"))
            kinds = {name: opened.get_slice(name).get_dtype() for name in opened.keys()}  # noqa: SIM118
            for name, dtype in kinds.items():
                if dtype not in _READABLE and dtype not in _FLOAT8:
                    raise CheckpointError(
                        f"In {file}, {name!r} has the dtype {dtype}, which amptutor lacks. "
                        "Convert it to float32 or a half dtype, and save it again."
                    )
                if dtype == "BF16":
                    dtypes.bfloat16.numpy  # noqa: B018  NumPy knows the name from then on.
            widened = _read_float8(file) if _FLOAT8.keys() & kinds.values() else {}
            arrays = {n: widened[n] if n in widened else opened.get_tensor(n) for n in kinds}
            return arrays, metadata
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{file} {_why_unreadable(start, error)}") from None


def _read_float8(file: Path) -> Arrays:
    """As float32, which holds each of their values. safetensors gives NumPy only their bytes."""
    import safetensors

    values = {
        kind: np.array([FORMATS[name].decode(code) for code in range(256)], np.float32)
        for kind, name in _FLOAT8.items()
    }
    return {
        name: values[entry["dtype"]][np.frombuffer(entry["data"], np.uint8)].reshape(entry["shape"])
        for name, entry in safetensors.deserialize(file.read_bytes())
        if entry["dtype"] in _FLOAT8
    }


def _check_version(file: Path, version: str) -> None:
    if not version.isdecimal() or int(version) < 1:
        raise CheckpointError(f"{file} is damaged: its format version is {version!r}.")
    if int(version) > VERSION:
        raise CheckpointError(
            f"{file} is of format version {version}, newer than the version {VERSION} that this "
            "amptutor reads. Upgrade amptutor."
        )


def _why_unreadable(start: bytes, error: Exception) -> str:
    if start[_LENGTH_BYTES:] == b"{":
        return f"is truncated or damaged ({error}). Copy or download it again."
    if len(start) <= _LENGTH_BYTES:
        return f"is truncated: it has only {len(start)} bytes. Copy or download it again."
    if start.startswith((b"PK", b"\x80")):
        return (
            "is a pickle or a zip archive, as torch.save writes. Unpickling can run any code, so "
            "amptutor never does. If you trust the file, load it in PyTorch and write the weights "
            "with safetensors.torch.save_file."
        )
    return f"is not a safetensors file: it begins with {start!r}. Check the path."
