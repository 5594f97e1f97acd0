"""A graph as text, with one line for each node. It is for reading, and nothing parses it."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from dataflow.ops.base import Call, Constant, fill
from dataflow.ops.control import Enter
from dataflow.ops.source import shortened
from dataflow.values import nests
from dataflow.values.abstract_types import is_immutable
from dataflow.values.arrays import is_dense

if TYPE_CHECKING:
    from dataflow.graph.nodes import Graph, Node, Value

_BODIES = {"While": ("test", "step"), "Cond": ("if_false", "if_true")}
_INDENT = "  "


class _Text(str):
    """A name among a call's arguments, which shows without quotes."""


def to_text(graph: "Graph") -> str:
    """Each node as `name = op(arguments)`, with the bodies of loops and branches indented."""
    title = f"graph {graph.signature.name}" if graph.signature else "body"
    return "\n".join(_Printer(graph).body(graph, title, ""))


class _Printer:
    def __init__(self, graph: "Graph") -> None:
        self._names: dict[Node, str] = {}
        taken: Counter[str] = Counter()
        for node in graph.nodes:
            name = node.name if node.name.isprintable() else ascii(node.name)
            self._names[node] = f"{name}#{taken[name] + 1}" if taken[name] else name
            taken[name] += 1

    def body(self, graph: "Graph", title: str, indent: str) -> Iterator[str]:
        yield f"{indent}{title}({', '.join(self._names[node] for node in graph.parameters)}):"
        indent += _INDENT
        for node in graph.body:
            after = f" after {self._values(node.after)}" if node.after else ""
            yield f"{indent}{self._names[node]} = {self._operation(node)}{after}"
            bodies = getattr(node.op, "graphs", ())
            for name, inner in zip(_BODIES.get(node.op.kind, ()), bodies, strict=False):
                yield from self.body(inner, name, indent + _INDENT)
        yield f"{indent}return {self._values(graph.results)}".rstrip()

    def _operation(self, node: "Node") -> str:
        op = node.op
        if isinstance(op, Constant):
            return _literal(op.value)
        if isinstance(op, Call):
            inputs = [_Text(self._values([value])) for value in node.inputs]
            arguments = [_literal(fill(template, inputs)) for template in op.args]
            arguments += [f"{key}={_literal(fill(x, inputs))}" for key, x in op.kwargs.items()]
            return f"{op.kind}({', '.join(arguments)})"
        kind = "Enter invariant" if isinstance(op, Enter) and op.invariant else type(op).__name__
        return f"{kind}({self._values(node.inputs)})"

    def _values(self, values: "tuple[Value, ...] | list[Value]") -> str:
        return ", ".join(
            self._names.get(node, node.name) + (f".{port}" if node.op.outputs > 1 else "")
            for node, port in values
        )


def _literal(value: Any) -> str:
    """A short form of a constant. No `repr` of the user's runs for it."""
    if type(value) is _Text:
        return value
    if type(value) is slice:
        return f"slice{_literal((value.start, value.stop, value.step))}"
    if isinstance(value, dict) and nests.is_nest(value):
        return f"{{{', '.join(f'{_literal(k)}: {_literal(x)}' for k, x in value.items())}}}"
    if nests.is_nest(value):
        items = ", ".join(map(_literal, value))
        return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
    if is_dense(value):
        return f"<{value.dtype} {list(value.shape)}>"
    is_huge = type(value) is int and value.bit_length() > 1000
    if is_immutable(value) and not is_huge and type(value).__module__ in ("builtins", "numpy"):
        return shortened(repr(value))
    return f"<{type(value).__name__}>"
