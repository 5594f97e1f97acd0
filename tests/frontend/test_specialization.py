"""Runs whose values share memory in ways that their graphs cannot show."""

import collections
import contextvars
import functools
import gc
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg
from crashing import Crashes, all_settings
from support import assert_identical, events_of, named

import dataflow as df
from dataflow.frontend import reachability
from dataflow.frontend.specialization import specialize

BOTH = pytest.mark.parametrize("fuse", [True, False])
WEIGHTS = np.ones(3)


class Model:
    def __init__(self, weights):
        self.weights = weights

    def __call__(self):
        return float(np.sum(self.weights))


def of_the_global():
    return float(WEIGHTS.sum())


def through_the_global(x):
    globals()["WEIGHTS"] = x
    return of_the_global


def in_an_object_array(x):
    holder = np.empty(1, object)
    holder[0] = x
    return lambda: holder[0].sum()


def in_a_context_variable(x):
    variable = contextvars.ContextVar("weights")
    variable.set(x)
    return lambda: variable.get().sum()


def through_an_import(x):
    sys.modules.setdefault("store", types.ModuleType("store")).weights = x

    def read():
        from store import weights

        return weights.sum()

    return read


def in_a_thread(x):
    thread = threading.Thread()
    thread.weights = x
    return lambda: thread.weights.sum()


def reading(holder, key):
    return lambda: float(np.sum(holder[key]))


READERS = {
    "object": Model,
    "view": lambda x: Model(x[1:]),
    "closure": lambda x: lambda: x.sum(),
    "default": lambda x: lambda own=x: own.sum(),
    "method": lambda x: x.sum,
    "partial": lambda x: functools.partial(np.sum, x),
    "global": through_the_global,
    "class": lambda x: type("Holder", (), {"x": x, "read": classmethod(lambda c: c.x.sum())}).read,
    "buffer": lambda x: functools.partial(sum, memoryview(x)),
    "deque": lambda x: Model(collections.deque([x])),
    "object array": in_an_object_array,
    "context": in_a_context_variable,
    "import": through_an_import,
    "thread": in_a_thread,
    "flat": lambda x: reading(x.flat, 0),
    "nditer": lambda x: reading(np.nditer(x), 0),
    "broadcast": lambda x: functools.partial(lambda pairs: next(pairs)[0], np.broadcast(x, 1)),
    "record": lambda x: reading(x.view([("a", "f8")])[0], "a"),
    "weak": lambda x: reading(weakref.WeakValueDictionary(x=x), "x"),
    "proxy": lambda x: reading(weakref.proxy(x), 0),
    "sparse": lambda x: sp.csr_array((x, [0, 1, 2], [0, 3])).sum,
}


def shrink(x, other, read):
    total = 0.0
    for _ in range(3):
        x *= 0.5
        other += 1
        total += read()
    return total


@BOTH
@pytest.mark.parametrize("reader", READERS)
def test_an_argument_that_the_run_can_read_in_another_way_is_written_in_place(reader, fuse):
    direct, x, other = np.ones(3), np.ones(3), np.ones(3)
    expected = shrink(direct, np.ones(3), READERS[reader](direct))
    assert df.run(df.function(shrink), x, other, READERS[reader](x), fuse=fuse) == expected
    assert_identical((x, other), (direct, np.ones(3)))


@pytest.mark.parametrize("reader", ["object", "closure", "global"])
def test_a_traced_function_that_reads_what_it_writes_is_right_too(reader):
    x = np.ones(3)
    assert df.run(shrink, x, np.ones(3), READERS[reader](x)) == 2.625
    assert_identical(x, np.full(3, 0.125))


def test_a_traced_function_that_cannot_be_run_once_more_is_refused():
    steps, y = iter([1, 2]), np.zeros(1)

    def add_steps(x):
        for step in steps:
            x += step
        return x + y

    with pytest.raises(df.TraceError, match="traced twice"):
        df.run(add_steps, y)


@pytest.mark.parametrize("is_numpys", [True, False])
def test_a_traced_function_draws_in_order_from_a_generator_with_two_names(is_numpys):
    def draws(run):
        np.random.seed(0)
        rng = np.random.rand.__self__ if is_numpys else np.random.default_rng(0)
        other = np.random if is_numpys else rng
        return run(lambda given: (given.random(), other.random()), rng)

    assert draws(df.run) == draws(lambda function, rng: function(rng))


def test_a_library_that_lists_the_modules_reaches_none_of_the_users_globals():
    globals()["WEIGHTS"] = x0 = np.ones(3)
    values = [np.eye(3), np.ones(3), x0]
    graph = df.trace(df.function(scipy.sparse.linalg.cg), *values)
    assert specialize(graph, values, copy_arguments=True) is graph


def test_an_argument_that_an_array_of_objects_holds_is_written_in_place():
    @df.function
    def double(x, layers):
        x *= 2
        return layers[0].sum()

    x = np.ones(3)
    assert df.run(double, x, np.array([x, np.ones(2)], dtype=object)) == 6


def test_a_column_is_spared_though_the_run_reads_the_one_beside_it():
    table = np.ones((3, 2))
    assert df.run(df.function(shrink), table[:, 0], np.ones(3), Model(table[:, 1])) == 9
    assert_identical(table, np.ones((3, 2)))


def test_what_is_kept_for_a_graph_ends_with_its_function(tmp_path):
    def run_once():
        holder = Model(np.ones(1))

        @df.function
        def scale(x):
            x *= holder()

        holder.function = scale
        df.run(scale, np.ones(1), checkpoint=tmp_path)
        return weakref.ref(holder)

    kept = run_once()
    gc.collect()
    assert kept() is None


