"""The forms of linear algebra: dense and sparse products, and LAPACK's solvers."""

import re
import sys
from typing import Any

import numpy as np
from numpy.linalg import _umath_linalg

from dataflow.backends.native.forms import shapes
from dataflow.backends.native.ir.instructions import Instr
from dataflow.backends.native.kinds import DType, NoNativeForm
from dataflow.backends.native.translation import (
    arrays,
    loop_nests,
    reductions,
    scalars,
    ufunc_loops,
)
from dataflow.backends.native.translation.calls import OTHER_ARGUMENTS, CallSite, NativeForm
from dataflow.backends.native.translation.casts import is_finite, number_of
from dataflow.backends.native.translation.code import part
from dataflow.backends.native.translation.memory import NativeCode
from dataflow.backends.native.translation.symbols import (
    ArraySymbol,
    OpaqueRef,
    PerAxis,
    Scalar,
    Stored,
)

# Up to so many multiplications, our own loops beat a call of BLAS.
_FEW_FOR_MATRICES = 1 << 10
_FEW_FOR_A_VECTOR = 1 << 14


def _times(code: NativeCode, left: Any, right: Any, dtype: DType) -> ArraySymbol:
    return arrays.mapped(
        code, [left, right], dtype, lambda *x: scalars.compute(code, "mul", x, dtype)
    )


def _matmul(call: CallSite, left: Any, right: Any, /) -> Any:
    code = call.code
    if call.op.written:
        raise NoNativeForm(OTHER_ARGUMENTS)
    if isinstance(left, OpaqueRef) and call.op.kernel.module in ("operator", "method"):
        return _sparse_product(code, left, call.array(right))
    left, right = call.array(left), call.array(right)
    if not (left.ndim and right.ndim) or (call.node.operation == "dot" and right.ndim > 2):
        raise NoNativeForm(OTHER_ARGUMENTS)
    sample = call.sample(left, right)
    if sample.dtype.kind == "b":
        raise NoNativeForm("it multiplies booleans")
    rows = left if left.ndim > 1 else arrays.with_axes(code, left, [None, 0])
    columns = right if right.ndim > 1 else arrays.with_axes(code, right, [0, None])
    arrays.match(code, rows.shape[-1], columns.shape[-2])
    if rows.ndim > 2 == columns.ndim and isinstance(rows, Stored) and shapes.is_dense(call, rows):
        # One product of all the rows is quicker than one for each matrix of the stack.
        tall = shapes.reshaped(call, rows, (code.ir.product(rows.shape[:-1]), rows.shape[-1]))
        result = _product(code, tall, columns, sample.dtype, is_rearranged=True)
        result = shapes.reshaped(call, result, (*rows.shape[:-1], columns.shape[-1]))
    else:
        result = _product(code, rows, columns, sample.dtype)
    last = result.ndim - 1
    dropped = [last - 1] * (left.ndim == 1) + [last] * (right.ndim == 1)
    kept = [axis for axis in range(result.ndim) if axis not in dropped]
    return call.like(sample, arrays.with_axes(code, result, kept))


def _product(
    code: NativeCode,
    left: ArraySymbol,
    right: ArraySymbol,
    dtype: DType,
    *,
    is_rearranged: bool = False,
) -> ArraySymbol:
    """Of stacks of matrices. A formula times a vector is fused, and never stored."""
    (rows, inner), columns = left.shape[-2:], right.shape[-1]
    stack = arrays.common_shape(code, [left.shape[:-2], right.shape[:-2]])
    shape, products = (*stack, rows, columns), rows * inner * columns
    matrices = [x for x, length in ((left, rows), (right, columns)) if length.known != 1]
    is_large = products.high > (_FEW_FOR_MATRICES if len(matrices) == 2 else _FEW_FOR_A_VECTOR)
    suits_blas = len(matrices) == 2 or (len(matrices) == 1 and _suits_blas(matrices[0], dtype))
    if is_large and suits_blas and dtype.kind in "fc":
        inputs = [arrays.stored(code, arrays.converted(code, x, dtype)) for x in (left, right)]
        result = code.allocate(dtype, shape)
        cost = (products / 4 if len(matrices) == 2 else products * 2) + 200
        if not is_rearranged:
            ufunc_loops.leave_to_numpy(code, cost)
        ufunc_loops.run(code, np.matmul, inputs, result, cost, [2, 2, 2], [rows, inner, columns])
        return result
    n, m = left.ndim, right.ndim
    terms = _times(
        code,
        arrays.with_axes(code, left, [*range(n), None]),
        arrays.with_axes(code, right, [*range(m - 2), None, m - 2, m - 1]),
        dtype,
    )
    if all(length.known == 1 for length in shape):
        total = reductions.reduce(code, "add", terms, range(terms.ndim), dtype)
        return arrays.with_axes(code, total, [None] * len(shape))
    totals = reductions.reduce(code, "add", terms, [terms.ndim - 2], dtype)
    is_in_order = totals.order == tuple(range(totals.ndim))
    return totals if is_in_order else arrays.copied(code, totals, range(totals.ndim))


