"""Changes to a PyTorch model as plain data, and as code that needs no amptutor."""

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from amptutor.formats.dtypes import DType

# As `float32_ops.set_dtypes` takes it: (op, line), an op on any line, "output" or "everything".
OpKey = tuple[str, str] | str
OpDtypes = Mapping[str, Mapping[OpKey, DType]]  # by the module's path


def op_key(module: Any, op: str, line: str) -> OpKey:
    """The lines of PyTorch's own layers change with its version, so there the op alone is used."""
    is_layer = type(module).__module__.startswith("torch.nn.") and not any(module.children())
    return op if is_layer else (op, line)


def definitions() -> str:
    source = Path(__file__).with_name("float32_ops.py").read_text(encoding="utf-8")
    lines = source.splitlines()[ast.parse(source).body[1].lineno - 1 :]
    # Pickle looks a class up in its module, and code that is given to `exec` has none of its own.
    registration = (
        "sys.modules[WithChosenOps.__module__].WithChosenOps = WithChosenOps  # for pickle"
    )
    return "\n".join([*(line.partition("  # type:")[0] for line in lines), "", "", registration])


def module_code(path: str, variable: str) -> str:
    return f"{variable}.get_submodule({path!r})" if path else variable


def dtypes_code(dtypes: Mapping[OpKey, DType]) -> str:
    entries = [f"{key!r}: torch.{dtype}" for key, dtype in dtypes.items()]
    if len(entries) == 1:
        return f"{{{entries[0]}}}"
    return "{\n" + "".join(f"    {entry},\n" for entry in entries) + "}"


def op_dtypes_calls(ops: OpDtypes, variable: str = "model") -> list[str]:
    """Give the inputs of these ops these dtypes, with autocast off. No result is cast back."""
    return [
        f"set_dtypes({module_code(path, variable)}, {dtypes_code(dtypes)})"
        for path, dtypes in ops.items()
    ]
