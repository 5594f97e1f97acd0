"""How an imported graph is called: with one dict of inputs, for one dict of outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from dataflow.errors import GraphError
from dataflow.graph.signature import Signature
from dataflow.ops.base import Slot
from dataflow.ops.source import Source


class Port(NamedTuple):
    """One input. `None` stands for any dtype, any rank, or any length of an axis."""

    name: str
    dtype: Any = None
    shape: tuple[int | None, ...] | None = None
    is_sequence: bool = False
    """It is a list of such arrays."""
    is_optional: bool = False
    """It may be `None`."""
    default: Any = None


@dataclass(frozen=True)
class NamedInputs:
    """Checks a dict of inputs, and gives the parameters' values. A name may end in `suffix`."""

    graph: str
    ports: tuple[Port, ...]
    suffix: str = ""

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        names = [port.name for port in self.ports]
        listing = f"Its inputs are: {', '.join(names) or 'none'}."
        if len(args) > 1 or not isinstance(given := args[0] if args else {}, Mapping):
            self._refuse(f"takes one dict of arrays by name. {listing}")
        values = {str(name).removesuffix(self.suffix): given[name] for name in given}
        if len(values) < len(given):
            self._refuse(f"was given an input twice, with and without {self.suffix}.")
        if unknown := [name for name in values if name not in names]:
            self._refuse(f"has no input {', '.join(unknown)}. {listing}")
        needed = (port for port in self.ports if port.default is None and not port.is_optional)
        if missing := [port.name for port in needed if port.name not in values]:
            self._refuse(f"needs the input {', '.join(missing)}. {listing}")
        return [self._value(port, values.get(port.name, port.default)) for port in self.ports]

    def _value(self, port: Port, value: Any) -> Any:
        if value is None and port.is_optional:
            return None
        if port.is_sequence and not isinstance(value, list | tuple):
            self._refuse(f"takes a list of arrays as {port.name}, not a {type(value).__name__}.")
        return (
            [self._array(port, x) for x in value] if port.is_sequence else self._array(port, value)
        )

    def _array(self, port: Port, value: Any) -> Any:
        try:
            array = np.asarray(value)
        except ValueError as error:
            self._refuse(f"takes an array as {port.name}: {error}")
        dtype = array.dtype if port.dtype is None else np.dtype(port.dtype)
        if array.dtype != dtype:
            if not _fits(array, dtype, is_typed=isinstance(value, np.ndarray | np.generic)):
                self._refuse(
                    f"takes {dtype} as {port.name}, and got {array.dtype}. "
                    f"Convert it with .astype('{dtype}')."
                )
            array = array.astype(dtype)
        if port.shape is not None and array.ndim != len(port.shape):
            shape = ", ".join("any" if length is None else str(length) for length in port.shape)
            self._refuse(
                f"takes an array of rank {len(port.shape)} as {port.name}, with shape ({shape}), "
                f"and got one of rank {array.ndim}, with shape {array.shape}."
            )
        return array

    def _refuse(self, problem: str) -> NoReturn:
        raise GraphError(f"The graph {self.graph} {problem}")


def _fits(array: Any, dtype: Any, *, is_typed: bool) -> bool:
    """Python's own numbers have no dtype, so they take any that can hold them."""
    if array.dtype.kind in "USO" and dtype.kind in "USO":
        return True
    if is_typed:
        return bool(array.dtype.newbyteorder("=") == dtype)
    if dtype.kind in "iu" and array.dtype.kind in "iu":
        return bool(np.array_equal(array.astype(dtype), array))
    return not array.size or bool(np.can_cast(array.dtype, dtype, "same_kind"))


def named_signature(inputs: NamedInputs, source: Source, outputs: Sequence[str]) -> Signature:
    """For a graph whose parameters are these inputs, and whose results these outputs, in order."""
    result = {name: Slot(index) for index, name in enumerate(outputs)}
    kinds: list[Any] = [None] * len(inputs.ports)
    return Signature(inputs.graph, source, (), ["inputs"], result, kinds=kinds, complete=inputs)
