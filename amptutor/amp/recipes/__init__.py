"""Below 16 bits: recipes, which quantize the operands of the linear layers' matmuls."""
