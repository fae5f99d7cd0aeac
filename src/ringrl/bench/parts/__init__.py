"""The benchmark's parts, as `--parts` names them. Each is a module with a `measure(bench)`."""

# The parts run in this order. The first two fork, so they precede any part that leaves threads.
PARTS = ["transport", "remote", "replay", "sb3_buffer", "training", "ppo", "variants", "compiler"]
PARTS += ["sac", "actors", "restarts", "planning", "scaling"]
PARTS += ["updates", "environments", "interfaces", "commands"]
QUICK_PARTS = ["transport", "replay", "sb3_buffer", "training"]
