"""From data to pictures. Nothing here computes a number that the engine did not."""
