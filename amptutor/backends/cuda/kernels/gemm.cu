// target[row, column] = bias[column] + the sum over depth of left[row, d] * right[column, d].
//
// A block makes one square tile of the target and walks through the depth a slice at a time.
// While it multiplies one slice in shared memory, the next is on its way from global memory
// (loading.cu). An Engine (fma.cu or tensor_cores.cu) lays out the slices and multiplies them.

struct Product {
  Grid target;
  long long split_stride, bias_batch_stride;
  Divisor row_tiles, column_tiles;
  unsigned rows, columns, depth, split_depth;
  bool finishes, relu;
};

// These two move as many of four neighbors as there is room for.
template <class T>
__device__ inline Pack<T, 4> load_quad(const T* source, unsigned room) {
  if (room >= 4 && (unsigned long long)source % alignof(Pack<T, 4>) == 0) {
    return *reinterpret_cast<const Pack<T, 4>*>(source);
  }
  Pack<T, 4> quad{};
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) {
    if (lane < room) quad.lanes[lane] = source[lane];
  }
  return quad;
}

template <class Stored, class Sum>
__device__ inline void store_quad(Stored* target, Pack<Sum, 4> sums, unsigned room) {
  Pack<Stored, 4> quad;
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) quad.lanes[lane] = narrow<Stored>(sums.lanes[lane]);
  if (room >= 4 && (unsigned long long)target % alignof(Pack<Stored, 4>) == 0) {
    *reinterpret_cast<Pack<Stored, 4>*>(target) = quad;
    return;
  }
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) {
    if (lane < room) target[lane] = quad.lanes[lane];
  }
}

// What happens to the sums. The target is `rounded` if that is given, else `unrounded`.
template <class T>
struct Epilogue {
  const T *bias, *addend, *gate;
  T* rounded;
  Wide<T>* unrounded;
};

// The ops that were fused after the product, each with the rounding that it would have alone.
template <class T>
__device__ inline void finish(Pack<Wide<T>, 4>& sums, Epilogue<T> epilogue, bool relu,
                              long long offset, unsigned room) {
  const T *addend = epilogue.addend, *gate = epilogue.gate;
  const Pack<T, 4> added = addend ? load_quad(addend + offset, room) : Pack<T, 4>{};
  const Pack<T, 4> gates = gate ? load_quad(gate + offset, room) : Pack<T, 4>{};
#pragma unroll
  for (int lane = 0; lane < 4; ++lane) {
    Wide<T> value = widen(narrow<T>(sums.lanes[lane]));
    if (addend) value = widen(narrow<T>(value + widen(added.lanes[lane])));
    const bool is_shut = (relu && value <= 0) || (gate && widen(gates.lanes[lane]) <= 0);
    sums.lanes[lane] = is_shut ? 0 : value;  // NaN passes.
  }
}

// Spare quads spread the rows over the banks.
template <class Engine, class T>
using HalfTile = Pack<Wide<T>, 4>[Engine::tile / 2][Engine::tile / 4 + 2];

// The sums leave through shared memory, so that neighboring threads store neighboring columns.
template <class Engine, class T>
__device__ __forceinline__ void store_tile(Engine& engine, HalfTile<Engine, T>& half_tile,
                                           unsigned batch, unsigned first_row,
                                           unsigned first_column, Epilogue<T> epilogue,
                                           const Product& product) {
  constexpr unsigned tile = Engine::tile, quads_across = tile / 4;
  const unsigned quad = threadIdx.x % quads_across, column = first_column + 4 * quad;
  const unsigned room = column < product.columns ? product.columns - column : 0;
  Pack<T, 4> biases{};
  if (epilogue.bias && blockIdx.y == 0 && room) {
    biases = load_quad(epilogue.bias + batch * product.bias_batch_stride + column, room);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    __syncthreads();
    engine.hand_over(half, half_tile);
    __syncthreads();
    const unsigned top = first_row + half * (tile / 2);
#pragma unroll 1
    for (unsigned row = threadIdx.x / quads_across; row < tile / 2;
         row += Engine::threads / quads_across) {
      if (room == 0 || top + row >= product.rows) break;
      Pack<Wide<T>, 4> sums = half_tile[row][quad];
#pragma unroll
      for (int lane = 0; lane < 4; ++lane) sums.lanes[lane] += widen(biases.lanes[lane]);
      const long long offset =
          blockIdx.y * product.split_stride + product.target.locate(batch, top + row, column);
      if (product.finishes) finish(sums, epilogue, product.relu, offset, room);
      if (sizeof(T) == 2 && epilogue.rounded) {
        store_quad(epilogue.rounded + offset, sums, room);
      } else {
        store_quad(epilogue.unrounded + offset, sums, room);
      }
    }
  }
}

// blockIdx.x is the matrix and the tile. blockIdx.y is the part of the depth: if there are
// several, each has a target of its own, and another kernel adds those up in a fixed order.
template <class Engine, class Left, class Right, class T>
__device__ __forceinline__ void gemm(Left left, Right right, Epilogue<T> epilogue, Product product) {
  __shared__ union {
    Slices<Left, Right> slices;
    HalfTile<Engine, T> half_tile;
  } shared;

  unsigned batch = blockIdx.x;
  const unsigned first_column = peel(batch, product.column_tiles) * Engine::tile;
  const unsigned first_row = peel(batch, product.row_tiles) * Engine::tile;
  const unsigned begin = blockIdx.y * product.split_depth;
  const unsigned end = min(begin + product.split_depth, product.depth);
  Engine engine{};
  accumulate(engine, left.at(batch, first_row), right.at(batch, first_column), shared.slices, begin,
             end);
  store_tile(engine, shared.half_tile, batch, first_row, first_column, epilogue, product);
}
