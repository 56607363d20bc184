// Ends a step: copies the new values over the state, unless a check has failed.
//
// A block copies one piece. `pieces` has a row of target address, source address and bytes for
// each, so one launch serves any number of parameters. Pieces start on 16-byte boundaries.

__device__ inline void commit(const long long* pieces, const bool* fault) {
  if (fault && *fault) return;
  const long long* piece = pieces + 3ull * blockIdx.x;
  char* target = reinterpret_cast<char*>(piece[0]);
  const char* source = reinterpret_cast<const char*>(piece[1]);
  const unsigned bytes = piece[2];
  using Chunk = Pack<unsigned, 4>;
  for (unsigned chunk = threadIdx.x; chunk < bytes / 16; chunk += blockDim.x) {
    reinterpret_cast<Chunk*>(target)[chunk] = reinterpret_cast<const Chunk*>(source)[chunk];
  }
  const unsigned last = bytes / 16 * 16 + threadIdx.x;
  if (last < bytes) target[last] = source[last];
}
