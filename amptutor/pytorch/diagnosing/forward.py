"""Turns a model's calls into a program, and measures each result as it appears."""

import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from amptutor.formats.dtypes import DType
from amptutor.ir.decisions import Decision
from amptutor.ir.op import Trait
from amptutor.ir.program import BUFFER, CONSTANT, INPUT, OUTPUT, PARAMETER, Node
from amptutor.observe.measurements import Comparison, Magnitudes
from amptutor.observe.replays import Choices
from amptutor.pytorch import internals
from amptutor.pytorch.autocasting import HALVES
from amptutor.pytorch.diagnosing import comparing, op_records
from amptutor.pytorch.diagnosing.calls import READS, Site, TorchCall
from amptutor.pytorch.diagnosing.chance import coarse_chance
from amptutor.pytorch.diagnosing.op_records import our_dtype, record, torch_dtype, type_of
from amptutor.pytorch.diagnosing.preserving import storage_of, tensors_in
from amptutor.pytorch.diagnosing.shadows import Shadows

_FROM_PYTHON = ("tensor", "as_tensor", "new_tensor")
_UNIFORM_DRAWS = ("rand", "rand_like", "uniform_")
_COMPARISONS = ("lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal")
_TESTS_FOR_FAULTS = ("isinf", "isnan", "isfinite", "isposinf", "isneginf")


class Called(NamedTuple):
    """What a fix needs to know of an op."""

    site: Site
    target: str | None  # the node whose memory it views or overwrites
    is_by_autocast: bool  # whether it would be half, or raise, even with float32 inputs
    half_arguments: tuple[int, ...]  # the places of the tensors that it gets in half, or casts so


