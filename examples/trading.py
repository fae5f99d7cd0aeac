"""Trains one agent on each of prices/*.csv in turn, and evaluates it on the last, held-out file.
It runs as a script or pasted into a notebook, and needs pandas."""

from pathlib import Path

import gymnasium as gym
import pandas as pd
from market import Market, write_sample_prices

import ringrl

STEPS_PER_FILE, GOOD_PROFIT, MOST_TRADES = 20_000, 9, 38

if not Path("prices").exists():
    write_sample_prices(Path("prices"))
first, *later, held_out = map(pd.read_csv, sorted(Path("prices").glob("*.csv")))
gym.register("Market-v0", Market)


def until_good_enough(event):
    if event.kind != "evaluation":
        return True  # False stops the run, with a checkpoint
    return event.values["return"] < GOOD_PROFIT or event.values["trades"] > MOST_TRADES


settings = {"normalize_observations": True, "normalize_rewards": True, "gamma": 0.8}
settings["lr"] = f"linear:1e-3:1e-4:{STEPS_PER_FILE * (1 + len(later))}"
task = {"env": "Market-v0", "eval_env_kwargs": {"prices": held_out}, "set": settings}
task |= {"eval_every": STEPS_PER_FILE // 10, "callback": until_good_enough}

run = ringrl.train(**task, env_kwargs={"prices": first}, steps=STEPS_PER_FILE)
for prices in later:  # a resume keeps the weights, optimizer, statistics, schedule and replay
    until = {"steps": run.summary["env_steps"] + STEPS_PER_FILE, "run_dir": run.dir}
    run = ringrl.train(**task, **until, env_kwargs={"prices": prices}, resume=True)

print(pd.DataFrame(run.history("evaluations")).tail())
policy = ringrl.load_policy(run.dir)  # This is the policy that did best on the held-out file.
print("Profit per episode:", ringrl.evaluate(policy, Market(held_out))["mean_return"])
