"""How a call is spelled in generated source.

`r3` is a register, and `g3` an object that is passed in as a global. All of the user's values and
text come in that way, but for attributes and keywords that are plain identifiers.
"""

import keyword
from collections.abc import Mapping, Sequence
from typing import Any

from dataflow.ops.base import Call, Slot, Verbatim, slots
from dataflow.ops.kernels import cpu
from dataflow.ops.library import syntax
from dataflow.ops.library.table import BINARY_SYMBOLS, OPERATORS
from dataflow.scheduler.loops.buffers import elementwise_ufunc
from dataflow.values import nests

_SET_ITEM = OPERATORS["setitem"]


def _literal(value: Any) -> str | None:
    """Python loads a literal faster than a global."""
    return f"({value!r})" if type(value) in (int, float) and abs(value) < 1e300 else None


def _is_plain(name: str) -> bool:
    """Whether the compiler takes this text for the very same name."""
    is_reserved = keyword.iskeyword(name) or name == "__debug__"
    return name.isascii() and name.isidentifier() and not is_reserved


class ExpressionEmitter:
    """The writer of one call as a Python expression."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {}
        self.errstate: Mapping[str, Any] | None = None
        """The `np.errstate` settings that the whole function runs under."""
        self.recycles = False
        """Calls go through the local `buffers`, which reuses dead arrays."""

    def name_of(self, value: Any) -> str:
        name = f"g{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def in_place_symbol(self, call: Call) -> str | None:
        is_written_so = call.kernel.is_augmented and self._has_syntax(call)
        return f"{BINARY_SYMBOLS[call.kernel.operation]}=" if is_written_so else None

    def is_assignment(self, call: Call) -> bool:
        sets_attribute = call.kernel.attribute and len(call.args) == 2
        return self._has_syntax(call) and bool(sets_attribute or call.kernel is _SET_ITEM)

    def may_reuse_operands(self, call: Call) -> bool:
        is_roll = call.kernel.function is cpu.roll and set(call.kwargs) <= {"axis"}
        is_heavy = self.recycles and not call.light and self._has_syntax(call)
        return is_heavy and (is_roll or elementwise_ufunc(call) is not None)

    def order(self, call: Call) -> list[int]:
        """The inputs that may be expressions, in the order in which Python evaluates them."""
        # The one spells its operand twice. The other may block, with temporaries still alive.
        if call.kernel is syntax.BOUND or call.kernel.custom:
            return []
        # Python blames a failed attribute on the last line of its holder, so that stays a name.
        is_named = call.kernel.method or call.kernel.attribute or self.in_place_symbol(call)
        args = call.args[1:] if is_named else call.args
        if self.is_assignment(call):
            return list(slots((args[-1], args[:-1])))
        return list(slots((args, dict(call.kwargs))))

    def spell(self, call: Call, operands: Sequence[str]) -> str:
        """An expression or, for an assignment, a statement."""
        kernel = call.kernel
        args = [self.argument(arg, operands) for arg in call.args]
        if self.may_reuse_operands(call):
            listed = ", ".join([*args, *(self.argument(x, operands) for x in call.kwargs.values())])
            if (ufunc := elementwise_ufunc(call)) is None:
                return f"buffers.roll([{listed}])"
            return (
                f"buffers.apply({self.name_of(ufunc)}, {self.name_of(kernel.function)}, [{listed}])"
            )
        args += self._keywords(call, operands)
        if not self._has_syntax(call):
            return f"{self.name_of(call.function)}({', '.join(args)})"
        is_small = call.light or kernel.inert or kernel.attribute or kernel.writes_first
        if (
            self.recycles
            and not is_small
            and (not kernel.operator or kernel is OPERATORS["matmul"])
        ):
            return f"buffers.allocating({self.name_of(kernel.function)}, {', '.join(args)})"
        if kernel in (OPERATORS["getitem"], _SET_ITEM):
            target = f"{args[0]}[{self._subscript(call.args[1], operands)}]"
            return " = ".join([target, *args[2:]])
        if kernel.operator:
            if kernel.module == "operator":
                args = [_literal(arg) or text for arg, text in zip(call.args, args, strict=True)]
            return kernel.operator.format(*args)
        if kernel.attribute:
            return " = ".join([f"({args[0]}).{kernel.attribute}", *args[1:]])
        if kernel.method or kernel is syntax.CALL:
            callee = f"({args[0]}).{kernel.method}" if kernel.method else args[0]
            return f"{callee}({', '.join(args[1:])})"
        return f"{self.name_of(kernel.function)}({', '.join(args)})"

    def argument(self, template: Any, operands: Sequence[str]) -> str:
        kind = type(template)
        if kind is Slot:
            return str(operands[template.index])
        if kind is slice:
            parts = (template.start, template.stop, template.step)
            return f"slice{self.argument(parts, operands)}"
        if not nests.is_nest(template):
            return self.name_of(template.value if kind is Verbatim else template)
        items = [self.argument(template[key], operands) for key in nests.keys(template)]
        if kind is dict:
            pairs = zip(template, items, strict=True)
            return "{" + ", ".join(f"{self.name_of(key)}: {item}" for key, item in pairs) + "}"
        listing = "".join(f"{item}, " for item in items)
        if kind is list:
            return f"[{listing}]"
        return f"({listing})" if kind is tuple else f"{self.name_of(kind._make)}(({listing}))"

    def _has_syntax(self, call: Call) -> bool:
        kernel = call.kernel
        name = kernel.attribute or kernel.method
        return (call.errstate == self.errstate or kernel.inert) and (not name or _is_plain(name))

    def _keywords(self, call: Call, operands: Sequence[str]) -> list[str]:
        if all(map(_is_plain, call.kwargs)):
            return [f"{name}={self.argument(x, operands)}" for name, x in call.kwargs.items()]
        return [f"**{self.argument(dict(call.kwargs), operands)}"]

    def _subscript(self, key: Any, operands: Sequence[str]) -> str:
        def spell(part: Any) -> str:
            if type(part) is not slice:
                return self.argument(part, operands)
            bounds = part.start, part.stop, part.step
            return ":".join("" if x is None else self.argument(x, operands) for x in bounds)

        return "".join(f"{spell(x)}, " for x in key) if type(key) is tuple and key else spell(key)
