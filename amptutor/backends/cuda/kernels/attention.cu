// Attention whose scores never leave the multiprocessor; see FusedAttention in primitives.py.
//
// A block walks along one band of the scores, a tile at a time. It multiplies the tile out, applies
// a generated formula to each sum in its register, and reduces the results or multiplies them on.
// Masked tiles are not skipped: a weight of 0 times an infinite value must still give NaN.

// The operands of one product that the formula reads, such as query and key.
template <class Left, class Right>
struct Factors {
  Left left;
  Right right;
  unsigned depth;

  template <class Engine>
  __device__ __forceinline__ Engine tile(unsigned batch, unsigned row, unsigned column,
                                         void* shared) const {
    Engine engine{};
    __syncthreads();  // The memory's last user may not be done.
    accumulate(engine, left.at(batch, row), right.at(batch, column),
               *static_cast<Slices<Left, Right>*>(shared), 0, depth);
    return engine;
  }
};

template <class Left, class Right>
__device__ inline Factors<Left, Right> factors(Left left, Right right, unsigned depth) {
  return {left, right, depth};
}

// Room for the slices of any Factors.
template <class Engine>
union AnySlices {
  typename Engine::template Slice<true> along[4];
  typename Engine::template Slice<false> across[4];
};

// The formula's values for a tile, with `fill` where it overhangs the scores. The formula takes a
// line (the matrix and the row as one number), a column and the products there.
template <class Engine, class Formula, class First, class... Others>
__device__ __forceinline__ Engine evaluate(unsigned batch, unsigned top, unsigned start, float fill,
                                           void* shared, Formula formula, First first,
                                           Others... others) {
  Engine tiles[] = {first.template tile<Engine>(batch, top, start, shared),
                    others.template tile<Engine>(batch, top, start, shared)...};
  const unsigned rows = first.left.length, columns = first.right.length;
#pragma unroll
  for (int i = 0; i < Engine::held; ++i) {
    float products[1 + sizeof...(others)];
#pragma unroll
    for (int k = 0; k <= sizeof...(others); ++k) products[k] = tiles[k].sum(i);
    // With no branch around it, what the formula loads for a row is loaded once.
    const unsigned row = top + Engine::row(i), column = start + Engine::column(i);
    const float value =
        formula(batch * rows + min(row, rows - 1), min(column, columns - 1), products);
    tiles[0].sum(i) = row < rows && column < columns ? value : fill;
  }
  return tiles[0];
}

// Combines each row's values in a fixed order, and gives `store` the line and its total.
template <class Engine, class Combine, class Store, class Formula, class First, class... Others>
__device__ __forceinline__ void reduce_scores(Divisor row_tiles, float identity, Combine combine,
                                              Store store, Formula formula, First first,
                                              Others... others) {
  constexpr unsigned tile = Engine::tile;
  __shared__ union {
    AnySlices<Engine> slices;
    float totals[tile][tile + 1];
  } shared;

  unsigned batch = blockIdx.x;
  const unsigned top = peel(batch, row_tiles) * tile, rows = first.left.length;
  float totals[Engine::held];
#pragma unroll
  for (int i = 0; i < Engine::held; ++i) totals[i] = identity;
#pragma unroll 1
  for (unsigned start = 0; start < first.right.length; start += tile) {
    Engine values = evaluate<Engine>(batch, top, start, identity, &shared, formula, first, others...);
#pragma unroll
    for (int i = 0; i < Engine::held; ++i) totals[i] = combine(totals[i], values.sum(i));
  }

  __syncthreads();
#pragma unroll
  for (int i = 0; i < Engine::held; ++i) shared.totals[Engine::row(i)][Engine::column(i)] = totals[i];
  __syncthreads();
  if (threadIdx.x >= tile || top + threadIdx.x >= rows) return;
  float total = identity;
  for (unsigned column = 0; column < tile; ++column) {
    total = combine(total, shared.totals[threadIdx.x][column]);
  }
  store(batch * rows + top + threadIdx.x, total);
}

// A product whose left operand is the formula's values, rounded to T, or else their transpose.
// The scores themselves are never transposed, so that every kernel gets the same bits for them.
template <class Engine, bool Transposed, class T, class Right, class Formula, class... Products>
__device__ __forceinline__ void multiply_scores(Right right, Epilogue<T> epilogue, Product product,
                                                Formula formula, Products... products) {
  constexpr unsigned tile = Engine::tile, parts = tile / Engine::depth;
  __shared__ union {
    AnySlices<Engine> slices;
    struct {
      typename Engine::template Slice<!Transposed> left[parts];
      typename Right::Slice right[parts];
    } operands;
    HalfTile<Engine, T> half_tile;
  } shared;

  unsigned batch = blockIdx.x;
  const unsigned first_column = peel(batch, product.column_tiles) * tile;
  const unsigned first_row = peel(batch, product.row_tiles) * tile;
  Engine engine{};
#pragma unroll 1
  for (unsigned depth = 0; depth < product.depth; depth += tile) {
    Engine values = evaluate<Engine>(batch, Transposed ? depth : first_row,
                                     Transposed ? first_row : depth, 0, &shared, formula, products...);
    __syncthreads();
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      Right loader = right.at(batch, first_column);
      loader.fetch(depth + part * Engine::depth, product.depth);
      loader.deposit(shared.operands.right[part]);
    }
#pragma unroll
    for (int i = 0; i < Engine::held; ++i) {
      const unsigned row = Engine::row(i), column = Engine::column(i);
      const unsigned part = (Transposed ? row : column) / Engine::depth;
      shared.operands.left[part].put(Transposed ? row % Engine::depth : row,
                                     Transposed ? column : column % Engine::depth,
                                     Pack<T, 1>{{narrow<T>(values.sum(i))}});
    }
    __syncthreads();
#pragma unroll
    for (int part = 0; part < parts; ++part) {
      engine.multiply(shared.operands.left[part], shared.operands.right[part]);
    }
  }
  store_tile(engine, shared.half_tile, batch, first_row, first_column, epilogue, product);
}
