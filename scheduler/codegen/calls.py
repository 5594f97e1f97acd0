"""Writes straight runs of calls as Python source."""

import builtins
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, NoReturn

import numpy as np

from dataflow.graph.nodes import Graph, Node, Value
from dataflow.graph.traversal import use_counts
from dataflow.ops.base import Call, Constant, Token
from dataflow.ops.compiling import compile_module
from dataflow.ops.definitions import Category, Cost
from dataflow.ops.stopping import Stopped
from dataflow.scheduler.codegen.compiled import LINE_TABLE, LineTable
from dataflow.scheduler.codegen.expressions import ExpressionEmitter
from dataflow.scheduler.codegen.registers import Registers

_MAX_INLINED = 16
_MAX_UNCHECKED = 3
"""So many elementwise operators may run without a look at the stop flag. Any other kernel is
followed by one, unless it is light."""


@dataclass(slots=True)
class _Expression:
    """A call that has been written, but not yet placed in a statement."""

    value: Value
    text: str
    reads: list[Value]
    size: int
    is_light: bool
    follows_check: bool
    """The stop flag must be read just before it."""


class Writer:
    """Writes one function. It must have a local `stop`, the run's stop flag.

    A value with one use is nested into the expression that uses it: NumPy then reuses its buffer.
    """

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        """If all the `nodes` have the same `np.errstate`, the function sets it once."""
        self.lines: list[str] = []
        self.depth = 1
        self.unchecked = 0
        """How much work has been written since the stop flag was last read."""
        self.registers = Registers()
        self.table = LineTable()
        self.expressions = ExpressionEmitter()
        settings = [node.op.errstate for node in nodes if isinstance(node.op, Call)]
        if settings and settings.count(settings[0]) == len(settings):
            self.expressions.errstate = settings[0]
        self.name_of = self.expressions.name_of
        self._pending: list[_Expression] = []
        self._nodes: list[Node] = []
        self.light: set[str] = set()
        """The registers whose present values are not worth clearing."""
        self.kept: set[str] = set()
        """Those that stand for Python variables, which keep a value until they get the next."""
        self.temporaries: set[Value] = set()
        """Values in registers that have no name in the source, so NumPy may overwrite them."""

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    def statement(self, text: str) -> None:
        self.line(text)

    def located(self, node: Node, text: str) -> str:
        """An expression on a line of its own, so that a traceback leads to its node."""
        return f"(  {self._mark(node)}\n{'    ' * (self.depth + 1)}{text})"

    def find(self, value: Value) -> str:
        if value not in self.registers.places:
            op = value.node.op
            constant = op.value if isinstance(op, Constant) else None
            is_literal = constant is None or type(constant) is bool
            self.registers.place(value, repr(constant) if is_literal else self.name_of(constant))
        return self.registers.places[value]

    def listing(self, values: Iterable[Value]) -> str:
        return "".join(f"{self.find(value)}, " for value in values)

    def clear(self, names: Iterable[str]) -> None:
        free = (name for name in names if name != "None" and not self.registers.holders[name])
        dead = (name for name in free if name not in self.light and name not in self.kept)
        if targets := " = ".join(dict.fromkeys(dead)):
            self.statement(f"{targets} = None")

    def move(self, targets: Sequence[str], sources: Sequence[str]) -> None:
        """Assign as if all at once."""
        moves = {a: b for a, b in zip(targets, sources, strict=True) if a not in (b, "None")}
        while ready := [target for target in moves if target not in moves.values()]:
            for target in ready:
                self.statement(f"{target} = {moves.pop(target)}")
        if moves:
            self.statement(f"{', '.join(moves)} = {', '.join(moves.values())}")
        self.light.difference_update(targets)

    def call(self, node: Node) -> None:
        op = node.op
        if isinstance(op, Constant | Token):
            return
        assert isinstance(op, Call)
        expression, operands = self._expression(node, op)
        if symbol := self.expressions.in_place_symbol(op):
            self._in_place(node, expression, symbol, op, operands)
        elif self.expressions.is_assignment(op):
            self.assign(node, expression, [], self.expressions.spell(op, operands))
        else:
            text = self.located(node, self.expressions.spell(op, operands))
            expression.text = self.remembering(node, text)
            self._add(expression)

    def remembering(self, node: Node, text: str) -> str:
        """A call's expression, which in a loop may use or keep an earlier result."""
        return text

    def unpack(self, node: Node, items: list[Value]) -> None:
        """Write `a, b = ...` in place of the call that unpacks and those that take its items."""
        assert isinstance(node.op, Call)
        expression, operands = self._expression(node, node.op)
        self.assign(node, expression, items, self.expressions.argument(node.op.args[0], operands))

    def bind(self, node: Node, reads: list[Value], text: str) -> None:
        """Write a call that reads these values, and gives the node's value in a sequence."""
        self.unchecked = _MAX_UNCHECKED
        self.assign(node, _Expression(Value(node), "", reads, 1, False, False), [Value(node)], text)

    def assign(self, node: Node, expression: _Expression, items: list[Value], text: str) -> None:
        self.flush()
        freed, targets = self._consume(expression), list[str]()
        for item in items:
            targets.append(self._settle(item, self.registers.choose(item, freed, targets)))
        self.statement(self._mark(node))
        self.statement(f"[{', '.join(targets)}] = {text}" if items else text)
        self.clear(freed + targets)

    def conditional(self, node: Node, sides: Sequence[Graph], port: int) -> bool:
        """Write a branch as `a if p else b`, if each of its sides is one expression."""
        if any(pending.value in node.inputs[1:] for pending in self._pending):
            self.flush()
        names = [f"({self.find(value)})" for value in node.inputs[1:]]
        false, true = (self._one_expression(side, names, port) for side in sides)
        if false is None or true is None:
            return False
        predicate, value = node.inputs[0], Value(node, port)
        first = self._pending.pop() if self._is_next(predicate) else None
        if any(pending.value == predicate for pending in self._pending):
            self.flush()
        text = f"{true.text} if {first.text if first else self.find(predicate)} else {false.text}"
        reads = [*(first.reads if first else [predicate]), *node.inputs[1:]]
        parts = [false, true, *filter(None, [first])]
        size, is_light = sum(x.size for x in parts), all(x.is_light for x in parts)
        is_due = bool(first and first.follows_check)
        self._add(_Expression(value, self.located(node, text), reads, size, is_light, is_due))
        self.unchecked = self.unchecked if is_light else _MAX_UNCHECKED
        return True

    def _one_expression(self, body: Graph, names: list[str], port: int) -> _Expression | None:
        if not all(isinstance(node.op, Call | Constant | Token) for node in body.body):
            return None
        trial, result = Writer(), body.results[port]
        trial.expressions, trial.name_of, trial._nodes = self.expressions, self.name_of, self._nodes
        trial.registers.places.update(zip(map(Value, body.parameters), names, strict=True))
        trial.registers.uses = use_counts(body.body, [result])
        for node in body.body:
            trial.call(node)
        if trial.lines or [pending.value for pending in trial._pending] not in ([], [result]):
            return None
        return next(
            iter(trial._pending), _Expression(result, trial.find(result), [], 1, True, False)
        )

    def _add(self, expression: _Expression) -> None:
        self._pending.append(expression)
        if self.registers.uses[expression.value] != 1 or expression.size >= _MAX_INLINED:
            self.flush()

    def condition(self, node: Node, predicate: Value) -> tuple[str, list[str]]:
        """The text to branch on, and the registers that are free once it has been evaluated."""
        last = self._pending.pop() if self._is_next(predicate) else None
        self.flush()
        freed = self._consume(last) if last else self.registers.release([predicate])
        return self.located(node, last.text if last else self.find(predicate)), freed

    def flush(self, count: int | None = None) -> None:
        """Write out the oldest pending calls, or all, in order."""
        pending = self._pending[:count]
        del self._pending[:count]
        for expression in pending:
            value, freed, target = expression.value, self._consume(expression), ""
            if self.registers.uses[value]:
                target = f"{self._settle(value, self.registers.choose(value, freed))} = "
            self.statement(target + expression.text)
            self.clear(freed)

    def compile(self, header: str) -> Callable[..., Any]:
        code, marks = _compile("\n".join([f"def generated({header}):", *self.lines]))
        namespace = self.expressions.namespace
        namespace["__builtins__"] = builtins  # C code that imports looks for it in its caller.
        self.table.nodes = {line: self._nodes[number] for line, number in marks}
        function = FunctionType(code, namespace | {"halt": _halt, LINE_TABLE: self.table})
        errstate = self.expressions.errstate
        return np.errstate(**errstate)(function) if errstate else function

    def _mark(self, node: Node) -> str:
        self._nodes.append(node)
        return f"# {len(self._nodes) - 1}"

    def _consume(self, expression: _Expression) -> list[str]:
        if expression.follows_check:
            self.statement("if stop: halt()")
        return self.registers.release(expression.reads)

    def _settle(self, value: Value, name: str) -> str:
        op = value.node.op
        (self.light.add if isinstance(op, Call) and op.light else self.light.discard)(name)
        return self.registers.place(value, name)

    def _in_place(
        self, node: Node, expression: _Expression, symbol: str, call: Call, operands: list[str]
    ) -> None:
        self.flush()
        target, operand = (self.expressions.argument(arg, operands) for arg in call.args)
        read, freed = [*map(self.find, expression.reads)], self._consume(expression)
        if target not in freed:
            source, target = target, self.registers.choose(Value(node), taken=read)
            self.statement(f"{target} = {source}")
        self.statement(self._mark(node))
        self.statement(f"{self._settle(Value(node), target)} {symbol} {operand}")
        self.clear([*freed, target])

    def _is_next(self, value: Value) -> bool:
        return bool(self._pending) and self._pending[-1].value == value

    def _expression(self, node: Node, call: Call) -> tuple[_Expression, list[str]]:
        """Take operands off the top of the pending calls, which keeps the order of evaluation."""
        nested: dict[int, _Expression] = {}
        for index in reversed(self.expressions.order(call)):
            if self._is_next(node.inputs[index]):
                nested[index] = self._pending.pop()
        named = (i + 1 for i, pending in enumerate(self._pending) if pending.value in node.inputs)
        self.flush(max([len(self._pending) - _MAX_INLINED, 0, *named]))
        inside = [*nested.values()][::-1]
        reads = [value for index, value in enumerate(node.inputs) if index not in nested]
        expression = _Expression(
            Value(node),
            "",
            reads + [value for operand in inside for value in operand.reads],
            1 + sum(operand.size for operand in inside),
            call.light and all(operand.is_light for operand in inside),
            self._place_checks(call, inside),
        )
        inputs = enumerate(node.inputs)
        may_reuse = self.expressions.may_reuse_operands(call)
        is_arithmetic = call.kernel.operator and call.kernel.ufunc and not call.kernel.is_augmented

        def name(value: Value) -> str:
            is_let_go = may_reuse or (is_arithmetic and value in self.temporaries)
            return self._hand_over(value) if is_let_go else self.find(value)

        return expression, [nested[i].text if i in nested else name(v) for i, v in inputs]

    def _hand_over(self, value: Value) -> str:
        """At a value's last use, its register lets go of it."""
        name, registers = self.find(value), self.registers
        # Pending calls run before this one. A use nested in it still counts: it may come later.
        earlier = sum(pending.reads.count(value) for pending in self._pending)
        is_last = registers.uses[value] == earlier + 1 and registers.holders[name] == 1
        return f"({name}, {name} := None)[0]" if is_last else name

    def _place_checks(self, call: Call, inside: list[_Expression]) -> bool:
        """See the stop flag between the kernels of one expression, without naming a temporary.

        Returns whether it must be seen before the first of them.
        """
        is_due = False
        if not call.light:
            is_due = self.unchecked >= _MAX_UNCHECKED
            kernel = call.kernel
            is_brief = kernel.operator and (kernel.ufunc or kernel.category is Category.INDEXING)
            is_brief = is_brief or (kernel.is_augmented and kernel.cost is Cost.MEMORY)
            weight = 0 if _is_slicing(call) else 1 if is_brief else _MAX_UNCHECKED
            self.unchecked = weight if is_due else self.unchecked + weight
        heavy = [operand for operand in inside if not operand.is_light]
        for operand in heavy[1:]:
            if operand.follows_check:
                operand.text = f"({operand.text} if not stop else halt())"
        if heavy and is_due:
            heavy[-1].text = f"({heavy[-1].text}, stop and halt())[0]"
        return heavy[0].follows_check if heavy else is_due


def _is_slicing(call: Call) -> bool:
    key = call.args[1] if call.kernel.operation == "getitem" else None
    parts = key if type(key) is tuple else [key]
    return any(type(getattr(part, "value", part)) is slice for part in parts)


def _halt() -> NoReturn:
    raise Stopped


@functools.lru_cache(maxsize=512)
def _compile(source: str) -> tuple[CodeType, list[tuple[int, int]]]:
    """The function's code, and the (line, node number) pairs that were marked."""
    found = (re.search(r"# (\d+)$", text) for text in source.split("\n"))
    marks = {line: int(mark[1]) for line, mark in enumerate(found, start=1) if mark}
    # A call fails on the line after its mark. The truth test of an `if` may fail on the mark's own.
    marks |= {line + 1: number for line, number in marks.items()}
    module = compile_module(source, "<dataflow fused ops>")
    return next(c for c in module.co_consts if type(c) is CodeType), list(marks.items())
