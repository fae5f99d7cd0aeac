"""Off-policy reinforcement learning through one fixed shared-memory ring.

The public interface is the `ringrl` command and the names in `__all__`. Every submodule is
private, and may change in any release.
"""

__version__ = "0.1.0"

__all__ = ["__version__"]
