"""Replays a PyTorch model's batches with any fix applied to it, and remembers what each showed."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from amptutor.amp.scaler import Rule
from amptutor.formats.dtypes import DType, float16, float32
from amptutor.ir.decisions import Coloring
from amptutor.ir.program import Program
from amptutor.observe.measurements import Comparison, Magnitudes
from amptutor.observe.ranges import Ranges, holders, layers_of
from amptutor.observe.replays import Batch, Detour, Remedy, Replay, Replayer, Settings
from amptutor.observe.sources import Arguments
from amptutor.observe.steps import ObservedStep
from amptutor.pytorch.autocasting import HALVES
from amptutor.pytorch.diagnosing import detours, pasting, state
from amptutor.pytorch.diagnosing.calls import Site
from amptutor.pytorch.diagnosing.chance import Chance, KeptChance, RepeatedChance
from amptutor.pytorch.diagnosing.forward import Called
from amptutor.pytorch.diagnosing.op_records import CONVERSIONS, our_dtype
from amptutor.pytorch.diagnosing.patches import Patch, methods_around
from amptutor.pytorch.diagnosing.preserving import named_state
from amptutor.pytorch.diagnosing.running import (
    DiagnosisJob,
    Run,
    Trial,
    is_sound_in_float32,
    run_step,
)
from amptutor.pytorch.patch_code import OpKey, op_key
from amptutor.support.names import user_namespaces


def _as_fault(tensor: Comparison) -> Comparison:
    """For an inf or NaN that reached the shadow from the real run, through Python or an index."""
    if not tensor.reference_has_faults:
        return tensor
    faults = max(tensor.faults, 1)
    return tensor._replace(reference_max=tensor.high, reference_min=tensor.low, faults=faults)


class TorchReplayer(Replayer):
    explores = True
    scaler_has_floor = False

    def __init__(
        self,
        job: DiagnosisJob,
        calls: Sequence[Arguments],
        autocast: DType | None,
        scale: float | None,
        scaler_rule: Rule | None,
    ) -> None:
        self.job, self._calls, self._autocast = job, calls, autocast
        self.batches = [Batch(number) for number in range(len(calls))]
        self.has_scaler, self.scaler_rule = scale is not None, scaler_rule
        halves = {n: t for n, t in named_state(job.model).items() if t.dtype in HALVES}
        parameters = dict(job.model.named_parameters())
        self._halves = tuple(halves)
        self.half_weights = self._halves if halves.keys() & parameters.keys() else ()
        self._trained_halves = {name for name, tensor in halves.items() if tensor.requires_grad}
        stored = next((our_dtype(tensor.dtype) for tensor in halves.values()), None)
        self.settings = Settings(autocast or stored or float16, scale or 1.0)
        # With NaN in its weights a model fails in any precision, whatever its other state holds.
        self._poisoned = state.poisoned_state(job.model, job.optimizer)
        if self._poisoned and not all(p.isfinite().all() for p in parameters.values()):
            self._poisoned = []

        self.called: dict[str, Called] = {}
        self._runs: dict[object, tuple[Run, ObservedStep]] = {}
        self._matched: dict[object, dict[Site, DType]] = {}
        self._replays: dict[tuple[Batch, Settings], Replay] = {}
        self._is_sound: dict[Batch, bool] = {}
        self._references: dict[tuple[Batch, bool], Run] = {}
        self._detours: dict[Replay, Detour | None] = {}
        self.unchecked: dict[Settings, str] = {}  # why no separate float32 run could check them
        replays = self.replays(self.settings)
        self.is_training = any(replay.program.gradients for replay in replays)
        self.can_scale = self.can_scale_with(self.settings)

    def can_scale_with(self, settings: Settings) -> bool:
        """GradScaler refuses half gradients, and bfloat16 has no need of it."""
        has_masters = self._trained_halves <= set(settings.widened)
        return self.is_training and (self.has_scaler or (has_masters and settings.dtype is float16))

    def autocasts(self, settings: Settings) -> bool:
        """Float32 master weights need autocast, where half weights did not."""
        has_masters = any(name in settings.widened for name, _ in self.job.model.named_parameters())
        return self._autocast is not None or has_masters

    def maker(self, name: str) -> Called:
        """A view or an in-place write has the dtype of the op that made its memory."""
        called = self.called[name]
        while called.target in self.called:
            called = self.called[called.target]
        return called

    def _key(self, site: Site) -> OpKey:
        module = self.job.model.get_submodule(site.module)
        return op_key(module, site.op, site.line) if site.in_model else (site.op, site.line)

    def patch(self, settings: Settings) -> Patch:
        ops: dict[str, dict[OpKey, DType]] = {}
        outside: dict[Site, DType] = {}  # of every `forward`
        widened = dict.fromkeys(settings.widened)
        for site, dtype in self._matched.get(settings._replace(scale=1.0), {}).items():
            if site.in_model:
                ops.setdefault(site.module, {})[self._key(site)] = dtype
            else:
                outside[site] = dtype
        for called in map(self.maker, settings.kept):
            site = called.site
            if called.target is not None:
                widened |= {called.target: None} if called.target in self._halves else {}
            elif site.in_model:
                # A custom backward pass is out of reach, but follows the dtypes that it is given.
                key = "everything" if site.in_custom_function else self._key(site)
                ops.setdefault(site.module, {})[key] = float32
            elif called.is_by_autocast or site.op in CONVERSIONS or self.job.own_step:
                outside[site] = float32
            else:
                ops.setdefault("", {})["output"] = float32
        method_ops: dict[tuple[str, str], dict[OpKey, DType]] = {}
        for site, dtype in outside.items():
            for method in methods_around(self.job.model, site.source):
                method_ops.setdefault(method, {})[self._key(site)] = dtype
        poisoned = dict.fromkeys(f.name for f in self._poisoned if settings.resets_state)
        buffers = dict(self.job.model.named_buffers())
        return Patch(
            ops=ops,
            loss_ops={self._key(site): dtype for site, dtype in outside.items()},
            method_ops=method_ops,
            widened=tuple(widened),
            is_all_widened=bool(widened) and widened.keys() >= set(self._halves),
            reset_buffers=tuple(name for name in poisoned if name in buffers),
            reset_moments=tuple(name for name in poisoned if name not in buffers),
        )

    def _trial(self, settings: Settings, *, compares: bool) -> Trial:
        assert settings.dtype is not None
        return Trial(
            self.patch(settings),
            settings.dtype,
            self.autocasts(settings),
            settings.scale,
            may_match=settings._replace(scale=1.0) != self.settings._replace(scale=1.0),
            compares=compares,
            counts=compares and settings == self.settings,
        )

    def _run(self, batch: Batch, settings: Settings, *, compares: bool) -> tuple[Run, ObservedStep]:
        """A fix may hand float32 to an op with half weights. It then casts back there."""
        while True:
            trial = self._trial(settings, compares=compares)
            key = batch, repr(trial.patch), trial.half
            found = self._runs.get((key, settings.scale))
            if found := found or (None if compares else self._runs.get((key, None))):
                return found
            run = run_step(self.job, self._calls[batch.number], trial, Chance())
            self.called = run.forward.called | self.called
            matched = self._matched.setdefault(settings._replace(scale=1.0), {})
            is_complete = run.forward.matched.keys() <= matched.keys()
            matched |= run.forward.matched
            if is_complete:
                found = run, self._observed(run, settings)
                self._runs[key, settings.scale if compares else None] = found
                return found

    def _observed(self, run: Run, settings: Settings) -> ObservedStep:
        nodes = tuple(node for node in run.forward.nodes.values() if node.phase == "forward")
        dtype = settings.dtype if any(node.dtype.is_half for node in nodes) else None
        coloring = Coloring(dtype, "per_op", run.forward.decisions, warnings=run.warnings)
        classes = {path: type(each).__name__ for path, each in self.job.model.named_modules()}
        stages = {"colored": Program(nodes, run.outputs, run.losses)}
        return ObservedStep(stages, coloring, module_classes=classes)

    def step(self, batch: Batch, settings: Settings) -> ObservedStep:
        return self._run(batch, settings, compares=False)[1]

    def _is_sound_in_float32(self, batch: Batch) -> bool:
        if batch not in self._is_sound:
            self._is_sound[batch] = is_sound_in_float32(self.job, self._calls[batch.number])
        return self._is_sound[batch]

    def replay(self, batch: Batch, settings: Settings) -> Replay:
        if (batch, settings) not in self._replays:
            self._replays[batch, settings] = self._replay(batch, settings)
        return self._replays[batch, settings]

    def _replay(self, batch: Batch, settings: Settings) -> Replay:
        run, step = self._run(batch, settings, compares=True)
        forward = run.forward
        program = replace(
            step.forward, nodes=tuple(forward.nodes.values()), gradients=run.gradients
        )
        raised, tensors = dict(forward.raised), forward.tensors
        raised |= dict.fromkeys(
            (name for name, called in forward.called.items() if called.site in forward.matched),
            "Its inputs have several dtypes.",
        )
        if run.error is not None and not raised:
            self._is_sound_in_float32(batch)  # A model that cannot run at all raises here.
            if not forward.called:
                raise run.error
            last = run.failed_op or next(reversed(forward.called))
            raised[last] = f"{type(run.error).__name__}: {run.error}"

        results = [*run.losses, *run.gradients.values()]
        is_suspect = any(tensors[n].reference_has_faults for n in results if n in tensors)
        is_suspect |= any(tensors[n].reference_is_wild for n in run.outputs if n in tensors)
        if is_suspect and self._passes_in_float32(batch):
            tensors = {name: _as_fault(tensor) for name, tensor in tensors.items()}
        poisoned = () if settings.resets_state else self._poisoned
        return Replay(
            batch,
            settings,
            step,
            program,
            tensors,
            lambda name: forward.nonfinite_in_leaves.get(name, 0),
            raised,
            {n: c for n, c in forward.choices.items() if n in forward.used or c.is_implied},
            (*poisoned, *run.state_faults),
        )

    def _run_in_float32(self, batch: Batch, backward: bool, kept: KeptChance | None = None) -> Run:
        job = self.job if backward else replace(self.job, stops_after_forward=True)
        trial = Trial(Patch(widened=self._halves), float16, False, 1.0, True, is_reference=True)
        chance = Chance() if kept is None else RepeatedChance(kept)
        return run_step(job, self._calls[batch.number], trial, chance)

    def _beside_float32(
        self, replay: Replay, *, backward: bool
    ) -> tuple[Run, Run, Callable[[], Run]]:
        """The real run, a separate one in float32 with the same luck, and a way to repeat that."""
        batch, settings = replay.batch, replay.settings
        run = self._run(batch, settings, compares=True)[0]
        again = functools.partial(self._run_in_float32, batch, backward)
        if (batch, backward) not in self._references:
            self._references[batch, backward] = again()
        exact = self._references[batch, backward]
        if not run.chance.is_like(exact.chance):
            kept, trial = KeptChance(), self._trial(settings, compares=False)
            run_step(self.job, self._calls[batch.number], trial, kept)
            again = functools.partial(again, kept)
            exact = again()
        if exact.error is not None:
            raise detours.IncomparableError(f"the model raises in float32 ({exact.error})")
        if isinstance(exact.chance, RepeatedChance) and not exact.chance.is_complete:
            raise detours.IncomparableError("the model draws other random tensors in float32")
        return run, exact, again

    def _find_detour(self, replay: Replay) -> Detour | None:
        run, exact, again = self._beside_float32(replay, backward=False)
        detour = detours.find_detour(replay, run, exact, again)
        if detour is None and (op := detours.switched_op(replay, run)):
            exact = self._beside_float32(replay, backward=True)[1]
            return detours.gradient_detour(replay, run, exact, op)
        return detour

    def detour(self, replay: Replay) -> Detour | None:
        if replay not in self._detours:
            try:
                self._detours[replay] = self._find_detour(replay)
            except detours.IncomparableError as reason:
                self._detours[replay], self.unchecked[replay.settings] = None, str(reason)
        return self._detours[replay]

    def unseen_error(self, replay: Replay) -> float:
        if not replay.program.gradients:
            return 0.0
        try:
            return detours.gradient_error(*self._beside_float32(replay, backward=True)[:2])
        except detours.IncomparableError:
            return 0.0

    def _passes_in_float32(self, batch: Batch) -> bool:
        try:
            return self._is_sound_in_float32(batch)
        except RuntimeError:  # The model insists on half somewhere, so only the shadows can tell.
            return False

    def half_flops(self, batch: Batch, settings: Settings) -> float:
        forward = self._run(batch, settings, compares=False)[0].forward
        return forward.half_flops / forward.flops if forward.flops else 0.0

    def ranges(self, number: int) -> Ranges:
        batch, settings = self.batches[number], self.settings
        counted = self._run(batch, settings, compares=True)[0].forward.magnitudes or {}
        program, nothing = self.replay(batch, settings).program, Magnitudes.pooled([])
        nodes = [node for group in holders(program).values() for node in group]
        layers = layers_of(program, {node.name: counted.get(node.name, nothing) for node in nodes})
        is_on = any(node.dtype.is_half for node in nodes)
        return Ranges(layers, settings.dtype or float16, is_on, settings.scale)

    def new_dtype(self, settings: Settings) -> DType | None:
        is_new = self.autocasts(settings) and settings.dtype is not self._autocast
        return settings.dtype if is_new else None

    def remedy(self, settings: Settings, close: Sequence[str]) -> Remedy:
        scale = settings.scale if settings.scale != self.settings.scale else None
        fix = self.job, self.patch(settings), self.new_dtype(settings), scale
        note = ""
        if reason := self.unchecked.get(settings):
            note = f"No separate float32 run confirms this, because {reason}."
        code = pasting.users_code(*fix, user_namespaces())
        return Remedy(code, None, {"PyTorch": pasting.plain_code(*fix)}, note)
