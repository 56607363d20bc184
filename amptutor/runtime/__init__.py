"""What happens around a compiled step: inputs, the cache, events, recordings and checkpoints."""
