"""What views show and passes rewrite: ops, programs, and the decisions of a coloring."""
