"""Chooses how LLVM should vectorize each loop. Left to itself, it would gather strided elements."""

from dataflow.backends.native.ir.instructions import Instr, Opcode, RangeKind, walk

INTRINSICS = frozenset(
    {"sqrt", "fabs", "floor", "ceil", "trunc", "rint", "copysign", "fmuladd"}
    | {"maximum", "minimum", "maxnum", "minnum"}
)
"""The mathematical functions that are single instructions, or nearly."""

_PARALLEL_ACCESSES = '!"llvm.loop.parallel_accesses", !0'
_SHORT = 8
"""A loop of so few trips is unrolled, and the one around it is vectorized."""
_NEAR = 4
"""Elements so close together can be loaded at once, and then shuffled."""
_LANES = 8


def loop_hints(loop: Instr) -> list[str]:
    """The contents of LLVM's metadata for a RANGE."""
    is_independent = loop.detail is RangeKind.INDEPENDENT
    hints = [_PARALLEL_ACCESSES] * is_independent
    if _is_short(loop):
        return hints
    hints.append('!"llvm.loop.unroll.disable"')
    body = [*walk(loop.blocks[0])]
    if not all(_is_short(x) for x in body if x.opcode is Opcode.RANGE):
        return hints
    # A running total waits for each addition, unless there are several totals.
    totals = 1 if is_independent else max(1, min(4, (loop.high - loop.low + 1) // (4 * _LANES)))
    if _is_scattered(loop, body):
        hints.append('!"llvm.loop.vectorize.width", i32 1')
        totals = 1 if is_independent else 4
    has_total = any(x.opcode in (Opcode.ACCUMULATE, Opcode.MIN, Opcode.MAX) for x in body)
    return [*hints, f'!"llvm.loop.interleave.count", i32 {totals if has_total else 1}']


def is_library_call(instr: Instr) -> bool:
    return instr.opcode is Opcode.MATH and instr.detail not in INTRINSICS


def _is_short(loop: Instr) -> bool:
    return loop.high - loop.low < _SHORT


def _is_scattered(loop: Instr, body: list[Instr]) -> bool:
    """Whether most of what it reads and writes lies far apart, and it computes little."""
    steps: dict[Instr, int | None] = {loop: 1}
    """How much each value grows from one trip to the next. `None` if that is not known."""
    for instr in body:
        steps[instr] = _step(instr, [steps.get(operand, 0) for operand in instr.operands])
    accesses = [
        steps.get(x.operands[1], 0) for x in body if x.opcode in (Opcode.LOAD, Opcode.STORE)
    ]
    far = sum(step is None or abs(step) > _NEAR for step in accesses)
    return 3 * far > len(accesses) - accesses.count(0) and not any(map(is_library_call, body))


def _step(instr: Instr, steps: list[int | None]) -> int | None:
    if instr.opcode is not Opcode.GET and all(step == 0 for step in steps):
        return 0
    if len(steps) != 2 or steps[0] is None or steps[1] is None:
        return None
    if instr.opcode in (Opcode.ADD, Opcode.SUB):
        return steps[0] + (steps[1] if instr.opcode is Opcode.ADD else -steps[1])
    factor = instr.operands[1]
    is_scaled = instr.opcode is Opcode.MUL and factor.opcode is Opcode.CONSTANT
    return int(steps[0] * factor.detail) if is_scaled and not factor.type.is_float else None
