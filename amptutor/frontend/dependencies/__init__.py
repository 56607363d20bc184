"""The Python state that traced code may read. A trace freezes it, so guards must watch it.

bytecode    the names that a function loads and stores
members     which methods and attributes of a class those names may lead to
walk        follows those names from the traced code to every value that it can reach
watchlist   tells on each call that none of those values has been assigned to
journal     what has been written to those values since, so that it can be taken back
randomness  the host's random numbers, which no guard can follow
"""

from amptutor.frontend.dependencies.walk import Dependencies

__all__ = ["Dependencies"]
