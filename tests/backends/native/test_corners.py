"""Each native form against NumPy or Python, on zeros, infinities, NaN, limits and empty slices.

Compiling them all would take many minutes. So Python runs the source that is written for each, and
the forms whose meaning rests on Numba or LLVM are compiled as well.
"""

import ctypes
import functools
import itertools
import math
import operator
import sys

import numpy as np
import pytest
import scipy.special
from support import PATIENCE, load_module, named, read_log

import dataflow as df
from dataflow.backends.native import backend, compiler, forms, library, scalars

pytestmark = pytest.mark.filterwarnings("ignore")

FUNCTIONS = """
def table_{number}(rows, stop, results):
    for step in range(stop):
        v, none = rows[step], step * 0
        {names}
        {stores}
    return results

def direct_{number}(v, none=0):
    {names}
    return {texts},
"""


def calls(module, names, arguments):
    return [f"{module}{name}({arguments})" for name in names.split()]


def operators(symbols, left="x", right="y"):
    return [f"{left} {symbol} {right}" for symbol in symbols.split()]


SHARED = "sqrt sin cos tan sinh cosh tanh exp exp2 expm1 log log2 log10 log1p cbrt fabs "
SHARED += "isnan isinf isfinite floor ceil trunc"
INVERSES = ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
ARITHMETIC = [*operators("+ - * / // % ** < <= > >= == !="), "-x", "+x", "abs(x)", "x ** 2"]
BUILTINS = [*calls("", "int round float bool", "x"), *calls("", "max min", "x, y"), "not x"]
BITS = [*operators("& | ^ << >>"), "~x"]
UFUNCS = [
    *calls("np.", "sign square logical_not", "x"),
    *calls("np.", "maximum minimum logical_and logical_or logical_xor", "x, y"),
    *("np.where(x, y, 2)", "np.clip(x, y, z)", "np.clip(x, 0, 1)", "np.maximum(x, 0)"),
]
FLOAT_UFUNCS = [
    *calls("np.", f"{SHARED} rint", "x"),
    *(f"np.arc{name}(x)" for name in INVERSES),
    *calls("np.", "arctan2 hypot fmod copysign logaddexp", "x, y"),
    *("x ** 0.5", "x ** -1", "np.power(x, 0.5)", "np.float32(x)", "np.float64(x)", "x * 1e300"),
]
MATH = [
    *calls("math.", f"{SHARED} erf erfc", "x"),
    *(f"math.a{name}(x)" for name in INVERSES),
    *calls("math.", "atan2 hypot pow fmod copysign", "x, y"),
]
ARRAYS = [
    *calls("np.", "sum prod max min mean any all argmax argmin linalg.norm", "v"),
    *calls("np.", "sum prod max mean any all argmin linalg.norm", "v[:none]"),
    "np.sum((v[:, None] * v[:2]).T)",
    *("v @ v", "v @ np.abs(np.sign(v))", "v[:none] @ v[:none]", "v[:1].sum()"),
    *(
        f"({text})[0]"
        for text in [*operators("// % **", "v"), "v ** 0.5", "v ** 2", "v ** v[::-1]"]
    ),
    *(f"np.clip(v, {bounds})[0]" for bounds in ("y, z", "0.0, 1.0", "v[::-1], z", "v[1:2], v[2:]")),
    *(f"np.{name}(v, {other})[0]" for name in ("maximum", "minimum") for other in ("y", "v[::-1]")),
]


