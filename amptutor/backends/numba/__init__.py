"""The compiled CPU back end: each fused kernel is a Numba function, and a step is one native call.

It keeps the NumPy back end's arrays, so the two share weights, and eager ops stay with NumPy.

- `storage` says which half values take 16 bits, and `processor` which instructions there are.
- `maps`, `reductions` and `products` write the kernels' source, and cut their work into tasks.
  `loops` writes a formula for the first two; `blocking`, `packing`, `prefetching` and `tiles` are
  the parts of a matmul.
- `lanes`, `halves` and `vector_math` are what that source calls. Only a cache miss imports them,
  and with them Numba.
- `native` compiles, caches and loads machine code.
- `executable` lays the tasks out in tables, for `driver` to walk on any number of threads.
"""