class ForwardTrace:
    def __init__(
        self,
        shadows: Shadows,
        state: Mapping[str, Any],
        weight_copies: dict[tuple[str, DType], Comparison],
        *,
        counts: bool,
    ) -> None:
        self.shadows, self._weight_copies = shadows, weight_copies
        self.nodes: dict[str, Node] = {}
        self.decisions: dict[str, Decision] = {}
        self.called: dict[str, Called] = {}
        self.tensors: dict[str, Comparison] = {}
        self.magnitudes: dict[str, Magnitudes] | None = {} if counts else None
        self.choices: dict[str, Choices] = {}
        self.used: set[str] = set()
        self.read_by_python: list[tuple[str, int]] = []  # with how many nodes there were by then
        self.raised: dict[str, str] = {}
        self.warnings: list[str] = []
        self.matched: dict[Site, DType] = {}
        self.nonfinite_in_leaves: dict[str, int] = {}
        self.flops = self.half_flops = 0
        # Which node each of autograd's belongs to: from a number on, and for just one number.
        self.numbers: list[tuple[int, str]] = []
        self.cast_numbers: dict[int, str] = {}
        self._leaves = {id(tensor): (name, tensor) for name, tensor in state.items()}
        self._inputs: set[str] = set()
        self._names = WeakIdKeyDictionary()
        self._makers: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._writers: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._positions: dict[str, int] = {}
        self._counts: Counter[str] = Counter()

    def add(self, node: Node) -> str:
        """Under a name that no other node has."""
        name = node.name
        while name in self.nodes:
            self._counts[node.name] += 1
            name = f"{node.name}~{self._counts[node.name]}"
        self._positions[name], self.nodes[name] = len(self.nodes), node._replace(name=name)
        return name

    def measure(self, name: str, tensor: Any, scale: float = 1, flush: float | None = None) -> None:
        is_float = our_dtype(tensor.dtype).is_floating_point
        if self.shadows.follows and is_float and storage_of(tensor) is not None and tensor.numel():
            reference = self.shadows.reference(tensor)
            self.tensors[name] = comparing.compare(tensor, reference, scale, flush)
            if self.magnitudes is not None:
                self.magnitudes[name] = comparing.count(reference, scale)

    def repeat_measurement(self, name: str, source: str) -> None:
        self.tensors[name] = self.tensors[source]
        if self.magnitudes is not None and source in self.magnitudes:
            self.magnitudes[name] = self.magnitudes[source]

    def add_input(self, name: str, tensor: Any) -> None:
        self._add_leaf(Node(name, INPUT, type_of(tensor)), tensor)

    def _add_leaf(self, node: Node, tensor: Any) -> str:
        name = self._names[tensor] = self.add(node._replace(requires_grad=tensor.requires_grad))
        if (storage := storage_of(tensor)) is None:
            return name
        self._makers.setdefault(storage, name)
        if self.shadows.follows and tensor.is_floating_point() and tensor.itemsize > 1:
            if not tensor.sum().isfinite():  # This is much faster than the count.
                self.nonfinite_in_leaves[name] = int((~tensor.isfinite()).sum())
            if self.magnitudes is not None and node.op == INPUT and tensor.numel():
                self.magnitudes[name] = comparing.count(tensor)
        return name

    def name_of(self, tensor: Any) -> str:
        """The node whose value a tensor holds now."""
        name, storage = self._names.get(tensor), storage_of(tensor)
        if name is None and id(tensor) in self._leaves:
            path = self._leaves[id(tensor)][0]
            kind = PARAMETER if isinstance(tensor, torch.nn.Parameter) else BUFFER
            leaf = Node(path, kind, type_of(tensor), module=path.rpartition(".")[0])
            name = self._add_leaf(leaf, tensor)
        if name is None and storage is not None:
            name = self._makers.get(storage)
        if name is None:
            name = self._add_leaf(Node("constant", CONSTANT, type_of(tensor)), tensor)
        writer = None if storage is None else self._writers.get(storage)
        return max(name, writer or name, key=self._positions.__getitem__)

    def _add_cast(self, source: Any, copy: Any, site: Site, number: int) -> str:
        origin, kind = self.name_of(source), type_of(copy)
        node = Node(f"{origin}:{kind.dtype}", "cast", kind, (origin,), record("cast"), ("x",))
        node = node._replace(module=site.module, source=site.source, origin=origin)
        name = self._names[copy] = self.add(node._replace(requires_grad=copy.requires_grad))
        if copy.requires_grad:
            self.cast_numbers[number] = name
        is_weight = self.nodes[origin].op == PARAMETER and not self.shadows.has_shadow(source)
        if origin in self.tensors and not kind.dtype.is_half:
            self.repeat_measurement(name, origin)
        elif not is_weight:
            self.measure(name, copy)
        elif self.shadows.follows and copy.numel() and storage_of(copy) is not None:
            if (origin, kind.dtype) not in self._weight_copies:
                reference = self.shadows.reference(copy)
                self._weight_copies[origin, kind.dtype] = comparing.compare(copy, reference)
            self.tensors[name] = self._weight_copies[origin, kind.dtype]
        return name

    def _as_read(self, call: TorchCall, site: Site, arguments: list[Any]) -> list[str]:
        """The arguments' nodes or, where autocast converted them, the casts."""
        names = [self.name_of(tensor) for tensor in arguments]
        if call.autocast is None or call.op in op_records.CONVERSIONS:
            return names
        for source, copy, number in call.casts:
            is_operand = source.is_floating_point() and any(source is t for t in arguments)
            if is_operand and not any(copy is result for result in tensors_in(call.result)):
                self._add_cast(source, copy, site, number)
        read = (self.nodes[self._names[t]] for t in call.read if t in self._names)
        casts = {node.origin: node.name for node in read if node.is_inserted_cast}
        # A layer such as `linear` may hand a kernel only a view of the copy, or a cached copy.
        return [casts.get(name, name) for name in names]

    def on_call(self, call: TorchCall) -> None:
        with internals.unobserved():
            self._add_call(call)

    def _add_call(self, call: TorchCall) -> None:
        site, arguments = call.site, tensors_in((call.args, call.kwargs))
        assert site is not None
        outputs = tensors_in(call.args[:1] if call.op == "setitem" else call.result)
        if call.is_by_fix:
            for source, copy, number in call.casts:
                self._add_cast(source, copy, site, number)
            return
        if call.op in READS or not outputs:
            read = [self.name_of(tensor) for tensor in arguments]
            self.used.update(read)
            self.read_by_python += [(name, len(self.nodes)) for name in read]
            if call.error is None:
                return
            outputs = [arguments[0].clone()]  # The error needs a node.
        # Even an op that does nothing takes its number, so that a fix renames no other op.
        stem = f"{site.module}/{call.op}".lstrip("/")
        self._counts[stem] += 1
        stem = f"{stem}_{self._counts[stem] - 1}"
        if not call.written and all(any(t is a for a in arguments) for t in outputs):
            return
        given = [self.name_of(tensor) for tensor in arguments]
        inputs = self._as_read(call, site, arguments)
        self.used.update(given)
        self.flops, self.half_flops = self.flops + call.flops, self.half_flops + call.half_flops
        if call.matched_to is not None:
            self.matched[site] = our_dtype(call.matched_to)
        if (
            call.op in _FROM_PYTHON
            and outputs[0].dtype in HALVES
            and not arguments[call.op == "new_tensor" :]
        ):
            self._remake_in_float32(call, outputs[0])
        if call.op in _COMPARISONS:
            self._check_threshold([*call.args, *call.kwargs.values()][:2], site)

        names = []
        for place, output in enumerate(outputs):
            name = f"{stem}[{place}]" if place else stem
            names.append(self._add_result(call, name, output, arguments, given, inputs))
        self.numbers.append((call.first_number, names[0]))
        for name, output in zip(names, outputs, strict=True):
            self._names[output] = name
            if (storage := storage_of(output)) is not None:
                self._makers.setdefault(storage, name)
                if any(storage is storage_of(target) for target in call.written):
                    self._writers[storage] = name
            if len(outputs) > 1 and output.grad_fn is not None:
                self.cast_numbers.setdefault(internals.sequence_number(output.grad_fn), name)
        if call.error is not None:
            self.raised[names[0]] = call.error

    def _half_draw(self, value: Any) -> Node | None:
        """The op that drew these numbers from 0 to 1 in half, before any views and casts."""
        if not isinstance(value, torch.Tensor):
            return None
        node = self.nodes[self.name_of(value)]
        while node.inputs and (
            node.op in (*op_records.CONVERSIONS, "cast") or node.has(Trait.VIEW)
        ):
            node = self.nodes[node.inputs[0]]
        return node if node.op in _UNIFORM_DRAWS and node.dtype.is_half else None

    def _check_threshold(self, operands: list[Any], site: Site) -> None:
        for value, threshold in zip(operands, reversed(operands), strict=True):
            draw = self._half_draw(value)
            if draw and (chance := coarse_chance(torch_dtype(draw.dtype), threshold)):
                text = (
                    f"At {site.source}, random numbers drawn in {draw.dtype} decide an event of "
                    f"probability {chance:.2g}. They are too coarse for that: its real rate can be "
                    f"off by {draw.dtype.format.epsilon / 4:.1g} or more, which the verdict "
                    "does not cover. Draw them with dtype=torch.float32."
                )
                self.warnings += [text] * (text not in self.warnings)

    def _remake_in_float32(self, call: TorchCall, output: Any) -> None:
        """Python's numbers are rounded before any kernel sees them."""
        data = call.args[call.op == "new_tensor" :][:1]
        if data and self.shadows.follows:
            exact = torch.tensor(data[0], dtype=torch.float32, device=output.device)
            self.shadows.set_reference(output, exact)

    def _add_result(
        self,
        call: TorchCall,
        name: str,
        output: Any,
        arguments: list[Any],
        given: list[str],
        inputs: list[str],
    ) -> str:
        site, storage, kind = call.site, storage_of(output), type_of(output)
        assert site is not None
        shared = (n for n, t in zip(given, arguments, strict=True) if storage_of(t) is storage)
        target = None if storage is None else next(shared, None)
        is_view = target is not None and not call.written
        definition = op_records.forward_record(call, is_view=is_view)
        roles = tuple(f"input {place}" for place in range(len(inputs)))
        node = Node(name, call.op, kind, tuple(inputs), definition, roles)
        name = self.add(
            node._replace(
                requires_grad=output.requires_grad, module=site.module, source=site.source
            )
        )

        read = [self.nodes[each] for each in inputs]
        floats = [our_dtype(t.dtype) for t in arguments if t.is_floating_point()]
        casts = [n.dtype for n, before in zip(read, given, strict=True) if n.name != before]
        decision = self.decisions[name] = op_records.decide(call, kind.dtype, floats, casts)
        is_by_autocast = decision.op_class == "white" or "autocast" in (call.error or "")
        places = tuple(
            place
            for place, value in enumerate(call.args)
            if isinstance(value, torch.Tensor)
            and value.is_floating_point()
            and (is_by_autocast or value.dtype in HALVES)
        )
        self.called[name] = Called(site, target, is_by_autocast, places)

        if is_view and target in self.tensors and self.nodes[target].type.size == kind.size:
            self.repeat_measurement(name, target)
        elif "empty" not in call.op:
            self.measure(name, output)
        may_choose = storage is not None and target is None and call.op not in _TESTS_FOR_FAULTS
        if may_choose and (choices := self.shadows.choices.get(storage)):
            self.choices[name] = choices
        return name

    def add_output(self, tensor: Any, name: str, *, may_be_scores: bool = False) -> str:
        source = self.nodes[self.name_of(tensor)]
        definition = record(OUTPUT, Trait.ALIAS | Trait.REARRANGES)
        node = Node(name, OUTPUT, type_of(tensor), (source.name,), definition, ("x",))
        name = self.add(node._replace(source=source.source))
        self.used.add(source.name)
        if source.name in self.tensors and source.type == node.type:
            self.repeat_measurement(name, source.name)
        else:
            self.measure(name, tensor)
        if may_be_scores and name in self.tensors and self.shadows.has_shadow(tensor):
            reference = self.shadows.reference(tensor)
            ranking = comparing.compare_rankings(tensor, reference)
            self.choices |= {name: ranking} if ranking else {}
            if tied := comparing.tied_at_one(tensor, reference):
                self.warnings.append(
                    f"{tied:,} values of the output round to exactly 1, and differ in float32. "
                    "That is harmless for a threshold. To rank by them, use the logits."
                )
        return name
