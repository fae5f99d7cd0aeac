"""Times an update of each agent and each kind of task, with its defaults, in a real run."""

from pathlib import Path
from typing import Any

from ringrl.bench.cases import CARTPOLE
from ringrl.bench.results import Bench, Cell
from ringrl.bench.runs import as_learner

_TITLE = "Updates with the default settings: µs of the learner's CPU on one thread, with sampling"
_PENDULUM = "Pendulum-v1"
_TD3 = Path(__file__).resolve().parents[4] / "examples/td3.py"
_ROWS: dict[str, dict[str, Any]] = {
    "DQN": {"env": CARTPOLE},
    "QR-DQN": {"env": CARTPOLE, "algo": "qrdqn"},
    "Rainbow": {"env": CARTPOLE, "algo": "rainbow"},
    "MuZero": {"env": CARTPOLE, "algo": "muzero"},
    "DQN with an LSTM": {"env": CARTPOLE, "set": {"recurrent": "lstm"}},
    "SAC with a GRU": {"env": _PENDULUM, "set": {"recurrent": "gru"}},
}


def measure(bench: Bench) -> None:
    for name, flags in _ROWS.items():
        bench.say(f"Measuring an update: {name}")
        with as_learner(**flags, device="cpu", threads=1) as run:
            bench.time_calls({Cell(_TITLE, name, "µs"): run.update}, length=3)
    _compare_td3_with_sac(bench)


def _compare_td3_with_sac(bench: Bench) -> None:
    if not _TD3.exists():
        bench.notes.append("TD3 was left out: it is in a checkout's examples/, and not installed.")
        return
    bench.say("Measuring an update: SAC and TD3")
    sac, td3 = (Cell(_TITLE, name, "µs") for name in ("SAC", "TD3, from examples/td3.py"))
    flags = {"env": _PENDULUM, "device": "cpu", "threads": 1}
    with as_learner(**flags) as sac_run, as_learner(**flags, algo=f"{_TD3}:TD3") as td3_run:
        bench.time_calls({sac: sac_run.update, td3: td3_run.update}, length=6)
    bench.compare("An update, SAC's time over TD3's", sac, td3, least=1)
