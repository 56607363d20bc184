// target[row, column] = bias[column] + the sum over depth of left[row, d] * right[column, d].
//
// A block makes one square tile of the target and walks through the depth a slice at a time.
// While it multiplies one slice in shared memory, the next is on its way from global memory.
// An Engine (fma.cu or tensor_cores.cu) lays out the slices and multiplies them.

struct Product {
  long long batch_stride, row_stride, split_stride, bias_batch_stride;  // of target and bias
  Divisor row_tiles, column_tiles;
  unsigned rows, columns, depth, split_depth;
};

// One thread's share of a slice, in registers. The lines of the operand run along the depth, or
// else across it. A Width above 1 promises that packs are aligned and lie within a line.
template <class Engine, bool AlongDepth, class T, int Width, class Layout>
struct Loader {
  static constexpr int line_packs = (AlongDepth ? Engine::depth : Engine::tile) / Width;
  static constexpr int count = Engine::tile * Engine::depth / Width / Engine::threads;
  static constexpr int line_step = Engine::threads / line_packs;

  const Pack<T, Width>* data;
  Layout layout;
  unsigned batch, first, length;  // the tile's first row, and the operand's rows
  Pack<T, Width> packs[count];

  __device__ static unsigned line(int pack) { return threadIdx.x / line_packs + pack * line_step; }
  __device__ static unsigned position() { return threadIdx.x % line_packs * Width; }

  __device__ __forceinline__ void fetch(unsigned depth, unsigned depth_end) {
#pragma unroll
    for (int pack = 0; pack < count; ++pack) {
      const unsigned row = first + (AlongDepth ? line(pack) : position());
      const unsigned d = depth + (AlongDepth ? position() : line(pack));
      const long long offset = layout.locate(batch, AlongDepth ? row : d, AlongDepth ? d : row);
      packs[pack] = Pack<T, Width>{};
      if (row < length && d < depth_end && offset != ZERO) {
        packs[pack] = data[(unsigned long long)offset / Width];
      }
    }
  }

  template <class Slice>
  __device__ __forceinline__ void deposit(Slice& slice) const {
#pragma unroll
    for (int pack = 0; pack < count; ++pack) slice.put(line(pack), position(), packs[pack]);
  }
};

// Stores runs of neighboring sums: rounded to T, or else as they are.
template <class T>
struct Output {
  T* rounded;
  Wide<T>* unrounded;
  const T* bias;
  long long start, row_stride;
  unsigned first_row, first_column, rows, columns;

  template <class Stored, int Width>
  __device__ __forceinline__ static void store(Stored* target, const Wide<T> (&sums)[Width],
                                               unsigned room) {
    Pack<Stored, Width> pack;
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) pack.lanes[lane] = narrow<Stored>(sums[lane]);
    if (room >= Width && (unsigned long long)target % alignof(Pack<Stored, Width>) == 0) {
      *reinterpret_cast<Pack<Stored, Width>*>(target) = pack;
      return;
    }
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) {
      if (lane < room) target[lane] = pack.lanes[lane];
    }
  }

  template <int Width>
  __device__ __forceinline__ void put(unsigned row, unsigned column, Wide<T> (&sums)[Width]) const {
    row += first_row;
    column += first_column;
    if (row >= rows || column >= columns) return;
    const unsigned room = columns - column;
#pragma unroll
    for (int lane = 0; lane < Width; ++lane) {
      if (bias && lane < room) sums[lane] += widen(bias[column + lane]);
    }
    const long long offset = start + row * row_stride + column;
    if (sizeof(T) == 2 && rounded) {
      store(rounded + offset, sums, room);
    } else {
      store(unrounded + offset, sums, room);
    }
  }
};

// blockIdx.x is the matrix and the tile. blockIdx.y is the part of the depth: if there are
// several, each has a target of its own, and another kernel adds those up in a fixed order.
template <class Engine, bool LeftAlongDepth, bool RightAlongDepth, class T, int LeftWidth,
          class LeftLayout, int RightWidth, class RightLayout>
__device__ __forceinline__ void gemm(const Pack<T, LeftWidth>* left_data, LeftLayout left_layout,
                                     const Pack<T, RightWidth>* right_data,
                                     RightLayout right_layout, const T* bias, T* rounded,
                                     Wide<T>* unrounded, Product product) {
  __shared__ typename Engine::template Slice<LeftAlongDepth> left_slices[2];
  __shared__ typename Engine::template Slice<RightAlongDepth> right_slices[2];

  unsigned batch = blockIdx.x;
  const unsigned first_column = peel(batch, product.column_tiles) * Engine::tile;
  const unsigned first_row = peel(batch, product.row_tiles) * Engine::tile;
  const unsigned begin = blockIdx.y * product.split_depth;
  const unsigned end = min(begin + product.split_depth, product.depth);
  Loader<Engine, LeftAlongDepth, T, LeftWidth, LeftLayout> left{
      left_data, left_layout, batch, first_row, product.rows};
  Loader<Engine, RightAlongDepth, T, RightWidth, RightLayout> right{
      right_data, right_layout, batch, first_column, product.columns};

  Engine engine{};
  left.fetch(begin, end);
  right.fetch(begin, end);
  // One barrier a turn is enough: to overwrite a slice, a warp must have passed the barrier that
  // the others reach only once they have multiplied it.
#pragma unroll 1
  for (unsigned depth = begin, turn = 0; depth < end; turn ^= 1) {
    left.deposit(left_slices[turn]);
    right.deposit(right_slices[turn]);
    __syncthreads();
    depth += Engine::depth;
    if (depth < end) {
      left.fetch(depth, end);
      right.fetch(depth, end);
    }
    engine.multiply(left_slices[turn], right_slices[turn]);
  }

  engine.finish(Output<T>{
      rounded, unrounded,
      bias && blockIdx.y == 0 ? bias + batch * product.bias_batch_stride : nullptr,
      batch * product.batch_stride + blockIdx.y * product.split_stride, product.row_stride,
      first_row, first_column, product.rows, product.columns});
}
