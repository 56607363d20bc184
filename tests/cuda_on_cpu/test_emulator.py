"""The emulator computes what a GPU would, and catches the bugs that it is meant to catch."""

import ml_dtypes
import numpy as np
import pytest

from . import BuildError, KernelError, Module

SOURCE = r"""
#include <cuda_bf16.h>
#include <cuda_fp16.h>
typedef unsigned long long uint64_t;
#define KERNEL(name) extern "C" __global__ void name

template <class T> __device__ void mirror(T* data, bool barrier, int shift) {
  __shared__ T staged[64];
  T* volatile shifted = staged + shift;  // Hides the size from UBSan, to test ASan.
  shifted[threadIdx.x] = data[blockIdx.x * 64 + threadIdx.x];
  if (barrier) __syncthreads();
  data[blockIdx.x * 64 + threadIdx.x] = staged[63 - threadIdx.x];
}
KERNEL(mirror_blocks)(float* data, bool barrier, int shift) { mirror(data, barrier, shift); }

KERNEL(divergent_barrier)() { if (threadIdx.x < 40) __syncthreads(); }
KERNEL(divergent_shuffle)() { if (threadIdx.x < 8) __shfl_xor_sync(~0u, 1, 1); __syncthreads(); }
KERNEL(read_at)(const float* x, float* y, long long position) { *y = x[position]; }
KERNEL(copy_vector)(const float* x, float4* y, int offset) { *y = *(const float4*)(x + offset); }

struct Shape { int rank; long long sizes[2]; };
KERNEL(echo)(double* out, int a, long long b, float c, Shape shape, double d) {
  out[0] = a; out[1] = b; out[2] = c; out[3] = shape.rank; out[4] = shape.sizes[1]; out[5] = d;
}

extern "C" __global__ void __launch_bounds__((2 * 12), 2) positions(int* counts) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  atomicAdd(counts + block * 24 + thread, 1);
}

KERNEL(exchange)(const uint64_t* x, uint64_t* out) {
  int i = threadIdx.x;
  out[i] = __shfl_xor_sync(~0u, x[i], 5);
  out[64 + i] = __shfl_down_sync(~0u, x[i], 3, 8);
  out[128 + i] = __shfl_up_sync(~0u, x[i], 2);
  out[192 + i] = __shfl_sync(~0u, x[i], 17, 16);
  out[256 + i] = __ballot_sync(~0u, i % 3 == 0);
  out[320 + i] = __any_sync(~0u, i == 40) + 2 * __all_sync(~0u, i != 40);
  out[384 + i] = i % 32 < 4 ? __shfl_xor_sync(0xf, x[i], 1) : 0;
  out[448 + i] = __syncthreads_count(i % 2) + 100 * __syncthreads_and(i < 64);
}

KERNEL(convert)(const float* x, __half* half, __nv_bfloat16* brain, float* back, int* integer) {
  int i = threadIdx.x;
  half[i] = __float2half_rn(__ldg(x + i));
  brain[i] = __float2bfloat16(x[i]);
  back[i] = __half2float(half[i]);
  integer[i] = __float2int_rz(x[i]);
}

KERNEL(arithmetic)(float* out, float a, float b, float c) {
  out[0] = __fadd_rn(__fmul_rn(a, b), c);
  out[1] = __fmaf_rn(a, b, c);
  out[2] = rsqrtf(a);
  out[3] = max(__uint_as_float(0x7fc00000), a);
}
"""

TENSOR_CORES = r"""
#include <cuda_bf16.h>
#include <cuda_fp16.h>
// C[16, 16] += A[16, 16] B[16, 16], all row-major.
template <class T> __device__ void multiply(const T* a, const T* b, float* c, int depth) {
  __shared__ __align__(16) T tiles[2][256];
  int lane = threadIdx.x;
  for (int i = lane; i < 256; i += 32) { tiles[0][i] = a[i]; tiles[1][i] = b[i]; }
  __syncthreads();
  unsigned left[4], right[4];
  load_matrices(left, tiles[0] + lane % 16 * 16 + lane / 16 * 8);
  load_matrices_transposed(right, tiles[1] + lane % 16 * 16 + lane / 16 * 8);
  for (int n = 0; n < 2; n++) {
    float* corner = c + lane / 4 * 16 + n * 8 + lane % 4 * 2;
    float sum[4] = {corner[0], corner[1], corner[128], corner[129]};
    if (depth == 16) {
      mma_m16n8k16<T>(sum, left, right[2 * n], right[2 * n + 1]);
    } else {
      mma_m16n8k8(sum, left[0], left[1], right[2 * n]);
      mma_m16n8k8(sum, left[2], left[3], right[2 * n + 1]);
    }
    for (int i = 0; i < 4; i++) corner[i / 2 * 128 + i % 2] = sum[i];
  }
}
extern "C" __global__ void float16(const __half* a, const __half* b, float* c, int depth) {
  multiply(a, b, c, depth);
}
extern "C" __global__ void bfloat16(__nv_bfloat16* a, __nv_bfloat16* b, float* c, int depth) {
  multiply(a, b, c, depth);
}
extern "C" __global__ void fragments(unsigned* plain, unsigned* transposed, int offset) {
  __shared__ __align__(16) unsigned short rows[264];
  for (int i = threadIdx.x; i < 256; i += 32) rows[i] = i;
  __syncthreads();
  load_matrices(((unsigned(*)[4])plain)[threadIdx.x], rows + threadIdx.x * 8 + offset);
  load_matrices_transposed(((unsigned(*)[4])transposed)[threadIdx.x], rows + threadIdx.x * 8);
}
"""


