// A team of threads shares each output of a reduction. They combine their totals in a fixed
// order and with no atomics, so every run gives the same bits.

// A team has 2^size_bits members, which are 2^stride_bits threads apart. Members are neighbors
// where a reduced axis is contiguous in memory, and teams are neighbors where a kept axis is.
struct Team {
  unsigned size_bits, stride_bits;

  __device__ unsigned size() const { return 1u << size_bits; }
  __device__ unsigned stride() const { return 1u << stride_bits; }
  __device__ unsigned member() const { return (threadIdx.x >> stride_bits) & (size() - 1); }
  __device__ unsigned per_block() const { return blockDim.x >> size_bits; }
  __device__ unsigned number() const {
    const unsigned span = threadIdx.x >> (size_bits + stride_bits);
    return span * stride() + (threadIdx.x & (stride() - 1));
  }
};

// Leaves the team's totals with member 0. Every thread of the block must call it.
template <class T, int Width, class Combine>
__device__ inline void combine_team(T (&totals)[Width], Team team, Combine combine) {
  const unsigned span = team.size() * team.stride();
  unsigned distance = team.stride();
  for (; distance < span && distance < 32; distance *= 2) {
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) {
      // The plus turns a bool, which has no shuffle, into an int.
      totals[lane] = combine(totals[lane], T(__shfl_xor_sync(~0u, +totals[lane], distance)));
    }
  }
  if (distance == span) return;

  __shared__ T of_thread[Width][256];
#pragma unroll
  for (int lane = 0; lane < Width; ++lane) of_thread[lane][threadIdx.x] = totals[lane];
  __syncthreads();
  if (team.member() != 0) return;
#pragma unroll 1
  for (unsigned other = distance; other < span; other += distance) {
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) {
      totals[lane] = combine(totals[lane], of_thread[lane][threadIdx.x + other]);
    }
  }
}
