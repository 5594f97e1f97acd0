"""Writes the IR as LLVM assembly. The text holds only our own names, and numbers."""

import struct
from collections.abc import Iterable

import numpy as np

from dataflow.backends.native.compiler import ENTRY
from dataflow.backends.native.ir import teamwork, vector_math
from dataflow.backends.native.ir.builder import ADDRESS, BIT, NOTHING, IRBuilder
from dataflow.backends.native.ir.instructions import (
    Instr,
    MachineType,
    MutableCell,
    Opcode,
)
from dataflow.backends.native.ir.passes import free_values
from dataflow.backends.native.ir.vectorizing import INTRINSICS, loop_hints

_BINARY = {  # For integers, and for floats.
    Opcode.ADD: ("add", "fadd"),
    Opcode.SUB: ("sub", "fsub"),
    Opcode.MUL: ("mul", "fmul"),
    Opcode.DIV: ("sdiv", "fdiv"),
    Opcode.REM: ("srem", "frem"),
    Opcode.AND: ("and", ""),
    Opcode.OR: ("or", ""),
    Opcode.XOR: ("xor", ""),
    Opcode.SHL: ("shl", ""),
    Opcode.SHR: ("ashr", ""),
    Opcode.LT: ("icmp slt", "fcmp olt"),
    Opcode.LE: ("icmp sle", "fcmp ole"),
    Opcode.EQ: ("icmp eq", "fcmp oeq"),
    Opcode.ACCUMULATE: ("add", "fadd reassoc"),
}
_BITS = {"float": 32, "double": 64} | {f"i{bits}": bits for bits in (1, 8, 16, 32, 64)}
# Without "no-builtins", LLVM would turn calls of C's library into others with no vector forms.
_ATTRIBUTES = 'nounwind "no-builtins" "prefer-vector-width"="512" "min-legal-vector-width"="512"'
_PURE = "nounwind willreturn memory(none)"


def emit(ir: IRBuilder) -> str:
    """The module of a function that takes its block's address, and returns a guard's code."""
    module = _Module()
    function = _Function(module, {ir.block: "%block"})
    function.write(ir.prologue)
    function.write(ir.body)
    function.line("unreachable")
    function.label("leave")
    function.write(ir.epilogue)
    function.line("%left = load i64, ptr %outcome")
    function.line("ret i64 %left")
    function.entry.append("%outcome = alloca i64")
    module.functions.append(function.text(f"i64 @{ENTRY}(ptr %block)"))
    return module.text()


class _Module:
    def __init__(self) -> None:
        self.functions: list[str] = []
        self.declarations: dict[str, None] = {}
        self.vector_functions: dict[str, None] = {}
        self.metadata = ["!0 = distinct !{}"]  # All loads and stores are of this one access group.

    def loop_metadata(self, loop: Instr) -> str:
        name, hints = f"!{len(self.metadata)}", [f"!{{{hint}}}" for hint in loop_hints(loop)]
        self.metadata.append(f"{name} = distinct !{{{', '.join([name, *hints])}}}")
        return name

    def library_function(self, name: str, type: MachineType, count: int) -> tuple[str, str]:
        """The symbol of a C function, and the attribute that tells LLVM of its vector forms."""
        symbol, mappings = name + "f" * (type is MachineType.SINGLE), []
        self._declare(symbol, type, count)
        for variant in vector_math.variants(symbol, count, _BITS[type]):
            self._declare(variant.symbol, f"<{variant.lanes} x {type}>", count)
            self.vector_functions[f"ptr @{variant.symbol}"] = None
            mappings.append(f"_ZGV_LLVM_N{variant.lanes}{'v' * count}_{symbol}({variant.symbol})")
        return symbol, f' "vector-function-abi-variant"="{",".join(mappings)}"' * bool(mappings)

    def text(self) -> str:
        kept = self.vector_functions
        listing = f"[{len(kept)} x ptr] [{', '.join(kept)}]"
        used = f'@llvm.compiler.used = appending global {listing}, section "llvm.metadata"'
        parts = [*[used] * bool(kept), *self.declarations, *self.functions, *self.metadata]
        return "\n".join(parts)

    def _declare(self, symbol: str, type: str, count: int) -> None:
        self.declarations[f"declare {type} @{symbol}({', '.join([type] * count)}) {_PURE}"] = None


