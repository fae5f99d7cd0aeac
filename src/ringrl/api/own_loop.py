"""`ringrl.Learner`: actors, replay and checkpoints for a training loop that the user writes."""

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
        act: `act(network, inputs)` runs in the actors, and returns one action per observation.
            It may return `(actions, {name: values})` to store extra columns beside each action.
        n_step: the number of steps in each sample.
        priority_exponent: alpha. A value above 0 prioritizes sampling; see `update_priorities`.
        importance_exponent: beta, for the `weights` of a prioritized batch.
        publish_every: the number of batches between two sendings of the weights to the actors.
        callback: the same as `train` takes. It is called in this thread, between batches.
        flags: the flags of `ringrl train`, as keywords.
    """

    network: torch.nn.Module
    """The network whose weights the actors receive. It is on `device`. Train it in place."""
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
        """Ends the run with a checkpoint. After an error the present state may be corrupt, so the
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
        """The number of batches so far, including the present one."""
        return int(self._learner.updates if self._learner else self.summary["updates"])

    @property
    def summary(self) -> dict[str, Any]:
        """The contents of `summary.json`. While the run is live, they are up to two seconds old."""
        return RunFolder(self.dir).last_status()

    def history(self, kind: HistoryKind = "episodes") -> dict[str, list[Any]]:
        """Returns the same as `Run.history`. While the run is live, it is up to two seconds old."""
        return read_history(self.dir, kind)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Calls a method of every training environment, as `event.run.call` does."""
        self._run.control.call(method, *args, **kwargs)

    def transitions(self, gamma: float, *, clip_rewards: bool = False) -> Iterator[Transitions]:
        """Yields batches of n-step transitions at the replay ratio, until the run ends.

        A batch is valid until the next one is requested. Actors' messages are handled between
        batches, so the actors wait while the loop does something else.
        """
        transitions_of = compiled_transitions(gamma, clip_rewards, self.device)
        for batch in self.sequences():
            yield transitions_of(batch)

    def sequences(self) -> Iterator[Batch]:
        """Yields batches as `transitions` does, but keeps every one of the `n_step` steps."""
        yield from self._live().batches()
        self.close()

    def update_priorities(self, priorities: torch.Tensor) -> None:
        """Sets the priority of each sample in the present batch, such as its absolute TD error."""
        self._live().update_priorities(priorities)

    def publish(self) -> None:
        """Gives the actors the network's weights now, ahead of `publish_every`."""
        self._live().publish()

    def log(self, **metrics: SupportsFloat) -> None:
        """Logs scalars to `metrics.jsonl`, TensorBoard and the report. A tensor is read only when
        it is reported, so logging one does not wait for the GPU."""
        detached = {k: v.detach() if isinstance(v, torch.Tensor) else v for k, v in metrics.items()}
        self._live().log(detached)

    def checkpoint(self, **parts: Stateful) -> None:
        """Adds `parts`, such as an optimizer and a target network, to every checkpoint.

        In a resumed run, the first call with a name also loads that part's saved state. A call
        with no parts saves a checkpoint before the next batch."""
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
                "This Learner's run has ended. Make another with resume=True to continue it."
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
        """Waits for the run's end. The supervisor must see its learner leave before its pipe to
        this process closes."""
        with contextlib.suppress(RingrlError):
            self._run.wait()
