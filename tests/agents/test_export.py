"""In onnxruntime, an exported policy chooses the same actions as the original."""

import json
import re
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from ringrl import DQN, QRDQN, SAC, MuZero, Rainbow, RefusedError, RingrlError
from ringrl.agents.export import export_policy
from ringrl.agents.parts.factories import example_inputs
from ringrl.core.networks import load_weights, weights_of
from ringrl.core.spaces import map_parts, pick
from ringrl.core.specs import RingShape
from ringrl.envs.gym import GymEnvironments

from marks import extended
from rigs import CPU, VECTORS, Ring, Writer
from runs import strict_loads
from spaces_zoo import Zoo

SMALL = {"hidden": (16,), "channels": 4, "normalize_observations": True}


@pytest.mark.filterwarnings("ignore:normalize_observations has no effect")
@pytest.mark.parametrize(
    ("agent", "observations", "actions", "history"),
    [
        (Rainbow(**SMALL), "nested", "Discrete", 2),
        (SAC(**SMALL), "float64", "Box", 1),
        (DQN(**SMALL), "HWC", "MultiDiscrete", 3),
        extended(DQN(**SMALL), "int16", "MultiBinary", 1),
        extended(DQN(encoder="torch.nn:Flatten"), "bool", "Discrete", 1),
        extended(QRDQN(**SMALL), "MultiDiscrete", "Discrete", 1),
        extended(QRDQN(**SMALL), "HW", "Discrete", 4),
        extended(SAC(**SMALL), "CHW", "whole", 1),
        extended(SAC(**SMALL), "Tuple", "scalar", 1),
    ],
)
def test_onnx_chooses_as_the_policy_does(agent, observations, actions, history, tmp_path, capfd):
    torch.manual_seed(0)
    masks = actions == "Discrete"
    environments = GymEnvironments(lambda: Zoo(observations, actions, masks), 1, None, 0, history)
    env = replace(environments.spec, has_action_masks=masks)
    shape = RingShape(blocks=4, block_bytes=1 << 20, rows_per_block=64)
    ring, policy = Ring(shape, env, agent.replay_spec(env)), agent.make_policy(env, 0)
    Writer(ring, environments=environments, policy=policy).step(28).commit()
    trainer, batch = agent.make_trainer(env, CPU, torch.float32), ring.everything()
    trainer.acting_network.normalizer.observe(batch)
    load_weights(policy.network, weights_of(trainer.acting_network))

    export_policy(policy, env, example_inputs(env, 2), 0, tmp_path / "policy.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["policy.onnx"]
    assert capfd.readouterr() == ("", "")
    assert not re.search(rb"\.py\b", (tmp_path / "policy.onnx").read_bytes())
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert {value.shape[0] for value in session.get_inputs()} == {"batch"}
    about = strict_loads(session.get_modelmeta().custom_metadata_map["ringrl"])
    assert about["frame_stack"] == history
    for kind, values in {"inputs": session.get_inputs(), "outputs": session.get_outputs()}.items():
        assert [(name, each["shape"]) for name, each in about[kind].items()] == [
            (value.name, value.shape) for value in values
        ]
    step = batch.transitions(1)
    for count in (1, 3, 28):
        stacks = map_parts(lambda part: part[:count], step.observations)  # noqa: B023
        allowed = step.action_masks[:count] if masks else None
        inputs = replace(
            example_inputs(env, count), observations=stacks, action_masks=allowed, evaluation=True
        )
        expected = env.env_actions(policy.act(inputs).numpy())
        feed = {
            ".".join(("observations", *path)): pick(stacks, path).numpy()
            for path, _ in env.observation.leaves()
        }
        (found,) = session.run(
            ["actions"], feed | ({"action_masks": allowed.numpy()} if masks else {})
        )
        assert all(about["inputs"][name]["dtype"] == x.dtype.name for name, x in feed.items())
        assert about["outputs"]["actions"]["dtype"] == found.dtype.name
        np.testing.assert_allclose(found, expected, atol=1e-4, strict=True)
    assert len(np.unique(expected, axis=0)) > 1


@pytest.mark.parametrize(
    ("agent", "actions"),
    [(SAC(**SMALL), "Box"), extended(DQN(**SMALL), "MultiDiscrete")],
)
def test_a_policy_of_float32_is_exported_without_float64_or_source_files(agent, actions, tmp_path):
    env = GymEnvironments(lambda: Zoo("Tuple", actions, False), 1, None, 0, 1).spec
    for name in ("policy.onnx", "policy.pt2"):
        export_policy(agent.make_policy(env, 0), env, example_inputs(env, 2), 0, tmp_path / name)
        assert not re.search(rb"\.py\b", (tmp_path / name).read_bytes())
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "policy.onnx")).graph
    torch.export.load(tmp_path / "policy.pt2", extra_files=(files := {"ringrl.json": ""}))
    about = json.loads(files["ringrl.json"])
    assert [value.doc_string for value in graph.input] == [
        each["meaning"] for each in about["inputs"].values()
    ]
    assert about["outputs"]["actions"]["high"] in (env.action.high[0], list(env.action.high))
    types = {value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    types |= {tensor.data_type for tensor in graph.initializer}
    assert onnx.TensorProto.FLOAT in types
    assert onnx.TensorProto.DOUBLE not in types


def scripted(space):
    return torch.jit.script(torch.nn.Linear(space.shape[0], 4))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_cannot_be_exported_is_refused_and_leaves_no_file(tmp_path, monkeypatch):
    def export(agent, name):
        policy = agent.make_policy(VECTORS, 0)
        export_policy(policy, VECTORS, example_inputs(VECTORS, 2), 0, tmp_path / name)

    with pytest.raises(RingrlError, match="cannot trace"):
        export(MuZero(), "policy.onnx")
    with pytest.raises(RefusedError, match="TorchScript"):
        export(DQN(encoder=f"{__file__}:scripted"), "policy.pt2")
    with pytest.raises(RefusedError, match=r"\.pt2 or \.onnx"):
        export(DQN(), "policy.pt")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(RefusedError, match=r"\.\[onnx\]"):
        export(DQN(), "policy.onnx")
    assert not list(tmp_path.iterdir())
