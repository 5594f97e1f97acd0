"""Helpers that tests share."""

import asyncio
import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import dataflow as df
from dataflow.values import nests

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"

# A barrier or an event that is not reached by then never will be.
PATIENCE = 20


def shared(path):
    if not (SHARED / path).exists():
        pytest.skip(f"needs ../shared/{path}", allow_module_level=True)
    return SHARED / path


def load_module(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def assert_identical(actual, expected):
    """Equal in structure, type, dtype, shape and bits."""
    assert type(actual) is type(expected)
    if nests.is_nest(expected):
        assert nests.same_outline(actual, expected)
        for key in nests.keys(expected):
            assert_identical(actual[key], expected[key])
    elif scipy.sparse.issparse(expected):
        assert_identical(actual.toarray(), expected.toarray())
    elif isinstance(expected, np.ndarray | np.generic | float):
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_array_equal(actual, expected)
        assert actual.tobytes() == expected.tobytes()
    else:
        assert actual == expected


def copied(args):
    return nests.map_leaves(lambda x: x.copy() if isinstance(x, np.ndarray) else x, args)


def check(fn, *args):
    """A graph gives the direct call's result, fused or not, twice, and spares its arguments."""
    expected, before = fn(*copied(args)), copied(args)
    graph = df.trace(fn, *args)
    for options in ({}, {"fuse": False}, {"optimize": False}, {}):
        assert_identical(df.run(graph, *args, timeout=PATIENCE, **options), expected)
    assert_identical(args, before)
    return expected


class UpAfter(list):
    """A pause flag that a loop finds down so many times in each slice, whatever the time."""

    def __init__(self, looks):
        self.looks = self.left = looks

    def __bool__(self):
        self.left -= 1
        return self.left < 0

    def clear(self):
        self.left = self.looks

    def set(self):
        pass


def count_to(n, name="count", start=0):
    return df.while_loop(lambda i: i < n, lambda i: i + 1, start, name=name)


def endless(name="endless"):
    return df.while_loop(lambda i: i >= 0, lambda i: i + 1, 0, name=name)


def read_log(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]


def events_of(tmp_path, fn, *args, **options):
    path = tmp_path / "events.jsonl"
    path.unlink(missing_ok=True)
    df.run(fn, *args, log=path, **options)
    return read_log(path)


def named(events, name):
    return [event for event in events if event["event"] == name]


def samples_in(events):
    """Without the heartbeats, which any pause of the machine adds, and which have no values."""
    return [event for event in named(events, "loop.iteration") if not event.get("heartbeat")]


async def first_event(run, name):
    return await until(run, lambda event: event["event"] == name)


async def until(run, is_wanted):
    """The run's next event that passes a test."""
    async with asyncio.timeout(PATIENCE):
        async for event in run:
            if is_wanted(event):
                return event
    await run
    raise AssertionError("The run ended with no such event.")
