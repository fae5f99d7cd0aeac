"""Whose turn it is in an imagined state of a two-player game.

The search cannot ask the game, and a player may move twice in a row. So the model gives two logits
for each imagined step: that the same player moves again, and that the game is over. Without the
second, the search would add the best of its errors in the states past a game's end to each win.
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ringrl import Batch
from ringrl.agents.muzero.targets import Unroll


def predicted_signs(logits: Tensor) -> Tensor:
    """The factor by which the value after a step counts for the mover. [..., 2] -> [...]"""
    return _moves_again(logits) * (logits[..., 1] <= 0)


def turn_loss(logits: Tensor, batch: Batch) -> Tensor:
    """The cross-entropy of both logits over the steps that happened. Nobody moves after a game's
    last step, so there only the second counts. [B, U, 2] -> [B]"""
    signs, unroll = batch.signs(), logits.shape[1]
    assert signs is not None
    steps = torch.arange(unroll, device=logits.device)
    happened = (steps < batch.steps[:, None]).float()
    ended = ((steps + 1 == batch.steps[:, None]) & batch.terminated[:, None]).float()
    of_mover = softplus(-signs[:, :unroll] * signs[:, 1 : unroll + 1] * logits[..., 0])
    of_end = softplus((1 - 2 * ended) * logits[..., 1])
    return (happened * ((1 - ended) * of_mover + of_end)).mean(1)


def for_imagined_players(targets: Unroll, batch: Batch, logits: Tensor) -> Unroll:
    """Gives each target to the player whom the model expects to move, as the search will read it.

    `logits` [B, U + 1, 2] are those of the step that led to each state. Where chance decides whose
    turn it is, the model is sometimes wrong. An action's value is then still the mean over both
    outcomes, which it would not be if each target were the real mover's.
    """
    real, imagined = batch.signs(), _moves_again(logits)
    assert real is not None
    expected = [torch.ones_like(imagined[:, 0])]
    for step in range(1, imagined.shape[1]):
        expected.append(expected[-1] * imagined[:, step])
    flips = torch.stack(expected, 1) * real[:, : len(expected)]
    return targets._replace(values=targets.values * flips, rewards=targets.rewards * flips[:, :-1])


def _moves_again(logits: Tensor) -> Tensor:
    return 2 * (logits[..., 0] > 0).float() - 1
