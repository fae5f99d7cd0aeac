"""The bonus for novelty leads to distant rewards, and leaves every other task as it is."""

import functools
from dataclasses import replace

import pytest
import torch

import ringrl
from ringrl import DQN, SAC, RefusedError
from ringrl.agents.parts.curiosity import VisitCounts
from ringrl.core.spaces import Space
from tools.learning.sparse import DeepSea

from rigs import CPU, FRAMES, TORQUES, VECTORS, random_batch

TABLE = replace(VECTORS, observation=Space.discrete(5))
COUNT = 200


class Spy(DQN):
    """Keeps the rewards that its loss was last given."""

    def loss(self, online, target, step):
        self.seen[:] = [step.rewards.clone()]
        return super().loss(online, target, step)

    seen = []  # noqa: RUF012


def make(rewards, is_ended=False, **settings):
    """A trainer, and a batch of single steps of which only the first reaches the rare state."""
    agent = Spy(**{"n_step": 1, "lr": "1e-3,cooldown:10k", "normalize_rewards": False} | settings)
    trainer, batch = (
        agent.make_trainer(TABLE, CPU, torch.float32),
        random_batch(agent, TABLE, COUNT),
    )
    batch.frames.zero_()[0, 1] = 4
    batch.rewards[:, 0], batch.terminated[:] = torch.as_tensor(rewards), torch.as_tensor(is_ended)
    return trainer, batch


def bonus_at(step, trainer, batch):
    trainer.set_progress(step)
    trainer.update(batch)
    return Spy.seen[0] - batch.rewards[:, 0]


def test_novelty_is_the_inverse_root_of_the_visits():
    visits = VisitCounts(DQN().with_preset(VECTORS).make_network(VECTORS).normalizer)
    here, there = torch.full((1, 4), 50.0), torch.full((1, 4), -50.0)
    assert [visits(here).item() for _ in range(3)] == pytest.approx([1, 2**-0.5, 3**-0.5])
    assert visits(torch.cat([there, here])).tolist() == pytest.approx([1, 0.5])


@pytest.mark.parametrize("usual", [0.0, -1.0])
def test_the_bonus_favours_the_rare_state_and_not_a_long_episode(usual):
    bonus = bonus_at(100, *make(usual))
    assert bonus[0] > 0.05
    assert (bonus[1:] < 0).all()
    assert bonus.mean().item() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("rewards", "is_ended"),
    [
        (1.0, False),
        (-torch.linspace(1, 2, COUNT), False),
        ((torch.arange(COUNT) % 10 == 0).float(), False),
        (-1.0, torch.arange(COUNT) % 10 == 0),
    ],
    ids=["pay for each step", "a shaped cost", "frequent pay", "a goal that ends a cost"],
)
def test_a_task_that_pays_often_gets_no_bonus(rewards, is_ended):
    assert not bonus_at(100, *make(rewards, is_ended)).any()


def test_the_bonus_ends_for_good_with_enough_finds_also_in_a_restored_trainer():
    trainer, batch = make((torch.arange(COUNT) == 7).float(), lr=1e-3)
    assert all(bonus_at(1_000, trainer, batch).any() for _ in range(64))
    assert not bonus_at(70_000, trainer, batch).any()  # One step in 200 makes 350 finds.
    restored, unpaid = make(0.0, lr=1e-3)
    restored.load_state_dict(trainer.state_dict())
    assert not any(bonus_at(70_000, restored, unpaid).any() for _ in range(70))


def test_with_nothing_to_find_the_bonus_ends_with_the_cooldown_or_after_many_updates():
    full = bonus_at(100, *make(0.0))[0]
    assert bonus_at(10_000, *make(0.0))[0] < full / 100
    trainer, batch = make(0.0, lr=1e-3)
    trainer.set_extra_state(500_000)
    assert not bonus_at(100, trainer, batch).any()


@pytest.mark.parametrize(
    ("agent", "env", "data"),
    [
        (DQN(), FRAMES, []),
        (DQN(), replace(VECTORS, takes_turns=True), []),
        (DQN(recurrent="gru"), VECTORS, []),
        (DQN(preset="paper"), VECTORS, []),
        (SAC(), TORQUES, ["real_time"]),
        (SAC(), TORQUES, ["dataset"]),
    ],
)
def test_it_is_off_where_it_cannot_help(agent, env, data):
    assert agent.with_preset(env, data).curiosity == 0


def test_it_is_refused_in_a_game():
    with pytest.raises(RefusedError, match=r"curiosity.*0 in a two-player game"):
        DQN(curiosity=0.1).replay_spec(replace(VECTORS, takes_turns=True))


@pytest.mark.parametrize(("history", "recurrent"), [(3, "none"), (1, "gru")])
def test_each_step_of_a_window_gets_the_bonus_of_the_frame_that_it_reached(history, recurrent):
    env = replace(TABLE, frame_stack=history)
    agent = DQN(curiosity=0.01, recurrent=recurrent, normalize_rewards=False)
    trainer, batch = agent.make_trainer(env, CPU, torch.float32), random_batch(agent, env, 20)
    batch.rewards.zero_(), batch.steps.fill_(2)
    batch.frames.zero_()[7, batch.history + 1] = 4
    bonus = trainer.with_learning_rewards(replace(batch, is_searching=True)).rewards
    assert (bonus > 1e-4).nonzero().tolist() == [[7, 1]]
    assert not bonus[:, 2:].any()


@pytest.mark.extended
@pytest.mark.usefixtures("nothing_left")
@pytest.mark.parametrize(("settings", "score"), [({}, 0.99), ({"curiosity": 0}, 0)])
def test_it_finds_a_treasure_that_random_actions_miss(settings, score):
    sea, flags = functools.partial(DeepSea, 14), {"serial": True, "threads": 1, "quiet": True}
    run = ringrl.train(env=sea, algo=DQN(**settings), steps=60_000, **flags)
    evaluation = ringrl.evaluate(run.dir, env=sea, episodes=1)
    assert evaluation["mean_return"] == pytest.approx(score, abs=0.005)
