// Multiplies slices with ordinary fused multiply-adds: for float32 and float64, and for half
// formats that a GPU has no tensor cores for. A thread keeps 4 x 4 squares of sums.

template <class T, int Tile>
struct FmaEngine {
  static constexpr int tile = Tile, depth = 16, threads = 2 * Tile;
  static constexpr int squares_across = Tile / 64;
  using Quad = Pack<Wide<T>, 4>;

  // Widened, and always depth first. The spare quad spreads a column over the memory banks.
  template <bool AlongDepth>
  struct Slice {
    Quad quads[depth][Tile / 4 + 1];

    template <int Width>
    __device__ __forceinline__ void put(unsigned line, unsigned position, Pack<T, Width> pack) {
#pragma unroll
      for (int lane = 0; lane < Width; ++lane) {
        const unsigned row = AlongDepth ? line : position + lane;
        const unsigned d = AlongDepth ? position + lane : line;
        quads[d][row / 4].lanes[row % 4] = widen(pack.lanes[lane]);
      }
    }
  };

  Quad sums[2][squares_across][4];

  __device__ static unsigned row_quad(int down) { return threadIdx.x / 16 + down * (Tile / 8); }
  __device__ static unsigned column_quad(int across) { return threadIdx.x % 16 + across * 16; }

  // A thread's sums by number, and where in the tile each lies.
  static constexpr int held = Tile / 2;
  __device__ Wide<T>& sum(int i) { return sums[i / 16 % 2][i / 32][i / 4 % 4].lanes[i % 4]; }
  __device__ static unsigned row(int i) { return row_quad(i / 16 % 2) * 4 + i / 4 % 4; }
  __device__ static unsigned column(int i) { return column_quad(i / 32) * 4 + i % 4; }

  template <class Left, class Right>
  __device__ __forceinline__ void multiply(const Left& left, const Right& right) {
#pragma unroll 4
    for (int d = 0; d < depth; ++d) {
#pragma unroll
      for (int square = 0; square < 2 * squares_across; ++square) {
        const Quad rows = left.quads[d][row_quad(square % 2)];
        const Quad columns = right.quads[d][column_quad(square / 2)];
#pragma unroll
        for (int row = 0; row < 4; ++row) {
#pragma unroll
          for (int column = 0; column < 4; ++column) {
            Wide<T>& sum = sums[square % 2][square / 2][row].lanes[column];
            sum = multiply_add(rows.lanes[row], columns.lanes[column], sum);
          }
        }
      }
    }
  }

  // Writes out the upper or the lower half of the tile.
  template <class Rows>
  __device__ __forceinline__ void hand_over(int half, Rows& half_tile) const {
#pragma unroll
    for (int across = 0; across < squares_across; ++across) {
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        half_tile[row_quad(0) * 4 + row][column_quad(across)] = sums[half][across][row];
      }
    }
  }

  // Spelled out, since the compiler is told not to fuse by itself.
  __device__ static float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
  __device__ static double multiply_add(double a, double b, double c) { return fma(a, b, c); }
};