OWN = "x, y, z = v[0], v[1], v[2]"
AS_INTEGERS = "x, y = int(v[0] // 4096) * 4096, int(v[1] % 67) - 2"
OF_INTEGERS = ARITHMETIC + BUILTINS + UFUNCS + BITS
GROUPS = {
    "float64": ("f8", OWN, ARITHMETIC + BUILTINS + UFUNCS + FLOAT_UFUNCS + ARRAYS),
    "float32": ("f4", OWN, ARITHMETIC + UFUNCS + FLOAT_UFUNCS + ARRAYS),
    "float": ("f8", "x, y = float(v[0]), float(v[1])", ARITHMETIC + BUILTINS + MATH),
    "float32 and float": ("f8", "x, y, z = np.float32(v[0]), float(v[1]), 1", ARITHMETIC + UFUNCS),
    "int64": ("i8", OWN, OF_INTEGERS + ARRAYS[:10]),
    "int8": ("i1", OWN, ARITHMETIC + BITS + ARRAYS[:10]),
    "uint32 and int": ("u4", "x, y, z = v[0], int(v[1]) % 67 - 2, v[2]", ARITHMETIC + BITS),
    "int": ("i8", AS_INTEGERS, [text for text in ARITHMETIC + BITS if "<<" not in text]),
}
COMPILED = [
    ("f8", OWN, ["x // y", "x % y", "np.logaddexp(x, y)", "np.maximum(x, y)", "np.clip(x, y, z)"]),
    ("f4", OWN, ["x // y", "x % y", "(v**0.5)[0]", "np.clip(v, 0.0, 1.0)[0]", "v.min()"]),
    ("f4", OWN, ["v.sum()", "v.mean()"]),
    ("i8", AS_INTEGERS, ["x << y"]),
    ("i1", OWN, ["x // y", "x % y", "x * y", "abs(x)", "x > y"]),
]


def corners(dtype, are_triples):
    if np.dtype(dtype).kind == "f":
        large, tiny = np.finfo(dtype).max * 0.9, np.finfo(dtype).smallest_subnormal
        chief, more = [0.0, -0.0, large, -large, -np.inf, np.nan], [1, -1, 0.5, -2.5, tiny, np.inf]
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        chief, more = [0, 1, low, high], [x for x in (-1, 2, -3, 7, 31, 64) if x >= low]
    rows = [(x, y, 3) for x, y in itertools.product(chief + more, repeat=2)]
    return np.array(rows + [*itertools.product(chief, repeat=3)] * are_triples, dtype)


def wrapping(name):
    ctype = getattr(ctypes, f"c_{name}")
    return lambda number: ctype(int(number)).value


@functools.cache
def namespace():
    """What the compiler gives generated source, in Python."""

    def in_double(function):
        return lambda *args: function(*map(np.float64, args))

    def ordered(choose):
        key = lambda x: (x, math.copysign(1, x))  # noqa: E731
        return lambda a, b: np.float64(np.nan if a != a or b != b else choose(a, b, key=key))

    integers = [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)]
    names = {name: wrapping(name) for name in integers}
    names |= {"float32": np.float32, "float64": np.float64, "inf": np.inf, "sqrt": np.sqrt}
    names |= {"maximum": ordered(max), "minimum": ordered(min), "add_in_any_order": operator.add}
    for name in (*compiler._UNARY, *compiler._BINARY, "floor", "ceil", "trunc", "rint", "copysign"):
        names[name] = in_double(getattr(np, name, None) or getattr(scipy.special, name))
    names["pow"] = in_double(operator.pow)  # That of scalars is C's.
    for name in ("add", "sub", "mul"):
        exact = getattr(operator, name)
        names[f"wrapping_{name}"] = lambda a, b, exact=exact: names["int64"](exact(a, b))
        names[f"overflows_{name}"] = lambda a, b, exact=exact: not -(2**63) <= exact(a, b) < 2**63
    for name in (*integers, "float32", "float64", "bool"):
        ctype, held = np.ctypeslib.as_ctypes_type(name), names.get(name, bool)

        def cell(address, index, ctype=ctype):
            return ctype.from_address(address + index * ctypes.sizeof(ctype))

        names[f"load_{name}"] = lambda *at, cell=cell, held=held: held(cell(*at).value)
        names[f"store_{name}"] = lambda *at, cell=cell: setattr(cell(*at[:2]), "value", at[2])
    exec(compiler._HELPERS, names)
    return names


