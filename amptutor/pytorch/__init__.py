"""Bridges to PyTorch. It is imported only when one of them is first used."""
