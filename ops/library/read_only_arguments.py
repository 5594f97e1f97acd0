"""Lends the graph's values to a user's op, without letting it change what others rely on."""

import copy
import operator
from collections.abc import Container
from typing import Any

from dataflow.errors import GraphError
from dataflow.values import nests, tensors
from dataflow.values.arrays import is_dense, is_sparse, owner
from dataflow.values.tensors.standard import TensorLibrary

_WAY_OUT = (
    "An op's array arguments are read-only, because other ops may be reading them. "
    "Copy the array inside the op, or declare the op with @df.op(ordered=True)."
)


class _EveryContainer:
    def __contains__(self, identity: object) -> bool:
        return True


EVERY_CONTAINER = _EveryContainer()
"""In converted code, lists and dicts are made by the run itself, so an op may change any."""


class ReadOnlyArguments:
    """The arguments of one call. An unordered op gets read-only views: others may be reading."""

    def __init__(self, lasting: Container[int], *, read_only: bool, watches_tensors: bool) -> None:
        self._lasting = lasting
        self._read_only = read_only
        self._watches_tensors = watches_tensors
        self._versions: list[tuple[TensorLibrary, Any, int]] = []
        self._owners: set[int] = set()
        self._containers: list[tuple[Any, Any]] = []

    def __enter__(self) -> "ReadOnlyArguments":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._owners and isinstance(error, ValueError) and "read-only" in str(error):
            error.add_note(_WAY_OUT)

    def lend(self, value: Any) -> Any:
        if is_dense(value):
            return self._lend_array(value) if self._read_only else value
        if nests.is_nest(value):
            return value if id(value) in self._lasting else self._lend_nest(value)
        if self._watches_tensors and (library := tensors.library_of(value)):
            self._versions.append((library, value, library.version(value)))
        return self._lend_sparse(value) if self._read_only and is_sparse(value) else value

    def lend_each(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self.lend(value) for name, value in values.items()}

    def take_back(self, result: Any) -> Any:
        """Check the op's arguments, and make views of them as writable as a direct call would."""
        if any(library.version(tensor) != before for library, tensor, before in self._versions):
            raise GraphError(f"The op wrote into a tensor that it was given. {_WAY_OUT}")
        for container, before in self._containers:
            if nests.contents(container) != before:
                raise GraphError(
                    f"The op changed a {type(container).__name__} that was made while tracing, "
                    "where no other code would see the change. Copy it inside the op and return "
                    "the copy, or create it outside the traced function."
                )
        for leaf in nests.leaves(result) if self._owners else ():
            array = leaf.data if is_sparse(leaf) and leaf.format != "dok" else leaf
            # A broadcast, with its stride of zero, is read-only in a direct call too.
            if is_dense(array) and id(owner(array)) in self._owners and 0 not in array.strides:
                array.flags.writeable = True
        return result

    def _lend_nest(self, nest: Any) -> Any:
        before = [nest[key] for key in nests.keys(nest)]
        items = [self.lend(item) for item in before]
        if type(nest) not in (list, dict):
            return nest if all(map(operator.is_, items, before)) else nests.rebuild(nest, items)
        lent = nests.rebuild(nest, items)
        self._containers.append((lent, nests.contents(lent)))
        return lent

    def _lend_array(self, array: Any) -> Any:
        if not array.flags.writeable:
            return array
        self._owners.add(id(owner(array)))
        view = array.view()
        view.flags.writeable = False
        if is_dense(getattr(view, "_mask", None)):
            view._mask = view._mask.copy()
        return view

    def _lend_sparse(self, matrix: Any) -> Any:
        if not getattr(matrix, "has_canonical_format", False):
            return matrix.copy()  # SciPy tidies such a matrix in place, even to read it.
        lent = copy.copy(matrix)
        lent.data = self._lend_array(matrix.data)
        return lent
