"""`checkpoints/frozen.safetensors`, which holds a run's frozen weights once for all its models.

Each tensor is stored under a digest of its content. A model lists the digests that it needs, so it
can never be completed with the wrong weights.
"""

import contextlib
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from ringrl.core.errors import RefusedError
from ringrl.core.system.files import drafting, writing
from ringrl.storage.damage import DamagedError, reading
from ringrl.storage.policy_file import FINAL_POLICY, saving_tensors

FROZEN = "frozen.safetensors"


def kind_of(tensor: Tensor) -> str:
    """Returns the start of a tensor's digest, which costs nothing to compute."""
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def digest_of(tensor: Tensor) -> str:
    content = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return f"{kind_of(tensor)}#{zlib.crc32(content.data):08x}"


def write_frozen(path: Path, tensors: Iterable[Tensor]) -> None:
    # A copy also parts tensors that share memory, which safetensors refuses.
    copies = {
        digest_of(x): x.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for x in tensors
    }
    with writing(path.parent):
        path.parent.mkdir(exist_ok=True)
    with drafting(path) as draft, saving_tensors():
        safetensors.torch.save_file(copies, draft)


def read_frozen(path: Path) -> dict[str, Tensor]:
    """Returns the tensors by their digests. They map the file, so copy what you keep."""
    with reading(path):
        tensors = safetensors.torch.load_file(path)
        if any(digest != digest_of(tensor) for digest, tensor in tensors.items()):
            raise ValueError("its checksum is wrong")
    return tensors


def find_frozen(
    path: Path, digests: Collection[str], spare: Iterable[Tensor] = ()
) -> dict[str, Tensor]:
    """Returns a tensor for each digest. If the file is lost, `spare` may hold the same ones, as a
    network does that has just been built from the same pretrained model."""
    if not digests:
        return {}
    with contextlib.suppress(RefusedError):
        if (tensors := read_frozen(path)).keys() >= set(digests):
            return tensors
    if (tensors := {digest_of(x): x.detach().cpu() for x in spare}).keys() >= set(digests):
        return tensors
    raise DamagedError(
        path,
        "it lacks frozen weights that the checkpoint needs",
        f"Restore it from a backup, or start a new run with --init-from DIR/{FINAL_POLICY}.",
    )
