"""Makes the pickled buffers in `stored/`, with whichever ringrl is on the path.

PYTHONPATH=RELEASE/src python tests/support/stored_buffers.py tests/stored/NAME
"""

import pickle
import sys
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import ringrl

SPACE = Dict(camera=Box(0, 255, (4, 12, 12), np.uint8), speed=Box(-99, 99, (2,), np.float32))
CAPACITY, STORED_STEPS = 24, 17
"""The two environments' steps are enough for the buffers to wrap around."""


def observations_at(step):
    """A frame stack and a vector for each of two environments. Each frame has one bright pixel."""
    frames = np.eye(144, dtype=np.uint8).reshape(144, 12, 12) * 255
    return {
        "camera": np.stack([frames[step + 50 * env :][:4] for env in (0, 1)]),
        "speed": np.float32([[step, env] for env in (0, 1)]),
    }


def _step(step):
    """An episode lasts 7 steps, and the next one begins with a stack that shares no frame."""
    at, is_end = step + 5 * (step // 7), step % 7 == 6
    actions, rewards = np.array([step % 3, 1]), np.float32([step, -step])
    return observations_at(at), actions, rewards, observations_at(at + 1), np.full(2, is_end)


def new_buffer():
    return ringrl.ReplayBuffer(SPACE, Discrete(3), CAPACITY, n_envs=2, n_step=3, seed=0)


def fill_buffer(buffer, steps):
    for step in steps:
        buffer.add(*_step(step), np.zeros(2, bool))
    return buffer


def new_sb3_buffer():
    from ringrl.sb3 import ReplayBuffer

    return ReplayBuffer(CAPACITY, SPACE, Discrete(3), device="cpu", n_envs=2)


def fill_sb3_buffer(buffer, steps):
    for step in steps:
        observations, actions, rewards, next_observations, dones = _step(step)
        buffer.add(observations, next_observations, actions, rewards, dones, [{}, {}])
    return buffer


if __name__ == "__main__":
    release, steps = Path(sys.argv[1]), range(STORED_STEPS)
    (release / "buffer.pickle").write_bytes(pickle.dumps(fill_buffer(new_buffer(), steps)))
    (release / "sb3-buffer.pickle").write_bytes(
        pickle.dumps(fill_sb3_buffer(new_sb3_buffer(), steps))
    )
