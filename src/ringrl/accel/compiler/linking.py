"""Turns a plan into object code and plain data with no addresses, which any process can load."""

import itertools
from typing import Any, NamedTuple

import torch
from llvmlite import binding as llvm

from ringrl.accel.compiler.blocks import BlockedKernel
from ringrl.accel.compiler.codegen import Kernel
from ringrl.accel.compiler.ir import Function
from ringrl.accel.compiler.loops import Call, Loop, View, find_nested
from ringrl.accel.compiler.plan import Plan
from ringrl.accel.compiler.schedule import Target, schedule
from ringrl.accel.compiler.skipping import SkippingKernel
from ringrl.accel.compiler.stretch import Linked, Stretch
from ringrl.accel.torch_internals import openmp_functions

Place = tuple[int, int]
"""A storage's number, and an offset in bytes. The arena is storage 0. The trace's persistent
buffers come next, and then the constants."""
Stage = str | tuple[int, list[Place]]
"""A function in the object code, or a call's position in the trace and where its views lie."""


class Executable(NamedTuple):
    code: bytes
    arena_bytes: int
    constants: list[str]
    """The bytes of each constant, in hexadecimal."""
    table: list[Place]
    """Each function is given the addresses of these places."""
    once: list[Stage]
    every_run: list[Stage]
    results: list[Place]
    out_of_range: Place


def link(plan: Plan) -> Executable:
    linker = _Linker(plan)
    once, every_run = linker.stages(plan.once), linker.stages(plan.every_run)
    results, out_of_range = list(map(linker.place, plan.results)), linker.place(plan.out_of_range)
    code = _assemble("\n".join(sorted(linker.module)), plan.target)
    return Executable(
        code,
        plan.arena_bytes,
        linker.constants,
        linker.table,
        once,
        every_run,
        results,
        out_of_range,
    )


class _Linker:
    def __init__(self, plan: Plan) -> None:
        self.module: set[str] = set()
        self.constants: list[str] = []
        self.table: list[Place] = []
        self._plan, self._has_threads = plan, bool(openmp_functions())
        self._numbers = {buffer: number for number, buffer in enumerate(plan.persistent, 1)}
        self._kernels: dict[tuple[str, bool], tuple[str, Function]] = {}

    def stages(self, planned: list[Any]) -> list[Stage]:
        """Each stretch of loops becomes one function, which calls their kernels in turn."""
        stages: list[Stage] = []
        for is_call, steps in itertools.groupby(planned, lambda step: isinstance(step, Call)):
            if is_call:
                for call in steps:
                    views = find_nested(View, call.operands)
                    stages.append((call.position, list(map(self.place, views))))
            else:
                name = f"stretch{len(self.table)}"
                stretch = Stretch(list(steps), self._linked, self._has_threads)
                self.module.update([stretch.entry(f"@{name}")], stretch.declarations)
                stages.append(name)
        return stages

    def place(self, view: View) -> Place:
        buffer = view.buffer
        if buffer.storage is None:
            return 0, self._plan.offsets[buffer] + view.offset_bytes
        if buffer not in self._numbers:  # This buffer is a constant that the lowering made.
            self._numbers[buffer] = len(self._numbers) + 1
            content = torch.empty(0, dtype=torch.uint8).set_(buffer.storage)
            self.constants.append(content.numpy().tobytes().hex())
        return self._numbers[buffer], view.offset_bytes

    def _linked(self, loop: Loop) -> Linked:
        (name, kernel), offset = self._kernel(loop, False), len(self.table)
        self.table += map(self.place, [self._plan.out_of_range, *loop.views])
        return Linked(name, kernel.is_shared, offset)

    def _kernel(self, loop: Loop, is_part: bool) -> tuple[str, Function]:
        if (key := (loop.form, is_part)) not in self._kernels:
            new: Function
            if blocks := not is_part and self._plan.costs[loop.form].blocks:
                new = BlockedKernel(blocks, lambda part: self._kernel(part, True)[0])
            else:
                tiling = schedule(loop, self._plan.target, is_part)
                kind = Kernel if tiling.skipping_dim is None else SkippingKernel
                new = kind(loop, tiling, is_part)
            name = f"@kernel{len(self._kernels)}"
            self._kernels[key] = name, new
            self.module.update(new.declarations, [new.definition(name)])
        return self._kernels[key]


def _assemble(source: str, target: Target) -> bytes:
    machine, module = target.machine(), llvm.parse_assembly(source)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
    return machine.emit_object(module)  # type: ignore[no-any-return]
