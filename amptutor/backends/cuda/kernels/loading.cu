// Brings slices of two operands from global to shared memory, and has an Engine multiply them.
//
// A load does not stall its thread; the first use of what it loaded does. So a `fetch` only fills
// plain 32-bit words, and all that touches them waits for `unpack`, after the multiplication.
// (Were they held as halves, the compiler would repack them at once, and wait.)

// Reads packs that are aligned, and that lie wholly within a line.
template <class T, int Width>
struct AlignedReader {
  static constexpr int width = Width, bytes = sizeof(T) * Width;
  using Held = Pack<unsigned, (bytes + 3) / 4>;

  const Pack<T, Width>* data;

  __device__ __forceinline__ void fetch(Held& held, long long offset, unsigned room) const {
    held = Held{};
    if (room == 0) return;
    const void* source = data + (unsigned long long)offset / Width;
    if constexpr (bytes == 2) {
      held.lanes[0] = *static_cast<const unsigned short*>(source);
    } else {
      held = *static_cast<const Held*>(source);
    }
  }

  __device__ __forceinline__ static Pack<T, Width> unpack(const Held& held) {
    Pack<T, Width> pack;
    memcpy(&pack, &held, bytes);
    return pack;
  }
};

// Reads 16 bytes from anywhere, as with a vocabulary of 50,257: it loads the two aligned pieces
// that they lie in, and shifts. Every array is allocated in whole pieces.
template <class T, bool AlongDepth>
struct ShiftingReader {
  static constexpr int width = 16 / sizeof(T);
  using Piece = Pack<unsigned, 4>;
  struct Held {
    Piece low, high;
    unsigned skipped, wanted;  // bytes
  };

  const Piece* pieces;
  unsigned skew;  // the elements of the first piece that come before the operand

  __device__ ShiftingReader(const T* data) : skew((unsigned long long)data % 16 / sizeof(T)) {
    pieces = reinterpret_cast<const Piece*>(data - skew);
  }

  __device__ __forceinline__ void fetch(Held& held, long long offset, unsigned room) const {
    const unsigned long long start = (offset + skew) * sizeof(T);
    held = Held{};
    held.skipped = start % 16;
    held.wanted = min(room, unsigned(width)) * sizeof(T);
    if (held.wanted) held.low = pieces[start / 16];
    if (held.skipped + held.wanted > 16) held.high = pieces[start / 16 + 1];
  }

  __device__ __forceinline__ static Pack<T, width> unpack(const Held& held) {
    // Registers have no addresses, so the words move down by two and then by one.
    unsigned words[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) words[i] = (i < 4 ? held.low : held.high).lanes[i % 4];
#pragma unroll
    for (int i = 0; i < 6; ++i) words[i] = held.skipped & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = held.skipped & 4 ? words[i + 1] : words[i];
#pragma unroll
    for (int i = 0; i < 4 && sizeof(T) == 2; ++i) {
      words[i] = __funnelshift_r(words[i], words[i + 1], 8 * held.skipped);
    }
    // What lies beyond the depth may be inf, which a zero in the other operand would not undo.
    // What lies beyond the last row feeds only sums that are never stored.
    if (AlongDepth && held.wanted < 16) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        words[i] &= held.wanted >= 4 * i + 4 ? ~0u : held.wanted > 4 * i ? 0xFFFFu : 0;
      }
    }
    Pack<T, width> pack;
    memcpy(&pack, words, 16);
    return pack;
  }
};

// One thread's share of a slice, in registers. The lines of the operand run along the depth, or
// else across it.
template <class Engine, bool AlongDepth, class Reader, class Layout>
struct Loader {
  using Slice = typename Engine::template Slice<AlongDepth>;
  static constexpr int width = Reader::width;
  static constexpr int line_packs = (AlongDepth ? Engine::depth : Engine::tile) / width;
  static constexpr int count = Engine::tile * Engine::depth / width / Engine::threads;
  static constexpr int line_step = Engine::threads / line_packs;

  Reader reader;
  Layout layout;
  unsigned length, batch, first;  // the operand's rows; the tile's matrix and its first row
  typename Reader::Held held[count];

  __device__ Loader at(unsigned matrix, unsigned row) const {
    return {reader, layout, length, matrix, row};
  }

  __device__ static unsigned line(int pack) { return threadIdx.x / line_packs + pack * line_step; }
  __device__ static unsigned position() { return threadIdx.x % line_packs * width; }

  __device__ __forceinline__ void fetch(unsigned depth, unsigned depth_end) {
#pragma unroll
    for (int pack = 0; pack < count; ++pack) {
      const unsigned row = first + (AlongDepth ? line(pack) : position());
      const unsigned d = depth + (AlongDepth ? position() : line(pack));
      const long long offset = layout.locate(batch, AlongDepth ? row : d, AlongDepth ? d : row);
      const bool exists = row < length && d < depth_end && offset != ZERO;
      const unsigned room = AlongDepth ? depth_end - d : length - row;
      reader.fetch(held[pack], offset, exists ? room : 0);
    }
  }

  __device__ __forceinline__ void deposit(Slice& slice) const {
#pragma unroll
    for (int pack = 0; pack < count; ++pack) {
      slice.put(line(pack), position(), Reader::unpack(held[pack]));
    }
  }
};

// Two slices of each operand: one is multiplied while the other is filled.
template <class Left, class Right>
struct Slices {
  typename Left::Slice left[2];
  typename Right::Slice right[2];
};

// Adds the products from depth `begin` to `end` to the engine's sums.
template <class Engine, class Left, class Right>
__device__ __forceinline__ void accumulate(Engine& engine, Left left, Right right,
                                           Slices<Left, Right>& slices, unsigned begin,
                                           unsigned end) {
  left.fetch(begin, end);
  right.fetch(begin, end);
  // One barrier a turn is enough: to overwrite a slice, a warp must have passed the barrier that
  // the others reach only once they have multiplied it.
#pragma unroll 1
  for (unsigned depth = begin, turn = 0; depth < end; turn ^= 1) {
    left.deposit(slices.left[turn]);
    right.deposit(slices.right[turn]);
    depth += Engine::depth;
    // To save registers the compiler would delay these loads, but it can't move them across the
    // barrier. (It could if the pointers were __restrict__.)
    left.fetch(depth, end);
    right.fetch(depth, end);
    __syncthreads();
    engine.multiply(slices.left[turn], slices.right[turn]);
  }
}
