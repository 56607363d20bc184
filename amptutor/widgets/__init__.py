"""Interactive views for notebooks. They hold controls, and no numerics."""

__all__: list[str] = []
