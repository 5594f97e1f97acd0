"""If, Loop, Scan and SequenceMap, as branches and loops of our own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, TensorProto, TypeProto, helper

from dataflow.frontend.importers.onnx import plumbing
from dataflow.frontend.importers.onnx.builder import ModelBuilder, constant_of
from dataflow.frontend.importers.onnx.comparisons import Comparisons
from dataflow.frontend.importers.onnx.inference import is_exact, reshaped, shape_of, unwrapped
from dataflow.frontend.importers.onnx.protos import Refusal
from dataflow.frontend.importers.onnx.registry import NATIVE, Attributes
from dataflow.graph.nodes import Value
from dataflow.ops.control import Loop
from dataflow.ops.library import intrinsics

_NO_CAP = 1 << 62
"""Exporters write the largest int64 as the trip count of a plain `while`."""


class Body(NamedTuple):
    """A subgraph of a control-flow node, and the function that imports it."""

    graph: GraphProto
    run: Callable[[Sequence[Value]], list[Value]]
    """Adds its nodes, given its inputs, and gives its outputs."""


@dataclass
class ControlNode:
    """One control-flow node of the model."""

    builder: ModelBuilder
    name: str
    inputs: list[Any]
    attributes: Attributes
    bodies: dict[str, Body]
    version: int


class _Trip(NamedTuple):
    """What one iteration gives."""

    states: Sequence[Value]
    items: Sequence[Value]
    condition: Value | None = None


class _Gathered(NamedTuple):
    link: Value
    item: Value


def _repeat(
    site: ControlNode,
    kind: str,
    names: Sequence[str | None],
    states: Sequence[Value],
    step: Callable[[Value, list[Value]], _Trip],
    count: Value | None,
    condition: Value | None = None,
) -> tuple[list[Value], list[_Gathered]]:
    """Add a loop. `names` are those of the counter and the states. Gives the last states."""
    builder, source = site.builder, site.builder.source
    name = builder.scope.unique_frame_name(site.name.strip("/").replace("/", ".") or kind)
    names, true = list(names), builder.constant(np.True_)
    initial = [builder.constant(np.int64(0)), *states]
    with builder.loop_body() as step_scope:
        index, *current = variables = [builder.parameter(name or "counter") for name in names]
        for variable, first in zip(variables, initial, strict=True):
            builder.types.derive(variable, first)
        trip = step(index, current)
        if len(trip.states) != len(states):
            raise Refusal(f"is damaged: the body of {name} has too few outputs.")
        builder.source = source
        links = [builder.call(intrinsics.LINK, builder.parameter("items"), x) for x in trip.items]
        results = [*map(builder.local, [builder.operator("add", index, 1), *trip.states, *links])]
        initial += [builder.constant(None)] * len(links)
        names += [None] * len(links)
        own, comparisons = len(names), None
        if trip.condition is not None:
            comparisons = Comparisons(builder, trip.condition)
            results += [builder.local(trip.condition), *comparisons.sides]
            initial += [condition or true, *[builder.constant(None)] * len(comparisons.sides)]
            names += [None, *(None if side in names else side for side in comparisons.names)]
            for side in names[own:]:
                builder.parameter(side or "condition")

    with builder.loop_body() as test_scope:
        tested = [builder.parameter(name or "counter") for name in names]
        going = comparisons.outline(tested[own], tested[own + 1 :]) if comparisons else condition
        if comparisons and count:
            going = builder.call(intrinsics.UNDER_CAP, going, tested[0], count)
        elif count:
            below = builder.operator("lt", tested[0], count)
            going = builder.operator("and", going, below) if going else below
        predicate = builder.local(going or true)

    # With a condition that never changes, to reach the count is no failure to converge.
    kind = "scan" if kind == "while" and count and not comparisons else kind
    loop = Loop(name, source, kind, capped=bool(comparisons and count))
    last = builder.loop(loop, names, initial, (test_scope, step_scope), ([predicate], results))
    for value, before, after in zip(last[1:], states, trip.states, strict=False):
        builder.types.join(value, before, after)
    return last[1 : len(variables)], [*map(_Gathered, last[len(variables) : own], trip.items)]


def _stack(
    builder: ModelBuilder,
    gathered: _Gathered,
    declared: TypeProto,
    axis: int = 0,
    backwards: int = 0,
) -> Value:
    kind = declared if is_exact(declared) else builder.types.of(gathered.item)

    def length(dimension: Any) -> Any:
        if isinstance(dimension, int):
            return dimension
        holder, its_axis = builder.types.lengths.get(dimension, (None, 0))
        is_known = holder is not None and builder.is_visible(holder)
        return builder.call(plumbing.LENGTH, holder, its_axis) if is_known else 0

    def with_axis(shape: list[Any]) -> list[Any]:
        place = axis % (len(shape) + 1)
        return [*shape[:place], None, *shape[place:]]

    element = kind.tensor_type.elem_type or TensorProto.FLOAT
    shape = tuple(map(length, shape_of(kind) or ()))
    stacked = builder.call(plumbing.STACKED, gathered.link, axis, backwards, element, shape)
    builder.types.declare(stacked, reshaped(kind, with_axis))
    return stacked


def _slice(
    builder: ModelBuilder, x: Value, index: Value, axis: int = 0, backwards: int = 0
) -> Value:
    def without_axis(shape: list[Any]) -> list[Any]:
        return [length for i, length in enumerate(shape) if i != axis % len(shape)]

    value = builder.call(plumbing.SLICE_AT, x, index, axis, backwards)
    builder.types.derive(value, x, lambda kind: reshaped(kind, without_axis))
    return value


def _scalar(builder: ModelBuilder, value: Value, unless: Callable[[Any], Any]) -> Value | None:
    """A count or a condition with rank 0, or `None` if it is a constant that changes nothing."""
    constant = constant_of(value)
    if value is None or (constant is not None and unless(constant.item())):
        return None
    if constant is not None:
        return builder.constant(constant.reshape(())[()])
    return builder.call(plumbing.SCALAR, value)


def _if(site: ControlNode) -> list[Value]:
    otherwise, then = site.bodies["else_branch"], site.bodies["then_branch"]
    sides = (lambda: otherwise.run(()), lambda: then.run(()))
    return site.builder.branch(site.name, site.inputs[0], sides)


def _loop(site: ControlNode) -> list[Value]:
    builder, body = site.builder, site.bodies["body"]
    count, condition, *states = site.inputs + [None] * (2 - len(site.inputs))
    counter, flag, *carried = body.graph.input
    true = builder.constant(np.True_)

    def step(index: Value, current: list[Value]) -> _Trip:
        if shape_of(counter.type) == [1]:
            index = builder.call(NATIVE["Unsqueeze"].kernel, index, (0,))
            builder.types.declare(index, helper.make_tensor_type_proto(TensorProto.INT64, [1]))
        # The body runs only while the condition holds.
        going = builder.constant(np.ones(1, bool)) if shape_of(flag.type) == [1] else true
        going, *results = body.run([index, going, *current])
        return _Trip(results[: len(states)], results[len(states) :], _scalar(builder, going, bool))

    names = [value.name for value in (counter, *carried)]
    cap = _scalar(builder, count, lambda trips: trips >= _NO_CAP)
    first = _scalar(builder, condition, bool)
    last, gathered = _repeat(site, "while", names, states, step, cap, first)
    declared = body.graph.output[1 + len(states) :]
    return last + [_stack(builder, x, y.type) for x, y in zip(gathered, declared, strict=True)]


def _scan(site: ControlNode) -> list[Value]:
    if site.version < 9:
        return _batched_scan(site)
    return _scan_over(site, site.inputs, site.attributes.get("scan_input_directions"))


def _scan_over(site: ControlNode, inputs: list[Value], directions: Any) -> list[Value]:
    builder, body, attributes = site.builder, site.bodies["body"], site.attributes
    split = len(inputs) - attributes["num_scan_inputs"]
    if not 0 <= split < len(inputs):
        raise Refusal(f"is damaged: {site.name} has the wrong num_scan_inputs.")
    states, xs, declared = inputs[:split], inputs[split:], body.graph.output[split:]
    axes = attributes.get("scan_input_axes") or (0,) * len(xs)

    def step(index: Value, current: list[Value]) -> _Trip:
        ways = zip(xs, axes, directions or (0,) * len(xs), strict=True)
        results = body.run(current + [_slice(builder, x, index, *way) for x, *way in ways])
        return _Trip(results[:split], results[split:])

    names = [None, *(value.name for value in body.graph.input[:split])]
    count = builder.call(plumbing.COMMON_LENGTH, axes, *xs, name="length")
    last, gathered = _repeat(site, "scan", names, states, step, count)
    output_axes, output_directions = (
        attributes.get(f"scan_output_{what}") or (0,) * len(declared)
        for what in ("axes", "directions")
    )
    outputs = zip(gathered, declared, output_axes, output_directions, strict=True)
    return last + [_stack(builder, x, y.type, axis, way) for x, y, axis, way in outputs]


def _batched_scan(site: ControlNode) -> list[Value]:
    """In opset 8, every input has a batch axis, and each row may have a length of its own."""
    builder, (lengths, *inputs) = site.builder, site.inputs
    split = len(inputs) - site.attributes["num_scan_inputs"]

    def step(index: Value, _: list[Value]) -> _Trip:
        rows = [_slice(builder, x, index) for x in inputs]
        if lengths is None:
            return _Trip((), _scan_over(site, rows, site.attributes.get("directions")))
        end = _slice(builder, lengths, index)
        cut = [builder.call(NATIVE["Slice"].kernel, row, (0,), end) for row in rows[split:]]
        for part, row in zip(cut, rows[split:], strict=True):
            builder.types.derive(part, row)
        results = _scan_over(site, rows[:split] + cut, site.attributes.get("directions"))
        full = builder.call(plumbing.LENGTH, rows[-1], 0)
        padded = [builder.call(plumbing.LENGTHENED, y, full) for y in results[split:]]
        return _Trip((), results[:split] + padded)

    count = builder.call(plumbing.COMMON_LENGTH, (0,) * len(inputs), *inputs, name="batch")
    _, gathered = _repeat(site, "map", [None], (), step, count)
    return [_stack(builder, x, TypeProto()) for x in gathered]


def _sequence_map(site: ControlNode) -> list[Value]:
    builder = site.builder

    def step(index: Value, _: list[Value]) -> _Trip:
        items = [builder.call(plumbing.ITEM_OR_WHOLE, x, index) for x in site.inputs]
        for item, x in zip(items, site.inputs, strict=True):
            builder.types.derive(item, x, unwrapped)
        return _Trip((), site.bodies["body"].run(items))

    count = builder.call(plumbing.COMMON_LENGTH, (), *site.inputs, name="length")
    _, gathered = _repeat(site, "map", [None], (), step, count)
    outputs = [builder.call(plumbing.LISTED, x.link) for x in gathered]
    for output, x in zip(outputs, gathered, strict=True):
        builder.types.derive(output, x.item, helper.make_sequence_type_proto)
    return outputs


CONTROL_FLOW = {"If": _if, "Loop": _loop, "Scan": _scan, "SequenceMap": _sequence_map}
