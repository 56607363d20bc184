"""From a user's `build` to the program of a whole training step. Start at `pipeline.py`."""
