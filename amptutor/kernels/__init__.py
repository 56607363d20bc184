"""What runs: five primitives, the array language that emits them, fusion and memory planning."""
