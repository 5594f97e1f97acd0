"""What every call with a native form needs: its arguments, and the type of its result."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dataflow.backends.native import arrays
from dataflow.backends.native.code import Code
from dataflow.backends.native.values import (
    NUMBERS,
    Array,
    NoNativeForm,
    OpaqueRef,
    Scalar,
    example,
)
from dataflow.graph.nodes import Node
from dataflow.ops.base import Call, Slot, Verbatim
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library import syntax
from dataflow.values import nests


def is_quiet(errstate: Mapping[str, Any] | None) -> bool:
    """Native code does not notice floating-point errors, so nothing may depend on them."""
    return all(mode in ("ignore", "warn", None) for mode in (errstate or {}).values())


class CallWriter:
    """Writes one call, for inputs whose kinds are all known."""

    def __init__(self, code: Code, node: Node) -> None:
        assert isinstance(node.op, Call)
        self.code, self.node, self.op = code, node, node.op

    def write(self, form: Callable[..., Any] | None, inputs: Sequence[Any]) -> Any:
        op = self.op
        if op.kernel.custom or op.is_effect:
            raise NoNativeForm("it runs Python code, or has an effect")
        if not is_quiet(op.errstate):
            raise NoNativeForm("np.errstate asks for floating-point errors")
        if self._reads_outside(inputs):
            call, fetches = op.on_inputs(), [value.fetch for value in inputs]
            return self.code.input(lambda state: call(*(fetch(state) for fetch in fetches)))
        if form is None:
            raise NoNativeForm("it has no native form")
        args = [self._argument(arg, inputs) for arg in op.args]
        kwargs = {key: self._argument(arg, inputs) for key, arg in op.kwargs.items()}
        try:
            _signature(form).bind(self, *args, **kwargs)
        except TypeError:
            raise NoNativeForm("it has no native form with these arguments") from None
        self.code.work += 1
        return form(self, *args, **kwargs)

    def sample(self, *args: Any, **kwargs: Any) -> Any:
        """What the kernel itself gives for examples of these arguments."""
        examples = [*map(example, args)], {key: example(arg) for key, arg in kwargs.items()}
        try:
            with np.errstate(all="ignore"):
                result = self.op.kernel.function(*examples[0], **examples[1])
        except Exception as error:
            raise NoNativeForm(f"it raises {type(error).__name__} for these types") from error
        if (result.dtype.type if type(result) is np.ndarray else type(result)) not in NUMBERS:
            raise NoNativeForm("the type of its result has no native form")
        return result

    def like(self, sample: Any, make: Callable[[Any], Array]) -> Array | Scalar:
        """The array that `make` gives for the sample's dtype, or its element for a scalar."""
        array = make(np.asarray(sample).dtype)
        if type(sample) is np.ndarray:
            return array
        return Scalar(type(sample), arrays.element(self.code, array, []).text)

    def _reads_outside(self, inputs: Sequence[Any]) -> bool:
        """Native code rebinds no global and no cell, so these are read before it starts."""
        kernel = self.op.kernel
        if not all(isinstance(value, OpaqueRef) and value.fetch for value in inputs):
            return False
        if kernel.name == "operator.getitem" and type(self.op.args[1]) is int and inputs:
            return type(inputs[0].fetch(self.code.state)) is tuple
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