@pytest.fixture(scope="module")
def module():
    return Module(SOURCE)


@pytest.fixture(scope="module")
def sanitized():
    return Module(SOURCE, sanitize=True)


def mirrored(module, *, barrier=True, shift=0, reverse=False):
    data = np.arange(128, dtype=np.float32)
    module.launch("mirror_blocks", grid=2, block=64, args=[data, barrier, shift], reverse=reverse)
    return data


MIRRORED = np.arange(128).reshape(2, 64)[:, ::-1].ravel()


@pytest.mark.parametrize("reverse", [False, True])
def test_a_missing_barrier_reads_poison_in_every_block(module, reverse):
    np.testing.assert_array_equal(mirrored(module, reverse=reverse), MIRRORED)
    broken = mirrored(module, barrier=False, reverse=reverse)
    assert np.isnan(broken).reshape(2, 64).sum(axis=1).tolist() == [32, 32]


@pytest.mark.parametrize(
    ("name", "message"),
    [("divergent_barrier", r"__syncthreads.*thread \(40, 0, 0\)"), ("divergent_shuffle", "lanes")],
)
def test_divergence_is_an_error(module, name, message):
    with pytest.raises(KernelError, match=message):
        module.launch(name, grid=1, block=64, args=[])


def test_faults_are_errors_and_the_next_launch_works(module):
    x, y = np.arange(8, dtype=np.float32), np.zeros(4, dtype=np.float32)
    with pytest.raises(KernelError, match="illegal address"):
        module.launch("read_at", grid=1, block=1, args=[x, y, 8])
    with pytest.raises(KernelError, match="misaligned address"):
        module.launch("copy_vector", grid=1, block=1, args=[x, y, 1])
    module.launch("copy_vector", grid=1, block=1, args=[x, y, 4])
    assert y.tolist() == [4, 5, 6, 7]


def test_sanitizers_pass_a_sound_kernel(sanitized):
    np.testing.assert_array_equal(mirrored(sanitized), MIRRORED)


def test_sanitizers_catch_an_overrun_of_one_element(sanitized):
    x = np.zeros(5, dtype=np.float32)
    with pytest.raises(KernelError, match="heap-buffer-overflow"):
        sanitized.launch("read_at", grid=1, block=1, args=[x, x, 5])


def test_sanitizers_catch_an_overrun_of_shared_memory_in_a_template(sanitized):
    with pytest.raises(KernelError, match="global-buffer-overflow"):
        mirrored(sanitized, shift=1)


def test_sanitizers_catch_a_misaligned_vector_load(sanitized):
    x = np.zeros(8, dtype=np.float32)
    with pytest.raises(KernelError, match="misaligned address"):
        sanitized.launch("copy_vector", grid=1, block=1, args=[x, x, 1])


def test_arguments_arrive_by_value(module):
    layout = np.dtype([("rank", "i4"), ("sizes", "i8", 2)], align=True)
    out, shape = np.zeros(6), np.array((2, [7, 9]), dtype=layout)
    module.launch("echo", grid=1, block=1, args=[out, -3, 2**40, 0.5, shape, 0.1])
    assert out.tolist() == [-3, 2**40, 0.5, 2, 9, 0.1]
    with pytest.raises(TypeError, match="24 bytes"):
        module.launch("echo", grid=1, block=1, args=[out, -3, 2**40, 0.5, np.int32(2), 0.1])


@pytest.mark.parametrize("reverse", [False, True])
def test_every_thread_runs_once(module, reverse):
    counts = np.zeros(12 * 24, dtype=np.int32)
    module.launch("positions", grid=(2, 3, 2), block=(4, 3, 2), args=[counts], reverse=reverse)
    assert (counts == 1).all()


@pytest.mark.parametrize(("grid", "block"), [(0, 1), ((1, 65536), 1), (1, 25)])
def test_launches_that_a_gpu_refuses(module, grid, block):
    with pytest.raises(KernelError, match="refuses"):
        module.launch("positions", grid=grid, block=block, args=[None])