class _Function:
    def __init__(self, module: _Module, names: dict[Instr, str]) -> None:
        self.entry: list[str] = []
        self._module, self._names = module, names
        self._lines: list[str] = []
        self._cells: dict[MutableCell, str] = {}
        self._loop_ends: list[str] = []
        self._count = 0

    def text(self, header: str) -> str:
        entry = [f"  {line}" for line in self.entry]
        return "\n".join([f"define {header} {_ATTRIBUTES} {{", *entry, *self._lines, "}"])

    def line(self, text: str) -> None:
        self._lines.append(f"  {text}")

    def label(self, name: str) -> None:
        self._lines.append(f"{name}:")

    def write(self, block: list[Instr]) -> None:
        for instr in block:
            if statement := getattr(self, f"_write_{instr.opcode.name.lower()}", None):
                statement(instr)
            else:
                self._names[instr] = self._let(self._expression(instr))

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def _let(self, text: str) -> str:
        self.line(f"%{(name := self._fresh())} = {text}")
        return f"%{name}"

    def _name(self, value: Instr) -> str:
        if value.opcode is not Opcode.CONSTANT:
            return self._names[value]
        if not value.type.is_float:
            return "null" if value.type is ADDRESS else str(value.detail)
        with np.errstate(over="ignore"):
            number = np.float32(value.detail) if _BITS[value.type] == 32 else value.detail
        return f"0x{struct.pack('>d', number).hex().upper()}"

    def _typed(self, values: Iterable[Instr]) -> str:
        return ", ".join(f"{value.type} {self._name(value)}" for value in values)

    def _stack(self, type: str) -> str:
        self.entry.append(f"%{(name := self._fresh())} = alloca {type}")
        return f"%{name}"

    def _cell(self, cell: MutableCell) -> str:
        if cell not in self._cells:
            self._cells[cell] = self._stack(cell.type)
            self.entry.append(f"store {cell.type} zeroinitializer, ptr {self._cells[cell]}")
        return self._cells[cell]

    def _element(self, type: MachineType, access: Instr) -> str:
        pointer = self._let(f"getelementptr {type}, {self._typed(access.operands[:2])}")
        return f"ptr {pointer}, !llvm.access.group !0"

    def _jump_if(self, condition: Instr, target: str) -> None:
        onward = self._fresh()
        self.line(f"br {self._typed([condition])}, label %{target}, label %{onward}")
        self.label(onward)

    def _enter(self, label: str) -> None:
        self.line(f"br label %{label}")
        self.label(label)

    def _expression(self, instr: Instr) -> str:
        opcode, type, operands = instr.opcode, instr.type, instr.operands
        if opcode in _BINARY:
            name = _BINARY[opcode][operands[0].type.is_float]
            flag = " nsw" * (name in ("add", "sub", "mul") and not instr.may_wrap)
            return f"{name}{flag} {self._typed(operands[:1])}, {self._name(operands[1])}"
        listed = self._typed(operands)
        match opcode:
            case Opcode.MIN | Opcode.MAX if type.is_float:
                return (
                    f"call nnan nsz {type} @llvm.{opcode.name.lower()}num.f{_BITS[type]}({listed})"
                )
            case Opcode.MIN | Opcode.MAX:
                return f"call i64 @llvm.s{opcode.name.lower()}.i64({listed})"
            case Opcode.NEG:
                return f"fneg {listed}"
            case Opcode.SELECT:
                return f"select {listed}"
            case Opcode.ALIAS:
                return f"add {listed}, 0"
            case Opcode.CONVERT:
                return f"{_conversion(operands[0].type, type, instr.detail)} {listed} to {type}"
            case Opcode.OFFSET:
                return f"getelementptr i8, {listed}"
            case Opcode.OVERFLOWS:
                checked = f"@llvm.s{instr.detail.name.lower()}.with.overflow.i64({listed})"
                return f"extractvalue {{i64, i1}} {self._let(f'call {{i64, i1}} {checked}')}, 1"
            case Opcode.MATH if instr.detail in INTRINSICS:
                return f"call {type} @llvm.{instr.detail}.f{_BITS[type]}({listed})"
            case Opcode.MATH:
                symbol, variants = self._module.library_function(instr.detail, type, len(operands))
                return f"call {type} @{symbol}({listed}){variants}"
            case Opcode.LOAD:
                return f"load {type}, {self._element(type, instr)}"
            case Opcode.POLL:
                return f"load atomic i64, {listed} monotonic, align 8"
        assert opcode is Opcode.GET
        return f"load {type}, ptr {self._cell(instr.detail)}"

    def _write_store(self, instr: Instr) -> None:
        value = instr.operands[2]
        self.line(f"store {self._typed([value])}, {self._element(value.type, instr)}")

    def _write_set(self, instr: Instr) -> None:
        self.line(f"store {self._typed(instr.operands)}, ptr {self._cell(instr.detail)}")

    def _write_stack(self, instr: Instr) -> None:
        self._names[instr] = self._stack(f"[{instr.detail} x i64]")

    def _write_allocate(self, instr: Instr) -> None:
        """It only marks where a buffer's life begins."""

    def _write_journal(self, instr: Instr) -> None:
        self.write(instr.blocks[0])

    def _write_call(self, instr: Instr) -> None:
        function, *arguments = instr.operands
        call = f"call {instr.type} {self._name(function)}({self._typed(arguments)})"
        if instr.type is NOTHING:
            self.line(call)
        else:
            self._names[instr] = self._let(call)

    def _write_copy(self, instr: Instr) -> None:
        self.line(f"call void @llvm.memcpy.p0.p0.i64({self._typed(instr.operands)}, i1 0)")

    def _write_guard(self, instr: Instr) -> None:
        failed, onward = self._fresh(), self._fresh()
        expected = self._let(f"call i1 @llvm.expect.i1({self._typed(instr.operands)}, i1 0)")
        self.line(f"br i1 {expected}, label %{failed}, label %{onward}")
        self.label(failed)
        self.line(f"store i64 {instr.detail}, ptr %outcome")
        self.line("br label %leave")
        self.label(onward)

    def _write_if(self, instr: Instr) -> None:
        labels, end = [self._fresh(), self._fresh()], self._fresh()
        self.line(f"br {self._typed(instr.operands)}, label %{labels[0]}, label %{labels[1]}")
        for label, block in zip(labels, instr.blocks, strict=True):
            self.label(label)
            self.write(block)
            self.line(f"br label %{end}")
        self.label(end)

    def _write_loop(self, instr: Instr) -> None:
        head, end = self._fresh(), self._fresh()
        self._enter(head)
        self._loop_ends.append(end)
        self.write(instr.blocks[0])
        self._loop_ends.pop()
        self.line(f"br label %{head}")
        self.label(end)

    def _write_break(self, instr: Instr) -> None:
        self._jump_if(instr.operands[0], self._loop_ends[-1])

    def _write_range(self, instr: Instr) -> None:
        start, stop = map(self._name, instr.operands)
        before, head, body, latch, end, following = (self._fresh() for _ in range(6))
        self._enter(before)
        self._enter(head)
        index = self._names[instr] = self._let(
            f"phi i64 [{start}, %{before}], [%{following}, %{latch}]"
        )
        self.line(
            f"br i1 {self._let(f'icmp slt i64 {index}, {stop}')}, label %{body}, label %{end}"
        )
        self.label(body)
        self.write(instr.blocks[0])
        self._enter(latch)
        self.line(f"%{following} = add nsw i64 {index}, 1")
        self.line(f"br label %{head}, !llvm.loop {self._module.loop_metadata(instr)}")
        self.label(end)

    def _write_parallel(self, instr: Instr) -> None:
        """Its block becomes a function of its own, which gets outside values in a struct."""
        captured, module = free_values(instr), self._module
        struct_type = f"{{{', '.join(value.type for value in captured)}}}"
        context, task = self._stack(struct_type), _Function(module, {instr: "%part"})
        for place, value in enumerate(captured):
            prefix, suffix = f"getelementptr {struct_type}, ptr", f", i32 0, i32 {place}"
            self.line(
                f"store {self._typed([value])}, ptr {self._let(f'{prefix} {context}{suffix}')}"
            )
            pointer = task._let(f"{prefix} %context{suffix}")
            task._names[value] = task._let(f"load {value.type}, ptr {pointer}")
        task.write(instr.blocks[0])
        task.line("ret void")
        name = f"@task{len(module.functions)}"
        module.functions.append(task.text(f"internal void {name}(ptr %context, i64 %part)"))
        module.declarations[teamwork.SOURCE] = None
        parts, team = map(self._name, instr.operands)
        self.line(f"call void @spread(ptr {team}, ptr {name}, ptr {context}, i64 {parts})")


def _conversion(source: MachineType, target: MachineType, is_signed: bool) -> str:
    if ADDRESS in (source, target):
        return "ptrtoint" if source is ADDRESS else "inttoptr"
    is_wider = _BITS[target] > _BITS[source]
    if source.is_float:
        return "fptosi" if not target.is_float else "fpext" if is_wider else "fptrunc"
    if target.is_float:
        return "uitofp" if source is BIT else "sitofp"
    return "trunc" if not is_wider else "sext" if is_signed else "zext"
