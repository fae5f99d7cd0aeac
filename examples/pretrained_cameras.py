"""Two cameras share one frozen ResNet-18, and SAC trains only the layers after it.

    pip install transformers
    python examples/pretrained_cameras.py

The model's 45 MB come from Hugging Face. A run sends and saves them once, since they are frozen.
"""

import gymnasium
import numpy as np
import torch
import transformers
from torch import nn

import ringrl

SIDE = 48
CAMERAS = {"top": (0, 1), "front": (0, 2)}
"""The two axes that each camera sees."""


class Reach(gymnasium.Env):
    """A gripper has 10 steps to reach a ball. Its cameras move with it, and neither sees depth."""

    action_space = gymnasium.spaces.Box(-1, 1, (3,))
    observation_space = gymnasium.spaces.Dict(
        {name: gymnasium.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8) for name in CAMERAS}
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ball, self.steps = self.np_random.uniform(-1, 1, 3), 0
        return self.look(), {}

    def step(self, action):
        self.ball, self.steps = (self.ball - 0.3 * action).clip(-1, 1), self.steps + 1
        distance = float(np.linalg.norm(self.ball))
        return self.look(), -distance, False, self.steps == 10, {"distance": distance}

    def look(self):
        rows, columns = np.meshgrid(*[np.linspace(-1.2, 1.2, SIDE)] * 2)
        images = {}
        for name, (i, j) in CAMERAS.items():
            is_ball = np.hypot(rows - self.ball[i], columns - self.ball[j]) < 0.25
            images[name] = np.where(is_ball[..., None], [220, 40, 30], 150).astype(np.uint8)
        return images


class Cameras(nn.Module):
    def __init__(self):
        super().__init__()
        resnet = transformers.AutoModel.from_pretrained("microsoft/resnet-18")
        # In eval mode, batch norm keeps its pretrained statistics too.
        self.resnet = resnet.requires_grad_(False).eval()
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]))  # ImageNet's
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]))
        self.head = nn.Sequential(nn.LazyLinear(64), nn.LayerNorm(64), nn.Tanh())

    def forward(self, observations):
        images = torch.stack([observations[name] for name in CAMERAS], 1)  # from 0 to 1
        pixels = ((images.flatten(0, 1) - self.mean) / self.std).permute(0, 3, 1, 2)
        # The map is not pooled, since control needs to know where things are.
        maps = self.resnet(pixels).last_hidden_state
        return self.head(maps.unflatten(0, (-1, len(CAMERAS))).flatten(1))


if __name__ == "__main__":
    run = ringrl.train(
        env=Reach,
        encoder=Cameras,
        algo=ringrl.SAC(gamma=0.5, n_step=1, lr=1e-3, random_steps=500),
        steps=2_000,
        learning_starts=500,
        batch_size=32,
        samples_per_insert=8,
        accelerate=False,  # The model's Python cannot be captured.
    )
    policy = ringrl.load_policy(run.dir / "policy.safetensors", encoder=Cameras)
    # Standing still leaves the ball 0.96 away.
    print("The final distance:", ringrl.evaluate(policy, Reach)["episode_info"]["distance"])
