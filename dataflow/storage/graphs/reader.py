"""Reads a `.dfg` file, and trusts none of it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from dataflow.errors import FormatError, reading_file
from dataflow.frontend.tracing.loops import MAX_PARALLEL_ITERATIONS
from dataflow.graph.builder import MAX_DEPTH
from dataflow.graph.nodes import Compound, Cond, Graph, Node, Value, While, loop_op
from dataflow.ops import control
from dataflow.ops.base import Call, Constant, Op, Parameter, Token, fill, slots
from dataflow.ops.library import intrinsics, known
from dataflow.ops.library.loadable import TYPE_TESTS
from dataflow.storage import archive
from dataflow.storage.codec import Decoder
from dataflow.storage.graphs.constants import check_size
from dataflow.storage.graphs.kernels import Kernels, Ops
from dataflow.storage.graphs.signatures import read_kind, read_signature, read_source
from dataflow.storage.graphs.templates import LITERALS, read_template
from dataflow.values import nests
from dataflow.values.arrays import is_mutable, owner

FORMAT = archive.Format("dataflow graph", 1)

MAX_NODES = 2_000_000
_MAX_DEPTH = 2 * MAX_DEPTH  # The optimizer may put a branch around what it hoists.

_PLAIN_OPS: dict[str, Callable[[], Op]] = {
    op.__name__: op
    for op in (
        Parameter,
        Token,
        control.Switch,
        control.LoopCond,
        control.NextIteration,
        control.Exit,
    )
}
_ARITIES = {
    **dict.fromkeys(["Constant", "Parameter"], 0),
    **dict.fromkeys(["Enter", "Exit", "LoopCond", "NextIteration"], 1),
    "Switch": 2,
}


def read(path: Path, ops: Ops) -> Graph:
    kernels = Kernels(ops, str(path))
    with open(path, "rb") as file:
        document, arrays = archive.read(file, FORMAT, str(path))
    with reading_file(str(path), FORMAT.name):
        check_size(document["values"], str(path))
        values = Decoder(document["values"], arrays, LITERALS)
        loops = [*map(_loop, document["loops"])]
        graph = _Reader(str(path), values, loops, kernels).whole(document)
        kernels.check()
    return graph


def problem_with(graph: Graph) -> tuple[Node, str] | None:
    """A node of this body that could call something that the table has not marked as safe."""
    for node in graph.body:
        kernel = node.op.kernel if isinstance(node.op, Call) else None
        producers = (value.node.op for value in node.inputs)
        takes_class = any(isinstance(op, Call) and op.kernel in TYPE_TESTS for op in producers)
        if takes_class and kernel is not intrinsics.EXPECT:
            return node, "it takes a class"
    classes = (v.node for v in graph.results if getattr(v.node.op, "kernel", None) in TYPE_TESTS)
    return next(((node, "it gives a class") for node in classes), None)


def _loop(saved: dict[str, Any]) -> control.Loop:
    window = int(saved["parallel_iterations"])
    _require(1 <= window <= MAX_PARALLEL_ITERATIONS, "parallel_iterations is out of range")
    flags = bool(saved["capped"]), bool(saved["is_plain"]), bool(saved.get("is_speculative"))
    source, is_measured = read_source(saved["source"]), bool(saved.get("is_measured"))
    return control.Loop(str(saved["name"]), source, str(saved["kind"]), window, *flags, is_measured)


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _optional_text(value: Any) -> str | None:
    return None if value is None else str(value)


class _Reader:
    def __init__(
        self, file: str, values: Decoder, loops: list[control.Loop], kernels: Kernels
    ) -> None:
        self._file, self._values, self._loops, self._kernels = file, values, loops, kernels
        self._count = 0

    def whole(self, saved: dict[str, Any]) -> Graph:
        graph = self._graph(saved["graph"], 0)
        graph.signature = signature = read_signature(saved["signature"], self._values)
        count = len(graph.parameters)
        indexes = [*(index for index, _ in signature.facts), *signature.memory_groups]
        is_fitting = signature.complete or [*slots(signature.arguments)] == [*range(count)]
        _require(is_fitting and len(signature.kinds) == count, "its arguments do not fit it")
        _require(all(0 <= index < count for index in indexes), "it describes an unknown input")
        fill(signature.result, graph.results)
        constants = [node.op.value for node in graph.nodes if isinstance(node.op, Constant)]
        arrays = map(owner, filter(is_mutable, nests.leaves(constants)))
        signature.constant_memory = {id(array): array for array in arrays}
        for index, part in saved["assumed"]:
            kind = read_kind(part, self._values)
            _require(kind and 0 <= index < count, "it assumes an unknown input")
            graph.assumed |= {int(index): kind} if kind else {}
        graph.general = saved["general"] and self.whole(saved["general"])
        return graph

    def _graph(self, saved: dict[str, Any], depth: int) -> Graph:
        rows, count = saved["nodes"], saved["parameters"]
        self._count += len(rows)
        if depth > _MAX_DEPTH or self._count > MAX_NODES:
            raise FormatError(
                f"{self._file} is too large or too deeply nested: a graph may have {MAX_NODES:,} "
                f"nodes, in {_MAX_DEPTH} levels of loops and branches."
            )
        nodes = [
            Node(self._op(row, depth), (), str(row["name"]), read_source(row["source"]))
            for row in rows
        ]

        def values(references: list[list[int]], before: int) -> tuple[Value, ...]:
            for number, port in references:
                is_earlier = number < before or isinstance(nodes[number].op, control.NextIteration)
                _require(number >= 0 and is_earlier, "a node uses one that comes later")
                _require(port in range(nodes[number].op.outputs), "a node has no such output")
            return tuple(Value(nodes[number], int(port)) for number, port in references)

        for number, (node, row) in enumerate(zip(nodes, rows, strict=True)):
            node.inputs, node.after = (values(row.get(k, []), number) for k in ("inputs", "after"))
            node.reads, node.writes = (
                frozenset(map(int, row.get(k, []))) for k in ("reads", "writes")
            )
            node.moved_from = tuple(map(str, row.get("moved_from", [])))
            _require(isinstance(node.op, Parameter) == (number < count), "a parameter is misplaced")
            _require(not (depth and isinstance(node.op, control.Primitive)), "a body is hand-wired")
            _require(_is_wired(node), "a node has the wrong inputs")
        graph = Graph(nodes[:count], nodes[count:], [*values(saved["results"], len(nodes))])
        _require(not problem_with(graph), "it passes on a class")
        return graph

    def _op(self, saved: dict[str, Any], depth: int) -> Op:
        match saved["op"]:
            case "Call":
                return self._call(saved)
            case "Constant":
                return Constant(self._values.get(saved["value"]))
            case "Enter":
                return control.Enter(self._loops[saved["loop"]], bool(saved["invariant"]))
            case "Merge":
                return control.Merge(_optional_text(saved["variable"]))
            case "While" | "Cond" as kind:
                first, second = (self._graph(graph, depth + 1) for graph in saved["graphs"])
                if kind == "Cond":
                    return Cond((first, second), frozenset(map(int, saved["tested"])))
                variables = [*map(_optional_text, saved["variables"])]
                return loop_op((first, second), self._loops[saved["loop"]], variables)
        return _PLAIN_OPS[saved["op"]]()

    def _call(self, saved: dict[str, Any]) -> Call:
        name, in_order = str(saved["kernel"]), bool(saved["in_order"])
        if "custom" in saved:
            kernel = self._kernels.custom(name, saved["custom"], in_order=in_order)
        elif "named_tuple" in saved:
            found = known.known_kernel(self._values.get(saved["named_tuple"]))
            if not found or found.name != "python.named_tuple":
                raise ValueError("a named tuple's class is none")
            kernel = found
        else:
            kernel = self._kernels.library(name, is_pure=bool(saved["pure"]))
        args, kwargs = (read_template(saved[key], self._values) for key in ("args", "kwargs"))
        _require(
            type(args) is tuple and {*map(type, kwargs.keys())} <= {str}, "a call is malformed"
        )
        if errstate := saved["errstate"]:
            _require(errstate.keys() <= {"all", *np.geterr()}, "an errstate is malformed")
        impure = None if saved["impure"] is None else bool(saved["impure"])
        return Call(kernel, args, kwargs, errstate or None, in_order, impure, bool(saved["light"]))


def _is_wired(node: Node) -> bool:
    op, count = node.op, len(node.inputs)
    if isinstance(op, Call):
        return [*slots((op.args, dict(op.kwargs)))] == [*range(count)]
    if not isinstance(op, Compound):
        return count == _ARITIES.get(op.kind, count) and bool(count or op.kind != "Merge")
    first, second = op.graphs
    if isinstance(op, While):
        gives = bool(first.results) and 0 < len(second.results) == len(op.variables) <= count
    else:
        gives, count = len(first.results) == len(second.results), count - 1
    return gives and len(first.parameters) == len(second.parameters) == count
