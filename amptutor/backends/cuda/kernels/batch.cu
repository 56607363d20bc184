// Many small kernels in one launch; see batches.py. The table opens with a row for each member.

struct Member {
  long long first_block, columns, rows, kind;
  long long arguments;  // where in the table they begin

  __device__ uint3 grid() const { return {unsigned(columns), unsigned(rows), 1}; }
  __device__ uint3 block() const {
    const unsigned own = blockIdx.x - unsigned(first_block);
    return {own % unsigned(columns), own / unsigned(columns), 0};
  }
};

// The last member whose first block is not after this one.
__device__ inline Member find_member(const long long* table, unsigned count) {
  const Member* members = reinterpret_cast<const Member*>(table);
  unsigned low = 0, high = count;
  while (high - low > 1) {
    const unsigned middle = (low + high) / 2;
    if (members[middle].first_block <= blockIdx.x) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return members[low];
}

template <class T>
__device__ inline T argument(const long long* place) {
  return *reinterpret_cast<const T*>(place);
}
