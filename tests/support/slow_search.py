"""Tree search as the papers describe it, one object to a node, for one root at a time."""

import math

import numpy as np
import torch

from ringrl.agents.muzero.search import Inferred


class TableModel:
    """A known model. A state is a number, and its children are state x A + 1 + action."""

    def __init__(self, actions, rewards, priors, values, signs=None):
        self.actions, self.rewards, self.priors, self.values = actions, rewards, priors, values
        self.signs = signs

    def look(self, states):
        rows = states % len(self.values)
        signs = None if self.signs is None else self.signs[rows]
        return Inferred(rows, self.rewards[rows], self.priors[rows], self.values[rows], signs)

    def imagine(self, states, actions):
        return self.look(states * self.actions + 1 + actions)


class Node:
    def __init__(self, guess):
        self.state, self.reward, self.priors, self.value = (
            guess.latents,
            *(x[0].double().numpy() for x in guess[1:4]),
        )
        self.sign = 1 if guess.signs is None else guess.signs.item()
        self.children, self.values = {}, []

    def visits(self):
        return np.array(
            [
                len(self.children[a].values) if a in self.children else 0
                for a in range(len(self.priors))
            ]
        )

    def q(self, gamma, untried):
        tried = {a: c.reward + gamma * c.sign * np.mean(c.values) for a, c in self.children.items()}
        return np.array([tried.get(action, untried) for action in range(len(self.priors))])

    def by_puct(self, gamma, seen):
        count, low = self.visits().sum() + 1, min(seen)
        scaled = ((self.q(gamma, self.value) - low) / max(max(seen) - low, 0.01)).clip(0, 1)
        bonus = self.priors * math.sqrt(count) / (1 + self.visits())
        scores = scaled + bonus * (1.25 + math.log((count + 19653) / 19652))
        return np.where(self.priors > 0, scores, -np.inf).argmax()

    def completed_q(self, gamma):
        visits, mixed = self.visits(), self.value
        if visits.any():
            average = np.average(self.q(gamma, 0), weights=self.priors * (visits > 0))
            mixed = (self.value + visits.sum() * average) / (1 + visits.sum())
        return self.q(gamma, mixed)

    def improved_logits(self, gamma, entropy):
        q, visits = self.completed_q(gamma), self.visits()
        step = (50 + visits.max()) * 0.1 / max(np.ptp(q[self.priors > 0]), 0.01)
        with np.errstate(divide="ignore"):
            return (np.log(self.priors) + step * q) / (1 + step * entropy)

    def improved_policy(self, gamma, entropy):
        return torch.from_numpy(self.improved_logits(gamma, entropy)).softmax(0).numpy()


def slow_search(model, state, priors, noise, settings):
    """Returns the root's value, the best action and the policy to learn."""
    root, gamma, left = Node(model.look(state)), settings.gamma, settings.simulations
    root.priors, root.values, seen = priors, [root.value], [root.value]

    def choose(node):
        if not settings.is_gumbel:
            return node.by_puct(gamma, seen)
        visit_fractions = node.visits() / (1 + node.visits().sum())
        return (node.improved_policy(gamma, settings.entropy) - visit_fractions).argmax()

    def simulate(node, action):
        if action in node.children:
            child = node.children[action]
            value = simulate(child, choose(child))
        else:
            child = node.children[action] = Node(model.imagine(node.state, torch.tensor([action])))
            value = child.value
        child.values.append(value)
        q = child.reward + gamma * child.sign * np.mean(child.values)
        seen.extend([q, -q] if child.sign < 0 else [q])
        return child.reward + gamma * child.sign * value

    if not settings.is_gumbel:
        for _ in range(left):
            root.values.append(simulate(root, choose(root)))
        return np.mean(root.values), (root.visits() + priors / 2).argmax(), root.visits() / left

    def best_of(actions):
        return max(actions, key=(noise + root.improved_logits(gamma, settings.entropy)).__getitem__)

    running = np.flatnonzero(priors).tolist()
    count = min(len(running), settings.considered)
    phases = max(math.ceil(math.log2(count)), 1)
    while left:
        for _ in range(max(settings.simulations // (phases * count), 1)):
            visited = []
            while left and len(visited) < count:
                visited.append(best_of([action for action in running if action not in visited]))
                root.values.append(simulate(root, visited[-1]))
                left -= 1
            running = visited or running
        count = max(count // 2, min(count, 2))
    policy = root.improved_policy(gamma, settings.entropy)
    return policy @ root.completed_q(gamma), best_of(running), policy
