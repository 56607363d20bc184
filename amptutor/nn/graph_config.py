"""`graph.config`: the switches of one graph. A change takes effect at the next call."""

from amptutor.amp.policy import Policy, as_policy
from amptutor.amp.recipes.recipe import Recipe, as_recipe
from amptutor.compiler.fusing import Switches
from amptutor.formats.dtypes import DType, check_half, float16
from amptutor.support.checks import check_flag, check_integer


class GraphConfig:
    __slots__ = (
        "_accumulation_steps",
        "_amp_dtype",
        "_data_parallel",
        "_fusion",
        "_policy",
        "_recipe",
    )

    def __init__(self) -> None:
        self._amp_dtype: DType | None = None
        self._policy: Policy | str = "default"
        self._recipe: Recipe | None = None
        self._accumulation_steps = 1
        self._data_parallel: bool | None = None
        self._fusion = Switches()

    def enable_amp(
        self, mode: bool = True, *, dtype: DType = float16, policy: Policy | str = "default"
    ) -> None:
        """Turns automatic mixed precision on or off. `policy` may be a preset's name."""
        if isinstance(mode, DType):
            raise TypeError(f"The dtype goes by keyword: enable_amp(True, dtype={mode!r}).")
        check_flag("mode", mode)
        check_half(dtype)
        as_policy(policy)
        self._amp_dtype, self._policy = dtype if mode else None, policy

    def set_recipe(self, recipe: Recipe | str | None) -> None:
        """Quantizes the linear layers' operands, with AMP on or off. None removes the recipe."""
        self._recipe = as_recipe(recipe)

    def set_gradient_accumulation_steps(self, value: int) -> None:
        """Splits each call's batch in `value` along axis 0, and averages their gradients."""
        self._accumulation_steps = check_integer("The number of steps", value, at_least=1)

    def enable_data_parallel(self, mode: bool = True) -> None:
        """Averages the gradients of all ranks in each step. See `distributed.init`."""
        self._data_parallel = check_flag("mode", mode)

    def allow_fuse_model_update_ops(self, mode: bool = True) -> None:
        """Whether unscaling and all updates may be one launch. No fusion changes a result."""
        self._allow("model_update_ops", mode)

    def allow_fuse_add_to_output(self, mode: bool = True) -> None:
        """Whether an add may be fused into the op that computes one of its terms."""
        self._allow("add_to_output", mode)

    def allow_fuse_cast_scale(self, mode: bool = True) -> None:
        """Whether a cast may be fused with a multiplication after it, as in unscaling."""
        self._allow("cast_scale", mode)

    def _allow(self, fusion: str, mode: bool) -> None:
        self._fusion = self._fusion._replace(**{fusion: check_flag("mode", mode)})

    @property
    def amp_dtype(self) -> DType | None:
        """The half dtype, or None while AMP is off."""
        return self._amp_dtype

    @property
    def policy(self) -> Policy:
        return as_policy(self._policy)

    @property
    def recipe(self) -> Recipe | None:
        return self._recipe

    @property
    def gradient_accumulation_steps(self) -> int:
        return self._accumulation_steps

    def __repr__(self) -> str:
        policy = repr(self._policy) if isinstance(self._policy, str) else "custom"
        amp = f"{self._amp_dtype}, policy={policy}" if self._amp_dtype else "off"
        steps = f"gradient_accumulation_steps={self._accumulation_steps}"
        parallel = ", data_parallel=True" if self._data_parallel else ""
        recipe = f", recipe={self._recipe.name!r}" if self._recipe else ""
        return f"GraphConfig(amp={amp}{recipe}, {steps}{parallel})"
