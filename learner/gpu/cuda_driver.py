"""The CUDA calls that torch does not offer: launching a custom kernel, and pinning the ring.

They go through NVIDIA's `cuda-bindings`, and the NVRTC that comes with torch. No toolkit or C
compiler is needed.
"""

from collections.abc import Callable
from ctypes import c_longlong
from typing import Any

import torch

from ringrl.core.spaces import Array

_LANES = 32

Kernel = Callable[..., None]
"""Launches a kernel. Takes a stream, a thread block count, and 64-bit integers or addresses."""


class DriverError(RuntimeError):
    pass


def _bindings() -> tuple[Any, Any]:
    try:
        from cuda.bindings import driver, nvrtc
    except ImportError as error:
        raise DriverError(f"{error}. {_how_to_install()}") from None
    return driver, nvrtc


def _how_to_install() -> str:
    """The bindings look for NVRTC by major version, so their major version should match torch's."""
    major = (torch.version.cuda or "").partition(".")[0]
    matching = f"=={major}.*" if major else ""
    return f"Install ringrl's `cuda` extra: pip install 'cuda-bindings{matching}'."


def _checked(function: Any, *arguments: Any) -> Any:
    """Calls a function of the bindings, checks its status, and returns its result, if any."""
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # a library, or a function in it, was not found
        reason = str(error).partition("\n")[0].rstrip(".")
        raise DriverError(f"{function.__name__}: {reason}. {_how_to_install()}") from None
    if status:
        raise DriverError(f"{function.__name__}: {status.name}")
    return results[0] if results else None


def compile_kernel(source: str, capability: tuple[int, int], warps: int) -> bytes:
    """Returns a cubin for thread blocks of `warps` warps. Compiling needs no GPU."""
    _, nvrtc = _bindings()
    words = ["-arch=sm_{}{}".format(*capability), f"-DLANES={_LANES}", f"-DWARPS={warps}"]
    program = _checked(nvrtc.nvrtcCreateProgram, source.encode(), b"kernel.cu", 0, [], [])

    def output(get_size: Any, get: Any) -> bytes:
        buffer = bytearray(_checked(get_size, program))
        _checked(get, program, buffer)
        return bytes(buffer)

    try:
        _checked(nvrtc.nvrtcCompileProgram, program, len(words), [*map(str.encode, words)])
        return output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    except DriverError as error:
        log = output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        raise DriverError(f"{error}: {log[:-1].decode().strip()}") from None
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Driver:
    """Makes driver calls in torch's own context on one device, whichever device is current."""

    def __init__(self, index: int) -> None:
        self._cuda, _ = _bindings()
        self._capability = torch.cuda.get_device_capability(index)
        device = _checked(self._cuda.cuDeviceGet, index)
        self._context = _checked(self._cuda.cuDevicePrimaryCtxRetain, device)

    def load(self, source: str, name: str, warps: int) -> Kernel:
        """Compiles and loads the kernel `name`, for thread blocks of `warps` warps."""
        cuda = self._cuda
        module = self._call(cuda.cuModuleLoadData, compile_kernel(source, self._capability, warps))
        kernel = self._call(cuda.cuModuleGetFunction, module, name.encode())

        def launch(stream: int, blocks: int, *arguments: int) -> None:
            shape = blocks, 1, 1, _LANES, warps, 1
            typed = arguments, (c_longlong,) * len(arguments)
            self._call(cuda.cuLaunchKernel, kernel, *shape, 0, stream, typed, 0)

        return launch

    def pin(self, memory: Array) -> int:
        """Pins host memory, and returns the address at which kernels can read it."""
        cuda = self._cuda
        # The learner maps the ring read-only, which needs the second flag. If the device refuses
        # that flag, the CPU decodes the batches.
        flags = cuda.CU_MEMHOSTREGISTER_DEVICEMAP | cuda.CU_MEMHOSTREGISTER_READ_ONLY
        self._call(cuda.cuMemHostRegister, memory.ctypes.data, memory.nbytes, flags)
        return int(self._call(cuda.cuMemHostGetDevicePointer, memory.ctypes.data, 0))

    def unpin(self, memory: Array) -> None:
        self._call(self._cuda.cuCtxSynchronize)
        self._call(self._cuda.cuMemHostUnregister, memory.ctypes.data)

    def _call(self, function: Any, *arguments: Any) -> Any:
        _checked(self._cuda.cuCtxPushCurrent, self._context)
        try:
            return _checked(function, *arguments)
        finally:
            self._cuda.cuCtxPopCurrent()
