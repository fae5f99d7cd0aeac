"""A policy's greedy choice as a file that runs without ringrl: `.pt2` for torch, or `.onnx`."""

import contextlib
import importlib
import io
import json
import logging
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ringrl.agents.export_metadata import METADATA_KEY, describe_export
from ringrl.core.algorithm import Policy, PolicyInputs, recurrent_state_size, split_actions
from ringrl.core.batch import Observations
from ringrl.core.errors import RefusedError, RingrlError, needing_extra
from ringrl.core.spaces import PartPath, Space, map_parts
from ringrl.core.specs import STATE, EnvSpec
from ringrl.core.system.files import write_atomically

_LARGEST_WHOLE_IN_FLOAT32 = 2**16
"""Integer actions up to this size still round correctly after arithmetic in float32."""


class _Leaf(nn.Module):
    """Converts the policy's output to one part of the environment's action. It uses float64 only
    where the space needs it, since many runtimes lack that type."""

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.size, self._is_box = math.prod(space.shape), space.kind == "Box"
        bounds = torch.from_numpy(np.stack(space.bounds()))
        self._dtype = bounds.dtype
        if not self._is_box:
            self.register_buffer("low", bounds[0].to(torch.int64, copy=True))
            return
        low, high = exact = bounds.double()
        is_large = not bounds.is_floating_point() and exact.abs().max() > _LARGEST_WHOLE_IN_FLOAT32
        dtype = torch.float64 if is_large or bounds.dtype == torch.float64 else torch.float32
        middle = {"centre": low / 2 + high / 2, "radius": high / 2 - low / 2}
        for name, values in ({"low": low, "high": high} | middle).items():
            self.register_buffer(name, values.to(dtype, copy=True))

    def forward(self, chosen: Tensor) -> Tensor:
        values = chosen.to(self.low.dtype).reshape(-1, *self.low.shape)
        if not self._is_box:
            return (values + self.low).to(self._dtype)
        values = (self.centre + self.radius * values).clamp(self.low, self.high)
        return (values if self._dtype.is_floating_point else values.round()).to(self._dtype)


class _Greedy(nn.Module):
    """The exported module. Its inputs are the observations, then any masks, then any state."""

    combinations: Tensor

    def __init__(self, policy: Policy, env: EnvSpec, inputs: PolicyInputs) -> None:
        super().__init__()
        self.network = policy.network
        self._act, self._inputs, self._space = policy.act, inputs, env.action
        self._coding = coding = env.action_coding
        self._paths = [*coding.boxes, *coding.discrete]
        self.leaves = nn.ModuleList(map(_Leaf, (coding.boxes | coding.discrete).values()))
        if coding.is_one_choice:
            each = np.stack(np.unravel_index(np.arange(coding.options), coding.sizes), -1)
            self.register_buffer("combinations", torch.from_numpy(each))

    def forward(
        self,
        observations: Observations,
        action_masks: Tensor | None = None,
        state: Tensor | None = None,
    ) -> Any:
        if self._inputs.action_masks is None:
            action_masks, state = None, action_masks
        given = {"observations": observations, "action_masks": action_masks, "state": state}
        chosen, extras = split_actions(self._act(replace(self._inputs, **given)))
        chosen = torch.as_tensor(chosen)
        chosen = self.combinations[chosen] if self._coding.is_one_choice else chosen
        columns = chosen.split([leaf.size for leaf in self.leaves], 1)  # type: ignore[no-untyped-call]
        parts = {at: leaf(x) for at, leaf, x in zip(self._paths, self.leaves, columns, strict=True)}
        actions = _nested(self._space, parts)
        return actions if state is None else (actions, extras[STATE])


def _nested(space: Space, leaves: dict[PartPath, Tensor], path: PartPath = ()) -> Any:
    parts = {name: _nested(part, leaves, (*path, name)) for name, part in space.parts.items()}
    return space.nest(parts) if parts else leaves[path]


