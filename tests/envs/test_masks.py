import itertools

import numpy as np
import pytest
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete

from ringrl.core.errors import RingrlError
from ringrl.envs.gym import GymEnvironments

from rigs import ONE, Scripted


def allowed(space, mask):
    """Returns the actions that the policy may take, in the environment's form."""
    env = Scripted(actions=space)
    env.reset = lambda seed: ([0, 0], {"action_mask": mask})
    environments = GymEnvironments(lambda: env, 1, None)
    environments.reset(ONE)
    actions = environments.spec.env_actions(np.flatnonzero(environments.action_masks[0]))
    return {tuple(action.ravel().tolist()) for action in actions}


def table_of(parts):
    return np.array([all(flags) for flags in itertools.product(*parts)]).reshape(*map(len, parts))


FORMS = {
    "tuple": lambda parts: tuple(map(np.int8, parts)),
    "lists": lambda parts: parts,
    "arrays": lambda parts: list(map(np.array, parts)),
    "end to end": np.concatenate,
    "table": table_of,
    "combinations": lambda parts: table_of(parts).ravel().tolist(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "parts", [[[1, 0, 1], [0, 1]], [[0, 1, 1], [1, 1, 0]], [[1, 0], [1, 1], [0, 1]]]
)
def test_every_form_allows_the_same_actions(form, parts):
    expected = set(itertools.product(*(np.flatnonzero(part).tolist() for part in parts)))
    assert allowed(MultiDiscrete(list(map(len, parts))), FORMS[form](parts)) == expected


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (MultiDiscrete([2, 2]), ([1, 0], [1, 1]), {(0, 0), (0, 1)}),
        (MultiDiscrete([3, 3]), np.array([[1, 0, 0], [0, 0, 1]]), {(0, 2)}),
        (MultiDiscrete([2, 3]), ([0, 1], [0, 0, 0]), {(1, 0), (1, 1), (1, 2)}),
        (MultiDiscrete([[2], [3]]), (([0, 1],), ([1, 0, 0],)), {(1, 0)}),
        (MultiBinary(3), np.int8([0, 1, 2]), {(0, 1, 0), (0, 1, 1)}),  # Gymnasium's format
        (MultiBinary(3), [1, 0, 0, 1, 1, 1], {(0, 1, 0), (0, 1, 1)}),  # SB3's format
        (Discrete(4, start=1), np.array([[0.0, 1], [0, 1]]), {(2,), (4,)}),
    ],
)
def test_the_other_usual_forms_are_obeyed(space, mask, expected):
    assert allowed(space, mask) == expected


@pytest.mark.parametrize(
    ("space", "mask", "words"),
    [
        (MultiDiscrete([2, 2]), [[1, 0], [1, 1]], "could be a row for each part"),
        (MultiDiscrete([2, 3]), np.array([[1, 0, 0], [1, 1, 1]]), "could be a row for each part"),
        (MultiDiscrete([2, 2]), [1, 0, 1, 1], "could be the parts' masks end to end"),
        (MultiBinary(2), np.ones(4, bool), "could be the parts' masks end to end"),
        (MultiBinary(3), [True, False, True], r"3 entries.*lengths \[2, 2, 2\]"),
        (MultiDiscrete([3, 2]), ([1, 1], [1, 1, 1]), r"lengths \[3, 2\]"),
        (MultiDiscrete([3, 2]), ([1, 1], [1, 0], [0, 1]), r"lengths \[3, 2\]"),
        (Discrete(3), [0, -np.inf, 0], "holds -inf"),
        (Discrete(3), [0, 1, 2], "holds 2"),
        (Discrete(3), {0, 1}, r"is \{0, 1\}"),
    ],
)
def test_an_ambiguous_or_malformed_mask_is_an_error(space, mask, words):
    with pytest.raises(RingrlError, match=words):
        allowed(space, mask)
