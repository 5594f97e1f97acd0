"""Calls each operation that the registry knows, and compares what happens with its entry.

Set DATAFLOW_EXAMPLES for a longer search.
"""

import collections
import copy
import importlib
import itertools
import os
import random
import warnings

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.special

from dataflow.graph.signature import plain_kind
from dataflow.ops.base import Call, Slot
from dataflow.ops.definitions import Category, Raising, ResultKind
from dataflow.ops.library import known, table
from dataflow.ops.library.registry import DEFINITIONS
from dataflow.scheduler.loops import buffers
from dataflow.values import nests
from dataflow.values.digest import fingerprint
from dataflow.values.handlers import ValueCategory

EXAMPLES = int(os.environ.get("DATAFLOW_EXAMPLES", "40"))
DAYS = np.arange(3).astype("datetime64[D]") + 4


def unsorted(form, dtype=float):
    data, columns = np.array([1, 4, 1, 2, 3, 5], dtype), np.array([2, 0, 2, 1, 2, 0])
    return form(sp.csr_array((data, columns, np.array([0, 3, 4, 6])), shape=(3, 3)))


SPARSE = {
    "csr": lambda: unsorted(sp.csr_array),
    "csc of integers": lambda: unsorted(sp.csr_matrix, int).T,
    "coo": lambda: unsorted(sp.coo_array),
}
OF_PYTHON = {
    "dict": lambda: {0: np.ones(3), 1: 2.0},
    "set": lambda: {0, 1},
    "deque": lambda: collections.deque([1.0, np.ones(3)]),
}
OF_NUMPY = {
    "text": lambda: np.array(["a%s", "b%s"]),
    "records": lambda: np.ones(2, [("a", float), ("b", float)]),
    "masked": lambda: np.ma.array([3.0, 1.0, 2.0]),
}
NUMERIC = {
    "vector": lambda: np.array([3.0, 1.0, 2.0]),
    "view": lambda: np.arange(1.0, 7.0)[::-2],
    "float32": lambda: np.float32([3, 1, 2]),
    "integers": lambda: np.array([2, 0, 1]),
    "mask": lambda: np.array([True, False, True]),
    "matrix": lambda: np.array([[4.0, 1, 0], [1, 3, 1], [0, 1, 2]]),
    "fortran": lambda: np.array([[4.0, 0, 0], [2, 3, 0], [1, 1, 2]]).T,
    "complex": lambda: np.eye(3) * (2 + 1j) + 1j,
    "single": lambda: np.full((1, 1), 2.0),
    "no axes": lambda: np.array(2.0),
    "empty": lambda: np.empty(0),
    "no rows": lambda: np.empty((0, 3)),
    "zero": lambda: 0,
    "one": lambda: 1,
    "three": lambda: 3,
    "half": lambda: 0.5,
    "scalar": lambda: np.float32(2),
    "none": lambda: None,
    "cube": lambda: np.arange(8.0).reshape(2, 2, 2),
    "nothing": list,
    "numbers": lambda: [2.0, 0.5, 1.0],
    "arrays": lambda: [np.array([3.0, 1.0, 2.0])],
}
PARTICULAR = {
    "busday_count": lambda: (DAYS.copy(), DAYS + 7),
    "busday_offset": lambda: (DAYS.copy(), 0),
    "datetime_as_string": lambda: (DAYS.copy(),),
    "einsum_path": lambda: ("i,i", np.ones(3), np.ones(3)),
    "scipy.linalg.cho_solve": lambda: ((np.eye(3), False), np.ones(3)),
    "scipy.linalg.lu_solve": lambda: ((np.eye(3), np.arange(3)), np.ones(3)),
    "scipy.linalg.solve_banded": lambda: ((0, 0), np.ones((1, 3)), np.ones(3)),
    "linalg.multi_dot": lambda: ([np.eye(3), np.eye(3)],),
    "scipy.sparse.hstack": lambda: ([unsorted(sp.csr_array)],),
    "scipy.sparse.vstack": lambda: ([unsorted(sp.csr_array)],),
    "polyfit": lambda: (np.arange(3.0), np.arange(3.0), 1),
    "ravel_multi_index": lambda: ((np.arange(3),), (3,)),
    "select": lambda: ([np.ones(3, bool)], [np.ones(3)]),
    "take_along_axis": lambda: (np.ones(3), np.arange(3), 0),
    "unpackbits": lambda: (np.uint8([1, 2]),),
}
CONTAINERS = list, dict, collections.deque
MOST_ARGUMENTS = {"copy.deepcopy": 1, "scipy.linalg.cho_factor": 1}
"""The next one is no data: a private memo, or a flag that comes back as it is."""
EXTREMES = [0, -1, 2, -100, np.nan, np.inf, 1e300]


