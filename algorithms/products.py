"""Matrix products by oneDNN, on the processors where torch's own choice, MKL, holds back."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_LEAST_MULTIPLICATIONS = 1 << 21
"""Below this, setting oneDNN up for a call costs what it saves."""


def quicker_product(op: Any, args: Any, kwargs: Any) -> tuple[Callable[..., Tensor], Any] | None:
    """A kernel and its arguments that give what `op` would, if there is a quicker one."""
    if op not in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) or kwargs:
        return None
    bias, (left, right) = args[0] if len(args) == 3 else None, args[-2:]
    is_suited = left.dtype == torch.float32 and (bias is None or bias.shape == right.shape[1:])
    if is_suited and left.numel() * right.shape[1] >= _LEAST_MULTIPLICATIONS and mkl_holds_back():
        return torch.ops.mkldnn._linear_pointwise.default, (left, right.T, bias, "none", [], "")
    return None


@functools.cache
def mkl_holds_back() -> bool:
    """On AMD's processors it leaves AVX-512 unused. This is a rule and not a trial, since a
    serial run must round the same way every time."""
    return (
        hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    )
