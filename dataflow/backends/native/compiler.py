"""The script that compiles one function with Numba, in a process of its own.

In a thread, compiling and the running loop would fight over the GIL, and nothing could end it.
It reads the source, writes a checksum and the object code, and also keeps them at the path in its
argument. It imports nothing of ours, to start quickly.
"""

import contextlib
import hashlib
import math
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

ENTRY = "dataflow_entry"

# Numba's own wrapper reports exceptions through its runtime. Our functions raise none.
_ENTRY_POINT = f"""
declare i32 @run(ptr, ptr, i64)

define i64 @{ENTRY}(i64 %block) {{
  %result = alloca i64
  %exception = alloca ptr
  call i32 @run(ptr %result, ptr %exception, i64 %block)
  %outcome = load i64, ptr %result
  ret i64 %outcome
}}
"""

_UNARY = (
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "exp", "exp2", "expm1", "erf", "erfc", "log2", "log10", "log1p", "cbrt", "log"),
)
_BINARY = "atan2", "hypot", "pow", "fmod"

_HELPERS = """
def is_within(number, start, size):
    return uint64(wrapping_sub(number, start)) < uint64(size)

def clamp(index, length):
    return max(index + length, 0) if index < 0 else min(index, length)

def logaddexp(x, y):
    return x + log(2.0) if x == y else maximum(x, y) + log1p(exp(-abs(x - y)))

def undo(entries, count, outcome):
    while count > 0:
        count -= 1
        place, old = load_int64(entries, 2 * count), load_int64(entries, 2 * count + 1)
        size, address = place & 15, place >> 4
        if size == 8: store_int64(address, 0, old)
        elif size == 4: store_int32(address, 0, old)
        elif size == 2: store_int16(address, 0, old)
        else: store_int8(address, 0, old)
    return outcome
""" + "".join(
    f"""
def remember_{size}(entries, count, address, index):
    store_int64(entries, 2 * count, (address + index * {size}) << 4 | {size})
    store_int64(entries, 2 * count + 1, load_int{8 * size}(address, index))
"""
    for size in (1, 2, 4, 8)
)


def checksum(code: bytes) -> bytes:
    """It also tells code that was made for another processor."""
    from llvmlite import binding

    host = binding.get_process_triple(), binding.get_host_cpu_name(), _features(binding)
    return hashlib.sha256(repr(host).encode() + code).digest()


def target_machine() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    cpu = binding.get_host_cpu_name()
    return target.create_target_machine(cpu, _features(binding), opt=3, jit=True)


def _features(binding: Any) -> str:
    try:
        return str(binding.get_host_cpu_features().flatten())
    except RuntimeError:
        return ""


def _primitive(signature: Any, build: Callable[..., Any]) -> Any:
    """A function that Numba compiles to what `build` makes of an IR builder and the arguments."""
    extending: Any = sys.modules["numba.extending"]
    typed = signature, lambda context, builder, _, args: build(builder, *args)
    if len(signature.args) == 2:
        return extending.intrinsic(lambda context, a, b: typed)
    return extending.intrinsic(lambda context, a, b, c: typed)


def _memory_access(name: str, types: Any, ir: Any) -> dict[str, Any]:
    """Loads and stores by address and index. In registers, every integer has 64 bits."""
    is_float, word = name.startswith("float"), types.int64
    held = types.boolean if name == "bool" else getattr(types, name) if is_float else word
    floats = {"float32": ir.FloatType(), "float64": ir.DoubleType()}
    stored = floats.get(name) or ir.IntType(int(name.partition("int")[2] or 8))

    def pointer(builder: Any, address: Any, index: Any) -> Any:
        return builder.gep(builder.inttoptr(address, stored.as_pointer()), [index], inbounds=True)

    def load(builder: Any, address: Any, index: Any) -> Any:
        value = builder.load(pointer(builder, address, index))
        if name == "bool":
            return builder.icmp_unsigned("!=", value, stored(0))
        widen = builder.zext if name.startswith("u") else builder.sext
        return value if is_float else widen(value, ir.IntType(64))

    def store(builder: Any, address: Any, index: Any, value: Any) -> Any:
        resize = builder.zext if name == "bool" else builder.trunc
        builder.store(
            value if is_float else resize(value, stored), pointer(builder, address, index)
        )
        return index

    return {
        f"load_{name}": _primitive(held(word, word), load),
        f"store_{name}": _primitive(word(word, word, held), store),
    }


