"""`flow.pytorch.compare_recipes`: the table of recipes, from one step in PyTorch itself."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from amptutor.diagnosis.recipe_table import Recipes, RecipeTable, named_recipes, tabulate
from amptutor.diagnosis.wording import listed
from amptutor.pytorch.diagnosing.diagnose import checked_call, device_of, scaling
from amptutor.pytorch.diagnosing.gradients import backward_into
from amptutor.pytorch.diagnosing.linear_layers import LinearLayers
from amptutor.pytorch.diagnosing.preserving import copied_inputs
from amptutor.pytorch.diagnosing.running import DiagnosisJob, callee, loss_of, sandbox
from amptutor.pytorch.diagnosing.shadows import Shadows


def compare_recipes(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss_fn: Callable[[Any], Any] | None = None,
    loss_scale: Any = None,
    recipes: Recipes = None,
) -> RecipeTable:
    """Each linear layer's error under each recipe, for its operands in `model(*args, **kwargs)`.

    The model runs once, with no autocast. If there is a loss, the backward matmuls are measured
    too: `loss_fn` makes one of the output, unless that is a scalar or has a `.loss`. `loss_scale`
    is a number or a `GradScaler`. `recipes` is as for `flow.compare_recipes`. The model and the
    random generators are left as they were.
    """
    call = checked_call("compare_recipes", model, args, kwargs, loss_fn)
    named, scale = named_recipes(recipes), scaling(loss_scale)[0] or 1.0
    job = DiagnosisJob(model, device_of(model, [call]), loss_fn, None, None, False, False)
    shadows, recorder = Shadows(job.progress, follows=False), LinearLayers(callee(model))
    with contextlib.closing(job.progress), sandbox(job, shadows):
        inputs, keyword_inputs = copied_inputs(call)
        with shadows:
            shadows.listener = recorder.on_kernel
            with recorder.following():
                output = callee(model)(*inputs, **keyword_inputs)
            shadows.listener = None
            loss = loss_of(job, loss_fn, output)
            if is_training := loss is not None and loss.requires_grad:
                backward_into(loss.sum() * scale, list(model.parameters()))

    layers, notes = recorder.operands(), []
    if others := recorder.unmeasured_weights():
        notes.append(f"Not measured, since no linear layer used their weights: {listed(others)}.")
    if not is_training:
        notes.append("For the gradients too, pass loss_fn=, and let the weights require them.")
    elif forward_only := [layer.name for layer in layers if "grad_output" not in layer.tensors]:
        notes.append(
            f"Only the output is measured for {listed(forward_only)}. No gradient was seen there: "
            "such a layer is frozen, does not reach the loss, or is in a reentrant checkpoint."
        )
    return tabulate(layers, named, notes)
