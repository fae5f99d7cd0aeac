"""What an exported policy's inputs and outputs mean, as strict JSON that is stored in its file."""

import math
from typing import Any

from ringrl.core.algorithm import PolicyInputs
from ringrl.core.spaces import PartPath, Space, part_name, pick
from ringrl.core.specs import EnvSpec
from ringrl.core.version import __version__

METADATA_KEY = "ringrl"
_FORMAT_VERSION = 1


def describe_export(env: EnvSpec, example: PolicyInputs, env_steps: int) -> dict[str, Any]:
    """Lists the inputs and the outputs by their names in ONNX, and in the order of the file's."""
    inputs, outputs, stack = {}, {}, 1
    for path, leaf in env.observation.leaves():
        shape = list(pick(example.observations, path).shape[1:])
        meaning = f"The {part_name(path)} as the environment gives it, unscaled."
        if len(shape) > len(leaf.shape):
            stack = shape[0]
            meaning += (
                f" Axis 1 stacks the last {stack} steps, oldest first, with zeros before the "
                "episode's start."
            )
        inputs[_name("observations", path)] = _tensor(meaning, leaf.dtype, shape) | _space(leaf)
    for path, leaf in env.action.leaves():
        meaning = f"The greedy {part_name(path, 'action')}, as the environment takes it."
        outputs[_name("actions", path)] = _tensor(meaning, leaf.dtype, leaf.shape) | _space(leaf)
    if example.action_masks is not None:
        inputs["action_masks"] = _tensor(_mask_meaning(env), "bool", example.action_masks.shape[1:])
    if example.state is not None:
        meaning = "The recurrent state: zeros at an episode's start, and then the last next_state."
        inputs["state"] = _tensor(meaning, "float32", example.state.shape[1:])
        outputs["next_state"] = inputs["state"] | {"meaning": "The state for the next step."}
    return {
        "format_version": _FORMAT_VERSION,
        "ringrl_version": __version__,
        "env_steps": env_steps,
        "frame_stack": stack,
        "action_repeat": env.action_repeat,
        "inputs": inputs,
        "outputs": outputs,
    }


def _name(whole: str, path: PartPath) -> str:
    return ".".join((whole, *path))


def _tensor(meaning: str, dtype: str, shape: Any) -> dict[str, Any]:
    return {"meaning": meaning, "dtype": dtype, "shape": ["batch", *shape]}


def _space(leaf: Space) -> dict[str, Any]:
    """A bound is one number for all elements, or a flat list. It is null where there is none."""
    described: dict[str, Any] = {"space": leaf.kind}
    for name, bound in {"low": leaf.low, "high": leaf.high}.items():
        finite = [value if math.isfinite(value) else None for value in bound]
        described[name] = finite[0] if len(finite) == 1 else finite
    if layout := leaf.image_layout:
        described["image"] = "HW" if len(leaf.shape) == 2 else ("CHW", "HWC")[layout.channels_last]
    return described


def _mask_meaning(env: EnvSpec) -> str:
    coding = env.action_coding
    if len(coding.sizes) == 1:
        return "True for each allowed action, from the lowest on."
    if coding.is_one_choice:
        return f"True for each allowed combination of the sizes {coding.sizes}, in row-major order."
    return f"True for each allowed option. The masks of the sizes {coding.sizes} are concatenated."
