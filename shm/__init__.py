"""Shared memory: the ring with its codec, writer and gather, the weights, and the snapshots."""
