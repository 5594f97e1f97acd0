"""The stand-in for a value: NumPy's dispatch and Python's operators turn its uses into nodes."""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from dataflow.errors import TraceError
from dataflow.frontend.tracing import callsite
from dataflow.frontend.tracing.recording import (
    Known,
    Traced,
    check_static,
    escaped,
    is_traced,
    known_of,
    lift,
    record_call,
)
from dataflow.frontend.tracing.scope import Scope, current_scope
from dataflow.graph.signature import FACTS
from dataflow.ops.base import Kernel
from dataflow.ops.library import intrinsics, table
from dataflow.ops.library.registry import OPERATOR_OF_UFUNC
from dataflow.values.arrays import is_data, is_generator, is_mutable

_BRANCH = (
    "branch on",
    "Put @df.function on the function. Or use df.cond(pred, if_true, if_false) or "
    "df.while_loop(cond, body, init), and write &, |, ~ and np.maximum for and, or, not and max.",
)
_NUMBER = (
    "make a plain number of",
    "Use NumPy's functions in place of float(), int() and math, df.while_loop in place of range(), "
    "and np.zeros_like(x, shape=n) in place of np.zeros(n); or wrap the call in a @df.op.",
)
_ARRAY = (
    "make a plain array or index of",
    "NumPy cannot pass this call on to a traced value. Wrap it in a @df.op; or write "
    "np.stack([a, b]) for np.array([a, b]), and make a plain array a traced one by passing it as "
    "an argument or with np.asarray(table, like=x), where x is a traced array.",
)
_LENGTH = ("count or loop over", "Use x.shape[0], df.scan or df.map; or wrap the code in a @df.op.")
_KEY = ("hash or format", "Pass it to a @df.op and do that there.")


def record(kernel: Kernel, /, *args: Any, **kwargs: Any) -> "Tracer":
    return Tracer(*record_call(kernel, args, kwargs))


def as_tracer(value: Any, scope: Scope) -> "Tracer":
    """A tracer of this scope, for a tracer of an enclosing one or for a constant."""
    known = (
        known_of(value) if is_traced(value) else Known.SHAPE if is_mutable(value) else Known.VALUE
    )
    return Tracer(lift(value, scope, callsite.user_source()), scope, known)


def trace_data(value: Any, scope: Scope) -> Any:
    """Like `as_tracer`, but leaves a static value as it is."""
    if is_traced(value) or is_data(value):
        return as_tracer(value, scope)
    check_static(value, callsite.user_source())
    return value


