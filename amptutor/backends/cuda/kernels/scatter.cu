// target[o, index[o, n, i], i] += source[o, n, i], with no atomics.
//
// Each slot of the target has one owner, which zeroes it and adds to it in order of n. A thread
// owns every `owners`-th slot of one (o, i); it reads all the indices there and picks its own.
// blockIdx.y is a segment of n, with a target of its own.

struct Scatter {
  long long outer, count, inner, length, owners, segment_count;  // `owners` is a power of two
};

struct Strides {
  long long outer, count, inner;
};

template <class T>
__device__ inline void scatter_add(const long long* __restrict__ index, Strides index_strides,
                                   const T* __restrict__ source, Strides source_strides,
                                   Wide<T>* __restrict__ target, Scatter scatter) {
  unsigned long long o = blockIdx.x * (unsigned long long)blockDim.x + threadIdx.x;
  const long long i = peel(o, scatter.inner), owner = peel(o, scatter.owners);
  if (o >= scatter.outer) return;
  index += o * index_strides.outer + i * index_strides.inner;
  source += o * source_strides.outer + i * source_strides.inner;
  target += (blockIdx.y * scatter.outer + o) * scatter.length * scatter.inner + i;

  for (long long slot = owner; slot < scatter.length; slot += scatter.owners) {
    target[slot * scatter.inner] = 0;
  }
  const long long begin = blockIdx.y * scatter.segment_count;
  const long long end = min(begin + scatter.segment_count, scatter.count);
#pragma unroll 4
  for (long long n = begin; n < end; ++n) {
    const long long slot = index[n * index_strides.count];
    if ((slot & (scatter.owners - 1)) == owner) {
      Wide<T>& sum = target[slot * scatter.inner];
      sum = wrapping(sum) + wrapping(widen(source[n * source_strides.count]));
    }
  }
}
