"""Fits a graph to the memory that one run's values share, which no front end can see.

A graph copies the arrays that it writes, and takes its reads to change nothing. But the run may
reach an argument in another way too, and SciPy sorts some matrices as it reads them. Such a run
gets a variant of the graph, in which those writes go where the direct call's do, in program order.
"""

import functools
import gc
import mmap
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any

from dataflow.analysis.sparsity import Sparsity, sorting_calls, sparsity_of
from dataflow.frontend.conversion.environment import stored_attribute
from dataflow.frontend.reachability import named_globals, reached_arguments
from dataflow.graph.nodes import OUTSIDE, Compound, Graph, Node
from dataflow.graph.traversal import copy_graph
from dataflow.graph.verifier import after_pass
from dataflow.ops.base import Call, Constant, Kernel, Parameter, Verbatim, fill
from dataflow.ops.control import Primitive
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library import syntax
from dataflow.ops.library.custom import users_function
from dataflow.passes.copies import copied_inputs, copy_written, original_of, remove_copies
from dataflow.passes.ordering import add_barriers
from dataflow.values import nests
from dataflow.values.abstract_types import is_immutable
from dataflow.values.arrays import arrays_in, is_dense, is_sparse, storage_of
from dataflow.values.ownership import is_library_file

Getter = Callable[[Sequence[Any]], Any]
"""Gives a node's value at the start of a run, from the parameters' values."""
_Sources = tuple[tuple[int, Sparsity], ...]
"""Where sparse matrices come in, by position among the graph's nodes."""

_MAX_VARIANTS = 32


def specialize(graph: Graph, values: Sequence[Any], *, copy_arguments: bool) -> Graph:
    """The graph for a run with these values. As a rule, that is the graph itself."""
    graph = graph.fitting(values)
    inputs = _inputs_of(graph)
    in_place = shared_arguments(graph, values) if copy_arguments else frozenset(inputs.copied)
    sources = inputs.sparse_sources(values) if "scipy.sparse" in sys.modules else ()
    if not (in_place or sources):
        return graph
    # Sorting is a write too, and other runs may be reading the caller's matrix.
    unsorted = [
        index
        for index, sparsity in sources
        if index < len(values) and is_sparse(values[index]) and sparsity is Sparsity.UNSORTED
    ]
    private = frozenset(unsorted if copy_arguments else ()) - inputs.reached(values, unsorted)
    key, variants = (in_place, private, sources), inputs.variants
    if key not in variants:
        variants = inputs.variants = dict([*variants.items()][-_MAX_VARIANTS:])
        variants[key] = _variant(graph, *key)
    return variants[key] or graph


def shared_arguments(
    graph: Graph, values: Sequence[Any], also_from: Iterable[Any] = ()
) -> frozenset[int]:
    """The parameters that the graph copies, although the run can read them in another way."""
    inputs = _inputs_of(graph)
    return inputs.reached(values, inputs.copied, also_from)


def copied_memory_maps(graph: Graph, values: Sequence[Any]) -> Iterator[str]:
    """The names of the parameters whose file would have got the writes that go into a copy."""
    for index in _inputs_of(graph).copied:
        for array in filter(is_dense, arrays_in(values[index])):
            is_mapped = type(storage_of(array)) is mmap.mmap and array.flags.writeable
            if is_mapped and getattr(array, "mode", None) != "c":
                yield graph.parameters[index].name
                break


def _variant(
    graph: Graph, in_place: frozenset[int], private: frozenset[int], sources: _Sources
) -> Graph | None:
    """`private` are the parameters to copy if anything may sort a matrix."""
    assert graph.signature is not None
    variant = copy_graph(graph)
    nodes, copied = variant.nodes, remove_copies(variant)
    barriers = sorting_calls(variant, {nodes[position]: kind for position, kind in sources})
    if not (barriers or in_place):
        return None
    spared = copied.keys() | (nodes[index] for index in private if barriers)
    written = frozenset[int]().union(*(copied[nodes[index]] for index in in_place)) - {OUTSIDE}
    barriers |= {node for node in nodes if isinstance(node.op, Call) and node.writes & written}
    if not any(isinstance(node.op, Primitive) for node in variant.body):
        add_barriers(variant, barriers)
    copy_written(variant, (spared - {nodes[index] for index in in_place}).__contains__)
    after_pass("specializing", variant)
    variant.signature = replace(graph.signature, written_in_place=in_place)
    variant.report = graph.report
    return variant