class Tracer(Traced):
    """The stand-in for a value during tracing. Each use of it records a node."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        name = OPERATOR_OF_UFUNC.get(ufunc.__name__)
        if name and callsite.is_running_operator(sys._getframe(1)):
            # `array @ sparse` works where `np.matmul` does not, and scalar operators are faster.
            return record(table.OPERATORS[f"i{name}" if "out" in kwargs else name], *inputs)
        return record(table.ufunc_kernel(ufunc, method), *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return record(table.function_kernel(function), *args, **kwargs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        if callsite.is_sparse_operator(sys._getframe(1)):
            return np.empty((), object)  # SciPy then leaves the operator to our reflected one.
        return np.asarray(self._concrete(_ARRAY), dtype)

    def __getattr__(self, name: str) -> Any:
        if name == "_mask":  # np.ma's functions would take its absence to mean "not masked".
            self._refuse("read the mask of", "Use x.mask, or wrap the call in a @df.op.")
        if name.startswith("_"):
            raise AttributeError(name)
        trace = self._scope.trace
        if (parameter := trace.examples.input_behind(self._value)) is not None:
            actual = getattr(trace.examples.inputs[parameter], name)
            if name in FACTS:
                return trace.facts.setdefault((parameter, name), actual)
        elif self._known and not hasattr(np.ndarray, name):
            getattr(self._evaluate(), name)  # It may be `hasattr` that asks.
        attribute = AttributeTracer(*record_call(table.attribute_kernel(name), (self,), {}))
        return attribute._concrete() if self._known and name in ("dtype", "ndim") else attribute

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("shape", "dtype", "strides"):
            self._refuse(f"set the {name} of", "Use reshape() or view(), and keep the result.")
        record(intrinsics.SETATTR, self, name, value)

    def __setitem__(self, key: Any, value: Any) -> None:
        record(table.OPERATORS["setitem"], self, key, value)

    def __len__(self) -> int:
        return int(self._fact("length", intrinsics.LEN))

    def __iter__(self) -> Iterator[Any]:
        count = callsite.unpacking_count(sys._getframe(1))
        return iter([self[i] for i in range(len(self))] if count is None else unpack(self, count))

    def __getitem__(self, key: Any) -> Any:
        return record(table.OPERATORS["getitem"], self, key)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        if self._known and current_scope() and callsite.is_users_type_test(sys._getframe(1)):
            return self._fact("type", intrinsics.TYPE)
        return type(self)

    def __bool__(self) -> bool:
        return bool(self._concrete(_BRANCH))

    def __index__(self) -> int:
        return operator.index(self._concrete(_NUMBER))

    def __int__(self) -> int:
        return int(self._concrete(_NUMBER))

    def __float__(self) -> float:
        return float(self._concrete(_NUMBER))

    def __complex__(self) -> complex:
        return complex(self._concrete(_NUMBER))

    def __hash__(self) -> int:
        return hash(self._concrete(_KEY))

    def __format__(self, spec: str) -> str:
        return format(self._concrete(_KEY), spec) if spec else repr(self)

    def __copy__(self) -> Any:
        return record(intrinsics.SHALLOW_COPY, self)

    def __deepcopy__(self, memo: Any) -> Any:
        return record(intrinsics.DEEP_COPY, self)

    def _fact(self, fact: str, kernel: Kernel) -> Any:
        """Learn something about this value now, and have every run check it."""
        trace = self._scope.trace
        parameter = trace.examples.input_behind(self._value)
        if parameter and (actual := FACTS[fact](trace.examples.inputs[parameter])) is not None:
            return trace.facts.setdefault((parameter, fact), actual)
        if not self._known:
            self._refuse(*_LENGTH)
        return record(kernel, self)._concrete()

    def _concrete(self, refusal: tuple[str, str] = _NUMBER) -> Any:
        """The value itself, if it is made of shapes alone. The graph checks it in every run."""
        if self._known is not Known.VALUE:
            self._refuse(*refusal)
        value = self._evaluate()
        record(intrinsics.EXPECT, self, value)
        return value

    def _evaluate(self) -> Any:
        try:
            return self._scope.trace.examples.evaluate(self._value.node)
        except Exception as error:
            if self._scope.parent is None:
                raise  # The direct call would have raised it by now.
            raise TraceError(
                f"{callsite.user_source()}: tracing needs {self._value.node}, but working it out "
                f"from these arguments raised {error!r}. Move that code into a @df.op."
            ) from error

    def _refuse(self, action: str, way_out: str) -> NoReturn:
        if current_scope() is None:
            raise escaped(self)
        source = callsite.user_source()
        error = TraceError(
            f"{source}: Python cannot {action} {self._value.node}: its value is unknown until "
            f"the graph runs. {way_out}"
        )
        self._scope.trace.refusal = source, error
        raise error


class AttributeTracer(Tracer):
    """`x.name`, which may yet be called: nothing says whether it is a method or a value."""

    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        node = self._value.node
        name = node.op.kind.removeprefix("attribute.")
        if name == "resize":
            self._refuse("resize in place", "Use np.resize(x, shape), and keep the result.")
        examples = self._scope.trace.examples
        parameter = examples.input_behind(node.inputs[0])
        maybe_random = is_generator(examples.inputs[parameter]) if parameter else not self._known
        receiver = Tracer(node.inputs[0], self._scope, self._known)
        kernel = table.method_kernel(name, maybe_random=maybe_random)
        return record(kernel, receiver, *args, **kwargs)


def unpack(tracer: Tracer, count: int) -> list[Any]:
    """`a, b = tracer`, whatever the tracer stands for. The run checks the count."""
    items = record(intrinsics.UNPACK, tracer, count)
    return [items[i] for i in range(count)]


def _operator_method(name: str, *, reflected: bool = False) -> Callable[..., Tracer]:
    kernel = table.OPERATORS[name]

    def method(*operands: Any) -> Tracer:
        if name == "pow" and len(operands) == 3:
            return record(table.OPERATORS["modular_pow"], *operands)
        return record(kernel, *(reversed(operands) if reflected else operands))

    return method


for _name in (*table.BINARY_SYMBOLS, "divmod"):
    setattr(Tracer, f"__r{_name}__", _operator_method(_name, reflected=True))
for _name in table.OPERATORS.keys() - {"getitem", "setitem", "modular_pow"}:
    setattr(Tracer, f"__{_name}__", _operator_method(_name))
