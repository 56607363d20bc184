import pytest

from amptutor.backends.numba import blocking, native, processor

# What would give a processor these instructions; LLVM also drops all that builds on them.
_LACKS = {"without AVX-512": "avx512", "without F16C": ("avx512", "f16c")}


@pytest.fixture
def other_processor(monkeypatch):
    """Kernels are written and compiled as if this one lacked some instructions."""

    def become(name):
        own = processor.features().split(",")
        fewer = [f"-{f[1:]}" if f[1:].startswith(_LACKS[name]) else f for f in own]
        monkeypatch.setattr(processor, "features", lambda: ",".join(fewer))
        monkeypatch.setattr(native, "_environment", native._environment.__wrapped__)
        monkeypatch.setattr(native, "_addresses", {})

    return become


@pytest.fixture(params=["in pairs", "widened"])
def bfloat16_path(request, monkeypatch):
    """Both run on every processor: one without the instruction multiplies pairs in two steps."""
    monkeypatch.setattr(blocking, "multiplies_in_pairs", lambda: request.param == "in pairs")
    return request.param
