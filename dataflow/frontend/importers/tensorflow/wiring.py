"""From TensorFlow's nodes to ours. The six primitives carry over one for one."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataflow.frontend.importers.tensorflow import kernels
from dataflow.frontend.importers.tensorflow.attributes import (
    ConstantReader,
    UnsupportedFeature,
    attribute,
)
from dataflow.frontend.importers.tensorflow.graphdef import NodeDef, Nodes, TensorName
from dataflow.graph.nodes import Node, Value
from dataflow.ops import control
from dataflow.ops.base import Call, Constant, Kernel, Op, Parameter, Slot, Token
from dataflow.ops.library import intrinsics, table
from dataflow.ops.source import Source

PLACEHOLDERS = ("Placeholder", "PlaceholderV2", "PlaceholderWithDefault")
MAX_OUTPUTS = 1 << 16

_IDENTITIES = ("Identity", "Snapshot", "DeepCopy", "StopGradient", "PreventGradient", "Print")
_PLAIN_PRIMITIVES = {
    "Switch": control.Switch,
    "LoopCond": control.LoopCond,
    "NextIteration": control.NextIteration,
    "Exit": control.Exit,
}
_QUIET = dict.fromkeys(("divide", "over", "under", "invalid"), "ignore")
"""TensorFlow overflows and gives NaNs without a warning."""

SUPPORTED = {*kernels.DEFINITIONS, *control.KINDS, *PLACEHOLDERS, *_IDENTITIES, "Const", "NoOp"}


class Gated(NamedTuple):
    """A value that is live only if these control inputs are.

    A TensorFlow Const is in the frame and the branch of its control inputs. Our constants are at
    hand everywhere, so whatever uses one takes over those inputs.
    """

    value: Value
    after: tuple[Value, ...] = ()


def output_count(node: NodeDef) -> int:
    if node.op not in kernels.DEFINITIONS:
        return {"NoOp": 0, "Switch": 2, "Merge": 2}.get(node.op, 1)
    count: Any = kernels.DEFINITIONS[node.op].outputs
    count = attribute(node, count) if isinstance(count, str) else count
    count = len(count) if isinstance(count, tuple) else count
    if not isinstance(count, int) or not 0 <= count <= MAX_OUTPUTS:
        raise ValueError(f"{node.name} claims {count} outputs")
    return count


class Wiring:
    """Takes nodes in order. Raises whatever a damaged graph makes it raise."""

    def __init__(self, nodes: Nodes, file: str) -> None:
        self.body: list[Node] = []
        self.parameters: dict[str, Node] = {}
        self.fallible: set[Node] = set()
        """The nodes that raise on some values."""
        self._nodes = nodes
        self._file = file
        self._constants = ConstantReader(file)
        self._loops: dict[str, control.Loop] = {}
        self._made: dict[str, Gated] = {}
        self._further: dict[TensorName, Value] = {}
        self._open_merges: list[NodeDef] = []

    def add(self, node: NodeDef) -> None:
        self._made[node.name] = self._translate(node)

    def close_loops(self) -> None:
        for node in self._open_merges:
            merge = self._made[node.name].value.node
            merge.inputs += tuple(self._made[tensor.node].value for tensor in self._back(node))

    def fetch(self, tensor: TensorName) -> Value:
        node, fetch = self._nodes[tensor.node], _call(kernels.FETCH, 1)
        return self._emit(node, fetch, [self._tensor(tensor)], suffix="/fetch")

    def parameter(self, node: NodeDef) -> Value:
        made = Node(Parameter(), (), node.name, self._source(node))
        return Value(self.parameters.setdefault(node.name, made))

    def _translate(self, node: NodeDef) -> Gated:
        if node.op == "Merge":
            return Gated(self._merge(node))
        inputs = [self._tensor(tensor) for tensor in node.inputs]
        after = tuple(value for name in node.controls for value in self._control(name))
        if node.op in kernels.DEFINITIONS:
            return Gated(self._kernel(node, inputs, after))
        if node.op == "Print":  # Its other inputs are what TensorFlow would log.
            after += tuple(v for x in inputs[1:] for v in _tokens(x))
            inputs = inputs[:1]
        expected = {"Switch": 2, "Const": 0, "NoOp": 0, "Placeholder": 0, "PlaceholderV2": 0}
        if len(inputs) != expected.get(node.op, 1):
            raise ValueError(f"the {node.op} {node.name} has {len(inputs)} inputs")
        if node.op == "Const":
            constant = self._emit(node, Constant(self._constants.read(node)))
            return Gated(constant, after) if len(after) < 2 else self._pass(node, constant, after)
        if node.op in _IDENTITIES:
            (given,) = inputs
            return self._pass(node, given.value, given.after + after) if after else given
        if node.op == "PlaceholderWithDefault":
            inputs.insert(0, Gated(self.parameter(node)))
            return Gated(self._emit(node, _call(kernels.FED_OR_DEFAULT, 2), inputs, after))
        if node.op in PLACEHOLDERS:
            return Gated(self.parameter(node))
        return Gated(self._emit(node, self._primitive(node), inputs, after))

    def _primitive(self, node: NodeDef) -> Op:
        if node.op != "Enter":
            return Token() if node.op == "NoOp" else _PLAIN_PRIMITIVES[node.op]()
        name = attribute(node, "frame_name")
        window = attribute(node, "parallel_iterations", control.PARALLEL_ITERATIONS)
        if not (isinstance(name, str) and name.strip("/") and type(window) is int and window > 0):
            raise ValueError(f"{node.name} has no valid frame_name or parallel_iterations")
        loop = self._loops.setdefault(name, control.Loop(name, self._source(node), "wired", window))
        return control.Enter(loop, bool(attribute(node, "is_constant")))

    def _kernel(self, node: NodeDef, inputs: list[Gated], after: tuple[Value, ...]) -> Value:
        kernel, signature, _, checks_from = kernels.DEFINITIONS[node.op]
        if not attribute(node, "incompatible_shape_error", True):
            kernel = kernels.FOR_ANY_SHAPES[node.op]
        try:
            attributes = _attributes(node, signature)
            signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise ValueError(f"the {node.op} {node.name} is malformed: {error}") from error
        slots = tuple(map(Slot, range(len(inputs))))
        value = self._emit(node, Call(kernel, slots, attributes, _QUIET), inputs, after)
        checked = [] if checks_from is None else inputs[checks_from:]
        if node.op == "Assert" or not all(isinstance(x.value.node.op, Constant) for x in checked):
            self.fallible.add(value.node)
        return value

    def _merge(self, node: NodeDef) -> Value:
        """Its control inputs only delay a Merge, dead or not. No kernel here can tell."""
        back = self._back(node)
        inputs = [self._tensor(tensor) for tensor in node.inputs if tensor not in back]
        if not inputs or any(tensor.port for tensor in back):
            raise ValueError(f"the Merge {node.name} has no valid inputs")
        self._open_merges += [node] if back else []
        tokens = [
            self._pass(node, *x, f"/input_{index}") if isinstance(x.value.node.op, Constant) else x
            for index, x in enumerate(inputs)
        ]
        return self._emit(node, control.Merge(node.name), tokens)

    def _back(self, merge: NodeDef) -> list[TensorName]:
        return [x for x in merge.inputs if self._nodes[x.node].op == "NextIteration"]

    def _value_index(self, node: NodeDef) -> Value:
        if self._back(node):
            raise UnsupportedFeature("the value_index of a loop's Merge")
        indices = []
        for index, value in enumerate(self._made[node.name].value.node.inputs):
            constant = self._emit(node, Constant(np.int32(index)), suffix=f"/index_{index}")
            indices.append(self._pass(node, constant, (value,), f"/chosen_{index}"))
        return self._emit(node, control.Merge(f"{node.name}:1"), indices, suffix=":1")

    def _tensor(self, tensor: TensorName) -> Gated:
        node, made = self._nodes[tensor.node], self._producer(tensor.node)
        if tensor.port >= output_count(node):
            raise UnsupportedFeature(f"output {tensor.port} of {node.op} ({node.name})")
        if node.op == "Switch":
            return Gated(Value(made.value.node, tensor.port))
        definition = kernels.DEFINITIONS.get(node.op)
        if not tensor.port and (definition is None or definition.outputs == 1):
            return made
        if tensor not in self._further:
            item = Call(table.OPERATORS["getitem"], (Slot(0), tensor.port))
            self._further[tensor] = (
                self._value_index(node)
                if node.op == "Merge"
                else self._emit(node, item, [made], suffix=f":{tensor.port}")
            )
        return Gated(self._further[tensor])

    def _control(self, name: str) -> tuple[Value, ...]:
        """What stands for a control edge from this node."""
        node, made = self._nodes[name], self._producer(name)
        if node.op != "Switch":
            return _tokens(made)
        # The edge is live if the Switch ran, whichever side it took.
        either = TensorName(name, -1)
        if either not in self._further:
            sides = [Gated(side) for side in made.value.node.outputs]
            self._further[either] = self._emit(node, control.Merge(name), sides, suffix="/ran")
        return (self._further[either],)

    def _producer(self, name: str) -> Gated:
        if self._nodes[name].op == "NextIteration":
            raise ValueError(f"the NextIteration {name} leads elsewhere than to a Merge")
        return self._made[name]

    def _pass(
        self, node: NodeDef, value: Value, after: tuple[Value, ...], suffix: str = ""
    ) -> Gated:
        return Gated(self._emit(node, _call(intrinsics.IDENTITY, 1), [Gated(value)], after, suffix))

    def _emit(
        self,
        node: NodeDef,
        op: Op,
        inputs: Sequence[Gated] = (),
        after: Iterable[Value] = (),
        suffix: str = "",
    ) -> Value:
        values = tuple(x.value for x in inputs)
        waits = dict.fromkeys([*after, *(value for x in inputs for value in x.after)])
        for value in values:
            waits.pop(value, None)
        self.body.append(Node(op, values, node.name + suffix, self._source(node), tuple(waits)))
        return Value(self.body[-1])

    def _source(self, node: NodeDef) -> Source:
        # The brackets keep `linecache` from reading the file as source code.
        return Source(f"<{self._file}>", node.position)


def _tokens(gated: Gated) -> tuple[Value, ...]:
    return gated.after if isinstance(gated.value.node.op, Constant) else (gated.value,)


def _call(kernel: Kernel, arity: int) -> Call:
    return Call(kernel, tuple(map(Slot, range(arity))))


def _attributes(node: NodeDef, signature: inspect.Signature) -> dict[str, Any]:
    """Those that the kernel takes, unless they are its defaults."""
    found = {}
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and name in node.attr:
            value, kind = attribute(node, name), parameter.annotation
            if type(value) is not kind and (kind in (bool, int, float, str)):
                raise TypeError(f"its {name} is no {kind.__name__}")
            if value != parameter.default:
                found[name] = value
    return found
