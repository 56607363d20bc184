// Multiplies half slices on tensor cores, which accumulate in float32.
//
// A warp acts as one here. An 8 x 8 matrix of half values takes one register in each of its 32
// lanes: lane i holds row i / 4, columns 2 (i % 4) and the next. The sums are dealt out alike.

#ifdef __CUDACC__  // The tests' emulator has its own versions of these four instructions.

// Loads four 8 x 8 matrices. Lanes 8 j to 8 j + 7 point to the rows of matrix j.
__device__ inline void load_matrices(unsigned (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(unsigned(__cvta_generic_to_shared(row)))
               : "memory");
}

__device__ inline void load_matrices_transposed(unsigned (&r)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(unsigned(__cvta_generic_to_shared(row)))
               : "memory");
}

// c (16 x 8) += a (16 x 8) b (8 x 8), in float16. It is all that sm_75 has.
__device__ inline void mma_m16n8k8(float (&c)[4], unsigned a0, unsigned a1, unsigned b0) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
               "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a0), "r"(a1), "r"(b0));
}

// c (16 x 8) += a (16 x 16) b (16 x 8).
template <class T>
__device__ void mma_m16n8k16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);

#if __CUDA_ARCH__ >= 800
#define DEFINE_MMA(T, format)                                                                  \
  template <>                                                                                  \
  __device__ inline void mma_m16n8k16<T>(float (&c)[4], const unsigned (&a)[4], unsigned b0,   \
                                         unsigned b1) {                                        \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." format "." format ".f32 "            \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"             \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                              \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));              \
  }
DEFINE_MMA(__half, "f16")
DEFINE_MMA(__nv_bfloat16, "bf16")
#endif

#endif

// With two blocks on a multiprocessor, one computes while the other waits for memory. On sm_75,
// shared memory holds only one large tile.
constexpr int RESIDENT_BLOCKS = __CUDA_ARCH__ >= 800 ? 2 : 1;

// The warps stand in two rows, and each keeps half the tile's rows by 32 of its columns.
template <class T, int Tile>
struct TensorCoreEngine {
  static constexpr int tile = Tile, depth = 32, threads = 2 * Tile;
  static constexpr int fragments_down = Tile / 32;

  // As in global memory. The spare pack puts the 8 rows of a matrix in different banks.
  template <bool AlongDepth>
  struct Slice {
    Pack<T, 8> packs[AlongDepth ? Tile : depth][(AlongDepth ? depth : Tile) / 8 + 1];

    template <int Width>
    __device__ void put(unsigned line, unsigned position, Pack<T, Width> pack) {
      reinterpret_cast<Pack<T, Width>*>(packs[line])[position / Width] = pack;
    }

    // 16 rows by 16 of depth, as four matrices: upper and lower at the near depth, then the far.
    __device__ void get(unsigned (&fragment)[4], unsigned row, unsigned d) const {
      const unsigned line = threadIdx.x % 8;
      row += threadIdx.x / 8 % 2 * 8;
      d += threadIdx.x / 16 % 2 * 8;
      if constexpr (AlongDepth) {
        load_matrices(fragment, &packs[row + line][d / 8]);
      } else {
        load_matrices_transposed(fragment, &packs[d + line][row / 8]);
      }
    }
  };

  float sums[fragments_down][4][4];

  __device__ static unsigned warp_row() { return threadIdx.x / 32 % 2 * (Tile / 2); }
  __device__ static unsigned warp_column() { return threadIdx.x / 64 * 32; }

  // A thread's sums by number, and where in the tile each lies.
  static constexpr int held = Tile / 2;
  __device__ float& sum(int i) { return sums[i / 16][i / 4 % 4][i % 4]; }
  __device__ static unsigned row(int i) {
    return warp_row() + i / 16 * 16 + i / 2 % 2 * 8 + threadIdx.x % 32 / 4;
  }
  __device__ static unsigned column(int i) {
    return warp_column() + i / 4 % 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
  }

  __device__ static void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
    mma_m16n8k16<T>(c, a, b0, b1);
#else
    mma_m16n8k8(c, a[0], a[1], b0);
    mma_m16n8k8(c, a[2], a[3], b1);
#endif
  }

  template <class Left, class Right>
  __device__ __forceinline__ void multiply(const Left& left, const Right& right) {
#pragma unroll
    for (int d = 0; d < depth; d += 16) {
      unsigned columns[2][4];
      right.get(columns[0], warp_column(), d);
      right.get(columns[1], warp_column() + 16, d);
#pragma unroll
      for (int down = 0; down < fragments_down; ++down) {
        unsigned rows[4];
        left.get(rows, warp_row() + 16 * down, d);
#pragma unroll
        for (int across = 0; across < 4; ++across) {
          const unsigned(&b)[4] = columns[across / 2];
          mma(sums[down][across], rows, b[across % 2], b[across % 2 + 2]);
        }
      }
    }
  }

  // Writes out the upper or the lower half of the tile.
  template <class Rows>
  __device__ __forceinline__ void hand_over(int half, Rows& half_tile) {
    if (warp_row() != half * (Tile / 2)) return;
#pragma unroll
    for (int i = 0; i < held; ++i) {
      half_tile[row(i) - warp_row()][column(i) / 4].lanes[column(i) % 4] = sum(i);
    }
  }
};
