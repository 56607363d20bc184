"""What an export leaves behind: a flat list of ATen calls, as plain data with no PyTorch in it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from amptutor.formats.dtypes import DType, TensorType
from amptutor.ir.op import OpClass
from amptutor.pytorch.patch_code import OpKey
from amptutor.support.source import Source

# Steps of our own, beside ATen's.
READ_DTYPE = "read_dtype"  # Python has acted on a tensor's dtype, or compared it with another
CAST_LIKE = "cast_like"  # gives a tensor the dtype of another
FINFO = "finfo"  # a number that depends on a tensor's dtype
TAKE = "take"  # a view with strides of its own, as the positions of its elements
CHECKPOINTED = "checkpointed"  # a result of a reentrant checkpoint, with the checkpoint's inputs
GRADIENT = "gradient"  # what the backward of an autograd.Function is given
CUSTOM_BACKWARD = "custom_backward"  # a result of such a function, with its inputs
WRITE_THROUGH = "write_through"  # brings a tensor up to date after a write to a view of its memory


class Name(str):
    """Stands for a tensor: an input, a parameter, a buffer, a constant or an earlier result."""


class CallSite(NamedTuple):
    """A call of a torch function, as a PyTorch fix can tell it from others."""

    modules: tuple[str, ...]  # whose `forward` is running, innermost first; the last is ""
    op: str
    line: str
    key: OpKey  # what a fix to the innermost module calls it
    writes: bool = False  # whether the op is in place

    def is_named_by(self, module: str, key: OpKey) -> bool:
        return module in self.modules and key in ("everything", self.op, (self.op, self.line))


class CallSource(Source):
    """A line with the call on it. Nodes carry it through the compiler, and a fix reads it."""

    site: CallSite

    @staticmethod
    def of(source: Source, site: CallSite) -> CallSource:
        marked = CallSource(*source)
        marked.site = site
        return marked


@dataclass(frozen=True, eq=False)
class Autocast:
    """One entry into a `torch.autocast` block."""

    enabled: bool
    dtype: DType | None
    source: Source


@dataclass(frozen=True)
class ExportedOp:
    result: Name
    op: str  # "add.Tensor". An in-place op has the name of the op that returns a new tensor.
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    type: TensorType | None  # of the result in PyTorch, if that is one tensor
    module: str
    source: Source
    regions: tuple[Autocast, ...]  # outermost first
    has_grad: bool = True  # False under no_grad
    writes: bool = False  # whether it was in place
    problem: str | None = None  # why it cannot be imported, if the export shows that already
    # The steps that do its work if it has no translation; of CUSTOM_BACKWARD, the backward's.
    body: ExportedCall | None = None
    op_class: OpClass | None = None  # given if the body is colored as one op
    is_formula: bool = False  # whether it is the one step of a body, and has a formula of ours

    @property
    def name(self) -> str:
        return self.op.partition(".")[0]

    @property
    def reads(self) -> list[Name]:
        return names_in((self.args, self.kwargs))


class Caution(NamedTuple):
    """A line at which a run in PyTorch may differ from the import."""

    source: Source | None
    text: str  # a sentence


@dataclass(eq=False, repr=False)
class ExportedCall:
    """One kind of call: these input shapes and dtypes, Python arguments and train or eval modes."""

    inputs: list[Name] = field(default_factory=list)
    state: dict[Name, str] = field(default_factory=dict)  # paths of parameters and buffers
    constants: dict[Name, Any] = field(default_factory=dict)
    steps: list[ExportedOp] = field(default_factory=list)
    updates: dict[Name, Name] = field(default_factory=dict)  # next values, by buffer
    outputs: list[Name] = field(default_factory=list)
    returned: Any = None  # what forward returned, with a `Slot` for each tensor
    cautions: list[Caution] = field(default_factory=list)

    def all_steps(self) -> list[ExportedOp]:
        """With those of the bodies."""
        steps = list(self.steps)
        for step in steps:
            steps += step.body.steps if step.body else ()
        return steps


def names_in(value: Any) -> list[Name]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [name for item in value for name in names_in(item)]
    return [value] if isinstance(value, Name) else []


def substitute(value: Any, table: Mapping[Name, Any]) -> Any:
    """`value`, with each name that `table` has replaced."""
    if isinstance(value, Mapping):
        return {key: substitute(item, table) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(substitute(item, table) for item in value)
    return table.get(value, value) if isinstance(value, Name) else value