def kernels():
    """All that the registry calls pure, by spelling."""
    found = [*table.OPERATORS.values()]
    for spelling in DEFINITIONS:
        module, _, name = spelling.rpartition(".")
        if module in ("method", "container"):
            found += known.method_kernels(name, {ValueCategory.ARRAY, ValueCategory.CONTAINER})
        elif module == "attribute":
            found.append(table.attribute_kernel(name))
        elif module not in ("operator", "generator"):
            members = vars(importlib.import_module(module))
            chosen = members.values() if name == "*" else [members.get(name)]
            found += map(known.known_kernel, chosen)
    ufuncs = [x for x in vars(np).values() if isinstance(x, np.ufunc)]
    found += map(known.known_kernel, ufuncs)
    return {f"{k.name}:{k.operation}": k for k in found if k and k.pure and not k.unknown}


KERNELS = kernels()


def samples_for(kernel):
    """NumPy takes a dict or a sparse matrix for one opaque object, and SciPy may crash on one."""
    package = kernel.module.partition(".")[0]
    if kernel.module == "scipy.linalg":  # A pair of matrices would be taken for one and its pivots.
        return {name: make for name, make in NUMERIC.items() if name != "cube"}
    if package == "scipy":
        return NUMERIC | SPARSE if kernel.module == "scipy.sparse" else NUMERIC
    if package == "numpy":
        return NUMERIC | OF_NUMPY | (SPARSE if kernel.spares_sparse or kernel.densifies else {})
    return NUMERIC | OF_NUMPY | SPARSE | OF_PYTHON


def calls_of(kernel):
    """Makers of argument lists: each sample alone and repeated, and then seeded mixtures."""
    samples = samples_for(kernel)
    names = list(samples)
    rng = random.Random(kernel.name)
    rows = [(name,) * count for name in names for count in (1, 2)]
    firsts = (x for x in ["vector", "matrix", "numbers", "dict", *SPARSE] if x in names)
    rows += itertools.product(firsts, ["zero", "one", "half", "vector"])
    rows += [rng.choices(names, k=rng.choice([2, 2, 3, 3, 4])) for _ in range(EXAMPLES)]
    if isinstance(kernel.function, np.ufunc):  # With more outputs, the call counts as unknown.
        rows = [row for row in rows if len(row) <= kernel.function.nin + 1]
    rows = [row for row in rows if len(row) <= MOST_ARGUMENTS.get(kernel.name, 4)]
    for row in rows:
        yield row, lambda row=row: [samples[name]() for name in row]
    if kernel.operation in PARTICULAR:
        yield "its own", PARTICULAR[kernel.operation]


def arrays_in(value):
    if sp.issparse(value):
        return arrays_in(vars(value).get("data"))
    if nests.is_nest(value) or type(value) is collections.deque:
        items = value.values() if type(value) is dict else value
        return [array for item in items for array in arrays_in(item)]
    return [value] if isinstance(value, np.ndarray) else []


def layout(value):
    return fingerprint(value) if sp.issparse(value) else None


def meaning(value):
    return fingerprint(value.toarray() if sp.issparse(value) else value)


def outline(value):
    return [
        (type(x), getattr(x, "dtype", None), getattr(x, "shape", ())) for x in nests.leaves(value)
    ]


def attempt(function, args):
    try:
        return True, function(*args)
    except Exception:
        return False, None


def generators():
    return random.getstate()[1][-1], np.random.get_state()[1:3][1]


