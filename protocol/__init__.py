"""Typed messages and the sockets that carry them.

Private: nothing in this package is covered by the compatibility promise.
"""

__all__: list[str] = []
