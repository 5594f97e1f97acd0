import numpy as np
import numpy.lib.recfunctions
import numpy.polynomial
import pytest
from numpy.testing import overrides

from dataflow.ops.base import Call, ResultKind, Slot
from dataflow.ops.library import numpy_names as names
from dataflow.ops.library import table

GROUPS = [
    names.FRESH_FUNCTIONS,
    names.VIEW_FUNCTIONS,
    names.WRITING_FUNCTIONS,
    names.IMPURE_FUNCTIONS,
    names.UNKNOWN_FUNCTIONS,
]
FUNCTIONS = {
    f"{function.__module__}.{function.__name__}".removeprefix("numpy."): function
    for function in overrides.get_overridable_numpy_array_functions()
}


def test_every_dispatching_function_is_in_exactly_one_group():
    assert len(FUNCTIONS) > 300
    assert [name for name in FUNCTIONS if sum(name in group for group in GROUPS) != 1] == []


def test_every_numpy_ufunc_that_users_can_name_is_pure():
    ufuncs = [value for value in vars(np).values() if isinstance(value, np.ufunc)]
    assert [u.__name__ for u in ufuncs if not table.ufunc_kernel(u, "__call__").pure] == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(names.FRESH_FUNCTIONS & FUNCTIONS.keys()))
def test_a_fresh_function_neither_returns_nor_changes_its_argument(name):
    for x in (np.arange(1.0, 4.0), np.eye(2) + 1, np.arange(1, 4)):
        for args in ((x,), (x, 0), (x, 1), (x, x), (x, []), ([x],), (x, x, x)):
            before = x.copy()
            if Call(table.function_kernel(FUNCTIONS[name]), (Slot(0),) * len(args)).written:
                continue
            try:
                result = FUNCTIONS[name](*args)
            except Exception:
                continue
            parts = result if isinstance(result, tuple | list) else [result]
            assert not any(isinstance(p, np.ndarray) and np.shares_memory(p, x) for p in parts)
            assert np.array_equal(x, before)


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
