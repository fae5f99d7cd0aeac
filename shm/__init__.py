"""Shared memory: the ring's layout, codec, writer and gather, and the weights.

Private: nothing in this package is covered by the compatibility promise.
"""

__all__: list[str] = []
