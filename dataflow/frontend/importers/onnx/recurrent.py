"""Kernels for RNN, GRU and LSTM, with both directions, sequence lengths and activations."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dataflow.frontend.importers.onnx.arithmetic import relu, sigmoid, widened
from dataflow.frontend.importers.onnx.registry import NATIVE, Attributes, Native, own_kernel
from dataflow.ops.stopping import check_stop

ActivationFunction = Callable[[Any], Any]
Cell = Callable[..., tuple[Any, ...]]
"""From one step's projected input and the states, to the next states."""

# Each function, and the defaults of the alpha and the beta that it takes.
ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (relu, ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (sigmoid, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
    "leakyrelu": (lambda a, x: np.where(x < 0, a * x, x), (0.01,)),
    "thresholdedrelu": (lambda a, x: np.where(x > a, x, 0), (1.0,)),
    "elu": (lambda a, x: np.where(x < 0, a * np.expm1(x), x), (1.0,)),
    "affine": (lambda a, b, x: a * x + b, (1.0, 0.0)),
    "scaledtanh": (lambda a, b, x: a * np.tanh(b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda a, b, x: np.clip(a * x + b, 0, 1), (0.2, 0.5)),
}
_ATTRIBUTES = frozenset(
    """
    activation_alpha activation_beta activations clip direction hidden_size input_forget layout
    linear_before_reset output_sequence outputs
    """.split()  # noqa: SIM905
)


def _activations(names: Sequence[str], options: Attributes) -> Iterator[ActivationFunction]:
    given = iter(options.get("activation_alpha", ())), iter(options.get("activation_beta", ()))
    for name in names:
        function, defaults = ACTIVATIONS[name.lower()]
        yield functools.partial(function, *map(next, given, defaults))


def _clipped(x: Any, options: Attributes) -> Any:
    return np.clip(x, -options["clip"], options["clip"]) if "clip" in options else x


def _rnn(r: Any, bias: Any, _: Any, options: Attributes, f: ActivationFunction) -> Cell:
    return lambda x, h: (f(_clipped(x + h @ r.T + bias, options)),)


def _gru(
    r: Any, bias: Any, _: Any, options: Attributes, f: ActivationFunction, g: ActivationFunction
) -> Cell:
    size = r.shape[1]
    gates, rest = slice(2 * size), slice(2 * size, None)

    def cell(x: Any, h: Any) -> tuple[Any, ...]:
        opened = f(_clipped(x[:, gates] + h @ r[gates].T + bias[gates], options))
        update, reset = opened[:, :size], opened[:, size:]
        if options.get("linear_before_reset"):
            recalled = reset * (h @ r[rest].T + bias[rest])
        else:
            recalled = (reset * h) @ r[rest].T + bias[rest]
        return ((1 - update) * g(_clipped(x[:, rest] + recalled, options)) + update * h,)

    return cell


def _lstm(
    r: Any, bias: Any, peepholes: Any, options: Attributes, *functions: ActivationFunction
) -> Cell:
    f, g, squash = functions
    peep_in, peep_out, peep_forget = (0, 0, 0) if peepholes is None else peepholes.reshape(3, -1)

    def cell(x: Any, h: Any, c: Any) -> tuple[Any, ...]:
        i, o, forget, new = (x + h @ r.T + bias).reshape(len(x), 4, r.shape[1]).swapaxes(0, 1)
        i = f(_clipped(i + peep_in * c, options))
        coupled = options.get("input_forget")
        forget = 1 - i if coupled else f(_clipped(forget + peep_forget * c, options))
        c = forget * c + i * g(_clipped(new, options))
        return f(_clipped(o + peep_out * c, options)) * squash(c), c

    return cell


def _sweep(
    cell: Cell, xs: Any, states: tuple[Any, ...], lengths: Any, *, backwards: bool
) -> tuple[Any, ...]:
    """One direction: every step's output, then the last states."""
    ys = np.zeros((len(xs), *states[0].shape), xs.dtype)
    for t in range(len(xs))[:: -1 if backwards else 1]:
        check_stop()
        new = cell(xs[t], *states)
        if lengths is None:
            ys[t], states = new[0], new
        else:
            going = (t < lengths)[:, None]
            ys[t] = np.where(going, new[0], 0)
            states = tuple(np.where(going, *pair) for pair in zip(new, states, strict=True))
    return ys, *states


def _layer(
    make_cell: Callable[..., Cell], usual: list[str], state_count: int, *inputs: Any, **options: Any
) -> tuple[Any, ...]:
    given: list[Any] = [x if x is None else widened(x) for x in inputs]
    x, w, r, b, lengths, *initial, peepholes = given + [None] * (8 - len(given))
    if batch_first := options.get("layout"):
        x, *initial = (y if y is None else y.swapaxes(0, 1) for y in (x, *initial))
    zeros = np.zeros((len(w), x.shape[1], r.shape[2]), x.dtype)
    initial = [zeros if state is None else state for state in initial[:state_count]]
    functions = _activations(options.get("activations") or usual * len(w), options)
    sweeps = []
    for d in range(len(w)):
        w_bias, r_bias = np.zeros((2, w.shape[1]), x.dtype) if b is None else b[d].reshape(2, -1)
        own = [next(functions) for _ in usual]
        cell = make_cell(r[d], r_bias, None if peepholes is None else peepholes[d], options, *own)
        states = tuple(state[d] for state in initial)
        backwards = d == 1 or options["direction"] == "reverse"
        sweeps.append(_sweep(cell, x @ w[d].T + w_bias, states, lengths, backwards=backwards))
    results = [np.stack(parts, -3) for parts in zip(*sweeps, strict=True)]
    return tuple(
        (np.moveaxis(y, -2, 0) if batch_first else y).astype(inputs[0].dtype, copy=False)
        for y in results
    )


_KINDS: dict[str, tuple[Callable[..., Cell], list[str], int]] = {
    "RNN": (_rnn, ["tanh"], 1),
    "GRU": (_gru, ["sigmoid", "tanh"], 1),
    "LSTM": (_lstm, ["sigmoid", "tanh", "tanh"], 2),
}
for _name, _kind in _KINDS.items():
    NATIVE[_name] = Native(own_kernel(_name, functools.partial(_layer, *_kind)), _ATTRIBUTES)
