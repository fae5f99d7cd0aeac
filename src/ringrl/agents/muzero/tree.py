"""The search trees of a batch, as arrays, and the kernels that grow them.

    edges  [B, nodes, field, A]: each action's prior, visits, reward, discount, value sum and child
    nodes  [B, nodes, field]: each node's parent, the action that led to it, and its own value

Node 0 is the root, and simulation s adds node s. A masked action's prior is 0. PUCT is that of
Schrittwieser et al. 2020, appendix B; Gumbel search is that of Danihelka et al. 2022.

In a two-player game, a node's value and its actions' rewards are those of the player who moves
there. An action that passes the turn has a negative discount, so every node maximises (negamax).
"""

import math

import numba
import numpy as np

from ringrl.core.spaces import Array
from ringrl.shm.kernel import Float, Floats32, Floats64, Int, Ints, Ints2, inline, kernel

EDGE_FIELDS, NODE_FIELDS = 6, 3
PRIOR, VISITS, REWARD, DISCOUNT, VALUE_SUM, CHILD = range(EDGE_FIELDS)
PARENT, ACTION, VALUE = range(NODE_FIELDS)

PUCT_INIT, PUCT_BASE = 1.25, 19652
LEAST_SPREAD = 0.01
"""The least range by which a tree's values are normalised, so that noise is not magnified."""
GUMBEL_VISITS, GUMBEL_SCALE = 50, 0.1

_Edges, _Nodes, _Table = Float[:, :, :, ::1], Float[:, :, ::1], Float[:, ::1]


@inline
def _q(edges: Array, action: int) -> float:
    later = edges[DISCOUNT, action] * edges[VALUE_SUM, action]
    return edges[REWARD, action] + later / edges[VISITS, action]  # type: ignore[no-any-return]


@inline
def _visits(edges: Array) -> tuple[float, float]:
    """Returns the node's total visits, and the most that any action has."""
    total = most = 0.0
    for visits in edges[VISITS]:
        total, most = total + visits, max(most, visits)
    return total, most


@kernel(_Table, Float, Floats64)
def _by_puct(edges: Array, value: float, bounds: Array) -> int:
    """Selects an action by PUCT. An untried action is given the node's own value."""
    count = _visits(edges)[0] + 1
    weight = math.sqrt(count) * (PUCT_INIT + math.log((count + PUCT_BASE + 1) / PUCT_BASE))
    spread = max(bounds[1] - bounds[0], LEAST_SPREAD)
    best, best_score = 0, -math.inf
    for action in range(edges.shape[1]):
        prior, visits = edges[PRIOR, action], edges[VISITS, action]
        q = _q(edges, action) if visits else value
        score = min(max((q - bounds[0]) / spread, 0.0), 1.0) + weight * prior / (1 + visits)
        if prior and score > best_score:
            best, best_score = action, score
    return best


@kernel(_Table, Float, Float, Floats64)
def improved_policy(edges: Array, value: float, entropy: float, probabilities: Array) -> float:
    """softmax(logits + sigma(completed Q)), where an untried action has the mixed value. It returns
    the mean of Q under that policy.

    That is a step of mirror descent, and keeps any preference that Q does not contradict. With a
    bonus for `entropy`, such steps lead to softmax(Q / entropy) instead.
    """
    total, most = _visits(edges)
    tried = weighted = 0.0
    for action in range(len(probabilities)):
        if edges[VISITS, action]:
            tried += edges[PRIOR, action]
            weighted += edges[PRIOR, action] * _q(edges, action)
    mixed = (value + total * weighted / tried) / (total + 1) if total else value
    low, high = math.inf, -math.inf
    for action in range(len(probabilities)):
        probabilities[action] = _q(edges, action) if edges[VISITS, action] else mixed
        if edges[PRIOR, action]:
            low, high = min(low, probabilities[action]), max(high, probabilities[action])
    scale, whole = (GUMBEL_VISITS + most) * GUMBEL_SCALE / max(high - low, LEAST_SPREAD), 0.0
    power, expected = 1 / (1 + scale * entropy), 0.0
    for action in range(len(probabilities)):
        q = probabilities[action]
        step = math.exp(power * scale * min(q - high, 0.0))
        probabilities[action] = edges[PRIOR, action] ** power * step
        whole, expected = whole + probabilities[action], expected + probabilities[action] * q
    for action in range(len(probabilities)):
        probabilities[action] /= whole
    return expected / whole


