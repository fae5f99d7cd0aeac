"""The benchmark's parts, as `--parts` names them. Each is a module with a `measure(bench)`."""

# The first two fork, so they come before anything that leaves threads in the process.
PARTS = ["transport", "remote", "replay", "sb3_buffer", "training", "variants", "compiler"]
PARTS += ["actors", "restarts", "planning", "scaling"]
QUICK_PARTS = ["transport", "replay", "sb3_buffer", "training"]
