"""What every call with a native form needs: its arguments, and the type of its result."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dataflow.backends.native.kinds import NUMBERS, DType, NoNativeForm
from dataflow.backends.native.translation import arrays
from dataflow.backends.native.translation.memory import NativeCode
from dataflow.backends.native.translation.symbols import (
    ArraySymbol,
    OpaqueRef,
    Scalar,
    example,
    is_none,
)
from dataflow.graph.nodes import Node
from dataflow.ops.base import Call, Kernel, Slot, Verbatim
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library import registry, syntax
from dataflow.values import nests

NativeForm = Callable[..., Any]
"""Translates one operation. It takes a `CallSite`, and then symbols for the call's arguments."""

OTHER_ARGUMENTS = "it has no native form with these arguments"


def is_quiet(errstate: Mapping[str, Any] | None) -> bool:
    """Native code does not notice floating-point errors, so nothing may depend on them."""
    return all(mode in ("ignore", "warn", None) for mode in (errstate or {}).values())


def is_draw(kernel: Kernel) -> bool:
    """Whether it is a method that a random generator has."""
    return f"generator.{kernel.method}" in registry.DEFINITIONS


class CallSite:
    """One call, for inputs whose kinds are all known."""

    def __init__(self, code: NativeCode, node: Node) -> None:
        assert isinstance(node.op, Call)
        self.code, self.node, self.op = code, node, node.op

    def translate(self, form: NativeForm | None, inputs: Sequence[Any]) -> Any:
        op = self.op
        # What a call does depends on its operands' types, which are known here.
        if op.kernel.custom or not (op.kernel.pure or is_draw(op.kernel)):
            raise NoNativeForm("it runs Python code, or has an effect")
        if not is_quiet(op.errstate):
            raise NoNativeForm("np.errstate asks for floating-point errors")
        if self._reads_outside(inputs):
            return self.code.input(self.code.outline.call(self.node, [x.fetch for x in inputs]))
        if form is None:
            raise NoNativeForm("it has no native form")
        args = [self._argument(arg, inputs) for arg in op.args]
        kwargs = {key: self._argument(arg, inputs) for key, arg in op.kwargs.items()}
        try:
            _signature(form).bind(self, *args, **kwargs)
        except TypeError:
            raise NoNativeForm(OTHER_ARGUMENTS) from None
        return form(self, *args, **kwargs)

    def sample(self, *args: Any, function: Callable[..., Any] | None = None, **plain: Any) -> Any:
        """What the kernel, or another function, gives for examples of these arguments."""
        examples = [*map(example, args)]
        try:
            with np.errstate(all="ignore"):
                result = (function or self.op.kernel.function)(*examples, **plain)
        except Exception as error:
            raise NoNativeForm(f"it raises {type(error).__name__} for these types") from error
        if (result.dtype.type if type(result) is np.ndarray else type(result)) not in NUMBERS:
            raise NoNativeForm("the type of its result has no native form")
        return result

    def like(self, sample: Any, array: ArraySymbol) -> ArraySymbol | Scalar:
        """The array, or its one element if the sample is a number."""
        return array if type(sample) is np.ndarray else arrays.element(self.code, array, ())

    def array(self, value: Any) -> ArraySymbol:
        return arrays.as_array(self.code, value)

    def dtype(self, symbol: Any, default: DType) -> DType:
        """The type that a `dtype` argument names."""
        if is_none(symbol):
            return default
        dtype: DType = self.code.exactly(symbol, np.dtype)
        if dtype.type not in NUMBERS or not dtype.isnative:
            raise NoNativeForm("the type of its result has no native form")
        return dtype

    def axis(self, symbol: Any, ndim: int) -> int:
        if isinstance(symbol, Scalar) and symbol.dtype.kind == "b":
            raise NoNativeForm(OTHER_ARGUMENTS)
        if not -ndim <= (axis := self.code.known(symbol)) < ndim:
            raise NoNativeForm("its axis is out of range")
        return axis % ndim

    def axes(self, symbol: Any, ndim: int) -> list[int]:
        """Those that an `axis` argument names: one, several, or for `None` all."""
        if is_none(symbol):
            return [*range(ndim)]
        if type(symbol) is list:
            raise NoNativeForm(OTHER_ARGUMENTS)
        axes = [self.axis(x, ndim) for x in self.code.sequence(symbol) or [symbol]]
        if len(set(axes)) < len(axes):
            raise NoNativeForm("it names an axis twice")
        return axes

    def flag(self, symbol: Any) -> bool:
        return symbol is not None and bool(self.code.known(symbol))

    def _reads_outside(self, inputs: Sequence[Any]) -> bool:
        """Native code changes no global, cell or container, so these are read before it starts."""
        kernel = self.op.kernel
        if not all(isinstance(value, OpaqueRef) and value.fetch for value in inputs):
            return False
        if kernel.name == "operator.getitem" and type(self.op.args[1]) in (int, str) and inputs:
            return self.code.exactly(inputs[0], type) in (tuple, list, dict)
        readers = syntax.UNCHANGED, syntax.CELL_VALUE, syntax.FILLED_CELL_VALUE
        return kernel.result is ResultKind.OUTSIDE or kernel in readers

    def _argument(self, template: Any, inputs: Sequence[Any]) -> Any:
        kind = type(template)
        if kind is Slot:
            return inputs[template.index]
        if kind in (tuple, list):
            return kind(self._argument(item, inputs) for item in template)
        if kind is slice:
            return slice(*self._argument((template.start, template.stop, template.step), inputs))
        if nests.is_nest(template):
            raise NoNativeForm("it makes a container")
        return self.code.constant(template.value if kind is Verbatim else template)


_signature = functools.cache(inspect.signature)
