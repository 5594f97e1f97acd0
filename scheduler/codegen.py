"""Writes straight runs of calls as Python source.

The source holds only our own names: `r3` is a register, `g3` an object passed in as a global.
"""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NoReturn

from dataflow.graph.nodes import Node, Value
from dataflow.ops import nests
from dataflow.ops.base import Call, Constant, Slot, Token, Verbatim
from dataflow.ops.stopping import Stopped

NODE_AT_LINE = "__node_at_line__"
"""The global of a generated function that maps its lines to nodes."""

_MAX_INLINED = 16
_ELEMENTWISE = {f"operator.{name}" for name in ("add", "sub", "mul", "truediv", "neg", "getitem")}
_MAX_UNCHECKED = 3
"""So many elementwise operators may run without a look at the stop flag. Any other kernel is
followed by one."""


@dataclass(slots=True)
class _Expression:
    """A call that has been written, but not yet placed in a statement."""

    value: Value
    text: str
    reads: list[Value]
    size: int
    unchecked: int
    """How much work it ends with since it last saw the stop flag."""


class Writer:
    """Writes one function. It must have a local `stop`, the run's stop flag.

    A value lives in a register until its last use. A value with one use, by an operator, is
    nested into that operator's expression instead: NumPy then reuses its buffer.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.depth = 1
        self.has_seen_stop = False
        """No kernel has run since the stop flag was last read."""
        self.uses: Counter[Value] = Counter()
        self.registers: list[str] = []
        self.namespace: dict[str, Any] = {"halt": _halt}
        self._places: dict[Value, str] = {}
        self._holders: Counter[str] = Counter()
        self._free: list[str] = []
        self._pending: list[_Expression] = []
        self._nodes: list[Node] = []

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def statement(self, text: str) -> None:
        self.line(text)

    def name_of(self, value: Any) -> str:
        name = f"g{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def located(self, node: Node, text: str) -> str:
        """An expression on a line of its own, so that a traceback leads to its node."""
        self._nodes.append(node)
        return f"(  # {len(self._nodes) - 1}\n{'    ' * (self.depth + 1)}{text})"

    def allocate(self, value: Value) -> str:
        if not self._free:
            self.registers.append(f"r{len(self.registers)}")
            self._free.append(self.registers[-1])
        self.place(value, self._free.pop())
        return self._places[value]

    def place(self, value: Value, name: str) -> None:
        """Say where a value is. A register is free once all the values in it are dead."""
        self._places[value] = name
        self._holders[name] += 1
        if name in self._free:
            self._free.remove(name)

    def find(self, value: Value) -> str:
        if value not in self._places:
            op = value.node.op
            self._places[value] = self.name_of(op.value) if isinstance(op, Constant) else "None"
        return self._places[value]

    def listing(self, values: Iterable[Value]) -> str:
        return "".join(f"{self.find(value)}, " for value in values)

    def release(self, used: Iterable[Value]) -> list[str]:
        """Count one use of each value. Returns the registers that this frees."""
        freed = []
        for value in used:
            self.uses[value] -= 1
            name = self.find(value)
            if self.uses[value] == 0 and name.startswith("r"):
                self._holders[name] -= 1
                if not self._holders[name]:
                    freed.append(name)
        self._free += freed
        return freed

    def clear(self, registers: Iterable[str]) -> None:
        if targets := " = ".join(name for name in registers if name in self._free):
            self.statement(f"{targets} = None")

    def drop_unused(self, values: Iterable[Value]) -> None:
        unused = [value for value in values if not self.uses[value]]
        self.uses.update(unused)
        self.clear(self.release(unused))

    def call(self, node: Node) -> None:
        op = node.op
        if isinstance(op, Constant | Token):
            return
        assert isinstance(op, Call)
        inlined = self._take_operands(node, op)
        reads = [value for i, value in enumerate(node.inputs) if i not in inlined]
        text = self.located(node, self._render(node, op, inlined))
        reads += [value for operand in inlined.values() for value in operand.reads]
        size = 1 + sum(operand.size for operand in inlined.values())
        last = inlined.get(op.args[-1].index) if inlined and type(op.args[-1]) is Slot else None
        unchecked = last.unchecked if last and last.unchecked < _MAX_UNCHECKED else 0
        unchecked += 1 if op.kind in _ELEMENTWISE else _MAX_UNCHECKED
        self._pending.append(_Expression(Value(node), text, reads, size, unchecked))
        if op.is_required or self.uses[Value(node)] != 1 or size >= _MAX_INLINED:
            self.flush()

    def flush(self, count: int | None = None) -> None:
        """Write out the oldest pending calls, or all, in order."""
        pending = self._pending[:count]
        del self._pending[:count]
        for expression in pending:
            if not self.has_seen_stop:
                self.statement("if stop: halt()")
            self.has_seen_stop = False
            freed = self.release(expression.reads)
            target = f"{self.allocate(expression.value)} = " if self.uses[expression.value] else ""
            self.statement(target + expression.text)
            self.clear(freed)

    def compile(self, header: str) -> Callable[..., Any]:
        code, marks = _compile("\n".join([f"def generated({header}):", *self.lines]))
        self.namespace[NODE_AT_LINE] = {line: self._nodes[index] for line, index in marks}
        exec(code, self.namespace)
        function: Callable[..., Any] = self.namespace.pop("generated")
        return function

    def _take_operands(self, node: Node, call: Call) -> dict[int, _Expression]:
        """Take operands off the top of the pending calls, which keeps the order of evaluation."""
        inlined: dict[int, _Expression] = {}
        if call.kernel.operator and call.errstate is None and len(call.args) <= 2:
            for arg in reversed(call.args):
                if type(arg) is Slot and self._is_next(node.inputs[arg.index]):
                    inlined[arg.index] = self._pending.pop()
        named = (i + 1 for i, pending in enumerate(self._pending) if pending.value in node.inputs)
        self.flush(max([len(self._pending) - _MAX_INLINED, 0, *named]))
        return inlined

    def _is_next(self, value: Value) -> bool:
        return bool(self._pending) and self._pending[-1].value == value

    def _render(self, node: Node, call: Call, inlined: dict[int, _Expression]) -> str:
        operands = [
            inlined[i].text if i in inlined else self.find(value)
            for i, value in enumerate(node.inputs)
        ]
        args = [self._argument(arg, operands) for arg in call.args]
        kernel = call.kernel
        if kernel.operator and call.errstate is None and not call.kwargs:
            nested = [inlined.get(arg.index) if type(arg) is Slot else None for arg in call.args]
            return kernel.operator.format(*_with_stop_checks(args, nested))
        if call.kwargs:
            args.append(f"**{self._argument(dict(call.kwargs), operands)}")
        if kernel.method and call.errstate is None:
            return f"{args[0]}.{kernel.method}({', '.join(args[1:])})"
        return f"{self.name_of(call.function)}({', '.join(args)})"

    def _argument(self, template: Any, operands: Sequence[str]) -> str:
        kind = type(template)
        if kind is Slot:
            return str(operands[template.index])
        if kind is slice:
            parts = (template.start, template.stop, template.step)
            return f"slice{self._argument(parts, operands)}"
        if not nests.is_nest(template):
            return self.name_of(template.value if kind is Verbatim else template)
        items = [self._argument(template[key], operands) for key in nests.keys(template)]
        if kind is dict:
            pairs = zip(template, items, strict=True)
            return "{" + ", ".join(f"{self.name_of(key)}: {item}" for key, item in pairs) + "}"
        listing = "".join(f"{item}, " for item in items)
        if kind is list:
            return f"[{listing}]"
        return f"({listing})" if kind is tuple else f"{self.name_of(kind._make)}(({listing}))"


def _with_stop_checks(args: list[str], nested: list[_Expression | None]) -> list[str]:
    """See the stop flag between the kernels of one expression, without naming a temporary."""
    last = args[-1]
    if nested[-1] and nested[-1].unchecked >= _MAX_UNCHECKED:
        last = f"({last}, stop and halt())[0]"
    if any(nested[:-1]):
        last = f"({last} if not stop else halt())"
    return [*args[:-1], last]


def _halt() -> NoReturn:
    raise Stopped


@functools.lru_cache(maxsize=512)
def _compile(source: str) -> tuple[CodeType, list[tuple[int, int]]]:
    """The code, and the (line, node number) pairs that `located` marked."""
    found = (re.search(r"# (\d+)$", text) for text in source.split("\n"))
    marks = {line: int(mark[1]) for line, mark in enumerate(found, start=1) if mark}
    # A call fails on the line after its mark. The truth test of an `if` may fail on the mark's own.
    marks |= {line + 1: number for line, number in marks.items()}
    return compile(source, "<dataflow fused ops>", "exec"), list(marks.items())
