"""What a graph's latest step takes on the learner's own machine, and what AMP can do there."""

import textwrap

from amptutor.nn import Graph
from amptutor.runtime.compiled_step import CompiledStep


def _latest(graph: Graph) -> CompiledStep:
    if (step := graph._parts.executor.latest) is None:
        raise ValueError("This graph has not run yet. Call it on a batch first.")
    return step


def working_bytes(graph: Graph) -> int:
    """The size of the block that the step has allocated for all but its inputs and its state."""
    memory = _latest(graph).launch_plan.memory
    assert memory is not None
    return memory.size


def _expectation(step: CompiledStep) -> str:
    if step.backend.device != "cpu":
        return (
            f"This ran on the {step.backend.describe()}. Time is saved if tensor cores take the "
            "format, and the step is large enough to keep the GPU busy: try a WIDTH of 4096."
        )
    if step.kernels != "Numba":
        return (
            "This ran on NumPy, where half precision saves neither time nor memory. A large step "
            "runs on Numba, if that is installed and flow.config.cpu_kernels allows it."
        )
    from amptutor.backends.numba import processor

    if processor.has_bfloat16():
        return (
            "This processor has bfloat16 dot products, and the step uses them. "
            "So bfloat16 can save time here, and float16 only memory."
        )
    return (
        "This processor lacks the bfloat16 dot products that we can use (AVX512-BF16). Both half "
        "formats are multiplied as float32, so they save memory here, and little or no time."
    )


def what_to_expect(graph: Graph) -> str:
    return textwrap.fill(_expectation(_latest(graph)), width=72)
