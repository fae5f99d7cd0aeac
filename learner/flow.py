"""Flow control holds samples per insert at the configured ratio, by throttling either side.

The backlog is the number of steps whose samples the learner has yet to draw. The learner may update
while it has a backlog, and actors get new step limits while the backlog is small. So the backlog
stays under a fixed bound plus the actors' quotas, however long the run is.

Each actor has its own quota, so a stopped or slow actor cannot hold up the others.
"""

import math

from ringrl.core.config import FREE, RunConfig

BACKLOG_STEPS = 48
"""The backlog below which actors get new limits. It keeps the learner busy until they answer."""
GPU_BACKLOG_STEPS = 512
"""A GPU's bound. It would clear a CPU's backlog in a few milliseconds, before any actor answers."""
SHARED_QUOTA_STEPS = 128
"""The sum of the actors' quotas. With the backlog, it is under 2% of 10,000 steps."""
LEAST_QUOTA_STEPS = 16
"""The smallest quota of one actor. With less, many actors would flood the learner with messages."""
_WIDE_BACKLOG_TURNS, _WIDE_QUOTA_TURNS = 4, 16
"""The least backlog and quota, in vector steps or in updates' steps, whichever are fewer. A commit
costs time for each stream, so a wide actor should not make one after every step."""
FREE_QUOTA_VECTOR_STEPS = 512
"""The quota, in vector steps, when neither side is throttled. Commits and grants list the blocks of
every stream, so a wide actor must not send them more often than a narrow one."""


def updates_between_serving(config: RunConfig) -> int:
    """The number of updates between message checks, few enough that actors do not stall."""
    steps_per_update = config.batch_size / config.samples_per_insert
    return int(max(BACKLOG_STEPS, _wide_backlog_steps(config)) / 3 / max(steps_per_update, 1))


def _wide_backlog_steps(config: RunConfig) -> float:
    """A wide actor needs a backlog of a vector step or more to work at the same time as the
    learner. A few steps are better, unless they would hold back the weights for many updates."""
    width, steps_per_update = (
        config.streams_per_actor,
        config.batch_size / config.samples_per_insert,
    )
    return max(width, _WIDE_BACKLOG_TURNS * min(width, steps_per_update))


class FlowControl:
    def __init__(
        self, config: RunConfig, env_steps: int, transitions: int = 0, lookahead: int = 1
    ) -> None:
        """Starts at `env_steps` with no backlog. The ring already holds `transitions`."""
        self._config = config
        self._first_step = env_steps + max(config.learning_starts - transitions, 0)
        # At most this many steps can be waiting for the rest of their window. If the ring still
        # lacks transitions after that, it has evicted them, and waiting would not help.
        self._latest_first_step = self._first_step + config.streams * (lookahead - 1)
        self._has_started = transitions >= max(config.learning_starts, 1)
        self._samples = 0
        steps_per_update = config.batch_size / config.samples_per_insert
        backlog = BACKLOG_STEPS if config.device == "cpu" else GPU_BACKLOG_STEPS
        self._backlog_bound = max(backlog, steps_per_update, _wide_backlog_steps(config))
        wide_quota = _WIDE_QUOTA_TURNS * min(config.streams_per_actor, steps_per_update)
        self._shared_quota = max(SHARED_QUOTA_STEPS, 2 * steps_per_update, wide_quota)

    def follow(self, env_steps: int, transitions: int) -> None:
        """Delays the first update until `--learning-starts` transitions can be sampled."""
        if not self._has_started:
            first_step = env_steps + self._config.learning_starts - transitions
            self._first_step = min(first_step, self._latest_first_step)
            self._has_started = transitions > 0 and env_steps >= self._first_step

    def ignore_steps(self, steps: int) -> None:
        """Leaves out of the ratio steps that only repeated an action, and so inserted nothing."""
        self._first_step += steps
        self._latest_first_step += steps

    def count_update(self) -> None:
        self._samples += self._config.batch_size

    def may_update(self, env_steps: int) -> bool:
        if self._config.samples_per_insert == FREE:
            return env_steps >= self._first_step and not self.has_all_steps(env_steps)
        return self._backlog_steps(env_steps) > 0

    def updates_owed(self, env_steps: int) -> float:
        """The number of whole updates that the backlog of steps has earned."""
        if self._config.samples_per_insert == FREE:
            return math.inf
        return math.floor(self._updates_until_backlog(0, env_steps))

    def may_grant(self, env_steps: int) -> bool:
        if self._config.samples_per_insert == FREE:
            return True
        return self._backlog_steps(env_steps) < self._backlog_bound

    def updates_until_grant(self, env_steps: int) -> float:
        """The number of updates after which the actors may be given new limits."""
        if self._config.samples_per_insert == FREE:
            return 0
        return self._updates_until_backlog(self._backlog_bound, env_steps)

    def has_all_steps(self, env_steps: int) -> bool:
        return self._config.steps is not None and env_steps >= self._config.steps

    def quota(self, env_steps: int, actors: int) -> int:
        """The steps that each actor may take past its last commit: one or more vector steps."""
        width, steps = self._config.streams_per_actor, self._wanted_steps(env_steps, actors)
        steps *= self._config.action_repeat
        if self._config.steps is not None:
            steps = min(steps, (self._config.steps - env_steps) / actors)
        return width * max(math.floor(steps / width), 1)

    def limits(self, actor_steps: int, quota: int) -> tuple[int, int | None]:
        """Returns a grant's `limit` and its `commit_at`."""
        return actor_steps + quota, None

    def _wanted_steps(self, env_steps: int, actors: int) -> float:
        if self._config.samples_per_insert == FREE:
            return FREE_QUOTA_VECTOR_STEPS * max(self._config.streams_per_actor, 8)
        return max(self._shared_quota / actors, LEAST_QUOTA_STEPS)

    def _updates_until_backlog(self, backlog_steps: float, env_steps: int) -> float:
        excess = max(self._backlog_steps(env_steps) - backlog_steps, 0)
        return excess * self._config.samples_per_insert / self._config.batch_size

    def _backlog_steps(self, env_steps: int) -> float:
        return env_steps - self._first_step - self._samples / self._config.samples_per_insert
