"""What can be learned from a compiled graph."""
