import numpy as np
import numpy.char
import numpy.fft
import numpy.lib.recfunctions
import numpy.polynomial
import numpy.strings
import pytest
from numpy.testing import overrides

from dataflow.ops.base import Call, Slot
from dataflow.ops.definitions import ResultKind
from dataflow.ops.library import table
from dataflow.ops.library.registry import DEFINITIONS
from dataflow.values import nests

FUNCTIONS = {
    f"{function.__module__}.{function.__name__}".removeprefix("numpy."): function
    for function in overrides.get_overridable_numpy_array_functions()
}


def test_every_dispatching_function_has_an_entry():
    assert len(FUNCTIONS) > 300
    assert [name for name in FUNCTIONS if f"numpy.{name}" not in DEFINITIONS] == []


def test_the_spellings_of_an_operation_share_its_entry():
    by_operation = {}
    for entry in DEFINITIONS.values():
        assert by_operation.setdefault(entry.operation, entry) is entry
    spellings = table.function_kernel(np.sum), table.method_kernel("sum", maybe_random=False)
    assert {kernel.operation for kernel in spellings} == {"sum"}
    spellings = (
        table.ufunc_kernel(np.subtract, "__call__"),
        *map(table.OPERATORS.get, ["sub", "isub"]),
    )
    assert {kernel.operation for kernel in spellings} == {"sub"}


def test_every_numpy_ufunc_that_users_can_name_is_pure():
    ufuncs = [value for value in vars(np).values() if isinstance(value, np.ufunc)]
    assert [u.__name__ for u in ufuncs if not table.ufunc_kernel(u, "__call__").pure] == []


def calls_of(name):
    """Arguments that a function may accept, as (args, kwargs)."""
    counts, days = np.arange(3), np.arange(3).astype("datetime64[D]") + 4
    particular = {
        "arange": ((np.array(3),), {"like": counts}),
        "busday_count": ((days, days + 7), {}),
        "busday_offset": ((days, 0), {}),
        "choose": ((counts * 0, [counts]), {}),
        "datetime_as_string": ((days,), {}),
        "einsum_path": (("i,i", counts, counts), {}),
        "eye": ((2,), {"like": counts}),
        "fromstring": (("1 2",), {"sep": " ", "like": counts}),
        "identity": ((2,), {"like": counts}),
        "linalg.tensorsolve": ((np.eye(3), counts), {}),
        "polyfit": ((counts, counts, 1), {}),
        "ravel_multi_index": (((counts,), (3,)), {}),
        "select": (([counts >= 0], [counts]), {}),
        "take_along_axis": ((counts, counts, 0), {}),
        "tri": ((2,), {"like": counts}),
        "unpackbits": ((counts.astype(np.uint8),), {}),
    }
    if name in particular:
        return [particular[name]]
    if name.startswith(("char.", "strings.")):
        return [
            ((text, *rest), {})
            for text in (np.array(["a%s"]), np.array([b"a"]))
            for rest in ((), (1,), (text,), (text, text), ({},))
        ]
    return [
        (args, {})
        for x in (np.arange(1.0, 4.0), np.eye(2) + 1, np.arange(1, 4))
        for args in ((x,), (x, 0), (x, 1), (x, x), (x, []), ([x],), (x, x, x))
    ]


def is_fresh(name):
    entry = DEFINITIONS.get(f"numpy.{name}")
    return entry and entry.pure and not entry.writes_first and entry.result is ResultKind.FRESH


def arrays_in(nest):
    return [leaf for leaf in nests.leaves(nest) if isinstance(leaf, np.ndarray)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(filter(is_fresh, FUNCTIONS)))
def test_a_fresh_function_neither_returns_nor_changes_its_argument(name):
    checked = 0
    for args, kwargs in calls_of(name):
        given = arrays_in((args, kwargs))
        before = [x.copy() for x in given]
        if Call(table.function_kernel(FUNCTIONS[name]), (Slot(0),) * len(args)).written:
            continue
        # What dispatches on `like` is listed in a private form, which takes that first.
        function = getattr(np, name) if "like" in kwargs else FUNCTIONS[name]
        try:
            result = function(*args, **kwargs)
        except Exception:
            continue
        assert not any(np.shares_memory(part, x) for part in arrays_in(result) for x in given)
        assert all(map(np.array_equal, given, before))
        checked += 1
    assert checked, "It accepts none of the usual arguments. Give it its own in `calls_of`."


@pytest.mark.parametrize(
    ("function", "args", "kwargs", "written"),
    [
        (np.dot, (Slot(0), Slot(1), Slot(2)), {}, (2,)),
        (np.sum, (Slot(0),), {"out": Slot(1)}, (1,)),
        (np.sum, (Slot(0), 0), {}, ()),
        (np.copyto, (), {"src": Slot(0), "dst": Slot(1)}, (1,)),
        (np.median, (Slot(0),), {"overwrite_input": True}, (0,)),
        (np.nan_to_num, (Slot(0), False), {}, (0,)),
        (np.nan_to_num, (Slot(0),), {}, ()),
    ],
)
def test_written_arguments(function, args, kwargs, written):
    assert Call(table.function_kernel(function), args, kwargs).written == written


def test_an_unlisted_call_is_an_ordered_effect():
    for kernel in (
        table.ufunc_kernel(np.frompyfunc(print, 1, 1), "__call__"),
        table.method_kernel("anything", maybe_random=False),
    ):
        assert (kernel.pure, kernel.ordered, kernel.result) == (False, True, ResultKind.VIEW_OF_ANY)
