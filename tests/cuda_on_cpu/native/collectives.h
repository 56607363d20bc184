// Barriers, votes, shuffles, and the emulated GPUs for a module's inline-PTX wrappers.
#pragma once

inline void __syncthreads(int line = __builtin_LINE()) { emulator::block_barrier(line, false); }
inline int __syncthreads_count(int vote, int line = __builtin_LINE()) {
  return emulator::block_barrier(line, vote);
}
inline int __syncthreads_or(int vote, int line = __builtin_LINE()) {
  return emulator::block_barrier(line, vote) != 0;
}
inline int __syncthreads_and(int vote, int line = __builtin_LINE()) {
  return emulator::block_barrier(line, !vote) == 0;
}

inline void __syncwarp(unsigned mask = emulator::all_lanes) { emulator::ballot(mask, false); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return emulator::ballot(mask, vote); }
inline int __any_sync(unsigned mask, int vote) { return emulator::ballot(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return emulator::ballot(mask, !vote) == 0; }

namespace emulator {

template <class T>
T shuffle_value(unsigned mask, T value, int source_lane) {
  static_assert(sizeof(T) <= 8, "a shuffle moves at most 64 bits");
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  bits = shuffle(mask, bits, source_lane);
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

// The row is read here, in the module, where the sanitizers watch.
inline void load_row(unsigned* registers, const void* pointer, bool transposed) {
  if (!is_shared(pointer)) fail("ldmatrix outside shared memory");
  if (reinterpret_cast<size_t>(pointer) % 16) fail("ldmatrix at a misaligned address");
  const unsigned* words = static_cast<const unsigned*>(pointer);
  unsigned row[4] = {words[0], words[1], words[2], words[3]};
  load_matrices(registers, row, transposed);
}

}  // namespace emulator

// `width` splits the warp into segments. A lane whose source is out of reach keeps its value.
template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
  return emulator::shuffle_value(mask, value, (emulator::lane & -width) | (source & (width - 1)));
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  int own = emulator::lane;
  return emulator::shuffle_value(mask, value, own % width + delta < width ? own + delta : own);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
  int own = emulator::lane;
  return emulator::shuffle_value(mask, value, own % width >= delta ? own - delta : own);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask, int width = warpSize) {
  int own = emulator::lane, source = own ^ (lane_mask & (warpSize - 1));
  return emulator::shuffle_value(mask, value, source <= (own | (width - 1)) ? source : own);
}

// ldmatrix.sync.aligned.m8n8.x4.shared.b16, without and with .trans
inline void load_matrices(unsigned (&r)[4], const void* p) { emulator::load_row(r, p, false); }
inline void load_matrices_transposed(unsigned (&r)[4], const void* p) {
  emulator::load_row(r, p, true);
}

// mma.sync.aligned.m16n8k16.row.col.f32, of f16 or bf16
template <class T>
void mma_m16n8k16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  constexpr bool bfloat16 = std::is_same_v<T, __nv_bfloat16>;
  static_assert(bfloat16 || std::is_same_v<T, __half>, "mma takes __half or __nv_bfloat16");
  unsigned b[] = {b0, b1};
  emulator::multiply_fragments(c, a, b, 16, bfloat16);
}

// mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32
inline void mma_m16n8k8(float (&c)[4], unsigned a0, unsigned a1, unsigned b0) {
  unsigned a[] = {a0, a1};
  emulator::multiply_fragments(c, a, &b0, 8, false);
}
