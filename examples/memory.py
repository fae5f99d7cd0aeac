"""A task for a recurrent agent: it sees a cue once, and must name it three steps later."""

import gymnasium

import ringrl


class Cue(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(3)  # Two cues and a blank.
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = self.np_random.integers(2), 0
        return self.cue, {}

    def step(self, action):
        self.t += 1
        return 2, float(self.t == 4 and action == self.cue), self.t == 4, False, {}


if __name__ == "__main__":
    agent = ringrl.DQN(recurrent="lstm", sequence_length=4, burn_in=2, hidden=(32,), n_step=2)
    run = ringrl.train(env=Cue, algo=agent, steps=4_000, run_dir="runs/memory")
    print(ringrl.evaluate(run, env=Cue)["mean_return"])  # 1, against 0.5 without the LSTM.
