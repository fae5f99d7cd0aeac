"""A traced update, ready to run: machine code over one arena, with calls to torch in between."""

import contextlib
import ctypes
import hashlib
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from llvmlite import binding as llvm

from ringrl.accel.compiler.arena import plan_arena
from ringrl.accel.compiler.blocks import BlockedKernel, cheapest
from ringrl.accel.compiler.codegen import Kernel
from ringrl.accel.compiler.forks import in_order, with_forks
from ringrl.accel.compiler.fusion import fuse
from ringrl.accel.compiler.ir import Function
from ringrl.accel.compiler.loops import Buffer, Call, Loop, Step, View, find_nested, map_nested
from ringrl.accel.compiler.lowering import Lowering
from ringrl.accel.compiler.schedule import Target, schedule
from ringrl.accel.compiler.skipping import SkippingKernel
from ringrl.accel.compiler.stretch import Linked, Stretch
from ringrl.accel.compiler.trimming import narrowed, peeled
from ringrl.accel.torch_internals import openmp_functions
from ringrl.core.system.files import write_atomically

_MOST_CACHED = 256
_FUNCTION = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Program:
    def __init__(self, calls: list[Call], result: Any, target: Target | None = None) -> None:
        """`result` has views in tuples and dicts. Each run gives the same tensors for them."""
        self._target = target or Target.host()
        lowering = Lowering(self._target)
        for call in calls:
            lowering.add(call)
        result = lowering.current(result)
        results = find_nested(View, result)
        once, others = _split_off_constants(narrowed(fuse(lowering.steps, results), results))
        parts = [part for step in _with_draws_first(others) for part in peeled(step, self._target)]
        self.planned = with_forks(parts, self._target)
        self.steps = in_order(self.planned)
        lasting = results + [view for step in once for view in step.stores]
        self._offsets, size = plan_arena(self.planned, [view.buffer for view in lasting])
        self._arena = torch.zeros(size, dtype=torch.uint8).untyped_storage()
        self._result = map_nested(self._tensor, View, result)
        self._out_of_range = ctypes.c_bool()
        setting_up, self._stages = self._link(once, self.planned)
        for stage in setting_up:
            stage()

    def __call__(self) -> Any:
        for stage in self._stages:
            stage()
        if self._out_of_range:
            raise IndexError(
                "An index in the network is out of range. --no-accelerate shows which."
            )
        return self._result

    def _link(self, *parts: list[Any]) -> list[list[Callable[[], Any]]]:
        """Each stretch of loops becomes one function, which calls their kernels in turn."""
        openmp, module = openmp_functions(), set[str]()
        kernels: dict[tuple[str, bool], tuple[str, Function]] = {}
        table: list[int] = []

        def kernel_of(loop: Loop, is_part: bool) -> tuple[str, Function]:
            if (key := (loop.form, is_part)) not in kernels:
                new: Function
                if blocks := not is_part and cheapest(loop, self._target)[1]:
                    new = BlockedKernel(blocks, lambda part: kernel_of(part, True)[0])
                else:
                    plan = schedule(loop, self._target, is_part)
                    kind = Kernel if plan.skipping_dim is None else SkippingKernel
                    new = kind(loop, plan, is_part)
                kernels[key] = f"@kernel{len(kernels)}", new
                module.update(new.declarations, [new.definition(kernels[key][0])])
            return kernels[key]

        def linked(loop: Loop) -> Linked:
            (name, kernel), offset = kernel_of(loop, False), len(table)
            table.extend([ctypes.addressof(self._out_of_range), *map(self._address, loop.views)])
            return Linked(name, kernel.is_shared, offset)

        def stages_of(planned: list[Any]) -> Iterator[Any]:
            for is_call, steps in itertools.groupby(planned, lambda step: isinstance(step, Call)):
                if is_call:
                    yield from map(self._torch_call, steps)
                    continue
                name, stretch = f"stretch{len(table)}", Stretch(list(steps), linked, bool(openmp))
                module.update([stretch.entry(f"@{name}")], stretch.declarations)
                yield name

        stages = [list(stages_of(steps)) for steps in parts]
        self._engine = _load("\n".join(sorted(module)), self._target, openmp)
        pointer = (ctypes.c_uint64 * len(table))(*table)

        def bound(name: str) -> Callable[[], Any]:
            return partial(_FUNCTION(self._engine.get_function_address(name)), pointer)

        return map_nested(bound, str, stages)  # type: ignore[no-any-return]

    def _torch_call(self, call: Any) -> Callable[[], Any]:
        arguments, keywords, places = map_nested(
            self._tensor, View, (call.arguments, call.keywords, call.results)
        )

        def run() -> None:
            results = call.op(*arguments, **keywords)
            results = results if isinstance(results, tuple | list) else [results]
            for place, result in zip(places, results, strict=True):
                if place is not None:
                    place.copy_(result)

        return run

    def _place(self, view: View) -> tuple[torch.UntypedStorage, int]:
        if view.buffer.storage is None:
            return self._arena, self._offsets[view.buffer] + view.offset_bytes
        return view.buffer.storage, view.offset_bytes

    def _address(self, view: View) -> int:
        storage, offset = self._place(view)
        return storage.data_ptr() + offset

    def _tensor(self, view: View) -> torch.Tensor:
        storage, offset = self._place(view)
        tensor = torch.empty(0, dtype=view.dtype)
        return tensor.set_(storage, offset // view.dtype.itemsize, view.shape, view.strides)


def _split_off_constants(steps: list[Step]) -> tuple[list[Step], list[Step]]:
    """Those that give the same every time, and the others."""
    writers = Counter(view.buffer for step in steps for view in step.stores)
    once, others, constant = list[Step](), list[Step](), set[Buffer]()
    for step in steps:
        stores = [view.buffer for view in step.stores]
        is_constant = (
            stores
            and all(buffer.storage is None and writers[buffer] == 1 for buffer in stores)
            and all(view.buffer in constant for view in step.loads)
            and not (isinstance(step, Call) and step.is_random)
        )
        (once if is_constant else others).append(step)
        constant.update(stores if is_constant else ())
    return once, others


def _with_draws_first(steps: list[Step]) -> list[Step]:
    """Loops push torch's code out of the caches, so calls to it are cheaper in a row."""
    draws, written = [], set[Buffer]()
    for step in steps:
        if isinstance(step, Call) and step.is_random:
            if any(v.buffer.storage is not None or v.buffer in written for v in step.loads):
                break  # the order of draws must stay
            draws.append(step)
        written.update(view.buffer for view in step.stores)
    return draws + [step for step in steps if not any(step is draw for draw in draws)]


def _load(source: str, target: Target, symbols: dict[str, int]) -> Any:
    """Through a cache on disk, so that the probe compiles for the learner and its successors."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    for name, address in symbols.items():
        llvm.add_symbol(name, address)
    triple = llvm.Target.from_default_triple()
    machine = triple.create_target_machine(target.cpu, target.features, opt=2, jit=True)
    key = hashlib.sha256(repr((source, target, llvm.llvm_version_info)).encode()).hexdigest()
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    folder = Path(home, "ringrl/updates")
    stored = b""
    with contextlib.suppress(OSError):
        stored = (folder / key).read_bytes()
    checksum, code = stored[:32], stored[32:]
    if checksum != hashlib.sha256(code).digest():
        module = llvm.parse_assembly(source)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
        code = machine.emit_object(module)
        with contextlib.suppress(OSError):  # without a cache, each start compiles
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / key, hashlib.sha256(code).digest() + code, durable=False)
            for old in sorted(folder.iterdir(), key=os.path.getmtime)[:-_MOST_CACHED]:
                old.unlink()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
