"""Walks a model's graphs, resolves their names, and inlines their functions."""

import functools
from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto
from onnx.defs import OpSchema

from dataflow.errors import TooNewError
from dataflow.frontend.importers.onnx import calls, protos
from dataflow.frontend.importers.onnx.builder import ModelBuilder
from dataflow.frontend.importers.onnx.control import CONTROL_FLOW, Body, ControlNode
from dataflow.frontend.importers.onnx.legacy import OBSOLETE
from dataflow.frontend.importers.onnx.protos import Refusal
from dataflow.frontend.importers.onnx.support import unhonoured
from dataflow.frontend.importers.onnx.tensors import Tensors
from dataflow.graph.nodes import Value
from dataflow.ops.library import intrinsics


class Bound(NamedTuple):
    """An attribute, and the place where it was written, whose names a body of it may use."""

    attribute: AttributeProto
    place: "NameScope"


@dataclass(frozen=True)
class NameScope:
    """What a node can refer to."""

    opsets: dict[str, int]
    values: ChainMap[str, Value | None] = field(default_factory=ChainMap)
    attributes: dict[str, Bound] = field(default_factory=dict)
    """Those of the enclosing function's call."""


class Importer:
    """The walk over one model, which adds its nodes to a `ModelBuilder`."""

    def __init__(self, model: ModelProto, builder: ModelBuilder, tensors: Tensors) -> None:
        self._builder = builder
        self._tensors = tensors
        self._functions = {(protos.domain_of(f), f.name, f.overload): f for f in model.functions}
        self._count = self._depth = 0
        self.missing: set[str] = set()
        """The ops and attributes that cannot be run. The walk goes on, to find them all."""
        protos.check_expansion(model.graph, self._functions)

    def opsets(self, imports: Iterable[Any]) -> dict[str, int]:
        opsets = {protos.domain_of(entry): entry.version for entry in imports}
        for domain, (_, newest) in onnx.defs.C.schema_version_map().items():
            if opsets.get(domain, 0) > newest:
                raise TooNewError(
                    f"{self._builder.source.file[1:-1]} is too new: it uses opset "
                    f"{opsets[domain]} of {domain or 'ai.onnx'}, and onnx {onnx.__version__} knows "
                    f"up to {newest}. Upgrade onnx, or export the model with an earlier opset."
                )
        return opsets

    def graph(
        self,
        graph: GraphProto,
        outer: NameScope,
        inputs: dict[str, Value],
        wanted: Sequence[str] | None = None,
    ) -> list[Value]:
        """Add a graph's nodes, or those that `wanted` needs. Gives those values, or its outputs."""
        place = replace(outer, values=outer.values.new_child())
        stored: list[Any] = [(tensor.name, tensor) for tensor in graph.initializer]
        stored += [(tensor.values.name, tensor) for tensor in graph.sparse_initializer]
        for name, tensor in stored:
            if name not in inputs:
                place.values[name] = self._constant(tensor, name)
        declared = {v.name: v.type for v in (*graph.value_info, *graph.input, *graph.output)}
        self._bind(place, inputs.items(), declared)
        self._nodes(protos.in_order(graph.node, wanted), place, declared)
        names = [value.name for value in graph.output] if wanted is None else wanted
        return [self._find(place, name) or self._builder.constant(None) for name in names]

    def _nodes(self, nodes: list[NodeProto], place: NameScope, declared: dict[str, Any]) -> None:
        protos.check_size(self._count, self._depth)
        self._depth += 1
        for node in nodes:
            self._count += 1
            self._builder.source = self._builder.source._replace(line=self._count)
            inputs = [self._find(place, name) for name in node.input]
            outputs = self._node(node, place, inputs)
            if any(node.output[len(outputs) :]):
                raise Refusal(f"is damaged: {_describe(node)} has too many outputs.")
            self._bind(place, zip(node.output, outputs, strict=False), declared)
        self._depth -= 1

    def _bind(self, place: NameScope, pairs: Iterable[Any], declared: dict[str, Any]) -> None:
        for name, value in pairs:
            place.values[name] = value
            self._builder.labels.setdefault(value, name)
            if name in declared:
                self._builder.types.declare(value, declared[name])

    def _find(self, place: NameScope, name: str) -> Value | None:
        if name and name not in place.values:
            raise Refusal(f"is damaged: it uses the value {name!r:.80}, which nothing gives.")
        return place.values[name] if name else None

    def _constant(self, message: Any, name: str) -> Value:
        array = self._tensors.array(message)
        # A scalar is quicker in arithmetic, and reports show its value.
        is_scalar = not array.ndim and array.dtype.kind in "biuf" and array.dtype.isbuiltin == 1
        return self._builder.constant(array[()] if is_scalar else array, name)

    def _node(self, node: NodeProto, place: NameScope, inputs: list[Any]) -> list[Value]:
        attributes = {
            a.name: place.attributes[a.ref_attr_name] if a.ref_attr_name else Bound(a, place)
            for a in node.attribute
            if not a.ref_attr_name or a.ref_attr_name in place.attributes
        }
        domain = protos.domain_of(node)
        if function := self._functions.get(protos.callee(node)):
            return self._inline(function, place, inputs, attributes)
        schema = _schema(domain, node.op_type, place.opsets.get(domain, 0))
        outputs = self._standard(schema, node, place, inputs, attributes) if schema else None
        if outputs is not None:
            return outputs
        if domain == "" and domain not in place.opsets:
            raise Refusal("is damaged or cut short: it names no opset.")
        self.missing.add(f"{domain}.{node.op_type}" if domain else node.op_type)
        return self._placeholders(node, place)

    def _placeholders(self, node: NodeProto, place: NameScope) -> list[Value]:
        """The outputs of a node that never runs, as the model will be refused."""
        unknown = self._builder.call(intrinsics.IDENTITY, None)
        for body in protos.bodies(node):
            self.graph(body, place, {value.name: unknown for value in body.input})
        return [unknown] * len(node.output)

    def _standard(
        self,
        schema: OpSchema,
        node: NodeProto,
        place: NameScope,
        inputs: list[Any],
        attributes: dict[str, Bound],
    ) -> list[Value] | None:
        builder, opset = self._builder, place.opsets[schema.domain]
        _check(schema, node, inputs, attributes)
        given = {name: bound.attribute for name, bound in attributes.items()}
        attributes = {
            name: bound for name, bound in attributes.items() if name in schema.attributes
        }
        if node.op_type != "Constant":
            for bound in attributes.values():
                self._tensors.embed(bound.attribute)
        if refused := set(unhonoured(schema, given)):
            self.missing |= refused
            return self._placeholders(node, place)
        if node.op_type == "Constant":
            ((value, _),) = attributes.values()
            return [self._constant(value, node.output[0])]
        if node.op_type in CONTROL_FLOW:
            plain = {name: protos.plain_value(a) for name, (a, _) in attributes.items()}
            bodies = {k: self._body(x) for k, x in attributes.items() if x.attribute.HasField("g")}
            name = node.name or ("body" in bodies and bodies["body"].graph.name) or node.op_type
            site = ControlNode(builder, name, inputs, plain, bodies, schema.since_version)
            return CONTROL_FLOW[node.op_type](site)
        node = self._resolved(node, inputs, attributes)
        inputs = inputs[: len(node.input)]
        outputs = calls.native_call(builder, schema, node, inputs)
        outputs = outputs or calls.reference_call(builder, node, inputs, opset)
        if outputs:
            builder.types.infer(schema, node, inputs, outputs)
            return outputs
        if (function := self._definition(schema, node, inputs, opset)) is None:
            return None
        defaults = {k: Bound(a.default_value, place) for k, a in schema.attributes.items()}
        defaults = {name: bound for name, bound in defaults.items() if bound.attribute.type}
        return self._inline(function, place, inputs, defaults | attributes)

    def _resolved(
        self, node: NodeProto, inputs: list[Any], attributes: dict[str, Bound]
    ) -> NodeProto:
        """A copy that stands alone: no references, external data or idle last ports."""
        resolved = NodeProto(
            op_type=node.op_type,
            domain=protos.domain_of(node),
            name=node.name or next(filter(None, node.output), ""),
            input=_trimmed([name if x else "" for name, x in zip(node.input, inputs, strict=True)]),
            output=_trimmed(list(node.output)) or ["unused"],
        )
        for name in sorted(attributes.keys() - {"consumed_inputs"}):  # A hint, in opset 1.
            resolved.attribute.append(attributes[name].attribute)
            resolved.attribute[-1].name = name
        self._tensors.charge(resolved.ByteSize())
        return resolved

    def _definition(
        self, schema: Any, node: NodeProto, inputs: list[Any], opset: int
    ) -> FunctionProto | None:
        """The body by which the standard defines an op in terms of others."""
        body = b""
        if versions := [v for v in schema.function_opset_versions if v <= opset]:
            body = schema.get_function_with_opset_version(max(versions))
        elif versions := [
            v for v in schema.context_dependent_function_opset_versions if v <= opset
        ]:
            kinds = [self._builder.types.of(x).SerializeToString() if x else b"" for x in inputs]
            body = schema.get_context_dependent_function_with_opset_version(
                max(versions), node.SerializeToString(), kinds
            )
        return FunctionProto.FromString(body) if body else None

    def _inline(
        self, function: FunctionProto, caller: NameScope, inputs: list[Any], given: dict[str, Bound]
    ) -> list[Value]:
        place = NameScope(caller.opsets | self.opsets(function.opset_import))
        place.attributes.update({a.name: Bound(a, place) for a in function.attribute_proto} | given)
        absent = [None] * (len(function.input) - len(inputs))
        place.values.update(zip(function.input, inputs + absent, strict=True))
        declared = {value.name: value.type for value in function.value_info}
        self._nodes(protos.in_order(function.node), place, declared)
        return [place.values.get(name) or self._builder.constant(None) for name in function.output]

    def _body(self, bound: Bound) -> Body:
        graph = bound.attribute.g

        def run(inputs: Sequence[Value]) -> list[Value]:
            # Up to IR version 3, initializers had to be listed as inputs too.
            stored = {tensor.name for tensor in graph.initializer}
            names = [value.name for value in graph.input]
            if len(names) < len(inputs) or not stored.issuperset(names[len(inputs) :]):
                raise Refusal(f"is damaged: the body {graph.name!r:.80} has the wrong inputs.")
            return self.graph(graph, bound.place, dict(zip(names, inputs, strict=False)))

        return Body(graph, run)


