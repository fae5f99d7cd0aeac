"""Tic-tac-toe by self-play. Needs `pip install pettingzoo pygame-ce`.

Afterwards, play it yourself: ringrl eval runs/tictactoe --opponent human
"""

import ringrl


def centre_first(observation, mask):
    """An opponent gets the observation and the mask of its allowed moves."""
    return next(cell for cell in (4, 0, 2, 6, 8, 1, 3, 5, 7) if mask[cell])


if __name__ == "__main__":
    env = "pettingzoo.classic.tictactoe_v3:env"
    run = ringrl.train(env=env, steps=50_000, run_dir="runs/tictactoe")
    for opponent in ("random", centre_first):
        result = ringrl.evaluate(run, episodes=100, opponent=opponent)
        print("won {wins}, drew {draws}, lost {losses}".format(**result))
