"""Writes a function in LLVM IR. A value is a string of its type and its name, such as "i64 %v3".

The function's first argument points to a table of addresses: an out-of-range flag, and then each
view. The code itself holds no address, so equal loops share it. The other two arguments are the
thread's index and the number of threads.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ringrl.accel.compiler.loops import View

TYPES = {
    torch.float64: "double",
    torch.float32: "float",
    torch.bfloat16: "i16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.uint8: "i8",
    torch.bool: "i8",
}
"""The LLVM type in which each dtype is stored in memory."""
PART, PARTS = "i64 %part", "i64 %parts"
WHOLE = "i64 0, i64 1"
"""The thread's index and the number of threads, for a thread that does all of the work."""


class Function:
    def __init__(self, views: Sequence[View], is_shared: bool) -> None:
        self.is_shared = is_shared
        """Whether threads can split the function's work between them."""
        self.declarations: set[str] = set()
        self._lines: list[str] = []
        self._stack: list[str] = []
        self._known: dict[Any, Any] = {}
        self._flag, *bases = (
            self._do("ptr", f"load ptr, {self._element('ptr', 'ptr %table', f'i64 {i}')}")
            for i in range(len(views) + 1)
        )
        self._bases = dict(zip(views, bases, strict=True))

    def definition(self, name: str) -> str:
        head = f"define internal void {name}(ptr %table, {PART}, {PARTS}) nounwind {{"
        return "\n".join([head, *self._stack, *self._lines, "ret void }"])

    def _on_stack(self, kind: str) -> str:
        self._stack.append(f"%stack{len(self._stack)} = alloca {kind}, align 64")
        return f"ptr %stack{len(self._stack) - 1}"

    @contextlib.contextmanager
    def _counting(self, count: int, is_shared: bool = False) -> Iterator[str]:
        """Writes a loop over `range(count)`, or over this thread's part of that range."""
        start, stop = "i64 0", f"i64 {count}"
        if count == 1 and not is_shared:
            yield start
            return
        if is_shared:
            start, stop = (
                self._binary("udiv", self._binary("mul", stop, part), PARTS)
                for part in (PART, self._binary("add", PART, "i64 1"))
            )
        with self._until(stop, start, "%next = add nuw nsw i64 %now, 1") as index:
            yield index

    @contextlib.contextmanager
    def _until(self, stop: str, start: str, *advance: str) -> Iterator[str]:
        """Writes a loop from `start` to `stop`. The `advance` lines compute `%next` from `%now`."""
        n, kind, known = len(self._lines), type_of(start), dict(self._known)
        self._lines += (
            f"br label %in{n}",
            f"in{n}:",
            f"%any{n} = icmp ne {start}, {name_of(stop)}",
            f"br i1 %any{n}, label %do{n}, label %out{n}",
            f"do{n}:",
            f"%at{n}now = phi {kind} [{name_of(start)}, %in{n}], [%at{n}next, %end{n}]",
        )
        yield f"{kind} %at{n}now"
        self._known = known
        self._lines += f"br label %end{n}", f"end{n}:"
        self._lines += (line.replace("%", f"%at{n}") for line in advance)
        self._lines += (
            f"%more{n} = icmp ne {kind} %at{n}next, {name_of(stop)}",
            f"br i1 %more{n}, label %do{n}, label %out{n}",
            f"out{n}:",
        )

    @contextlib.contextmanager
    def _if(self, condition: str) -> Iterator[None]:
        n, known = len(self._lines), dict(self._known)
        self._lines += f"br {condition}, label %then{n}, label %after{n}", f"then{n}:"
        yield
        self._known = known
        self._lines += f"br label %after{n}", f"after{n}:"

    def _binary(self, op: str, one: str, other: str, result: str | None = None) -> str:
        return self._do(result or type_of(one), f"{op} {one}, {name_of(other)}")

    def _element(self, element: str, address: str, offset: str) -> str:
        return self._do("ptr", f"getelementptr {element}, {address}, {offset}")

    def _call(self, result: str, name: str, *arguments: str, do: Any = None) -> str:
        types = list(map(type_of, arguments))
        if name.startswith("llvm.") and ".x86." not in name:  # LLVM corrects the type suffix.
            name += "." + "".join(filter(str.isalnum, result + "".join(types)))
        self.declarations.add(f"declare {result} @{name}({', '.join(types)})")
        call = f"call {result} @{name}({', '.join(arguments)})"
        if result == "void":
            self._lines.append(call)
            return call
        return (do or self._do)(result, call)

    def _do(self, result: str, instruction: str) -> str:
        """Writes an instruction, or reuses an equal earlier one. This shares loads in a tile."""
        if instruction not in self._known:
            self._known[instruction] = self._new(result, instruction)
        return self._known[instruction]  # type: ignore[no-any-return]

    def _new(self, result: str, instruction: str) -> str:
        self._lines.append(f"%v{len(self._lines)} = {instruction}")
        return f"{result} %v{len(self._lines) - 1}"


def type_of(value: str) -> str:
    return value[: value.index(">") + 1] if value[0] == "<" else value.partition(" ")[0]


def name_of(value: str) -> str:
    return value[len(type_of(value)) + 1 :]
