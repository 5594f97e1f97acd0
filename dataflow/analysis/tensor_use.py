"""What the analysis of effects must know besides, if a graph's arrays may be tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from dataflow.analysis.points_to import PointsToGraph, Sites
from dataflow.analysis.result_sites import CallSites
from dataflow.graph.nodes import Node
from dataflow.ops.base import Call, slots
from dataflow.ops.definitions import OF_TENSORS, ResultKind
from dataflow.ops.library import tensor_registry
from dataflow.ops.library.table import operation_spelled
from dataflow.values.abstract_types import abstract_type_of, may_hold
from dataflow.values.handlers import ValueCategory


def has_tensors(calls: Iterable[Call], inputs: Mapping[Node, Any]) -> bool:
    kernels = [call.kernel for call in calls]
    types = [*map(abstract_type_of, inputs.values()), *(x.abstract_type for x in kernels)]
    is_given = any(may_hold(one, ValueCategory.TENSOR) for one in types)
    return is_given or any(kernel.is_of_tensors for kernel in kernels)


def meaning_of(node: Node) -> str:
    """Its operation by NumPy's name, so that `torch.subtract` is `sub` too. Not for rewriting."""
    return operation_spelled(node.operation.removeprefix(OF_TENSORS))


def widened(call: Call) -> Call:
    """PyTorch gives a view, or the tensor itself, in some places where NumPy makes an array."""
    kernel = call.kernel
    if kernel.operation in ("flatten", "pos"):
        return replace(call, kernel=replace(kernel, result=ResultKind.VIEW_OF_FIRST))
    if kernel.module == "python" and kernel.result is ResultKind.COMPUTED:
        return replace(call, kernel=replace(kernel, result=ResultKind.ANYTHING))
    return call


def variants_of(call: Call, use: CallSites, of_numpy: list[Call]) -> list[Call]:
    """All that a call may be, given what it may be if there are no tensors."""
    variants = of_numpy
    if call.kernel.method and call.in_order:
        kernels = tensor_registry.method_kernels(call.kernel.method, {s.part for s in use.first})
        variants = [*map(widened, of_numpy), *(replace(call, kernel=x) for x in kernels)]
    generators = use.sites_at(slots(call.kwargs.get("generator")))
    if {site.part for site in generators} != {ValueCategory.GENERATOR}:
        return variants
    return [replace(x, kernel=replace(x.kernel, ordered=False)) for x in variants]


def note_recording(points_to: PointsToGraph, call: Call, use: CallSites, result: Sites) -> bool:
    """Whether autograd may record a known call. If so, it may record all uses of its results.

    Unknown code may have made any tensor that it got a part of its graph.
    """
    arrays = [site for site in use.reached if site.part is ValueCategory.ARRAY]
    is_recorded = any(x.is_recorded or x.escapes_at <= points_to.time for x in arrays)
    if call.kernel.inert or not (is_recorded or call.kwargs.get("requires_grad", False)):
        return False
    for site in points_to.reach(result | use.sites_at(call.written)):
        points_to.has_grown |= not site.is_recorded
        site.is_recorded = True
    return True
