"""Actors on other machines: the gateway on the learner's side, outposts on theirs, and Ray.

Private: nothing in this package is covered by the compatibility promise.
"""

__all__: list[str] = []
