"""The compiled CPU back end: each fused kernel is a Numba function, and a step is one native call.

It keeps the NumPy back end's arrays, so the two share weights, and eager ops stay with NumPy.

- `loops` and `products` write the kernels' source, and cut their work into tasks.
- `lanes`, `vector_math` and `driver` are what that source calls. Only a cache miss imports them,
  and with them Numba.
- `native` compiles, caches and loads machine code.
- `executable` lays the tasks out in tables, for `driver` to walk on any number of threads.
"""