def test_one_graph_serves_arguments_that_are_shared_and_ones_that_are_not():
    memory, other = np.ones(6), np.ones(3)
    model = Model(memory[3:])
    graph = df.trace(df.function(shrink), memory[:3], other, model)
    assert df.run(graph, memory[:3], other, model) == 9
    assert memory.sum() == 6
    assert df.run(graph, memory[3:], other, model) == 2.625
    assert df.run(graph, memory[:3], other, model) == 1.125
    assert memory[:3].sum() == 3


def test_past_the_limit_of_the_search_all_is_written_in_place(monkeypatch):
    monkeypatch.setattr(reachability, "MAX_OBJECTS", 100)
    x = np.ones(3)
    assert df.run(df.function(shrink), x, np.ones(3), Model([1.0] * 200)) == 600
    assert x[0] == 0.125


@df.function
def counts_up(x):
    steps = 0
    while WEIGHTS[0] < 50:
        x += 1
        steps += 1
    return steps


@BOTH
def test_a_read_through_a_global_keeps_its_place_among_the_writes(fuse):
    through_the_global(x := np.zeros(3))
    assert df.run(counts_up, x, fuse=fuse) == 50


def doubled(x):
    def step(state):
        state[1][...] *= 2
        return state[0] + 1, state[1]

    return df.while_loop(lambda state: state[0] < 3, step, (0, x))[1]


@pytest.mark.parametrize("prepare", [lambda f: f, df.function, lambda f: df.trace(f, np.ones(2))])
def test_arguments_are_written_in_place_on_request(prepare):
    target, x = prepare(doubled), np.ones(2)
    assert df.run(target, x, copy_arguments=False) is x
    assert df.run(target, x)[0] == 64
    assert x[0] == 8


def test_writes_in_place_survive_crashes(tmp_path):
    @df.function
    def fill(x):
        for i in range(len(x)):
            x[i] = i + x[i - 1]

    given, expected, crashes = [], np.zeros(60), Crashes()

    def arguments():
        given.append(np.zeros(60))
        return given[-1:]

    fill(expected)
    crashes.through(fill, arguments, tmp_path, all_settings(), copy_arguments=False)
    assert crashes.saved
    assert_identical(given[-1], expected)


def test_a_memory_map_that_is_copied_gets_a_warning(tmp_path):
    mapped = np.memmap(tmp_path / "x", float, "w+", shape=2)
    mapped[:] = 1
    (warning,) = named(events_of(tmp_path, doubled, mapped), "run.warning")
    assert "x is mapped" in warning["message"] and "copy_arguments=False" in warning["message"]
    assert mapped[0] == 1
    assert not named(events_of(tmp_path, doubled, mapped, copy_arguments=False), "run.warning")
    assert np.fromfile(tmp_path / "x")[0] == 8
    assert not named(events_of(tmp_path, np.sum, mapped), "run.warning")


def product():
    """The product of two sparse matrices has unsorted indexes."""
    factor = sp.random_array((40, 40), density=0.2, format="csr", rng=np.random.default_rng(0))
    return factor @ factor


def iterate(a, x):
    for _ in range(3):
        x = a @ x / 10
    return x


def iterate_abs(a, x):
    for _ in range(3):
        x = abs(a) @ x / 10
    return x


@df.function
def given_it(a, x):
    return iterate_abs(a, x), iterate(a, x)


@df.function
def makes_it(a, x):
    made = [a.tocsc() @ a]
    return iterate_abs(made[0], x), iterate(made[0], x)


@df.function
def finds_it(holder, x):
    return iterate_abs(holder.a, x), iterate(holder.a, x)


@df.function
def only_multiplies(a, x):
    return iterate(a, x), iterate(a.T, x)


def overlapping(function, *args):
    graph = df.trace(function, *args)
    return df.find_parallelizable_frames(specialize(graph, graph.bind(args), copy_arguments=True))


@BOTH
@pytest.mark.parametrize(
    ("function", "wrap"),
    [
        (given_it, lambda a: a),
        (given_it, sp.coo_array),
        (makes_it, lambda a: a.sorted_indices()),
        (finds_it, lambda a: types.SimpleNamespace(a=a)),
    ],
)
def test_a_read_that_sorts_a_sparse_matrix_keeps_program_order(function, wrap, fuse):
    x = np.linspace(0, 1, 40)
    assert overlapping(function, wrap(product()), x) == []
    assert_identical(df.run(function, wrap(product()), x, fuse=fuse), function(wrap(product()), x))


def test_a_sparse_argument_is_sorted_in_a_copy():
    a = product()
    df.run(given_it, a, np.ones(40))
    assert_identical(a.indices, product().indices)


def test_loops_that_sort_nothing_still_overlap():
    assert overlapping(only_multiplies, product(), np.ones(40))
    assert overlapping(given_it, product().sorted_indices(), np.ones(40))


@df.function
def draws(first, second):
    a = b = 0.0
    for _ in range(3):
        a += first.normal()
    for _ in range(3):
        b += second.random()
    return a, b


@pytest.mark.parametrize("second", [np.random.Generator, np.random.RandomState])
def test_generators_over_one_state_draw_in_turn(second):
    def pair(bits):
        return np.random.Generator(bits), second(bits)

    assert df.find_parallelizable_frames(df.trace(draws, *pair(np.random.PCG64(1)))) == []
    assert df.run(draws, *pair(np.random.PCG64(1))) == draws(*pair(np.random.PCG64(1)))


def test_arrays_over_one_buffer_are_copied_together():
    @df.function
    def write_and_read(x, y):
        x += 1
        return y.sum()

    memory = bytearray(16)
    assert df.run(write_and_read, np.frombuffer(memory), np.frombuffer(memory)) == 2
    assert not any(memory)