def _suits_blas(matrix: ArraySymbol, dtype: DType) -> bool:
    if not isinstance(matrix, Stored) or matrix.dtype != dtype:
        return False
    strides = [stride.known for stride in matrix.strides[-2:]]
    return 1 in strides and all(stride is None or stride > 0 for stride in strides)


def _outer(call: CallSite, a: Any, b: Any) -> ArraySymbol:
    left, right = shapes.flattened(call, a), shapes.flattened(call, b)
    column = arrays.with_axes(call.code, left, [0, None])
    return _times(call.code, column, right, call.sample(left, right).dtype)


def _vdot(call: CallSite, a: Any, b: Any, /) -> Scalar:
    code, left, right = call.code, shapes.flattened(call, a), shapes.flattened(call, b)
    if (dtype := call.sample(left, right).dtype).kind == "b":
        raise NoNativeForm("it multiplies booleans")
    arrays.match(code, left.shape[0], right.shape[0])
    left = arrays.mapped(
        code, [left], dtype, lambda x: scalars.compute(code, "conjugate", [x], dtype)
    )
    total = reductions.reduce(code, "add", _times(code, left, right, dtype), [0], dtype)
    return arrays.element(code, total, ())


def _einsum(call: CallSite, subscripts: Any, /, *operands: Any) -> Any:
    """Of floats, with an explicit result and a sum, and no `...` or letter that repeats."""
    code, given = call.code, [*map(call.array, operands)]
    found = re.fullmatch(r"([a-zA-Z,]+)->([a-zA-Z]*)", str(code.exactly(subscripts, _as_text)))
    *terms, kept = [*found[1].split(","), found[2]] if found else [""]
    summed = sorted({*"".join(terms)} - {*kept})
    is_plain = all(len({*x}) == len(x) for x in (*terms, kept)) and {*kept} <= {*"".join(terms)}
    if not (is_plain and summed and [*map(len, terms)] == [x.ndim for x in given]):
        raise NoNativeForm(OTHER_ARGUMENTS)
    if (dtype := np.result_type(*(x.dtype for x in given))).kind not in "fc":
        raise NoNativeForm(OTHER_ARGUMENTS)
    letters = [*kept, *summed]
    first, *others = (
        arrays.with_axes(code, x, [term.index(c) if c in term else None for c in letters])
        for term, x in zip(terms, given, strict=True)
    )
    product = arrays.converted(code, first, dtype)
    for other in others:
        product = _times(code, product, other, dtype)
    total = reductions.reduce(code, "add", product, range(len(kept), len(letters)), dtype)
    return total if kept else arrays.element(code, total, ())


def _as_text(subscripts: Any) -> str | None:
    return subscripts.replace(" ", "") if type(subscripts) is str else None


