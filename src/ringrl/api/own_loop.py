"""`ringrl.Learner`: the ring and the actors, for a training loop of one's own."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from types import TracebackType
from typing import Any, Self, SupportsFloat, Unpack

import torch

from ringrl.accel.transitions import compiled_transitions
from ringrl.agents.parts.factories import build_module
from ringrl.api.arguments import Arguments, Factory, RunFlags
from ringrl.api.callbacks import Callbacks, checked_callbacks
from ringrl.api.hosted_run import HostedRun
from ringrl.api.run import HistoryKind
from ringrl.core.algorithm import PolicyInputs, Stateful
from ringrl.core.batch import Batch, Transitions
from ringrl.core.config import OWN_LOOP
from ringrl.core.errors import RingrlError
from ringrl.core.system.signals import Terminated, stop_requests
from ringrl.core.user_code import library_defaults, pickled_arguments
from ringrl.learner import learner
from ringrl.protocol.link import ClosedError
from ringrl.protocol.membership import join
from ringrl.protocol.messages import LEARNER
from ringrl.storage.history import read_history
from ringrl.storage.run_folder import RunFolder


class Learner:
    """Starts a run in which this process is the learner.

        with ringrl.Learner(env="CartPole-v1", network=QNetwork, act=act, steps=50_000) as learner:
            optimizer = torch.optim.Adam(learner.network.parameters())
            for batch in learner.transitions(gamma=0.99):
                ...

    Args:
        network: makes the `nn.Module` that acts. It is given as many of `(observation_space,
            action_space)` as it requires. Every actor makes a copy, and receives the weights of
            `learner.network`.
        act: `act(network, inputs)` runs in the actors, and gives an action for each observation.
            It may give `(actions, {name: values})` to store more beside each action.
        n_step: the steps in each sample.
        priority_exponent: above 0, sampling is prioritized; see `update_priorities`.
        importance_exponent: beta, for the `weights` of a prioritized batch.
        publish_every: batches between one publication of the weights and the next.
        callback: as for `train`. It is called in this thread, between batches.
        flags: those of `ringrl train`.
    """

    network: torch.nn.Module
    """On `device`. Train it in place."""
    device: torch.device

    def __init__(
        self,
        *,
        network: Factory,
        act: Callable[[Any, PolicyInputs], Any],
        n_step: int = 1,
        priority_exponent: float = 0.0,
        importance_exponent: float = 0.4,
        publish_every: int = 16,
        callback: Callbacks = None,
        **flags: Unpack[RunFlags],
    ) -> None:
        callbacks, arguments = checked_callbacks(callback), Arguments()
        parsed = arguments.flags(flags)
        parsed["algo"] = OWN_LOOP
        parsed["set"] |= {
            "network": arguments.refer("network", network),
            "act": arguments.refer("act", act),
            "n_step": n_step,
            "priority_exponent": priority_exponent,
            "importance_exponent": importance_exponent,
            "publish_every": publish_every,
        }
        self._learner: learner.Learner | None = None
        with contextlib.ExitStack() as stack:
            stack.enter_context(stop_requests())
            self._run = HostedRun(parsed, arguments.objects, own_loop=True, callbacks=callbacks)
            stack.callback(self._run.close)
            with pickled_arguments.providing(arguments.objects):
                self._learner = self._join(stack, parsed["set"]["network"], publish_every)
            self._resources = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: BaseException | None, __: TracebackType | None
    ) -> None:
        """Ends the run with a checkpoint. After an error the present state is in doubt, so the
        supervisor saves the last snapshot instead."""
        if self._learner is None:
            return
        if kind in (KeyboardInterrupt, Terminated):
            self._run.interrupt()
            self._learner.recover()
        if kind in (None, KeyboardInterrupt, Terminated):
            self.close()
        else:
            self._learner = None
            self._resources.close()

    @property
    def dir(self) -> Path:
        return self._run.dir

    @property
    def env_steps(self) -> int:
        return int(self._learner.env_steps if self._learner else self.summary["env_steps"])

    @property
    def updates(self) -> int:
        """Batches so far, the present one included."""
        return int(self._learner.updates if self._learner else self.summary["updates"])

    @property
    def summary(self) -> dict[str, Any]:
        """As `summary.json`. While the run is live, it is up to two seconds old."""
        return RunFolder(self.dir).last_status()

    def history(self, kind: HistoryKind = "episodes") -> dict[str, list[Any]]:
        """As `Run.history`. While the run is live, it is up to two seconds old."""
        return read_history(self.dir, kind)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Calls a method of every training environment, as `event.run.call` does."""
        self._run.control.call(method, *args, **kwargs)

    def transitions(self, gamma: float, *, clip_rewards: bool = False) -> Iterator[Transitions]:
        """Batches of `n_step` transitions, at `samples_per_insert`, until the run ends.

        Each is valid until the next is asked for. Actors are served in between, so they wait
        while the loop does something else.
        """
        transitions_of = compiled_transitions(gamma, clip_rewards, self.device)
        for batch in self.sequences():
            yield transitions_of(batch)

    def sequences(self) -> Iterator[Batch]:
        """Like `transitions`, but with every one of the `n_step` steps."""
        yield from self._live().batches()
        self.close()

    def update_priorities(self, priorities: torch.Tensor) -> None:
        """One for each sample of the present batch, such as its absolute TD error."""
        self._live().update_priorities(priorities)

    def publish(self) -> None:
        """Gives the actors the network's weights now, ahead of `publish_every`."""
        self._live().publish()

    def log(self, **metrics: SupportsFloat) -> None:
        """Scalars for `metrics.jsonl`, TensorBoard and the report. Tensors cost nothing to log."""
        detached = {k: v.detach() if isinstance(v, torch.Tensor) else v for k, v in metrics.items()}
        self._live().log(detached)

    def checkpoint(self, **parts: Stateful) -> None:
        """Puts these, such as an optimizer and a target network, in every checkpoint beside the
        network and the replay. In a resumed run, the first call with a name also loads that
        part's saved state. With no parts, it has a checkpoint saved before the next batch."""
        if parts:
            self._live().also_save(parts)
        else:
            self._live().save_soon()

    def close(self) -> None:
        """Saves a checkpoint and ends the run. Raises RingrlError if the run failed."""
        if self._learner is None:
            return
        ending, self._learner = self._learner, None
        with self._resources:
            ending.end()
            self._connection.close()
            self._run.wait()

    def _live(self) -> learner.Learner:
        if self._learner is None:
            raise RingrlError(
                "This Learner's run has ended. Make another, with resume=True to go on."
            )
        return self._learner

    def _join(
        self, stack: contextlib.ExitStack, factory: str, publish_every: int
    ) -> learner.Learner:
        try:
            membership = join(self._run.address, LEARNER)
        except ClosedError:
            self._run.wait()
            raise RingrlError("The run ended before its learner had joined.") from None
        stack.callback(self._wait_quietly)
        self._connection = connection = stack.enter_context(contextlib.ExitStack())
        connection.callback(membership.close)
        config = membership.run.config
        connection.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(config.threads)
        self.device = torch.device(config.device)
        with torch.random.fork_rng(devices=[]), library_defaults.usual():
            torch.default_generator.manual_seed(config.seed)
            self.network = build_module(factory, membership.run.env).to(self.device)
        inner = connection.enter_context(learner.Learner(membership))
        inner.on_serving = self._run.poll
        inner.begin(self.network, publish_every, network=self.network)
        return inner

    def _wait_quietly(self) -> None:
        """So that the supervisor sees its learner leave before it sees the lifeline close."""
        with contextlib.suppress(RingrlError):
            self._run.wait()
