"""`save`: a graph as a `.dfg` file. docs/files.md describes the format."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from dataflow.errors import FormatError
from dataflow.frontend.conversion.environment import HasField
from dataflow.graph.guards import HasAbstractType, IsFixed, Overlaps
from dataflow.graph.nodes import Cond, Graph, Node, While
from dataflow.ops.base import Call, Constant, Kernel
from dataflow.ops.control import Enter, Loop, Merge
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library.custom import users_function
from dataflow.ops.library.loadable import INDEX_TRICKS
from dataflow.ops.library.syntax import INDEX_TRICK
from dataflow.storage import archive
from dataflow.storage.codec import Encoder, Unsavable
from dataflow.storage.graphs.constants import check_size
from dataflow.storage.graphs.kernels import library_kernel, traits_of
from dataflow.storage.graphs.reader import FORMAT, problem_with
from dataflow.storage.graphs.signatures import write_kind, write_signature
from dataflow.storage.graphs.templates import LITERALS, write_template
from dataflow.values.abstract_types import may_hold
from dataflow.values.handlers import ValueCategory


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Write a graph to a `.dfg` file, with its constants. The file appears whole or not at all.

    It holds no code: a custom op is saved by its name, and `load` must be given it.
    """
    if not isinstance(graph, Graph) or graph.signature is None:
        raise TypeError(f"Expected a graph from df.trace(fn, *args), not {type(graph).__name__}.")
    path = Path(path)
    if path.suffix.lower() != ".dfg":
        raise FormatError(f"A graph is saved in our own format, so end {path} in .dfg.")
    writer = _Writer()
    document = writer.whole(graph)
    rows, arrays = writer.values.finish()
    check_size(rows, str(path))
    with archive.replacing(path) as file:
        archive.write(file, FORMAT, document | {"loops": writer.loops, "values": rows}, arrays)


class _Writer:
    def __init__(self) -> None:
        self.values = Encoder(LITERALS)
        self.loops: list[dict[str, Any]] = []
        self._loop_numbers: dict[Loop, int] = {}
        self._ops: dict[str, Any] = {}

    def whole(self, graph: Graph) -> dict[str, Any]:
        assert graph.signature is not None
        signature = graph.signature
        if guard := next((g for g in signature.guards if not _is_savable(g.holds)), None):
            raise FormatError(
                f"The graph of {signature.name} cannot be saved: it depends on {guard.subject}, "
                "which is an object of yours, or has changed. Pass plain data, and trace it again."
            )
        with _naming(f"an argument or the result of {signature.name} ({signature.source})"):
            saved = {"signature": write_signature(signature, self.values)}
        assumed = [[index, write_kind(kind, self.values)] for index, kind in graph.assumed.items()]
        general = graph.general and self.whole(graph.general)
        return saved | {"graph": self._graph(graph), "assumed": assumed, "general": general}

    def _graph(self, graph: Graph) -> dict[str, Any]:
        nodes = graph.parameters + graph.body
        numbers = {node: number for number, node in enumerate(nodes)}

        def references(values: Any) -> list[tuple[int, int]]:
            return [(numbers[value.node], value.port) for value in values]

        saved = []
        for node in nodes:
            with _naming(f"a value used by {node}"):
                row = {"name": node.name, "source": node.source, **self._op(node)}
            optional = {
                "inputs": references(node.inputs),
                "after": references(node.after),
                "reads": sorted(node.reads),
                "writes": sorted(node.writes),
                "moved_from": node.moved_from,
            }
            saved.append(row | {key: value for key, value in optional.items() if value})
        if problem := problem_with(graph):
            _refuse(*problem)
        count = len(graph.parameters)
        return {"nodes": saved, "parameters": count, "results": references(graph.results)}

    def _op(self, node: Node) -> dict[str, Any]:
        op = node.op
        if isinstance(op, Call):
            return self._call(node, op)
        saved: dict[str, Any] = {"op": op.kind}
        if isinstance(op, Constant):
            saved["value"] = self.values.add(op.value)
        if isinstance(op, While | Cond):
            saved["graphs"] = [*map(self._graph, op.graphs)]
        if isinstance(op, While):
            saved |= {"loop": self._loop(op.loop), "variables": op.variables}
        if isinstance(op, Cond):
            saved["tested"] = sorted(op.tested)
        if isinstance(op, Enter):
            saved |= {"loop": self._loop(op.loop), "invariant": op.invariant}
        if isinstance(op, Merge):
            saved["variable"] = op.variable
        return saved

    def _loop(self, loop: Loop) -> int:
        if loop not in self._loop_numbers:
            self._loop_numbers[loop] = len(self.loops)
            self.loops.append({name: getattr(loop, name) for name in Loop.__slots__})
        return self._loop_numbers[loop]

    def _call(self, node: Node, call: Call) -> dict[str, Any]:
        kernel = call.kernel
        if kernel.result is ResultKind.OUTSIDE and not node.inputs:
            value = call.on_inputs()()
            return {"op": "Constant", "value": self.values.add(value)}
        args = call.args
        if kernel is INDEX_TRICK:
            args = (next(k for k, x in INDEX_TRICKS.items() if x is args[0].value), *args[1:])
        saved = {
            "op": "Call",
            "kernel": kernel.name,
            "pure": kernel.pure,
            "args": write_template(args, self.values),
            "kwargs": write_template(dict(call.kwargs), self.values),
            "errstate": call.errstate,
            "in_order": call.in_order,
            "impure": call.impure,
            "light": call.light,
        }
        if kernel.custom:
            self._note_op(node, kernel)
            return saved | {"custom": traits_of(kernel)}
        if kernel.name == "python.named_tuple":
            return saved | {"named_tuple": self.values.add(kernel.function)}
        if library_kernel(kernel.name, is_pure=kernel.pure) is None:
            _refuse(node, "it is not among the calls that a file may make")
        return saved

    def _note_op(self, node: Node, kernel: Kernel) -> None:
        function = users_function(kernel)
        if self._ops.setdefault(kernel.name, function) is not function:
            raise FormatError(
                f"{node.source}: two different ops are named {kernel.name}, and a file knows an op "
                "only by its name. Rename one."
            )


def _is_savable(holds: Callable[[Sequence[Any]], bool]) -> bool:
    """A guard about a global must hold now. One that looks into an argument cannot be kept."""
    if isinstance(holds, HasAbstractType | HasField):
        return not may_hold(holds.abstract_type, ValueCategory.OBJECT)
    try:
        return isinstance(holds, IsFixed | Overlaps) or holds([])
    except IndexError:
        return False


def _refuse(node: Node, problem: str) -> NoReturn:
    raise FormatError(
        f"{node.source}: {node.op.kind} cannot be saved, as {problem}. Put that code into a "
        "@df.op, and pass the op to df.load."
    )


@contextlib.contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except Unsavable as error:
        raise FormatError(
            f"The graph cannot be saved: {what} is or holds a {error.kind}, and a file holds only "
            "data. Use it inside a @df.op, and pass the op to df.load."
        ) from None
