// Packs of a line that starts anywhere, and ends anywhere. Only the first `room` lanes of such a
// pack belong to the line.

// The other lanes hold whatever lies next to the line, or zeros.
template <int Width, class T>
__device__ __forceinline__ Pack<T, Width> load_ragged(const T* data, unsigned room) {
  using Reader = ShiftingReader<T, false>;
  static_assert(Width % Reader::width == 0);
  const Reader reader(data);
  Pack<T, Width> pack;
#pragma unroll
  for (unsigned first = 0; first < Width; first += Reader::width) {
    typename Reader::Held held;
    reader.fetch(held, first, room > first ? room - first : 0);
    const Pack<T, Reader::width> piece = Reader::unpack(held);
#pragma unroll
    for (int lane = 0; lane < Reader::width; ++lane) pack.lanes[first + lane] = piece.lanes[lane];
  }
  return pack;
}

// What lies next to the line is another thread's, so a partial pack is stored lane by lane.
template <class T, int Width>
__device__ __forceinline__ void store_ragged(T* data, const Pack<T, Width>& pack, unsigned room) {
  // A map may load what it overwrites. Those loads are of another type, so without this the
  // compiler would be free to delay them until after the store.
  asm volatile("" ::: "memory");
  if (room == Width && (unsigned long long)data % alignof(Pack<T, Width>) == 0) {
    *reinterpret_cast<Pack<T, Width>*>(data) = pack;
    return;
  }
#pragma unroll
  for (unsigned lane = 0; lane < Width; ++lane) {
    if (lane < room) data[lane] = pack.lanes[lane];
  }
}
