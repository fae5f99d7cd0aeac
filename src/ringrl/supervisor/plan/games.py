"""What a two-player game adds to a run's plan: its refusals, its opponent and its evaluations."""

import math

from ringrl.actors.matches import Match
from ringrl.actors.opponents import find_opponent
from ringrl.agents.agent import Agent
from ringrl.core.algorithm import Algorithm
from ringrl.core.config import OWN_LOOP, RANDOM
from ringrl.core.errors import RefusedError
from ringrl.core.specs import EnvSpec
from ringrl.envs.batched import Environments
from ringrl.envs.game_trial import is_zero_sum, require_open_game
from ringrl.envs.turns import TurnBasedEnvironments
from ringrl.supervisor.jobs import ProbeActor

_PLAY_FOR_S = 5.0


def require_fit_for_turns(job: ProbeActor, algo: str, algorithm: Algorithm, env: EnvSpec) -> None:
    """Refuses what would learn wrongly from a stream that holds both players' moves."""
    if not env.takes_turns:
        return
    if not algorithm.plays_games:
        what = "Your own loop" if algo == OWN_LOOP else f"--algo {algo}"
        raise RefusedError(
            f"{what} cannot train on a turn-based game, whose values change sign with the player. "
            "Pass --algo dqn, qrdqn, rainbow or muzero. An agent of your own whose targets are "
            "`rewards + discounts * value` may set `plays_games = True`."
        )
    reasons = {
        "--action-repeat": (env.action_repeat > 1, "the next move is the other player's"),
        "--real-time": (job.robot, "a game waits for each move"),
        **{
            f"--{key}": (getattr(job, key), "a data set does not say whose turn it is")
            for key in ("prefill", "demonstrations", "dataset")
        },
    }
    if isinstance(algorithm, Agent):
        reasons["--set recurrent"] = (
            algorithm.recurrent != "none",
            "both players would share a state",
        )
        reasons["--set her"] = algorithm.her != "none", "the players have no common goal"
    for flag, (is_given, reason) in reasons.items():
        if is_given:
            raise RefusedError(f"{flag} cannot go with a turn-based game: {reason}. Leave it out.")


def choose_opponent(
    job: ProbeActor, environments: Environments, env: EnvSpec, algorithm: Algorithm
) -> str | None:
    """Returns whom evaluation plays, or None if the environment is no contest of two. An opponent
    is tried for a few moves, so that its faults show before the run starts."""
    # A serial run must not depend on the clock.
    patience_s = 0 if job.is_brief else math.inf if job.serial else _PLAY_FOR_S
    name = job.eval_opponent
    if isinstance(environments, TurnBasedEnvironments):
        require_open_game(environments, patience_s)
        name = name or RANDOM
    elif name is None and environments.agents == 2 and not job.resume:
        name = RANDOM if is_zero_sum(environments, patience_s) else None
    if name is not None and not (name == RANDOM and env.takes_turns):
        policy, history = algorithm.make_policy(env, 0), algorithm.replay_spec(env).history
        match = Match(environments, policy, history, find_opponent(name, env, seed=0))
        match.reset_all([0])
        for _ in range(2):
            match.reset(match.step(0, evaluation=True)[1])
    return name
