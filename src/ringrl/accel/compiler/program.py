"""A traced update, ready to run: machine code over one arena, with calls to torch in between."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from llvmlite import binding as llvm

from ringrl.accel.compiler.cache import executable_for
from ringrl.accel.compiler.linking import Executable, Place, Stage
from ringrl.accel.compiler.loops import Call, View, map_nested, persistent_buffers
from ringrl.accel.compiler.schedule import Target
from ringrl.accel.torch_internals import openmp_functions

_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def compiled(calls: list[Call], result: Any, target: Target | None = None) -> "Program":
    return Program(calls, result, executable_for(calls, result, target or Target.host()))


class Program:
    def __init__(self, calls: list[Call], result: Any, executable: Executable) -> None:
        """`result` holds views in tuples and dicts. Every run returns the same tensor objects."""
        self._storages: list[Any] = [
            torch.zeros(executable.arena_bytes, dtype=torch.uint8).untyped_storage(),
            *(buffer.storage for buffer in persistent_buffers(calls, result)),
            *map(_storage_of, executable.constants),
        ]
        self._engine = _load(executable.code)
        self._result = self._with_tensors(result, executable.results)
        self._out_of_range = ctypes.c_bool.from_address(self._address(executable.out_of_range))
        table = (ctypes.c_uint64 * len(executable.table))(*map(self._address, executable.table))

        def bound(stage: Stage) -> Callable[[], Any]:
            if isinstance(stage, str):
                return partial(_FUNCTION(self._engine.get_function_address(stage)), table)
            call, places = calls[stage[0]], stage[1]
            return partial(_call_torch, call.op, *self._with_tensors(call.operands, places))

        self._stages = list(map(bound, executable.every_run))
        for stage in executable.once:
            bound(stage)()

    def __call__(self) -> Any:
        for stage in self._stages:
            stage()
        if self._out_of_range:
            raise IndexError(
                "An index in a compiled update or policy is out of range. To see which, pass "
                "--no-accelerate, or remove ringrl.capture from your own loop."
            )
        return self._result

    def _address(self, place: Place) -> int:
        number, offset = place
        return int(self._storages[number].data_ptr() + offset)

    def _with_tensors(self, views: Any, places: list[Place]) -> Any:
        """Replaces each view by a tensor at its place. A plan keeps these views' strides."""
        remaining = iter(places)

        def tensor(view: View) -> torch.Tensor:
            number, offset = next(remaining)
            return torch.empty(0, dtype=view.dtype).set_(
                self._storages[number], offset // view.dtype.itemsize, view.shape, view.strides
            )

        return map_nested(tensor, View, views)


def _call_torch(op: Any, arguments: Any, keywords: Any, outputs: list[Any]) -> None:
    results = op(*arguments, **keywords)
    results = results if isinstance(results, tuple | list) else [results]
    for output, result in zip(outputs, results, strict=True):
        if output is not None:
            output.copy_(result)


def _storage_of(constant: str) -> torch.UntypedStorage:
    content = bytearray.fromhex(constant)
    return torch.frombuffer(content, dtype=torch.uint8).clone().untyped_storage()


def _load(code: bytes) -> Any:
    machine = Target.host().machine()
    for name, address in openmp_functions().items():
        llvm.add_symbol(name, address)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