@pytest.mark.parametrize("reverse", [False, True])
def test_shuffles_and_votes(module, reverse):
    i = np.arange(64)
    x, out = (i + 1) * (2**33 + 1), np.zeros((8, 64), dtype=np.int64)
    module.launch("exchange", grid=1, block=64, args=[x, out], reverse=reverse)
    ballots = [
        sum(1 << (j % 32) for j in warp if j % 3 == 0) for warp in (range(32), range(32, 64))
    ]
    expected = [
        x[i ^ 5],
        x[np.where(i % 8 < 5, i + 3, i)],
        x[np.where(i % 32 >= 2, i - 2, i)],
        x[i // 16 * 16 + 1],
        np.repeat(ballots, 32),
        np.repeat([2, 1], 32),
        np.where(i % 32 < 4, x[i ^ 1], 0),
        np.full(64, 132),
    ]
    np.testing.assert_array_equal(out, expected)


def test_conversions_round_as_numpy_does_and_integers_saturate(module):
    x = np.array([1 + 2**-11, 1 + 3 * 2**-8, 6e-8, 65520, -3e9, np.inf, np.nan], dtype=np.float32)
    half, brain = np.zeros(7, dtype=np.float16), np.zeros(7, dtype=ml_dtypes.bfloat16)
    back, integer = np.zeros_like(x), np.zeros(7, dtype=np.int32)
    module.launch("convert", grid=1, block=7, args=[x, half, brain, back, integer])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(half, x.astype(np.float16))
    np.testing.assert_array_equal(back, half)
    np.testing.assert_array_equal(brain.astype("f4"), x.astype(ml_dtypes.bfloat16).astype("f4"))
    assert integer.tolist() == [1, 1, 0, 65520, -(2**31), 2**31 - 1, 0]


def test_explicit_rounding_is_never_fused(module):
    out, a = np.zeros(4, dtype=np.float32), 1 + 2**-13
    module.launch("arithmetic", grid=1, block=1, args=[out, a, 1 - 2**-13, -1])
    assert out.tolist() == [0, -(2**-26), np.float32(a**-0.5), a]


def test_subnormals_flush_in_the_kernel_only(module):
    out = np.ones(4, dtype=np.float32)
    module.launch("arithmetic", grid=1, block=1, args=[out, 1e-20, 1e-20, 0])
    assert out[0] == 0
    assert np.float32(1e-20) * np.float32(1e-20) > 0


def test_options_headers_and_architecture_reach_the_source(tmp_path):
    source = """
        #include "value.cuh"
        extern "C" __global__ void NAME(int* out) { *out = __CUDA_ARCH__ + FLAG + VALUE; }
    """
    out = np.zeros(1, dtype=np.int32)
    for value in (1000, 2000):  # The second build must not come from the cache.
        (tmp_path / "value.cuh").write_text(f"#define VALUE {value}")
        options = ["-DNAME=report", "--define-macro=FLAG", f"-I{tmp_path}"]
        Module(source, arch="sm_75", options=options).launch("report", grid=1, block=1, args=[out])
        assert out[0] == 751 + value


@pytest.mark.parametrize(
    ("body", "message"), [("oops();", "oops"), ("extern __shared__ int x[];", "dynamic shared")]
)
def test_bad_source_names_the_cause(body, message):
    with pytest.raises(BuildError, match=message):
        Module(f'extern "C" __global__ void bad() {{ {body} }}')


def test_ldmatrix_follows_the_ptx_layout():
    plain, transposed = np.zeros((2, 32, 4, 2), dtype=np.uint16)
    module = Module(TENSOR_CORES)
    module.launch("fragments", grid=1, block=32, args=[plain, transposed, 0])
    # Lane l holds elements 2l and 2l + 1 of each row-major 8x8 tile, or of its transpose.
    tiles = np.arange(256).reshape(4, 8, 8)
    np.testing.assert_array_equal(plain.swapaxes(0, 1).reshape(4, 8, 8), tiles)
    np.testing.assert_array_equal(transposed.swapaxes(0, 1).reshape(4, 8, 8), tiles.swapaxes(1, 2))
    with pytest.raises(KernelError, match="misaligned"):
        module.launch("fragments", grid=1, block=32, args=[plain, transposed, 4])


def mma_error(*, arch, dtype, depth, wrong_mma=False):
    random = np.random.default_rng(seed=0)
    a, b = random.standard_normal((2, 16, 16)).astype(dtype)
    c = random.standard_normal((16, 16)).astype(np.float32)
    expected = c + a.astype(np.float64) @ b.astype(np.float64)
    Module(TENSOR_CORES, arch=arch).launch(
        np.dtype(dtype).name, grid=1, block=32, args=[a, b, c, depth], wrong_mma=wrong_mma
    )
    return np.abs(c - expected).max()


@pytest.mark.parametrize(
    ("arch", "dtype", "depth"),
    [("sm_80", np.float16, 16), ("sm_80", ml_dtypes.bfloat16, 16), ("sm_75", np.float16, 8)],
)
def test_mma_matches_numpy_unless_told_not_to(arch, dtype, depth):
    assert mma_error(arch=arch, dtype=dtype, depth=depth) < 1e-5
    assert mma_error(arch=arch, dtype=dtype, depth=depth, wrong_mma=True) > 1


def test_sm_75_refuses_m16n8k16():
    with pytest.raises(KernelError, match="needs sm_80"):
        mma_error(arch="sm_75", dtype=np.float16, depth=16)