def export_policy(
    policy: Policy,
    env: EnvSpec,
    example: PolicyInputs,
    env_steps: int,
    path: Path,
    origin: Mapping[str, str] | None = None,
) -> None:
    """The suffix of `path` chooses the format. `origin` is added to the file's metadata."""
    suffix = path.suffix.lower()
    if suffix not in (".pt2", ".onnx"):
        raise RefusedError(f"A policy is exported as .pt2 or .onnx, but {path.name} is neither.")
    if suffix == ".onnx":
        with needing_extra("onnx", "Exporting to ONNX"):
            importlib.import_module("onnxscript")
    size = recurrent_state_size(policy)
    state = torch.zeros(len(example.streams), size) if size else None
    example = replace(example, env_steps=env_steps, evaluation=True, state=state)
    metadata = describe_export(env, example, env_steps) | dict(origin or {})
    with _contiguous(policy.network):
        program = _trace(policy, env, example)
        _forget_sources(program)
        write_atomically(path, (_as_onnx if suffix == ".onnx" else _as_pt2)(program, metadata))


@contextlib.contextmanager
def _contiguous(network: nn.Module) -> Iterator[None]:
    """torch cannot pack channels-last weights. They are put back afterwards, since a compiled
    policy depends on their layout."""
    held = [(parameter, parameter.data) for parameter in network.parameters()]
    try:
        for parameter, data in held:
            parameter.data = data.contiguous()
        yield
    finally:
        for parameter, data in held:
            parameter.data = data


def _further_inputs(example: PolicyInputs) -> dict[str, Tensor]:
    inputs = {"action_masks": example.action_masks, "state": example.state}
    return {name: values for name, values in inputs.items() if values is not None}


def _trace(policy: Policy, env: EnvSpec, example: PolicyInputs) -> torch.export.ExportedProgram:
    greedy = _Greedy(policy, env, example).eval()
    arguments = example.observations, *_further_inputs(example).values()
    arguments = map_parts(lambda part: part.contiguous(), arguments)
    batch = torch.export.Dim("batch", max=2**31)  # torch 2.6 cannot trace a CNN without a bound.
    try:
        return torch.export.export(
            greedy,
            arguments,
            dynamic_shapes=map_parts(lambda _: {0: batch}, arguments),
            strict=False,
        )
    except Exception as error:
        if any(isinstance(part, torch.jit.ScriptModule) for part in greedy.modules()):
            raise RefusedError(
                "torch.export cannot trace this policy's TorchScript encoder. Pass the same module "
                "without torch.jit as encoder= to ringrl.load_policy, and export that policy."
            ) from error
        raise RingrlError(
            "torch.export cannot trace this policy. In evaluation, its act() must use only torch "
            f"operations on the observations and masks. torch says: {error}"
        ) from error


def _forget_sources(program: torch.export.ExportedProgram) -> None:
    """Removes the path and source line that torch records for each operation and would store."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            for key in ("stack_trace", "from_node"):
                node.meta.pop(key, None)


def _as_pt2(program: torch.export.ExportedProgram, metadata: dict[str, Any]) -> bytes:
    """Serialises in memory, since torch's file writer aborts the process when a disk is full."""
    # The example inputs are left out, since torch would store them with pickle.
    without_examples = torch.export.ExportedProgram(
        program.graph_module,
        program.graph,
        program.graph_signature,
        program.state_dict,
        program.range_constraints,
        program.module_call_graph,
        constants=program.constants,
        verifiers=program.verifiers,
    )
    extra_files = {f"{METADATA_KEY}.json": json.dumps(metadata)}
    torch.export.save(without_examples, archive := io.BytesIO(), extra_files=extra_files)
    return archive.getvalue()


def _as_onnx(program: torch.export.ExportedProgram, metadata: dict[str, Any]) -> bytes:
    # The exporter logs its own internals, and every optional package that it lacks.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            converted = torch.onnx.export(
                program,
                input_names=list(metadata["inputs"]),
                output_names=list(metadata["outputs"]),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise RingrlError(
            f"This policy has an operation that ONNX lacks. Export it as .pt2. torch says: "
            f"{error.__cause__ or error}"
        ) from error
    assert converted is not None
    for value in (*converted.model.graph.inputs, *converted.model.graph.outputs):
        assert value.shape is not None
        value.shape = value.shape.copy()  # The original is frozen.
        value.shape[0] = "batch"
        value.doc_string = (metadata["inputs"] | metadata["outputs"])[value.name]["meaning"]
    converted.model.metadata_props[METADATA_KEY] = json.dumps(metadata)
    for node in converted.model.graph.all_nodes():  # The metadata describes only the exporter.
        node.metadata_props.clear()
    return bytes(converted.model_proto.SerializeToString())
