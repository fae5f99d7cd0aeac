"""The replay buffer on its own, for a training script that runs in one process."""
