"""The ways in which real code reaches its loops: spread arguments, objects, installed packages."""

import asyncio
import contextvars
import functools
import importlib
import sqlite3
import subprocess
import sys
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse.linalg
from support import PATIENCE, assert_identical, events_of, named

import dataflow as df


def halve(x, tol=1e-3, *more, floor=0.0, **rest):
    while x > tol:
        x = x / 2
    return x + floor, more, rest


class Solver:
    def __init__(self, tol=1e-3):
        self.tol, self.steps = tol, 0

    def fit(self, x):
        while x > self.tol:
            x, self.steps = x / 2, self.steps + 1
        return self

    def __call__(self, x):
        return self.fit(x).steps


@dataclass
class Settings:
    tol: float

    def solve(self, x):
        return halve(x, self.tol)


def with_a_hidden_method(x):
    solver = Solver()
    solver.fit = lambda x: Solver(x)
    return solver.fit(x).tol


ROUGHLY = functools.partial(halve, tol=0.5)
CALLS = {
    "keywords": lambda x: halve(x=x, tol=0.1),
    "arguments": lambda x: halve(*[x, 0.1, 1, 2]),
    "both": lambda x: halve(*[x], 0.2, *range(2), floor=1, a=1, b=2),
    "partial": lambda x: ROUGHLY(*[x]),
    "new object": lambda x: Solver().fit(x).steps,
    "new object, spread": lambda x: Solver(tol=0.1).fit(*[x]).steps,
    "dataclass": lambda x: Settings(0.1).solve(x),
    "dict": lambda x: {tol: halve(x, tol) for tol in (0.1, 0.01) if tol},
    "set": lambda x: {halve(x, tol)[0] for tol in (0.1, 0.11, 0.01)},
    "hidden method": with_a_hidden_method,
}


def frames_of(tmp_path, function, *args, **options):
    events = named(events_of(tmp_path, function, *args, **options), "frame.entered")
    assert not any(event.get("observed") for event in events)
    return {event["frame"].rpartition("/")[2] for event in events}


@pytest.mark.parametrize("name", CALLS)
def test_the_loop_is_a_frame_and_the_result_is_pythons(name, tmp_path, fuse):
    function = df.function(CALLS[name])
    assert_identical(df.run(function, 8.0, fuse=fuse), function(8.0))
    has_frame = bool(frames_of(tmp_path, function, 8.0) & {"halve", "fit"})
    assert has_frame == (name != "hidden method")


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [([], {}), ([1.0], {"x": 2.0}), (3, {}), ([1.0], [("tol", 1)]), ([1.0], {1: 2})],
)
def test_a_spread_call_that_does_not_fit_raises_a_type_error(args, kwargs):
    function = df.function(lambda args, kwargs: halve(*args, **kwargs))
    for call in (function, functools.partial(df.run, function)):
        with pytest.raises(TypeError):
            call(args, kwargs)


def test_a_callee_cannot_change_the_mapping_that_was_spread():
    def takes(**options):
        while options:
            options.popitem()

    @df.function
    def spreads(options):
        takes(**options)
        return options

    assert df.run(spreads, {"a": 1}) == {"a": 1}


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (Solver(), [8.0]),
        (Settings(0.1).solve, [8.0]),
        (Settings, [0.1]),
        (functools.partial(halve, tol=0.5), [8.0]),
        (functools.cache(halve), [8.0]),
        (np.cumsum, [np.arange(3)]),
        (np.add, [1, 2]),
        (divmod, [7, 2]),
        (scipy.optimize.brentq, [np.cos, 0, 2]),
    ],
)
def test_any_callable_is_taken(function, args):
    result = df.run(df.function(function), *args)
    if isinstance(function, Solver):
        function = Solver()
    assert_identical(result, function(*args))


def traced(x, *, timeout):
    return df.while_loop(lambda v: v < timeout, lambda v: v + 1, x)


@pytest.mark.parametrize("function", [traced, df.function(traced)])
async def test_kwargs_are_the_functions_own(function):
    keywords = {"timeout": 3}
    assert df.run(function, 0, kwargs=keywords, timeout=20) == 3
    async with df.Session() as session:
        assert await session.run(function, 0, kwargs=keywords) == 3
        assert await session.start(function, kwargs={"x": 5, **keywords}) == 5
        assert [x async for x in session.stream(function, [0, 7], kwargs=keywords)] == [3, 7]
        with pytest.raises(TypeError, match="kwargs"):
            await session.run(function, 0, kwargs=[3])


PACKAGE = """
def solve(x):
    return _iterate(x)

def _iterate(x):
    while x > 1e-3:
        x = _step(x)
    return x

def _step(x):
    return x / 2
"""


def test_an_installed_helper_converts_as_it_does_in_a_checkout(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "installed_solver.py").write_text(PACKAGE)
    monkeypatch.syspath_prepend(folder)
    solver = importlib.import_module("installed_solver")
    function = df.function(lambda x: solver.solve(x))
    assert df.run(function, 8.0) == function(8.0)
    assert frames_of(tmp_path, function, 8.0) == {"_iterate"}


def test_converting_a_library_leaks_no_warning():
    program = (
        "import dataflow as df, numpy as np, scipy.sparse.linalg as la\n"
        "print(df.run(df.function(la.gmres), np.eye(3), np.ones(3))[1])"
    )
    command = [sys.executable, "-W", "always::SyntaxWarning", "-c", program]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("0\n", "")


def test_a_lone_starred_argument_is_read_after_the_keywords():
    @df.function
    def call(x):
        items = [x, 0.1, 1, 2]
        return halve(*items, floor=items.pop())

    assert df.run(call, 8.0) == call(8.0)


LOCAL, CURRENT = threading.local(), contextvars.ContextVar("current")


class Ledger:
    def __init__(self):
        self.database = sqlite3.connect(":memory:")

    def fill(self, owner, turns, rounds):
        """It goes on until all runs have had several turns."""
        LOCAL.owner, threads = owner, set()
        CURRENT.set(owner)
        while len(turns) < rounds:
            if not turns or turns[-1] != owner:
                turns.append(owner)
            threads.add(threading.get_ident())
            assert self.database.execute("select ?", [LOCAL.owner]).fetchone() == (owner,)
        self.database.close()
        return len(threads), CURRENT.get()


@pytest.mark.parametrize("fuse", [True, False])
async def test_code_that_could_have_been_one_op_keeps_its_thread(fuse):
    fill, turns = df.function(lambda *args: Ledger().fill(*args)), []
    async with df.Session(threads=1, fuse=fuse) as session:
        runs = [session.start(fill, owner, turns, 12, timeout=PATIENCE) for owner in range(3)]
        assert await asyncio.gather(*runs) == [(1, owner) for owner in range(3)]
    assert "dataflow-home" not in [thread.name for thread in threading.enumerate()]
