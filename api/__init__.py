"""What Python programs call. Import these names from `ringrl` itself.

Private: nothing else in this package is covered by the compatibility promise.
"""

__all__: list[str] = []