def _sparse_product(code: NativeCode, matrix: OpaqueRef, vector: ArraySymbol) -> ArraySymbol:
    """A CSR or CSC matrix times a vector. Like SciPy, it trusts the matrix's indexes."""
    ir, sparse = code.ir, sys.modules.get("scipy.sparse")
    names = "csr_array", "csr_matrix", "csc_array", "csc_matrix"
    if sparse is None or code.exactly(matrix, type) not in [getattr(sparse, x) for x in names]:
        raise NoNativeForm("an operand is not a plain array of numbers, or a CSR or CSC matrix")
    shape, form = code.exactly(matrix, lambda x: (x.shape, x.format))
    if vector.ndim != 1 or len(shape) != 2:
        raise NoNativeForm("it multiplies a sparse matrix by something other than a vector")
    assert matrix.fetch is not None
    starts, indexes, data = (
        arrays.as_array(code, code.input(part(matrix.fetch, lambda x, name=name: getattr(x, name))))
        for name in ("indptr", "indices", "data")
    )
    arrays.match(code, vector.shape[0], ir.constant(shape[1]))
    if (dtype := np.result_type(data.dtype, vector.dtype)).kind not in "fc":
        raise NoNativeForm("its sparse product is not of floats")
    source, zero = arrays.stored(code, vector), number_of(ir, 0, dtype)

    def at(array: ArraySymbol, index: Instr) -> Scalar:
        return arrays.element(code, array, (index,))

    def plus_product(total: Scalar, entry: Instr, index: Instr) -> Scalar:
        term = scalars.compute(code, "mul", [at(data, entry), at(source, index)], dtype)
        return scalars.compute(code, "add", [total, term], dtype)

    def row_sum(index: PerAxis) -> Scalar:
        cells = [*map(ir.cell, zero.parts)]

        def total() -> Scalar:
            first, *imag = map(ir.get, cells)
            return Scalar(dtype.type, first, *imag[:1])

        with ir.count(at(starts, index[0]).value, at(starts, index[0] + 1).value) as entry:
            new = plus_product(total(), entry, at(indexes, entry).value)
            for cell, value in zip(cells, new.parts, strict=True):
                ir.set(cell, value)
        return total()

    def add_column(index: PerAxis) -> None:
        with ir.count(at(starts, index[0]).value, at(starts, index[0] + 1).value) as entry:
            row = at(indexes, entry).value
            arrays.put(code, result, (row,), plus_product(at(result, row), entry, index[0]))

    rows, work = (ir.constant(shape[0]),), data.shape[0] * 8 + max(shape) * 16
    if form == "csr":
        cost = work / max(1, shape[0])
        return arrays.stored(code, arrays.generated(code, dtype, rows, row_sum, cost=cost))
    result = arrays.stored(code, arrays.generated(code, dtype, rows, lambda _: zero))
    loop_nests.charge(code, work)
    loop_nests.sweep(code, source.shape, [0], add_column, ordered=[0])
    return result


def _by_lapack(call: CallSite, name: str, *operands: Any) -> ArraySymbol:
    """NumPy computes in double precision, and marks a failure by filling the result with NaN."""
    code, given = call.code, [*map(call.array, operands)]
    if given[0].ndim < 2 or not given[-1].ndim:
        raise NoNativeForm("its array is not a matrix")
    dtype, size = call.sample(*given).dtype, given[0].shape[-1]
    wide = np.result_type(dtype, np.float64)
    inputs = [arrays.stored(code, arrays.converted(code, x, wide)) for x in given]
    cores = [min(2, x.ndim) for x in inputs]
    for array, core in zip(inputs, cores, strict=True):
        arrays.match(code, array.shape[-core], size)
    stack = arrays.common_shape(code, [x.shape[:-n] for x, n in zip(inputs, cores, strict=True)])
    result = code.allocate(wide, (*stack, *inputs[-1].shape[-cores[-1] :]))
    code.guard(code.ir.product(result.shape).equals(0), "its array is empty")
    lengths = [size, *result.shape[-1:] * (name == "solve")]
    cost = size * size * (size + result.shape[-1]) + 2000
    ufunc = getattr(_umath_linalg, name)
    ufunc_loops.leave_to_numpy(code, cost)
    ufunc_loops.run(code, ufunc, inputs, result, cost, [*cores, cores[-1]], lengths)

    def check(index: PerAxis) -> None:
        is_right = is_finite(code.ir, arrays.element(code, result, index).value)
        code.guard(~is_right, "its matrix is singular, or not finite")

    with code.guarding_after():
        loop_nests.sweep(code, result.shape, range(len(stack)), check, ordered=range(len(stack)))
    return arrays.converted(code, result, dtype)


def _solve(call: CallSite, a: Any, b: Any) -> ArraySymbol:
    return _by_lapack(call, "solve1" if call.array(b).ndim == 1 else "solve", a, b)


FORMS: dict[str, NativeForm] = {
    **dict.fromkeys(["matmul", "dot"], _matmul),
    "einsum": _einsum,
    "outer": _outer,
    "vdot": _vdot,
    "linalg.solve": _solve,
    "linalg.inv": lambda call, a: _by_lapack(call, "inv", a),
    "linalg.cholesky": lambda call, a, /: _by_lapack(call, "cholesky_lo", a),
}
