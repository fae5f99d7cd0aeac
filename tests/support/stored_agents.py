"""The agents that the runs in `stored/` name."""

from dataclasses import dataclass

import ringrl


@dataclass(frozen=True, kw_only=True)
class Narrow(ringrl.DQN):
    """A user's subclass. Its run names this class, and not the agent that it extends."""

    hidden: tuple[int, ...] = (8,)
