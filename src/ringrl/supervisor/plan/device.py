"""Choosing the learner's device, and explaining the choice."""

import warnings
from pathlib import Path

import torch

from ringrl.core.errors import RefusedError
from ringrl.core.system import machine
from ringrl.supervisor.jobs import Device

_NVIDIA_DRIVER = Path("/dev/nvidiactl")
_WAY_OUT = "Install a build of torch that suits the GPU and its driver, or pass --device cpu."


def choose_device(wanted: str) -> Device:
    if wanted == "cpu":
        return Device("cpu", machine.has_bf16())
    name = "cuda" if wanted == "auto" else wanted
    # torch reports an old driver, or a GPU that it has no kernels for, only in a warning.
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        obstacle = _obstacle(name)
    if obstacle is None:
        has_bf16 = torch.cuda.get_device_capability(name) >= (8, 0)
        return Device(name, has_bf16, torch.cuda.get_device_name(name))
    details = "".join(f" {' '.join(str(warning.message).split())}" for warning in told)
    if wanted != "auto":
        raise RefusedError(f"--device {wanted} cannot be used: {obstacle}.{details} {_WAY_OUT}")
    warning = f"The learner is on the CPU, since {obstacle}.{details} {_WAY_OUT}"
    lacks_cuda = _NVIDIA_DRIVER.exists() and not _is_gpu_build()
    has_gpu = told or lacks_cuda or torch.cuda.device_count()
    return Device("cpu", machine.has_bf16(), obstacle, warning if has_gpu else None)


def _obstacle(name: str) -> str | None:
    build = f"torch {torch.__version__}"
    if not torch.cuda.is_available():
        return f"{build} sees no GPU" if _is_gpu_build() else f"{build} has no CUDA"
    if int(name.partition(":")[2] or 0) >= torch.cuda.device_count():
        return f"{build} sees no GPU past cuda:{torch.cuda.device_count() - 1}"
    try:
        torch.ones(1, device=name).add(1).item()
    except RuntimeError as error:
        return f"{build} cannot run on the GPU ({str(error).strip().splitlines()[0]})"
    return None


def _is_gpu_build() -> bool:
    return bool(torch.version.cuda or torch.version.hip)