@functools.cache
def interpreted(source):
    routine, names = library.Routine(source), dict(namespace())
    exec(source, names)
    routine.function = names["run"]
    return routine


def is_close(real, low_bits, expected):
    """But for rounding. A zero has its sign, and an integer all its digits."""
    if not isinstance(expected, float | np.floating):
        return real == float(expected) and low_bits in (None, int(expected) % 64)
    if expected == 0 or not math.isfinite(expected):
        return repr(float(real)) == repr(float(expected))
    return math.isclose(real, expected, rel_tol=1e-6 if type(expected) is np.float32 else 1e-14)


def differences(folder, dtype, names, bundles):
    """Each bundle of expressions is one loop, which goes through the corners."""
    path = folder / f"{folder.name}.py"
    with path.open("w") as file:
        print("import math\nimport numpy as np", file=file)
        for number, texts in enumerate(bundles):
            stores = "; ".join(
                f"r = {text}; results[step, {i}, 0] = float(r)"
                + f"; results[step, {i}, 1] = r % 64" * (dtype[0] != "f")
                for i, text in enumerate(texts)
            )
            print(
                FUNCTIONS.format(number=number, names=names, stores=stores, texts=", ".join(texts)),
                file=file,
            )
    module = load_module(path)
    for number, texts in enumerate(bundles):
        table, direct = (getattr(module, f"{name}_{number}") for name in ("table", "direct"))
        rows = corners(dtype, any("v" in text or "z" in text for text in texts))
        yield from compare(folder / f"{number}.log", df.function(table), direct, rows, texts)


def compare(log, table, direct, rows, texts):
    expected, failing = {}, {}
    for place, row in enumerate(rows):
        try:
            values = [x[()] if type(x) is np.ndarray else x for x in direct(row)]
        except (ArithmeticError, ValueError) as error:
            failing[str(error)] = row, type(error)
        else:
            if not any(type(x) is complex or (type(x) is int and abs(x) > 1e300) for x in values):
                expected[place] = values

    def run(chosen, **options):
        padded, results = np.resize(chosen, rows.shape), np.zeros((len(rows), len(texts), 2))
        return df.run(table, padded, len(chosen), results, native=True, **options)

    results = run(rows[list(expected)], log=log, timeout=10 * PATIENCE)
    events = read_log(log)
    if expected and (not named(events, "native.started") or named(events, "native.declined")):
        yield texts, named(events, "native.declined")
    for (place, values), found in zip(expected.items(), results, strict=False):
        for text, value, (real, low_bits) in zip(texts, values, found, strict=True):
            if not is_close(real, low_bits if rows.dtype.kind != "f" else None, value):
                yield text, rows[place].tolist(), value, real
                return
    for row, kind in failing.values():
        with pytest.raises(kind):
            run(row[None])


@pytest.fixture(autouse=True)
def stays_native_however_often_it_hands_back(monkeypatch):
    monkeypatch.setattr(backend, "_TRIAL_STRETCHES", sys.maxsize)


@pytest.mark.parametrize("group", GROUPS)
def test_the_source_of_each_form_differs_by_rounding_at_most(group, tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "routine_for", interpreted)
    dtype, names, texts = GROUPS[group]
    found = list(differences(tmp_path, dtype, names, [[text] for text in texts]))
    assert not found, "\n".join(map(str, found))


@pytest.mark.parametrize(("dtype", "names", "texts"), COMPILED)
def test_machine_code_differs_by_rounding_at_most(dtype, names, texts, tmp_path, eager):
    assert list(differences(tmp_path, dtype, names, [texts])) == []


def test_every_numeric_form_is_tried():
    tried = " ".join(text for _, _, texts in GROUPS.values() for text in texts)
    spelled = "add sub mul truediv floordiv mod neg pos lt le gt ge eq ne and or xor invert"
    names = {*scalars.NAMES, *forms._REDUCTIONS} - {*spelled.split(), "lshift", "rshift"}
    assert [name for name in names if f"{name}(" not in tried] == []
