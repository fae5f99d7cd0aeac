"""What an algorithm suggests for the flags that the user leaves out."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RunDefaults:
    """An algorithm's defaults for the flags of the same names. These suit vectors."""

    batch_size: int = 128
    samples_per_insert: float = 32
    learning_starts: int = 1_000
    replay_capacity: int = 100_000
    steps: int = 500_000
    """Used only when no stop criterion is given."""
    eval_every: int = 2_500
    """Used only when the run stops at the environment's own solved return."""
    heavy_update: bool = False
    """Whether an update is large enough to gain from threads and bf16."""
    few_envs: bool = False
    """Whether to run only as many environments as the learner needs to stay busy. With more,
    each episode spans more updates, so an improved policy sees fewer episode starts."""
