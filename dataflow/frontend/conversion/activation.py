"""One call of a function while it is being converted: its variables, and the way to its syntax."""

import ast
import builtins
import contextlib
import functools
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from types import CellType, CodeType
from typing import Any

from dataflow.errors import TraceError
from dataflow.frontend.conversion.environment import ABSENT, GuardedEnvironment, Same
from dataflow.frontend.conversion.names import Names
from dataflow.frontend.conversion.packages import LIBRARIES, module_package
from dataflow.frontend.conversion.sources import Definition
from dataflow.frontend.conversion.symbolic_values import (
    FALSE,
    NONE,
    TRUE,
    UNBOUND,
    UNREACHED,
    Builder,
    Dynamic,
    Origin,
    Static,
    SymbolicValue,
    active_scope,
    may_be_unbound,
)
from dataflow.graph.nodes import Graph, While
from dataflow.ops.base import Verbatim
from dataflow.ops.library import syntax
from dataflow.ops.source import Source, Span

# Control flow is kept in variables of our own, whose names start with a dot.
SKIPS = ".skips"
"""The rest of the block is skipped, after `continue`, `break` or `return`."""
STOPS = ".stops"
"""The loop ends after this iteration."""
RETURNED = ".returned"
RESULT = ".result"
_FILLED = ".filled"

NodePath = tuple[ast.expr, ...]
"""An expression, after the calls that lead into the helper that it is in."""


def is_hidden(name: str) -> bool:
    """Whether a variable is one of our own, which no message shows."""
    return name.startswith((".", "_df_"))


@dataclass(frozen=True)
class CellVariable:
    """A variable that lives in a cell: one of the graph's, or one of a real closure."""

    cell: Dynamic | CellType
    is_filled: Callable[[], bool] = lambda: False
    """Whether it certainly holds a value at this point of the program."""
    argument: Dynamic | None = None
    """For a stand-in's cell: the parameter by which each run gives the real one."""


@dataclass(frozen=True)
class Callee:
    """A function that can be inlined."""

    definition: Definition
    name: str
    code: CodeType
    """That of the outermost function around it."""
    globals: dict[str, Any]
    free: Mapping[str, SymbolicValue | CellVariable]
    defaults: Callable[[str], SymbolicValue | None]
    optional: Container[str] = ()
    """The parameters that have defaults."""
    qualified_name: str = ""


@dataclass
class Conversion:
    """What all activations of one conversion share."""

    builder: Builder
    environment: GuardedEnvironment
    package: str
    stack: list[Definition] = field(default_factory=list)
    attempts: int = 0
    """How many are under way: see `Activation.attempt`."""