def _checked_arithmetic(name: str, types: Any) -> dict[str, Any]:
    """Numba's own operators let LLVM assume that integers never overflow."""

    def part(index: int) -> Callable[..., Any]:
        return lambda builder, a, b: builder.extract_value(
            getattr(builder, f"s{name}_with_overflow")(a, b), index
        )

    word = types.int64
    return {
        f"wrapping_{name}": _primitive(word(word, word), lambda b, x, y: getattr(b, name)(x, y)),
        f"overflows_{name}": _primitive(types.boolean(word, word), part(1)),
    }


def _namespace(numba: Any) -> dict[str, Any]:
    """All that generated source may name."""
    from llvmlite import ir

    types, real = numba.types, numba.types.float64
    unary, binary = real(real), real(real, real)
    numbers = [
        *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)),
        "float32",
        "float64",
    ]
    names: dict[str, Any] = {name: getattr(types, name) for name in numbers}
    names |= {"inf": math.inf, "sqrt": math.sqrt}
    for name in [*numbers, "bool"]:
        names |= _memory_access(name, types, ir)
    for name in ("add", "sub", "mul"):
        names |= _checked_arithmetic(name, types)
    for group, signature, pattern in [
        (_UNARY, unary, "{}"),
        (_BINARY, binary, "{}"),
        (("floor", "ceil", "trunc", "rint"), unary, "llvm.{}.f64"),
        (("maximum", "minimum", "copysign"), binary, "llvm.{}.f64"),
    ]:
        names |= {name: types.ExternalFunction(pattern.format(name), signature) for name in group}
    names["add_in_any_order"] = _primitive(binary, lambda b, x, y: b.fadd(x, y, flags=["reassoc"]))
    helpers: dict[str, Any] = {}
    exec(_HELPERS, names, helpers)
    names |= {name: numba.njit(error_model="numpy")(helper) for name, helper in helpers.items()}
    return names


def compile_source(source: str) -> bytes:
    import numba
    from llvmlite import binding

    names = _namespace(numba)
    exec(source, names)
    function = numba.cfunc("int64(int64)", error_model="numpy")(names["run"])
    module = binding.parse_assembly(function.inspect_llvm())
    module.get_function(function.native_name.removeprefix("cfunc.")).name = "run"
    module.link_in(binding.parse_assembly(_ENTRY_POINT))
    for defined in module.functions:
        if not defined.is_declaration and defined.name != ENTRY:
            defined.linkage = "internal"
    machine = target_machine()
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
    passes.getModulePassManager().run(module, passes)
    # The code is loaded without Numba, and a symbol that is missing there would end the process.
    for needed in (f.name for f in module.functions if f.is_declaration):
        if needed.startswith(("numba", "NRT", "Py", "_ZN")):
            raise RuntimeError(f"The code needs {needed}.")
    return bytes(machine.emit_object(module))


def main(path: str) -> None:
    code = compile_source(sys.stdin.read())
    content = checksum(code) + code
    if path:
        with contextlib.suppress(OSError):  # The cache only saves time.
            descriptor, temporary = tempfile.mkstemp(dir=os.path.dirname(path))
            with open(descriptor, "wb") as file:
                file.write(content)
            os.replace(temporary, path)
    sys.stdout.buffer.write(content)


if __name__ == "__main__":
    main(sys.argv[1])
