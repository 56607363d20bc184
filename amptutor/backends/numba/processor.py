"""The instructions that this processor has, as far as the kernels depend on them."""

import functools
import platform

import llvmlite.binding as llvm


@functools.cache
def features() -> str:
    try:
        return str(llvm.get_host_cpu_features().flatten())
    except RuntimeError:
        return ""


def _has(feature: str) -> bool:
    return f"+{feature}" in features().split(",")


def has_wide_registers() -> bool:
    """AVX-512: 32 registers of 64 bytes, and masks that make a partial load as fast as a whole."""
    return _has("avx512bw")


def converts_float16() -> bool:
    return _has("f16c") or platform.machine().lower() in ("aarch64", "arm64")


def has_bfloat16() -> bool:
    """An instruction that rounds to bfloat16, and one that adds two products to a float32 sum."""
    return _has("avx512bf16")