@inline
def _by_gumbel(edges: Array, probabilities: Array, noise: Array, visits: int) -> int:
    """Selects the best root action among those whose visit count equals `visits`."""
    best, best_score = 0, -math.inf
    for action in range(len(probabilities)):
        score = noise[action] + math.log(max(probabilities[action], 1e-300))
        if edges[PRIOR, action] and edges[VISITS, action] == visits and score > best_score:
            best, best_score = action, score
    return best


@inline
def _by_shortfall(edges: Array, probabilities: Array) -> int:
    """Selects the action whose fraction of the visits is furthest below its probability."""
    total, best, best_score = _visits(edges)[0], 0, -math.inf
    for action in range(len(probabilities)):
        score = probabilities[action] - edges[VISITS, action] / (1 + total)
        if score > best_score:
            best, best_score = action, score
    return best


@kernel(_Edges, _Nodes, _Table, Int, Float, _Table, Ints2, Ints, Ints)
def descend(
    edges: Array,
    nodes: Array,
    bounds: Array,
    new: int,
    entropy: float,
    noise: Array,
    schedules: Array,
    parents: Array,
    actions: Array,
) -> None:
    """Finds where each tree's node `new` goes. `parents` index [nodes x B] latent states. Gumbel
    search has `schedules` for sequential halving, and without them the search is PUCT."""
    probabilities = np.empty(edges.shape[3])
    for b in range(len(edges)):
        node = 0
        while True:
            own, value = edges[b, node], nodes[b, node, VALUE]
            if not len(schedules):
                action = _by_puct(own, value, bounds[b])
            else:
                improved_policy(own, value, entropy, probabilities)
                if node:
                    action = _by_shortfall(own, probabilities)
                else:
                    action = _by_gumbel(own, probabilities, noise[b], schedules[b, new - 1])
            if not own[CHILD, action]:
                break
            node = int(own[CHILD, action])
        own[CHILD, action] = new
        nodes[b, new, PARENT], nodes[b, new, ACTION] = node, action
        parents[b], actions[b] = node * len(edges) + b, action


@kernel(_Edges, _Nodes, _Table, Int, Floats64, Floats32, numba.float32[:, ::1], Floats32)
def back_up(
    edges: Array,
    nodes: Array,
    bounds: Array,
    new: int,
    discounts: Array,
    rewards: Array,
    priors: Array,
    values: Array,
) -> None:
    """Stores the model's predictions in node `new`, and backs its value up to the root."""
    for b in range(len(edges)):
        for action in range(edges.shape[3]):
            edges[b, new, PRIOR, action] = max(priors[b, action], 1e-30)
        nodes[b, new, VALUE] = value = float(values[b])
        node = new
        while node:
            parent, action = int(nodes[b, node, PARENT]), int(nodes[b, node, ACTION])
            own = edges[b, parent]
            if node == new:
                own[REWARD, action], own[DISCOUNT, action] = rewards[b], discounts[b]
            own[VISITS, action] += 1
            own[VALUE_SUM, action] += value
            q = _q(own, action)
            # Both players' values are normalised by these bounds.
            low, high = (-abs(q), abs(q)) if own[DISCOUNT, action] < 0 else (q, q)
            bounds[b, 0], bounds[b, 1] = min(bounds[b, 0], low), max(bounds[b, 1], high)
            node, value = parent, own[REWARD, action] + own[DISCOUNT, action] * value
