"""Records a video that browsers can play: H.264 in `.mp4`, or VP9 in `.webm`."""

import contextlib
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from ringrl.core.errors import RefusedError, needing_extra
from ringrl.core.system.files import drafting
from ringrl.envs.batched import Environments
from ringrl.reporting.pictures import picture_of

_CODECS = {".mp4": "libx264", ".webm": "libvpx-vp9"}


@contextlib.contextmanager
def filming(path: Path, environments: Environments) -> Iterator[Callable[[], None]]:
    """Yields a function that appends a frame of the first environment to the video."""
    suffix = path.suffix.lower()
    if suffix not in _CODECS:
        raise RefusedError(f"--video {path.name} must end in {' or '.join(_CODECS)}.")
    with needing_extra("video", "--video"):
        import av

    options = {"movflags": "+faststart"} if suffix == ".mp4" else {}
    with drafting(path) as draft, av.open(str(draft), "w", suffix[1:], options) as container:
        rate = Fraction(environments.frames_per_s).limit_denominator(100)
        stream: Any = container.add_stream(_CODECS[suffix], rate)
        stream.pix_fmt = "yuv420p"
        is_first = True

        def add() -> None:
            nonlocal is_first
            picture = picture_of(environments)
            if is_first:
                (stream.height, stream.width), is_first = picture.shape[:2], False
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))

        yield add
        container.mux(stream.encode())
