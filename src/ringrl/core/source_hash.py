"""A cache key for compiled code, which must change whenever the source that made it does."""

import hashlib
from importlib import resources


def hash_sources(package: str) -> str:
    """Returns 16 hex digits that depend on every module directly in `package`.

    Call it at import time, since an upgrade may replace the files while a run is live.
    """
    digests = sorted(
        hashlib.sha256(file.read_bytes()).digest()
        for file in resources.files(package).iterdir()
        if file.name.endswith(".py")
    )
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]
