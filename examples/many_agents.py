"""One policy for the three agents of a PettingZoo environment. Needs `pip install mpe2`."""

import sys

import ringrl

if __name__ == "__main__":
    steps = sys.argv[1] if sys.argv[1:] else 150_000
    env, agent = "mpe2.simple_spread_v4:parallel_env", ringrl.DQN(gamma=0.9, n_step=1)
    run = ringrl.train(env=env, algo=agent, steps=steps, run_dir="runs/spread")
    result = ringrl.evaluate(run, episodes=20)
    print(result["mean_return"], result["episode_info"])  # The team's return, then each agent's.
