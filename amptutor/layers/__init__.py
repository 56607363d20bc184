"""Modules, and the layers built from them. `amptutor.nn` exports them."""
