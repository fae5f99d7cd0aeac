"""The learner's side of the ring: leases, sampling, flow control and the training loop.

Private: nothing in this package is covered by the compatibility promise.
"""

__all__: list[str] = []
