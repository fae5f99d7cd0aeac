"""Records a video that browsers can play: H.264 in `.mp4`, or VP9 in `.webm`."""

import contextlib
import ctypes.util
import os
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from ringrl.core.errors import RefusedError, needing_extra
from ringrl.core.spaces import Array, pick
from ringrl.core.system.files import drafting
from ringrl.envs.batched import Environments

_CODECS = {".mp4": "libx264", ".webm": "libvpx-vp9"}
_LEAST_SIDE = 320


def render_without_a_screen() -> None:
    """Selects headless rendering. Call this before importing the environment's package."""
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(name, "dummy")
    if not os.environ.get("DISPLAY"):
        for library in filter(ctypes.util.find_library, ("OSMesa", "EGL")):
            os.environ.setdefault("MUJOCO_GL", library.lower())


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
            picture = _enlarged(_picture_of(environments))
            if is_first:
                (stream.height, stream.width), is_first = picture.shape[:2], False
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))

        yield add
        container.mux(stream.encode())


def _picture_of(environments: Environments) -> Array:
    """Returns the rendered frame, or else an image in the observation, as [H, W, C]."""
    try:
        with needing_extra("video", "Rendering this environment"):
            picture = environments.render()
    except Exception as error:
        if not re.search("OpenGL|EGL|GLFW|OSMesa|gladLoadGL", repr(error), re.IGNORECASE):
            raise
        raise RefusedError(
            "Rendering this environment needs OpenGL. With no screen, install OSMesa (on Debian or "
            "Ubuntu, libosmesa6) and set MUJOCO_GL=osmesa, or with a GPU install libegl1 and set "
            f"MUJOCO_GL=egl. The environment says: {error}"
        ) from None
    if picture is not None:
        return np.atleast_3d(picture)
    for path, leaf in environments.spec.observation.leaves():
        if layout := leaf.image_layout:
            image: Array = pick(environments.observations, path)[0]
            is_planar = image.ndim == 3 and not layout.channels_last
            return np.atleast_3d(np.moveaxis(image, 0, -1) if is_planar else image)
    raise RefusedError(
        "The environment gives no picture for --video. Let it take render_mode='rgb_array', and "
        "return an array from render()."
    )


def _enlarged(picture: Array) -> Array:
    """Converts to RGB bytes, upscales by repeating pixels, and pads to the codecs' even sizes."""
    if picture.dtype != np.uint8:
        picture = (picture * (255 if picture.max() <= 1 else 1.0)).clip(0, 255).astype(np.uint8)
    picture = picture[..., :3] if picture.shape[2] >= 3 else picture[..., [-1] * 3]
    times = -(-_LEAST_SIDE // max(picture.shape[:2]))
    picture = picture.repeat(times, 0).repeat(times, 1)
    return np.pad(picture, [(0, side % 2) for side in picture.shape[:2]] + [(0, 0)], "edge")
