"""From a file to its nodes, and which of them some outputs need."""

import graphlib
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from tensorboardX.proto import graph_pb2  # type: ignore[import-untyped]

from dataflow.errors import FormatError, TooNewError

MAX_FILE_BYTES = (1 << 31) - 1
MAX_NODES = 200_000
CONSUMER_VERSION = 2000
"""A GraphDef names the oldest version of the format that may read it."""

_TEXT = re.compile(rb"(?:\s|#[^\n]*+\n)*+(?:node|versions|library)\s*:?\s*[{<]")
_SAVED_MODEL = b"\x08\x01\x12"
"""Its schema version, and the tag of its first MetaGraphDef."""
_FREEZE = "Freeze it with tf.compat.v1.graph_util.convert_variables_to_constants, and load that."
_TENSOR = re.compile(r"(.*):([0-9]{1,9})", re.DOTALL)
_FLOW_OPS = {"Enter", "Merge", "Switch", "NextIteration", "Exit", "Identity"}


class TensorName(NamedTuple):
    """One output of a node, as in `add:0`."""

    node: str
    port: int = 0

    @classmethod
    def named(cls, name: str) -> "TensorName":
        match = _TENSOR.fullmatch(name)
        return cls(match[1], int(match[2])) if match else cls(name)


class NodeDef(NamedTuple):
    """One node of a TensorFlow graph, with its inputs parsed."""

    name: str
    op: str
    inputs: list[TensorName]
    controls: list[str]
    attr: Any
    position: int

    @property
    def producers(self) -> list[str]:
        return [tensor.node for tensor in self.inputs] + self.controls


Nodes = dict[str, NodeDef]


def contents(path: Path) -> bytes:
    if path.is_dir():
        raise FormatError(f"{path} is a folder. Is it a SavedModel? {_FREEZE}")
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise FormatError(f"{path} is too large: {size:,} bytes, of at most {MAX_FILE_BYTES:,}.")
    return path.read_bytes()


def parse(data: bytes, file: str) -> Nodes:
    """The nodes in the file's order. Raises whatever a damaged file makes it raise."""
    if data.startswith(_SAVED_MODEL):
        raise FormatError(f"{file} is a SavedModel, and not a frozen GraphDef. {_FREEZE}")
    if _TEXT.match(data[:65536]):
        raise FormatError(
            f"{file} is a text proto. Write the GraphDef in binary form, with "
            "tf.io.write_graph(..., as_text=False)."
        )
    proto = graph_pb2.GraphDef.FromString(data)
    if proto.versions.min_consumer > CONSUMER_VERSION:
        raise TooNewError(
            f"{file} is too new: it needs GraphDef version {proto.versions.min_consumer}, and this "
            f"release reads up to {CONSUMER_VERSION}. Upgrade dataflow-frames."
        )
    if len(proto.node) > MAX_NODES:
        raise FormatError(
            f"{file} is too large: {len(proto.node):,} nodes, of at most {MAX_NODES:,}."
        )
    nodes = {node.name: _node(node, position) for position, node in enumerate(proto.node, 1)}
    if not nodes or len(nodes) < len(proto.node):
        raise ValueError("two nodes have one name" if nodes else "it has no nodes")
    for node in nodes.values():
        if not node.name or not node.op:
            raise ValueError(f"node number {node.position} lacks a name or an op")
        if absent := [name for name in node.producers if name not in nodes]:
            raise ValueError(f"{node.name} takes the input {absent[0]}, which is not there")
    return nodes


def _node(proto: Any, position: int) -> NodeDef:
    inputs = [TensorName.named(name) for name in proto.input if not name.startswith("^")]
    controls = [name[1:] for name in proto.input if name.startswith("^")]
    plain = proto.op.removeprefix("Ref")  # Without variables, a reference is a value.
    op = plain if plain in _FLOW_OPS else proto.op
    return NodeDef(proto.name, op, inputs, controls, proto.attr, position)


def ancestors(
    nodes: Nodes, roots: Iterable[str], follow: Callable[[NodeDef], Iterable[str]]
) -> set[str]:
    """The roots and all that `follow` leads to."""
    found = set(roots)
    pending = list(found)
    while pending:
        new = set(follow(nodes[pending.pop()])) - found
        found |= new
        pending += new
    return found


def in_order(nodes: Nodes, wanted: Iterable[str]) -> list[NodeDef]:
    """What the wanted nodes need, each after its inputs, apart from a loop's back edges."""
    needed = ancestors(nodes, wanted, lambda node: node.producers)
    forward = {
        name: [other for other in node.producers if nodes[other].op != "NextIteration"]
        for name, node in nodes.items()
        if name in needed
    }
    return [nodes[name] for name in graphlib.TopologicalSorter(forward).static_order()]


def loose_ends(nodes: Nodes) -> list[NodeDef]:
    """The nodes that nothing consumes, but for those inside a loop or a branch."""
    depths: dict[str, int] = {}
    for node in in_order(nodes, nodes):
        depth = max((depths.get(name, 0) for name in node.producers), default=0)
        if node.op == "Merge":
            depth -= all(nodes[name].op != "NextIteration" for name in node.producers)
        # A value passes an Enter and a Switch on its way to an Exit.
        depths[node.name] = max(depth + {"Enter": 1, "Switch": 1, "Exit": -2}.get(node.op, 0), 0)
    consumed = {name for node in nodes.values() for name in node.producers}
    return [node for name, node in nodes.items() if name not in consumed and not depths[name]]
