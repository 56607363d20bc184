"""The launches of a scatter-add; see kernels/scatter.cu."""

from amptutor.backends.cuda.launches import (
    C_TYPES,
    Address,
    KernelInterface,
    Launch,
    block_for,
    next_power_of_two,
)
from amptutor.backends.cuda.reductions import add_parts
from amptutor.kernels.primitives import Buffer, ScatterAdd
from amptutor.kernels.strides import ceil_divide

_WANTED_THREADS = 1 << 17
# Many values for few slots, as in a histogram, would keep a few threads busy for long. They are
# summed in segments, and then the segments are: another order than the CPU's, but a fixed one.
_SHORTEST_SEGMENT = 2048
_MOST_SEGMENTS = 4096
_MOST_PARTIAL_SUMS = 1 << 22


def plan_scatter_add(kernel: ScatterAdd) -> list[Launch]:
    (outer, count, inner), length, index, source, target = kernel
    most_segments = min(_MOST_SEGMENTS, _MOST_PARTIAL_SUMS // target.size)
    segment_count = ceil_divide(count, max(1, min(most_segments, count // _SHORTEST_SEGMENT)))
    segments = ceil_divide(count, segment_count)
    wanted_owners = ceil_divide(_WANTED_THREADS, outer * inner * segments)
    owners = next_power_of_two(min(length, wanted_owners))
    written = target if segments == 1 else Buffer(segments * target.size, target.dtype)

    signature = KernelInterface()
    for name, (buffer, strides, offset) in (("index", index), ("source", source)):
        signature.add(f"const {C_TYPES[buffer.dtype]}*", name, Address(buffer, offset))
        fields = dict(zip(("outer", "count", "inner"), strides, strict=True))
        signature.add("Strides", f"{name}_strides", fields)
    signature.add(f"{C_TYPES[target.dtype]}*", "target", Address(written))
    sizes = {
        "outer": outer,
        "count": count,
        "inner": inner,
        "length": length,
        "owners": owners,
        "segment_count": segment_count,
    }
    signature.add("Scatter", "scatter", sizes)
    threads = outer * owners * inner
    launch = signature.launch(
        "scatter_add",
        ["scatter_add(index, index_strides, source, source_strides, target, scatter);"],
        grid=(ceil_divide(threads, block_for(threads)), segments),
        block=block_for(threads),
        files=("scatter",),
    )
    return [launch] if segments == 1 else [launch, *add_parts(written, target)]