class _Inputs:
    """All the ways by which values from outside come into one graph."""

    def __init__(self, graph: Graph) -> None:
        copied = copied_inputs(graph)
        self.copied = [index for index, node in enumerate(graph.parameters) if node in copied]
        self.variants: dict[tuple[frozenset[int], frozenset[int], _Sources], Graph | None] = {}
        self._graph = Graph(graph.parameters, graph.body, [])  # A cycle would delay its end.

    def reached(
        self, values: Sequence[Any], indexes: Sequence[int], also_from: Iterable[Any] = ()
    ) -> frozenset[int]:
        """Those of the parameters that the run can also get at in another way."""
        if not indexes:
            return frozenset()
        chosen = {index: values[index] for index in indexes}
        roots = [value for index, value in enumerate(values) if index not in chosen]
        arrays = {*map(id, arrays_in([*chosen.values()]))}
        roots += (x for x in nests.leaves([*chosen.values()]) if id(x) not in arrays)
        roots += (get(values) for get in self._roots)
        return frozenset(reached_arguments(chosen, [*roots, *also_from]))

    def sparse_sources(self, values: Sequence[Any]) -> _Sources:
        found = ((position, sparsity(values)) for position, sparsity in self._sparsities)
        return tuple(source for source in found if source[1])

    @functools.cached_property
    def _getters(self) -> dict[Node, Getter]:
        """For the nodes whose values are known before the run."""
        parameters = enumerate(self._graph.parameters)
        known: dict[Node, Getter] = {node: operator.itemgetter(i) for i, node in parameters}
        for node in self._graph.nodes:
            op = node.op
            if isinstance(op, Constant) and not is_immutable(op.value):
                known[node] = functools.partial(_fixed, op.value)
            elif isinstance(op, Compound):
                given = [
                    (i, x.node) for i, x in op.captures(node.inputs).items() if x.node in known
                ]
                known |= {inner.parameters[i]: known[x] for inner in op.graphs for i, x in given}
            elif isinstance(op, Call) and op.kernel.result is ResultKind.OUTSIDE:
                literal = functools.partial(_fixed, fill(op.args[0], [None]))
                if holder := known.get(node.inputs[0].node) if node.inputs else literal:
                    known[node] = functools.partial(_attribute, holder, op.kernel.attribute)
            elif (original := original_of(node)) and original in known:
                known[node] = known[original]
        return known

    @functools.cached_property
    def _roots(self) -> list[Getter]:
        """What the graph leads to, besides its parameters."""
        getters, literals = list[Getter](), list[Any]()
        for node in self._graph.nodes:
            op = node.op
            if node in self._getters:
                if not (node.inputs or isinstance(op, Parameter) or _lists_modules(node)):
                    getters.append(self._getters[node])
            elif node.calls(syntax.UNKNOWN_GLOBAL) and isinstance(op, Call):
                getters.append(functools.partial(_global, *fill(op.args, ())))
            elif isinstance(op, Call):
                given = nests.leaves([*op.args, *op.kwargs.values()])
                literals += (leaf.value for leaf in given if type(leaf) is Verbatim)
                if op.kernel.custom or op.kernel.module in ("call", "python"):
                    literals.append(users_function(op.kernel))
        return [*getters, functools.partial(_fixed, literals)]

    @functools.cached_property
    def _sparsities(self) -> list[tuple[int, Callable[[Sequence[Any]], Sparsity]]]:
        """The positions at which a sparse matrix may come in, with what tells whether one does."""
        nodes, found = self._graph.nodes, []
        is_disturbed = any(isinstance(x.op, Call) and x.op.runs_unknown_code for x in nodes)
        for position, node in enumerate(nodes):
            is_read = isinstance(node.op, Call) and not original_of(node)
            if node not in self._getters:
                if isinstance(node.op, Call) and _may_make_sparse(node.op.kernel):
                    found.append((position, functools.partial(_fixed, Sparsity.UNSORTED)))
            elif is_read or isinstance(node.op, Constant) or position < len(self._graph.parameters):
                get = functools.partial(_sparsity, self._getters[node], is_read and is_disturbed)
                found.append((position, get))
        return [*found]


def _lists_modules(node: Node) -> bool:
    """Libraries look in `sys.modules` for each other, and not for the user's globals."""
    is_read = isinstance(node.op, Call) and node.op.kernel.attribute == "modules"
    return is_read and is_library_file(node.source.file)


def _fixed(value: Any, _: Sequence[Any]) -> Any:
    return value


def _attribute(get: Getter, name: str | None, values: Sequence[Any]) -> Any:
    return stored_attribute(get(values), name) if name else get(values)


def _global(names: dict[str, Any], name: str, _: Sequence[Any]) -> Any:
    return names.get(name)


def _sparsity(get: Getter, may_be_replaced: bool, values: Sequence[Any]) -> Sparsity:
    sparsity = sparsity_of(get(values))
    return Sparsity.UNSORTED if sparsity and may_be_replaced else sparsity


def _may_make_sparse(kernel: Kernel) -> bool:
    """A user's op may if it names SciPy, one of its sparse constructors, or a sparse matrix."""
    if not kernel.custom or type(function := users_function(kernel)) is not FunctionType:
        return kernel.module == "scipy.sparse" and not kernel.densifies
    found = [*named_globals(function), *gc.get_referents(*function.__closure__ or ())]
    homes = (x.__name__ if type(x) is ModuleType else getattr(x, "__module__", "") for x in found)
    return any(home == "scipy" or str(home).startswith("scipy.sparse") for home in homes)


def _inputs_of(graph: Graph) -> _Inputs:
    inputs: _Inputs = graph.derived.get(_Inputs) or _Inputs(graph)
    graph.derived[_Inputs] = inputs
    return inputs
