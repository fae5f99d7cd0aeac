"""An environment's picture as RGB bytes, for a video or a window."""

import ctypes.util
import os
import re

import numpy as np

from ringrl.core.errors import RefusedError, needing_extra
from ringrl.core.spaces import Array, pick
from ringrl.envs.batched import Environments

_LEAST_SIDE = 320


def render_without_a_screen() -> None:
    """Selects headless rendering. Call this before importing the environment's package."""
    for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
        os.environ.setdefault(name, "dummy")
    if not os.environ.get("DISPLAY"):
        for library in filter(ctypes.util.find_library, ("OSMesa", "EGL")):
            os.environ.setdefault("MUJOCO_GL", library.lower())


def picture_of(environments: Environments) -> Array:
    """Returns the first environment's picture as [H, W, 3] bytes, large enough to see."""
    return _enlarged(_rendered(environments))


def _rendered(environments: Environments) -> Array:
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
        "The environment gives no picture to show. Let it take render_mode='rgb_array', and "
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