@functools.lru_cache(maxsize=1024)
def _schema(domain: str, name: str, opset: int) -> OpSchema | None:
    try:
        schema = onnx.defs.get_schema(name, opset, domain)
    except onnx.defs.SchemaError:
        return None
    return None if (name, schema.since_version) in OBSOLETE else schema


def _check(schema: Any, node: NodeProto, inputs: list[Any], attributes: dict[str, Bound]) -> None:
    optional = OpSchema.FormalParameterOption.Optional
    formal = [port.option != optional for port in schema.inputs]
    formal += formal[-1:] * (len(inputs) - len(formal))
    given = [x is not None for x in inputs] + [False] * (schema.min_input - len(inputs))
    if any(given[schema.max_input :]) or any(a > b for a, b in zip(formal, given, strict=False)):
        raise Refusal(f"is damaged: {_describe(node)} has the wrong number of inputs.")
    for name, expected in schema.attributes.items():
        found = attributes[name].attribute if name in attributes else None
        if expected.required if found is None else found.type != expected.type.value:
            raise Refusal(f"is damaged: {_describe(node)} lacks a valid attribute {name}.")


def _trimmed(names: list[str]) -> list[str]:
    while names and not names[-1]:
        names.pop()
    return names


def _describe(node: NodeProto) -> str:
    return f"the {node.op_type:.40} node {node.name or next(iter(node.output), '')!r:.80}"
