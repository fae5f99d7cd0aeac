"""Trains on a vector environment, which steps many copies at once. Each actor makes one."""

import gymnasium

import ringrl


def cart_poles():
    return gymnasium.make_vec("CartPole-v1", num_envs=64)


if __name__ == "__main__":
    run = ringrl.train(env=cart_poles, steps=6_000, run_dir="runs/vector")
    print(ringrl.evaluate(run, env=cart_poles)["mean_return"])
