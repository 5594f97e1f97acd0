"""The jobs that the worker's tests submit."""

import ctypes
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np

import dataflow as df

GO = threading.Event()
MEETING = threading.Barrier(3)
CALLS = []


def echo(value):
    return value


def plain_root(a):
    x = a
    while abs(x * x - a) > 1e-12:
        x = (x + a / x) / 2
    return x


def scaled(x, *, factor=1, timeout=0):
    while x < 10:
        x = x * factor + timeout
    return x


def cycle(x):
    return df.while_loop(lambda v: v != 7, lambda v: -v, x)


def redeployed():
    return df.while_loop(lambda i: i < -1, lambda i: i + 1, -5)


def leave():
    sys.exit(3)


def unstorable():
    return object()


@df.op
def meet():
    return MEETING.wait(20)


@df.op
def block():
    return GO.wait(20)


@df.op
def flaky(failures):
    CALLS.append(None)
    if len(CALLS) <= failures:
        raise OSError("[/red] \x1b[2J'; DROP TABLE jobs; -- \udcff")
    return len(CALLS)


@df.op
def die():
    os.kill(os.getpid(), signal.SIGKILL)


@df.op
def hold_the_gil():
    """Says so on standard output, then waits for a byte on standard input."""
    libc = ctypes.PyDLL(None)
    libc.write(1, b"holding\n", 8)
    return libc.read(0, ctypes.create_string_buffer(1), 1)


@df.op
def is_told_to_end():
    return Path("end").exists()


@df.function
def count_until_told():
    i = 0
    while not is_told_to_end():
        i += 1
    return i


@df.op
def make_lock():
    return threading.Lock()


@df.op
def keep(value):
    return value


@df.function
def unsavable():
    lock = make_lock()
    while not is_told_to_end():
        lock = keep(lock)
    return np.arange(3)


class Interval:
    def __init__(self, low, high):
        self.low, self.high = low, high


df.register_type(Interval, save=vars, restore=lambda data: Interval(**data))


@df.function
def negated():
    i = 0
    while not is_told_to_end():
        i += 1
    return -i


@df.function
def with_a_new_variable():
    i = total = 0
    while not is_told_to_end():
        i, total = i + 1, total + i
    return total


@df.function
def total(*parts, **more):
    return sum(parts) + sum(more.values())


@df.function
def note(label):
    CALLS.append(label)
    return label


@df.function
def fail_until_told():
    if not Path("end").exists():
        raise OSError("Not yet.")
    return 10


@df.function
def widened(interval):
    assert type(interval) is Interval
    return Interval(interval.low - 1, interval.high + 1)


@df.function
def means(frame):
    return frame.groupby("kind", observed=True).mean(numeric_only=True)


def block_while_traced():
    return GO.wait(20), CALLS.append("returned")


@df.op
def block_for_good():
    print(os.getpid(), flush=True)
    ctypes.CDLL(None).pause()


@df.op
def hold_the_gil_for_good():
    ctypes.PyDLL(None).sleep(1000)
