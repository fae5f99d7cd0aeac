"""Rainbow (Hessel et al. 2018): DQN with all its extensions on."""

from dataclasses import dataclass

from ringrl import DQN, PRESETS, setting


@dataclass(frozen=True, kw_only=True)
class Rainbow(DQN):
    presets = PRESETS["rainbow"]

    atoms: int = setting(at_least=2)