def faults_of(kernel, make):
    """How one call differs from the entry. `None` if the operation refuses these arguments."""
    if not attempt(kernel.function, make())[0]:
        return None
    args, drawn = make(), generators()
    before = [(layout(x), meaning(x)) for x in args]
    result = kernel.function(*args)
    call, faults = Call(kernel, tuple(map(Slot, range(len(args))))), []
    if generators() != drawn:
        faults.append("it draws random numbers")
    for index, (arg, (was_laid, was)) in enumerate(zip(args, before, strict=True)):
        if index not in call.written and meaning(arg) != was:
            faults.append(f"it changes argument {index}")
        if index not in call.written and kernel.spares_sparse and layout(arg) != was_laid:
            faults.append(f"it sorts argument {index}")
        pairs = itertools.product(arrays_in(result), arrays_in(arg))
        is_shared = any(np.shares_memory(x, y) for x, y in pairs)
        if is_shared and index not in viewed_by(call, args):
            faults.append(f"its result shares memory with argument {index}")
    if kernel.result is ResultKind.IMMUTABLE and (arrays_in(result) or type(result) is list):
        faults.append("its result is mutable")
    if kernel.densifies and sp.issparse(result):
        faults.append("its result is sparse")
    if kernel.raising is Raising.SHAPES or (kernel.raising is Raising.OPTIONS and len(args) == 1):
        faults += faults_on_other_values(kernel, make(), outline(result))
    return faults


def viewed_by(call, args):
    """The analysis of converted code knows of two more cases than the entries do."""
    name = call.kernel.operation
    if name in ("builtins.sum", "math.prod") and len(args) > 1:
        return range(len(args))
    if call.kernel.module == "operator" or name == "copy":  # The new list holds the same items.
        return [*call.viewed, *(i for i, arg in enumerate(args) if type(arg) in CONTAINERS)]
    return call.viewed


def faults_on_other_values(kernel, args, expected):
    if not all(map(plain_kind, args)):
        return
    free = range(1 if kernel.category is Category.REDUCTION else len(args))
    if any(np.ndim(option) for option in args[len(free) :]):
        return
    for index, extreme in itertools.product(free, EXTREMES):
        if type(arg := args[index]) is int:
            continue  # Python's integers have no fixed size, and proofs treat them apart.
        changed = copy.deepcopy(args)
        filled = np.full(np.shape(arg), extreme).astype(np.asarray(arg).dtype)
        changed[index] = filled if isinstance(arg, np.ndarray) else type(arg)(filled)
        works, result = attempt(kernel.function, changed)
        if not works or outline(result) != expected:
            yield f"it depends on the value of argument {index}, here {extreme}"


@pytest.fixture(autouse=True)
def quiet():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def check(kernel):
    """The number of calls that worked, and the first call with each fault."""
    outcomes = [(row, faults_of(kernel, make)) for row, make in calls_of(kernel)]
    faults = {fault: row for row, found in reversed(outcomes) for fault in found or ()}
    return sum(found is not None for _, found in outcomes), faults


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("module", sorted({kernel.module for kernel in KERNELS.values()}))
def test_an_operation_does_only_what_its_entry_says(module):
    results = {name: check(kernel) for name, kernel in KERNELS.items() if kernel.module == module}
    assert {name: faults for name, (_, faults) in results.items() if faults} == {}
    assert any(worked for worked, _ in results.values())


@pytest.mark.parametrize(
    ("function", "claim", "fault"),
    [
        (np.ravel, {}, "its result shares memory with argument 0"),
        (np.ndarray.sort, {}, "it changes argument 0"),
        (abs, {"spares_sparse": True}, "it sorts argument 0"),
        (np.random.permutation, {}, "it draws random numbers"),
        (int, {"raising": Raising.SHAPES}, "it depends on the value of argument 0, here nan"),
    ],
)
def test_a_wrong_entry_is_found(function, claim, fault):
    assert fault in check(table.Kernel("made.up", function, **claim))[1]


@pytest.mark.parametrize("module", [np, scipy.special])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_reused_buffer_has_the_dtype_that_the_ufunc_gives(module, dtype, monkeypatch):
    monkeypatch.setattr(
        buffers, "LARGE", 0
    )  # The arrays are empty, as some never end on odd numbers.
    found = (known.known_kernel(x) for x in vars(module).values() if isinstance(x, np.ufunc))
    calls = [Call(kernel, (Slot(0),) * kernel.function.nin) for kernel in found if kernel]
    ufuncs = list(filter(None, map(buffers.elementwise_ufunc, calls)))
    assert len(ufuncs) > 50
    for ufunc, number in itertools.product(ufuncs, [3, 0.5, dtype(2)]):
        for place in range(ufunc.nin):
            operands = [dtype([]) if i == place else number for i in range(ufunc.nin)]
            expected = ufunc(*operands)
            actual = buffers.Buffers().apply(ufunc, ufunc, operands)
            assert actual.dtype == expected.dtype, ufunc
