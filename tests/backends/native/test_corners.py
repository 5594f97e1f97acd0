"""Each numeric form against NumPy or Python, on zeros, infinities, NaN, limits and empty slices."""

import itertools
import math

import numpy as np
import pytest
from support import PATIENCE, load_module, named, read_log

import dataflow as df
from dataflow.backends.native.forms import reducing
from dataflow.backends.native.translation import scalars

pytestmark = pytest.mark.filterwarnings("ignore")

FUNCTIONS = """
def table_{number}(rows, stop, results):
    for step in range(stop):
        v, none = rows[step], int(results[0, 0, 0] > np.inf)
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
    *calls("np.", "sign square logical_not conjugate", "x"),
    *calls("np.", "maximum minimum logical_and logical_or logical_xor", "x, y"),
    *("np.where(x, y, 2)", "np.clip(x, y, z)", "np.clip(x, 0, 1)", "np.maximum(x, 0)"),
]
FLOAT_UFUNCS = [
    *calls("np.", f"{SHARED} rint reciprocal", "x"),
    *(f"np.arc{name}(x)" for name in INVERSES),
    *calls("np.", "arctan2 hypot fmod copysign logaddexp", "x, y"),
    *(
        "x ** 0.5",
        "x ** -1",
        "x ** 3",
        "x ** 1.5",
        "np.power(x, 0.5)",
        "np.float32(x)",
        "np.float64(x)",
        "x * 1e300",
    ),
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
    *calls("np.", "amax amin std count_nonzero", "v"),
    *("np.cumsum(v)[-1]", "np.max(v[:, None] + np.zeros(2), axis=0)[0]", "v[v > 0].sum()"),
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
AS_COMPLEX = "x, y = np.complex128(complex(v[0], v[1])), np.complex128(complex(v[2], v[0]))"
COMPLEX = [
    *("abs(x)", "x == y", "bool(x)"),
    *(f"({text}).{part}" for text in [*operators("+ * /"), "x * 2.0"] for part in ("real", "imag")),
    *("np.isnan(x)", "np.exp(x).imag"),
]
OF_INTEGERS = ARITHMETIC + BUILTINS + UFUNCS + BITS
GROUPS = {
    "float64": ("f8", OWN, ARITHMETIC + BUILTINS + UFUNCS + FLOAT_UFUNCS + ARRAYS),
    "float32": ("f4", OWN, ARITHMETIC + UFUNCS + FLOAT_UFUNCS + ARRAYS),
    "float": ("f8", "x, y = float(v[0]), float(v[1])", ARITHMETIC + BUILTINS + MATH),
    "float32 and float": ("f8", "x, y, z = np.float32(v[0]), float(v[1]), 1", ARITHMETIC + UFUNCS),
    "complex128": ("f8", AS_COMPLEX, COMPLEX),
    "complex": ("f8", "x, y = complex(v[0], v[1]), complex(v[2], v[0])", COMPLEX[:-2]),
    "int64": ("i8", OWN, OF_INTEGERS + ARRAYS[:10]),
    "int8": ("i1", OWN, ARITHMETIC + BITS + ARRAYS[:10]),
    "uint32 and int": ("u4", "x, y, z = v[0], int(v[1]) % 67 - 2, v[2]", ARITHMETIC + BITS),
    "int": ("i8", AS_INTEGERS, [text for text in ARITHMETIC + BITS if "<<" not in text]),
}


def corners(dtype, are_triples):
    if np.dtype(dtype).kind == "f":
        large, tiny = np.finfo(dtype).max * 0.9, np.finfo(dtype).smallest_subnormal
        chief, more = [0.0, -0.0, large, -large, -np.inf, np.nan], [1, -1, 0.5, -2.5, tiny, np.inf]
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        chief, more = [0, 1, low, high], [x for x in (-1, 2, -3, 7, 31, 64) if x >= low]
    rows = [(x, y, 3) for x, y in itertools.product(chief + more, repeat=2)]
    return np.array(rows + [*itertools.product(chief, repeat=3)] * are_triples, dtype)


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
        rows = corners(dtype, any("v" in x or "z" in x for x in texts) or "complex" in names)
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


@pytest.mark.parametrize("group", GROUPS)
def test_each_form_differs_by_rounding_at_most(group, tmp_path, eager):
    dtype, names, texts = GROUPS[group]
    found = list(differences(tmp_path, dtype, names, [[text] for text in texts]))
    assert not found, "\n".join(map(str, found))


def test_every_numeric_form_is_tried():
    tried = " ".join(text for _, _, texts in GROUPS.values() for text in texts)
    spelled = "add sub mul truediv floordiv mod neg pos lt le gt ge eq ne and or xor invert"
    names = {*scalars.NAMES, *reducing.COMBINERS} - {*spelled.split(), "lshift", "rshift"}
    assert [name for name in names if f"{name}(" not in tried] == []