class Activation:
    """One call of a function that is being converted, with the symbolic value of each variable."""

    def __init__(self, conversion: Conversion, callee: Callee, caller: Source | None) -> None:
        self.conversion, self.callee, self.caller = conversion, callee, caller
        self.builder, self.environment = conversion.builder, conversion.environment
        self.emit = self.builder.emit
        self.is_async = any(isinstance(d, ast.AsyncFunctionDef) for d in conversion.stack)
        self.names = Names(callee.definition, self.is_builtin)
        self.variables: dict[Any, SymbolicValue] = {SKIPS: FALSE, RETURNED: FALSE, RESULT: NONE}
        self.has_raised = False
        self.noted: dict[NodePath, str] = {}
        """The operands of comparisons that samples show, and the variables that keep them."""
        self.evaluating: ast.expr | None = None
        self.boxes = {
            name: CellVariable(
                self.emit(syntax.NEW_CELL, name), functools.partial(self._is_filled, name)
            )
            for name in sorted(self.names.boxed)
        }

    @contextlib.contextmanager
    def at(self, node: ast.expr | ast.stmt) -> Iterator[None]:
        before = self.builder.source
        # Python blames a method call or an attribute on the line of its name.
        named = node.func if isinstance(node, ast.Call) else node
        line = named.end_lineno if isinstance(named, ast.Attribute) else None
        self.builder.source = Source(self.callee.code.co_filename, line or node.lineno).within(
            getattr(self.callee.definition, "name", "<lambda>"),
            Span(*(getattr(node, name) or 0 for name in Span._fields)),
            self.caller,
        )
        yield
        self.builder.source = before

    def evaluate(self, node: ast.expr) -> SymbolicValue:
        outer, self.evaluating = self.evaluating, node
        try:
            with self.at(node):
                item = expression(node, self)
        finally:
            self.evaluating = outer
        if variable := self.noted.get((node,)):
            self.variables[variable] = item
        return item

    @contextlib.contextmanager
    def noting_in(self, callee: "Activation") -> Iterator[None]:
        """Have the helper that is being called keep those noted operands that stand in it."""
        lent = {}
        for (first, *rest), variable in self.noted.items():
            if rest and first is self.evaluating and variable in self.variables:
                key = callee.noted[tuple(rest)] = f".{len(callee.noted)}"
                callee.variables[key], lent[variable] = self.variables[variable], key
        yield
        if not callee.has_raised:
            self.variables |= {variable: callee.variables[key] for variable, key in lent.items()}

    def peek(self, node: ast.expr) -> Any:
        """The fixed object that a name or a dotted name stands for, or else `ABSENT`."""
        root = node
        while isinstance(root, ast.Attribute):
            root = root.value
        if not isinstance(root, ast.Name):
            return ABSENT
        nodes, variables = active_scope().nodes, dict(self.variables)
        count, item = len(nodes), self.evaluate(node)
        del nodes[count:]
        self.variables = variables
        return item.value if isinstance(item, Static) else ABSENT

    @property
    def is_in_library(self) -> bool:
        return module_package(self.callee.globals) in LIBRARIES

    def may_apply(self, rule: bool) -> bool:
        """A library's function may branch into all of that library, so less of it is converted."""
        return rule and not self.is_in_library

    def attempt(
        self,
        convert: Callable[[], SymbolicValue | None],
        is_worthwhile: Callable[[While], bool] = bool,
    ) -> SymbolicValue | None:
        """Convert code that could also be one op. Unless that yields a loop, undo it all."""
        conversion, builder, nodes = self.conversion, self.builder, active_scope().nodes
        counts = len(nodes), len(conversion.stack), len(self.environment.guards)
        before = (
            dict(self.variables),
            self.has_raised,
            builder.source,
            builder.errstate,
            builder.size,
        )
        conversion.attempts += 1
        try:
            result = convert()
        except TraceError:
            result = None
        finally:
            conversion.attempts -= 1
        ops = (node.op for node in Graph([], nodes[counts[0] :], []).nodes)
        if result is not None and any(isinstance(op, While) and is_worthwhile(op) for op in ops):
            return result
        del nodes[counts[0] :], conversion.stack[counts[1] :]
        self.environment.forget_since(counts[2])
        self.variables, self.has_raised, builder.source, builder.errstate, builder.size = before
        return None

    def is_builtin(self, name: str) -> bool:
        return name not in self.callee.free and name not in self.callee.globals

    def is_plain_local(self, name: str) -> bool:
        return name.startswith(".") or (name in self.names.locals and name not in self.boxes)

    def find(self, name: str) -> SymbolicValue | CellVariable | None:
        """Where a name's value is. `None` for a global."""
        if self.is_plain_local(name):
            return self.variables.get(name, UNBOUND)
        if name in self.names.globals:
            return None
        return self.boxes.get(name) or self.callee.free.get(name)

    def load(self, name: str) -> SymbolicValue:
        place = self.find(name)
        if place is None:
            return self._load_global(name)
        failure = syntax.unbound(name, is_local=name in self.names.locals)
        if isinstance(place, CellVariable):
            return self._load_cell(place, name, failure)
        if not may_be_unbound(place):
            return place
        checked = self.emit(syntax.BOUND, self.builder.ref(place), UNBOUND, failure)
        if self.is_plain_local(name):
            self.variables[name] = checked
        return checked

    def store(self, name: str, item: SymbolicValue) -> None:
        place = self.find(name)
        if isinstance(item, Dynamic) and not is_hidden(name):
            item.name_after(name)
        if place is None:
            namespace = self.environment.namespace(self.callee.globals)
            self.emit(syntax.set_attribute_kernel(name), Verbatim(namespace), item)
        elif not isinstance(place, CellVariable):
            self.variables[name] = item
        elif isinstance(place.cell, Dynamic):
            self.emit(syntax.SET_CELL, place.cell, item)
            self.variables[_FILLED, name] = TRUE
        else:
            self.emit(syntax.set_attribute_kernel("cell_contents"), Verbatim(place.cell), item)

    def branch(
        self,
        predicate: SymbolicValue,
        if_true: Callable[[], SymbolicValue | None],
        if_false: Callable[[], SymbolicValue | None],
    ) -> SymbolicValue:
        """Convert both sides of a decision, join their variables, and give what they give."""
        if not isinstance(predicate, Dynamic):
            taken = if_true if getattr(predicate, "value", predicate) else if_false
            return NONE if (given := taken()) is None else given
        before, raised = self.variables, []

        def side(convert: Callable[[], SymbolicValue | None]) -> dict[Any, SymbolicValue]:
            self.variables, self.has_raised = dict(before), False
            given = convert()
            raised.append(self.has_raised)
            return {} if self.has_raised else self.variables | {0: NONE if given is None else given}

        joined = self.builder.branch(
            predicate,
            lambda: side(if_true),
            lambda: side(if_false),
            absent=lambda variables: UNBOUND if variables else UNREACHED,
        )
        self.has_raised = all(raised)
        self.variables = before if self.has_raised else joined
        return joined.pop(0, NONE)

    def _is_filled(self, name: str) -> bool:
        return self.variables.get((_FILLED, name)) is TRUE and name not in self.names.deleted

    def _load_cell(self, box: CellVariable, name: str, failure: syntax.Failure) -> SymbolicValue:
        cell = box.cell
        if isinstance(cell, Dynamic) and box.is_filled():
            return self.emit(syntax.FILLED_CELL_VALUE, cell)
        if isinstance(cell, Dynamic):
            return self.emit(syntax.CELL_VALUE, cell, failure)
        if box.argument and box.argument.origin:
            found = self._read(box.argument, box.argument.origin, "cell_contents", name)
        else:
            found = self._read(Verbatim(cell), Origin(name, lambda _: cell), "cell_contents", name)
        return found or self.emit(syntax.UNKNOWN_CELL_VALUE, Verbatim(cell), failure)

    def _load_global(self, name: str) -> SymbolicValue:
        namespace = self.environment.namespace(self.callee.globals)
        origin = Origin(name, lambda _: namespace)
        found = self._read(Verbatim(namespace), origin, name, name)
        is_builtin = self.is_builtin(name) and name not in self.names.rebound
        if found is None and is_builtin and hasattr(builtins, name):
            self.environment.assume(Origin(name, lambda _: getattr(builtins, name, ABSENT)), Same)
            return Static(getattr(builtins, name))
        return found or self.emit(syntax.UNKNOWN_GLOBAL, Verbatim(self.callee.globals), name)

    def _read(
        self, holder: Verbatim | Dynamic, origin: Origin, attribute: str, name: str
    ) -> SymbolicValue | None:
        """A name that this very function assigns may come to hold anything."""
        if name in self.names.rebound:
            return None
        return self.environment.attribute(holder, origin, attribute, name)


@functools.singledispatch
def expression(node: ast.expr, activation: Activation) -> SymbolicValue:
    """Convert an expression. Each kind of syntax registers its own way."""
    raise NotImplementedError


@functools.singledispatch
def statement(node: ast.stmt, activation: Activation) -> None:
    """The same for a statement."""
    raise NotImplementedError
