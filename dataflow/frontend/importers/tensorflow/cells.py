"""The recurrent cells that TensorFlow has as single ops. Other cells are made of plain ops."""

import functools
from typing import Any

import numpy as np

from dataflow.frontend.importers.tensorflow.networks import sigmoid
from dataflow.frontend.importers.tensorflow.registry import Tensor, integer, op


@op("GRUBlockCell", outputs=4)
def gru_cell(
    x: Tensor, h: Tensor, gate_weights: Tensor, weights: Tensor, gate_bias: Tensor, bias: Tensor
) -> tuple[Tensor, ...]:
    reset, update = np.split(sigmoid(np.hstack([x, h]) @ gate_weights + gate_bias), 2, axis=1)
    candidate = np.tanh(np.hstack([x, h * reset]) @ weights + bias)
    return reset, update, candidate, update * (h - candidate) + candidate


def _lstm_cell(
    order: str,
    x: Tensor,
    state: Tensor,
    h: Tensor,
    weights: Tensor,
    input_peephole: Tensor,
    forget_peephole: Tensor,
    output_peephole: Tensor,
    bias: Tensor,
    *,
    forget_bias: float = 1.0,
    cell_clip: float = 3.0,
    use_peephole: bool = False,
) -> tuple[Tensor, ...]:
    """`order` is that of the input, cell, forget and output gates' columns in the weights."""
    gates = dict(zip(order, np.split(np.hstack([x, h]) @ weights + bias, 4, axis=1), strict=True))

    def gate(total: Tensor, cell: Tensor, peephole: Tensor) -> Tensor:
        return sigmoid(total + cell * peephole if use_peephole else total)

    admit = gate(gates["i"], state, input_peephole)
    keep = gate(gates["f"] + forget_bias, state, forget_peephole)
    candidate = np.tanh(gates["c"])
    state = candidate * admit + state * keep
    if cell_clip > 0:
        state = np.clip(state, -cell_clip, cell_clip)
    emit, squashed = gate(gates["o"], state, output_peephole), np.tanh(state)
    return admit, state, keep, emit, candidate, squashed, squashed * emit


op("LSTMBlockCell", outputs=7)(functools.partial(_lstm_cell, "icfo"))


def _lstm(
    order: str,
    steps: Tensor,
    xs: Tensor,
    state: Tensor,
    h: Tensor,
    *weights: Tensor,
    **options: Any,
) -> tuple[Tensor, ...]:
    results = np.zeros((7, len(xs), *h.shape), xs.dtype)
    for step in range(integer(steps)):
        results[:, step] = _lstm_cell(order, xs[step], state, h, *weights, **options)
        state, h = results[1, step], results[6, step]
    return tuple(results)


@op("BlockLSTM", outputs=7)
def lstm(
    *inputs: Tensor, forget_bias: float = 1.0, cell_clip: float = 3.0, use_peephole: bool = False
) -> tuple[Tensor, ...]:
    return _lstm(
        "icfo", *inputs, forget_bias=forget_bias, cell_clip=cell_clip, use_peephole=use_peephole
    )


@op("BlockLSTMV2", outputs=7)
def lstm_v2(
    *inputs: Tensor, cell_clip: float = 0.0, use_peephole: bool = False
) -> tuple[Tensor, ...]:
    return _lstm("ifco", *inputs, forget_bias=0.0, cell_clip=cell_clip, use_peephole=use_peephole)
