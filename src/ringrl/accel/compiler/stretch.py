"""A stretch is the loops between two calls to torch. It is one function, run by every thread."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from ringrl.accel.compiler.forks import Fork, in_order
from ringrl.accel.compiler.ir import PART, PARTS, WHOLE, Function
from ringrl.accel.compiler.loops import Loop


class Linked(NamedTuple):
    """A loop's kernel, and where the addresses of its views begin in the program's table."""

    name: str
    is_shared: bool
    table_offset: int


class Stretch(Function):
    def __init__(self, planned: list[Any], link: Callable[[Loop], Linked], has_threads: bool):
        self._linked = {loop: link(loop) for loop in in_order(planned)}
        super().__init__([], has_threads and any(map(self._is_parallel, planned)))
        self._run(planned)

    def entry(self, name: str) -> str:
        """Defines `name(table)`, which starts the threads if they have anything to do."""
        alone = f"call void {name}.part(ptr %table, {WHOLE}) ret void"
        if not self.is_shared:
            return f"{self.definition(f'{name}.part')}\ndefine void {name}(ptr %table) {{{alone}}}"
        self.declarations.add("declare void @GOMP_parallel(ptr, ptr, i32, i32)")
        for what in ("thread_num", "num_threads", "max_threads"):
            self.declarations.add(f"declare i32 @omp_get_{what}()")
        return f"""{self.definition(f"{name}.part")}
            define internal void {name}.thread(ptr %table) {{
              %own = call i32 @omp_get_thread_num()
              %all = call i32 @omp_get_num_threads()
              %part = zext i32 %own to i64
              %parts = zext i32 %all to i64
              call void {name}.part(ptr %table, i64 %part, i64 %parts)
              ret void
            }}
            define void {name}(ptr %table) {{
              %most = call i32 @omp_get_max_threads()
              %is_alone = icmp eq i32 %most, 1
              br i1 %is_alone, label %alone, label %together
            alone:
              {alone}
            together:
              call void @GOMP_parallel(ptr {name}.thread, ptr %table, i32 0, i32 0)
              ret void
            }}"""

    def _is_parallel(self, step: Loop | Fork) -> bool:
        return isinstance(step, Fork) or self._linked[step].is_shared

    def _run(self, planned: list[Any]) -> None:
        """Threads wait for each other between phases. Consecutive small loops are one phase."""
        phases: list[list[Any]] = []
        for is_parallel, group in itertools.groupby(planned, self._is_parallel):
            steps = list(group)
            phases += ([step] for step in steps) if is_parallel else [steps]
        for phase in phases:
            if self.is_shared and phase is not phases[0]:
                with self._if(self._binary("icmp ne", PARTS, "i64 1", "i1")):
                    self._call("void", "GOMP_barrier")
            if isinstance(fork := phase[0], Fork):
                with self._if(self._binary("icmp ule", PARTS, "i64 2", "i1")):
                    self._run_on("i64 0", fork.first)
                    self._run_on(self._binary("sub", PARTS, "i64 1"), fork.second)
                # With more threads, a fork would leave the others idle.
                with self._if(self._binary("icmp ugt", PARTS, "i64 2", "i1")):
                    self._run(fork.first + fork.second)
            elif self._is_parallel(phase[0]):
                self._run_loop(phase[0], f"{PART}, {PARTS}")
            else:
                self._run_on("i64 0", phase)

    def _run_on(self, thread: str, loops: list[Loop]) -> None:
        with self._if(self._binary("icmp eq", PART, thread, "i1")):
            for loop in loops:
                self._run_loop(loop, WHOLE)

    def _run_loop(self, loop: Loop, share: str) -> None:
        name, _, offset = self._linked[loop]
        table = self._element("ptr", "ptr %table", f"i64 {offset}")
        self._lines.append(f"call void {name}({table}, {share})")
