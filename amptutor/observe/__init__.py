"""Steps as plain data. Views and verdicts read these, and never the engine or PyTorch."""
