"""An agent that fails in chosen ways, and whose state shows what a restarted learner loaded."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import torch

from counting import Checker, CheckingTrainer

KEPT = Path("kept")


@dataclass(frozen=True)
class Fragile(Checker):
    cuts: bool = True
    update_s: float = 0.01
    fault: str = ""
    """Once a snapshot has updates, "kill" sends SIGKILL, once. "rot" leaves a state, once, that
    fails whoever loads it. "raise" fails every learner at that same update, and "outage" at any
    later one. "brief" kills every learner at the fifth of its own updates."""

    def make_trainer(self, env, device, dtype):
        return FragileTrainer(self)


class FragileTrainer(CheckingTrainer):
    """Writes to the file `kept` the update count of the first snapshot that has updates."""

    def __init__(self, agent):
        super().__init__(agent)
        self.register_buffer("critic_updates", torch.tensor(0))  # which no actor gets
        self.register_buffer("is_rotten", torch.tensor(agent.fault == "rot" and not KEPT.exists()))
        self.own_updates = self.kept_updates = 0

    def state_dict(self):
        self.kept_updates = int(self.critic_updates)
        return super().state_dict()

    def update(self, batch):
        fault, result = self.checker.fault, super().update(batch)
        if os.environ["RINGRL_WORKER"] == "probe":
            return result
        if not self.own_updates and KEPT.exists():
            Path("loaded").write_text(str(int(self.critic_updates)))
            if self.is_rotten:
                raise ValueError("a rotten state")
        if is_first := self.kept_updates and not KEPT.exists():
            KEPT.write_text(str(self.kept_updates))
        if fault == "raise" and KEPT.exists() and self.critic_updates == int(KEPT.read_text()):
            raise ValueError("the same update again")
        if fault == "outage" and KEPT.exists():
            raise ValueError("a file is missing")
        self.own_updates += 1
        self.critic_updates += 1
        if (is_first and fault in ("kill", "rot")) or (fault == "brief" and self.own_updates == 5):
            os.kill(os.getpid(), signal.SIGKILL)
        return result
