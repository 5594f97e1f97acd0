"""Questions about a model's messages: their bodies, their order, and how far they expand."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, numpy_helper

MAX_DEPTH = 64
MAX_NODES = 200_000
_PORTS_PER_NODE = 16
"""A wide node is as much work as several."""

BODY_KINDS = (AttributeProto.GRAPH, AttributeProto.GRAPHS)

FunctionKey = tuple[str, str, str]


class Refusal(Exception):
    """What is wrong with a model, in words that can follow its file's name."""


def domain_of(message: Any) -> str:
    return "" if message.domain == "ai.onnx" else str(message.domain)


def callee(node: NodeProto) -> FunctionKey:
    return domain_of(node), node.op_type, node.overload


def bodies(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def tensors_of(attribute: AttributeProto) -> Iterator[TensorProto]:
    yield from (attribute.t, *attribute.tensors)
    for sparse in (attribute.sparse_tensor, *attribute.sparse_tensors):
        yield from (sparse.values, sparse.indices)


def plain_value(attribute: AttributeProto) -> Any:
    """An attribute as numbers or strings, a tensor's in a flat tuple. Any other gives `None`."""
    match attribute.type:
        case AttributeProto.INT:
            return attribute.i
        case AttributeProto.FLOAT:
            return attribute.f
        case AttributeProto.STRING:
            return attribute.s.decode()
        case AttributeProto.INTS:
            return tuple(attribute.ints)
        case AttributeProto.FLOATS:
            return tuple(attribute.floats)
        case AttributeProto.STRINGS:
            return tuple(text.decode() for text in attribute.strings)
        case AttributeProto.TENSOR:
            return tuple(numpy_helper.to_array(attribute.t).ravel().tolist())
    return None


def _reads(node: NodeProto) -> list[str]:
    """The names that a node takes from around it, for its bodies too."""
    names = list(node.input)
    for body in bodies(node):
        own = {value.name for values in (body.input, body.initializer) for value in values}
        own.update(name for inner in body.node for name in inner.output)
        used = [name for inner in body.node for name in _reads(inner)]
        names += [name for name in (*used, *(v.name for v in body.output)) if name not in own]
    return names


def in_order(nodes: Sequence[NodeProto], wanted: Iterable[str] | None = None) -> list[NodeProto]:
    """All nodes, or those that `wanted` needs, each after its producers.

    The format asks for that order, but some exporters do not keep to it.
    """
    nodes = list(nodes)
    makers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    if len(makers) < sum(bool(name) for node in nodes for name in node.output):
        raise Refusal("is damaged: two nodes give a value of the same name.")
    roots = range(len(nodes)) if wanted is None else [makers[x] for x in wanted if x in makers]
    finished: dict[int, None] = {}
    started: set[int] = set()
    pending = list(reversed(roots))
    while pending:
        index = pending.pop()
        if index < 0:
            finished[~index] = None
        elif index not in started:
            started.add(index)
            pending += [~index, *(makers[x] for x in _reads(nodes[index]) if x in makers)]
        elif index not in finished:
            raise Refusal(f"is damaged: a {nodes[index].op_type} node depends on its own result.")
    return [nodes[index] for index in finished]


def check_size(nodes: int, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise Refusal(f"is too deeply nested: bodies and functions may go {MAX_DEPTH} levels deep.")
    if nodes > MAX_NODES:
        raise Refusal(f"is too large: with its functions expanded it has over {MAX_NODES:,} nodes.")


def check_expansion(graph: GraphProto, functions: dict[FunctionKey, FunctionProto]) -> None:
    """Refuse a model that inlining would blow up, in time that is linear in its file's size."""
    sizes: dict[FunctionKey, int | None] = {}

    def size(nodes: Sequence[NodeProto], depth: int) -> int:
        total = sum(1 + (len(node.input) + len(node.output)) // _PORTS_PER_NODE for node in nodes)
        check_size(total, depth)
        for node in nodes:
            total += sum(size(body.node, depth + 1) for body in bodies(node))
            if (key := callee(node)) in functions:
                if key not in sizes:
                    sizes[key] = None
                    sizes[key] = size(functions[key].node, depth + 1)
                if (expanded := sizes[key]) is None:
                    raise Refusal(f"is too deeply nested: the function {key[1]} is recursive.")
                total += expanded
            check_size(total, depth)
        return total

    size(graph.node, 0)
