"""What can be checked of CUDA graphs with no GPU. The meta device stands for one: it has no values
to look at, and it is not the CPU. `tools/gpu` has the checks that need a real one."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch

from ringrl import DQN, PPO, QRDQN, SAC, MuZero, Rainbow
from ringrl.accel import capture
from ringrl.accel.journal import Journal
from ringrl.accel.trace import Trace
from ringrl.core.spaces import Space

from rigs import CPU, FRAMES, TORQUES, VECTORS, random_batch

META = torch.device("meta")
MASKED = replace(VECTORS, has_action_masks=True)
GRIDS = replace(VECTORS, observation=Space((10, 10, 4), "bool"))
CATEGORIES = replace(VECTORS, observation=Space.discrete(5))
SEQUENCES = {"sequence_length": 2, "burn_in": 1, "n_step": 2}
CONFIGURATIONS = {
    "dqn": (DQN, VECTORS, {}),
    "dqn on images": (DQN, FRAMES, {"shift": 4}),
    "dqn on atari": (DQN, replace(FRAMES, is_atari=True), {}),
    "dqn on grids": (DQN, GRIDS, {}),
    "dqn on categories": (DQN, CATEGORIES, {"tau": 0.1, "max_grad_norm": 1.0}),
    "dqn offline": (DQN, MASKED, {"conservative": 1.0}),
    "dqn with an lstm": (DQN, MASKED, {"recurrent": "lstm", "prioritized": True, **SEQUENCES}),
    "qrdqn": (QRDQN, MASKED, {}),
    "rainbow": (Rainbow, VECTORS, {}),
    "rainbow on images": (Rainbow, FRAMES, {}),
    "ppo": (PPO, MASKED, {}),
    "ppo with a gru": (PPO, TORQUES, {"recurrent": "gru", "sequence_length": 2}),
    "sac": (SAC, TORQUES, {}),
    "sac with plain critics": (SAC, TORQUES, {"atoms": 0, "cloning": 0.1, "prioritized": True}),
    "sac without costs": (SAC, TORQUES, {"pessimistic": False, "n_step": 3}),
    "sac with choices": (SAC, MASKED, {}),
    "sac on images": (SAC, replace(FRAMES, action=TORQUES.action), {}),
    "sac with a gru": (SAC, TORQUES, {"recurrent": "gru", **SEQUENCES}),
    "muzero": (MuZero, MASKED, {"unroll": 2}),
    "muzero on categories": (MuZero, CATEGORIES, {}),
    "muzero on grids": (MuZero, GRIDS, {"unroll": 2}),
    "muzero on images": (MuZero, FRAMES, {"unroll": 1}),
}


def trace_of(name, device):
    kind, env, settings = CONFIGURATIONS[name]
    agent = replace(kind.defaults_for(env), **settings)
    trainer = agent.make_trainer(env, device, torch.float32)
    batch = replace(random_batch(agent, env, 4, 0, device), is_searching=bool(agent.curiosity))
    return Trace(lambda: trainer.learn(batch), Journal(device))


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_nothing_keeps_a_built_in_update_from_a_cuda_graph(name, monkeypatch):
    # A literal tensor is a copy to the device, which the meta device leaves out.
    loads = (view for call in trace_of(name, CPU).calls for view in call.loads)
    assert not [view.buffer.key for view in loads if isinstance(view.buffer.key, str)]
    monkeypatch.setattr(
        "ringrl.agents.parts.optimizers.adamw", lambda **_: None
    )  # it has no meta kernel
    assert trace_of(name, META).obstacle is None


TABLE, COUNT = torch.ones(3), torch.zeros(())


def assigned(x, index, value):
    (y := x.clone())[index] = value
    return y


NOT_IN_A_GRAPH = {
    "a draw on the CPU": (lambda x: x * torch.rand(()), "draws on the CPU"),
    "a copied draw": (lambda x: x + torch.randn(3).to(x.device), "draws on the CPU"),
    "a scalar on the CPU": (lambda x: x * COUNT, "would freeze"),
    "a count on the CPU": (lambda x: (COUNT.add_(1), x), "would freeze"),
    "what follows from one": (lambda x: x * COUNT.exp(), "would freeze"),
    "a copied table": (lambda x: x + TABLE.to(x.device), "from the CPU"),
    "a copied constant": (lambda x: x + torch.ones(()).to(x.device), "copies between"),
    "a literal": (lambda x: x + torch.tensor([1, 2, 3], device=x.device), "Python's numbers"),
    "new_tensor": (lambda x: x + x.new_tensor(2), "Python's numbers"),
    "a list of indices": (lambda x: x[:, [0, 2]], "list of indices"),
    "indices on the CPU": (lambda x: x[torch.arange(2)], "copies between"),
    "a number put": (
        lambda x: assigned(x, (x[0].long(), x[1].long()), torch.tensor(0.0)),
        "copies",
    ),
    "a tensor under a mask": (lambda x: assigned(x, x > 0, x[0, 0]), "count a mask"),
    "normal": (lambda x: torch.normal(x, x), "waits for the device"),
}


@pytest.mark.parametrize("name", NOT_IN_A_GRAPH)
def test_what_a_graph_would_freeze_or_fail_at_is_an_obstacle_only_on_a_device(name):
    function, words = NOT_IN_A_GRAPH[name]
    on_cpu, on_device = torch.ones(3, 3), torch.ones(3, 3, device=META)
    assert Trace(lambda: function(on_cpu)).obstacle is None
    assert words in Trace(lambda: function(on_device), Journal(META)).obstacle


def test_constants_from_the_cpu_are_no_obstacle():
    def function():
        scaled = x * torch.tensor(2.0).sqrt() + torch.as_tensor(x).where(x > 0, 0.0)
        return assigned(assigned(scaled, 0, 1.0), x > 0, torch.tensor(0.0))

    x = torch.ones(3, 3, device=META)
    assert Trace(function, Journal(META)).obstacle is None


def test_a_failed_capture_restores_the_stream_the_generator_and_the_right_to_wait(monkeypatch):
    """On a stand-in for `torch.cuda`, whose graph leaves its stream set as torch's does."""
    now = {"stream": "main", "waits": "default"}

    @contextlib.contextmanager
    def stream(chosen):
        before, now["stream"] = now["stream"], chosen
        try:
            yield
        finally:
            now["stream"] = before

    @contextlib.contextmanager
    def graph(*_, **__):
        now["stream"] = "capturing"
        yield
        raise RuntimeError("capture_end")

    generator, during = mock.Mock(), {}
    cuda = mock.Mock(stream=stream, graph=graph, default_generators=[generator])
    cuda.current_device, cuda.current_stream = lambda: 0, lambda: now["stream"]
    cuda.get_sync_debug_mode = lambda: now["waits"]
    cuda.set_sync_debug_mode = lambda mode: now.update(waits=mode)
    monkeypatch.setattr(torch, "cuda", cuda)
    with pytest.raises(RuntimeError, match="capture_end"):
        capture.cuda_graph(lambda: during.update(now))
    assert during == {"stream": "capturing", "waits": "error"}
    assert now == {"stream": "main", "waits": "default"}
    generator.graphsafe_set_state.assert_called_once_with(generator.clone_state())
