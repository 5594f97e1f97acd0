import tracemalloc
import warnings

import numpy as np
import pytest
import scipy.sparse
from support import assert_identical, check, count_to

import dataflow as df

X = np.array([1.0, -0.0, np.nan, 4.0])
CUBE = np.arange(24.0).reshape(2, 3, 4)


def kinds(graph):
    names = (node.op.kind.rpartition(".")[2] for node in graph.nodes)
    return [name for name in names if name not in ("Parameter", "Constant")]


def optimized(function, *args, **options):
    """Checks the results, that the old graph is whole, and that a second round finds nothing."""
    check(function, *args)
    graph = df.trace(function, *args)
    before = [(node, node.op, node.inputs) for node in graph.nodes]
    result = df.optimize(graph, **options)
    assert [(node, node.op, node.inputs) for node in graph.nodes] == before
    assert not df.optimize(result, **options).report.fired
    return result


def constant(value, like):
    return np.asarray(value, like=like)


@pytest.mark.parametrize(
    ("function", "argument", "left"),
    [
        (lambda x: x.T.T + 1, CUBE, ["add"]),
        (lambda x: np.transpose(x, (0, 1, 2)) + np.asarray(x, like=x), CUBE, ["add"]),
        (lambda x: (x * 2).transpose(1, 2, 0).swapaxes(0, -1).T, CUBE, ["mul", "transpose"]),
        (lambda x: x.reshape(6, 4).reshape(-1).reshape((4, 6)), CUBE, ["reshape"]),
        (lambda x: x.reshape(6, 4).reshape(4, 3, 2), CUBE.T, ["reshape", "reshape"]),
        (lambda x: np.expand_dims(x, 1).squeeze(-3) * 2, CUBE, ["mul"]),
        (lambda x: np.squeeze(np.expand_dims(x, 0)), CUBE[:1], ["squeeze"]),
        (lambda x: np.concatenate([np.concatenate([x, x]), x]), X, ["concatenate"]),
        (lambda x: np.concatenate([np.concatenate([x, x], 1)] * 2), CUBE, ["concatenate"] * 2),
        (lambda x: x.T.T, scipy.sparse.csr_array(np.eye(2)), ["T", "T"]),
        (lambda x: np.transpose(np.transpose(x)), 2.0, ["transpose", "transpose"]),
        (lambda x: np.sin(x) * np.sin(x), X, ["sin", "mul"]),
        (lambda x: (x + 0.0) + (x + -0.0) + (x + 0), X, ["add"] * 5),
        (lambda x: x + np.exp(constant([1.0, 2, 3, 4], x)).sum(), X, ["add"]),
        (lambda x: df.cond(constant(2, x) > 1, np.sin, np.cos, x), X, ["sin"]),
        (
            lambda x: df.cond(x[0] > 0, lambda c: c * 3, lambda c: -c, 2),
            X,
            ["getitem", "gt", "Cond"],
        ),
        (lambda x: count_to(3) + constant(1, x), X, ["While", "lt", "add", "add"]),
    ],
)
def test_rewrite(function, argument, left):
    assert kinds(optimized(function, argument)) == left


def test_concatenations_of_mixed_dtypes_stay_apart():
    parts = np.ones(1, "i1"), np.ones(1, "u1"), np.ones(1, "f2")
    function = lambda a, b, c: np.concatenate([np.concatenate([a, b]), c])  # noqa: E731
    assert kinds(optimized(function, *parts)) == ["concatenate"] * 2


def test_other_arguments_fall_back_on_the_general_graph():
    function = lambda x: np.transpose(x, (1, 0)).T + x.T  # noqa: E731
    graph = df.trace(lambda x: x.T + 0, X)
    for candidate in (graph, df.optimize(graph)):
        assert_identical(df.run(candidate, CUBE), CUBE.T + 0)
    with pytest.raises(ValueError, match="axes"):
        df.run(df.optimize(df.trace(function, np.eye(2))), CUBE)


def test_unused_loop_variables_and_captures_go():
    def function(x):
        body = lambda s: (s[0] + 1, s[1] + s[2], s[2] * 2, s[3] + np.exp(x))  # noqa: E731
        return df.while_loop(lambda s: s[0] < 3, body, (0, 0.0, 1.0, x))[1]

    graph = optimized(function, X)
    (loop,) = (node for node in graph.nodes if node.op.kind == "While")
    assert (loop.op.variables, len(loop.inputs)) == (["s[0]", "s[1]", "s[2]"], 3)


def test_outputs_choose_what_is_kept_and_effects_stay():
    seen = []
    graph = df.trace(lambda x: {"a": x + 1, "b": np.exp(x), "c": df.op(seen.append)(x)}, 1)
    smaller = df.optimize(graph, outputs=["a"])
    assert (kinds(smaller), df.run(smaller, 5), seen) == (["add", "append"], {"a": 6}, [5])
    with pytest.raises(ValueError, match="'z'"):
        df.optimize(graph, outputs=["z"])


def test_results_share_no_memory_that_they_did_not():
    def function(x):
        body = lambda s: (s[0] + 1, np.cos(x), s[1])  # noqa: E731
        _, last, previous = df.while_loop(lambda s: s[0] < 2, body, (0, x, x))
        return x + 1, x + 1, last, previous, np.ones(2, like=x) * 2, np.ones(2, like=x) * 2

    graph = optimized(function, X)
    arrays = [X, *df.run(graph, X), *df.run(graph, X)]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


def test_what_is_written_is_never_folded_merged_or_hoisted():
    def function(x):
        def body(total):
            first, second = np.zeros(4, like=x), np.zeros(4, like=x)
            first += 1
            return total + first + second

        return df.while_loop(lambda total: total[0] < 5, body, x)

    assert kinds(optimized(function, X)).count("zeros") == 1


def test_effects_are_never_folded_or_merged():
    draws = iter(range(100))
    graph = df.optimize(df.trace(lambda: [df.op(next)(draws) for _ in range(2)]))
    assert sorted(df.run(graph) + df.run(graph)) == [0, 1, 2, 3]


def test_an_op_that_raises_or_warns_is_left_to_run_time():
    def function(x, pred):
        return df.cond(pred, lambda: np.linalg.inv(constant(np.zeros((2, 2)), x)), lambda: x)

    graph = optimized(function, X, False)
    with pytest.raises(np.linalg.LinAlgError):
        df.run(graph, X, True)
    with pytest.warns(RuntimeWarning):
        df.run(df.optimize(df.trace(lambda x: 1 / np.zeros(2, like=x), X)), X)


@pytest.mark.parametrize(
    "function",
    [
        lambda c: c[:, None] * c,
        lambda c: np.outer(c, c),
        lambda c: c[:, None] @ c[None],
        lambda c: np.tile(c, 30_000),
        lambda c: np.tril(c),
        lambda c: c.astype("S50000"),
        lambda c: c[:0].reshape(0, 10**8).sum(axis=0),
        lambda c: np.ones((30_000, 30_000), like=c),
        lambda c: np.broadcast_to(c, (30_000, 30_000)).copy(),
    ],
)
def test_a_huge_result_is_not_computed_to_learn_its_size(function):
    graph = df.trace(lambda x: function(np.ones(30_000, like=x)), X)
    tracemalloc.start()
    result = df.optimize(graph)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert kinds(result) and peak < 10e6


def test_the_fold_limit():
    graph = df.trace(lambda x: np.ones(100, like=x), X)
    assert [kinds(df.optimize(graph, fold_limit=size)) for size in (800, 799)] == [[], ["ones"]]


@pytest.mark.parametrize("trips", [0, 1, 5])
def test_an_invariant_runs_once_if_its_loop_does(trips, fuse):
    calls = []
    slow = df.op(pure=True)(lambda x: calls.append(1) or x * 2)

    def function(x, n):
        def inner(i):
            return df.while_loop(lambda j: j < 3, lambda j: j + 1 + 0 * slow(x), 0) // 3 + i

        return df.while_loop(lambda i: i < n, inner, 0)

    assert df.run(function, 1, trips, fuse=fuse) == trips
    assert len(calls) == min(trips, 1)


def test_hoisting_makes_no_idle_loop_or_untaken_branch_raise(fuse):
    def function(a, n, pred):
        def body(i):
            return i + 1 + np.linalg.inv(a + pred)[0, 0] + df.cond(pred, lambda: a[9], lambda: 0)

        return df.while_loop(lambda i: i < n, body, 0.0, name="it")

    with warnings.catch_warnings(action="error"):
        assert df.run(function, np.zeros((2, 2)), 0, False, fuse=fuse) == 0
        assert df.run(function, np.eye(2), 4, False, fuse=fuse) == 4
    with pytest.raises(np.linalg.LinAlgError, match="in frame it, iteration 0"):
        df.run(function, np.zeros((2, 2)), 1, False, fuse=fuse)


SAMPLES = [
    *(
        X,
        CUBE.T,
        CUBE[:, ::2].astype("f4"),
        np.arange(5, dtype="i1"),
        X > 0,
        np.array(2.5),
        3,
        X * 1j,
    ),
    *(np.ma.array(X, mask=np.isnan(X)), np.array([1, 2], object), np.float32(2)),
]


@pytest.mark.parametrize(
    "function", [np.sum, np.prod, np.max, np.min, np.any, np.all, np.linalg.norm]
)
def test_a_selected_kernel_gives_the_same_result(function):
    graph = df.optimize(df.trace(function, X))
    assert graph.report.fired == {"select_kernels": 1}
    for sample in SAMPLES:
        assert_identical(df.run(graph, sample), function(sample))
    check(lambda x: function(x, axis=1, keepdims=True), CUBE)


def test_a_users_rule_the_debugger_and_the_report():
    def square_by_product(node, editor):
        if node.op.kind == "numpy.square":
            return editor.call(np.multiply, node.inputs[0], node.inputs[0])

    calls = []
    graph = df.optimize(
        df.trace(lambda x: np.square(x) + np.square(x), X),
        passes=[square_by_product, "merge_common_subexpressions"],
        debugger=lambda stage, rule, node, result: calls.append((stage, rule, result is not None)),
    )
    assert kinds(graph) == ["multiply", "add"]
    assert calls[:2] == [
        ("before", "square_by_product", False),
        ("after", "square_by_product", True),
    ]
    assert str(graph.report).splitlines() == [
        "ops 3 -> 2, constants 0 -> 0, values 4 -> 3",
        "  square_by_product: 2",
        "  merge_common_subexpressions: 1",
    ]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda node, editor: editor.call(np.negative, *node.inputs), "never settle"),
        (lambda node, editor: 3, "gives None, or one value"),
        ("fold", "no rule 'fold'"),
    ],
)
def test_a_bad_rule_is_named(rule, message):
    with pytest.raises(ValueError, match=message):
        df.optimize(df.trace(np.negative, X), passes=[rule])


def test_a_folded_result_keeps_its_layout_and_its_views():
    def function(x):
        grid = constant(np.arange(36.0).reshape(6, 6), x) + 1
        return grid, grid[::2, ::3]

    grid, part = df.run(function, X)
    assert part.strides == (96, 24) and np.shares_memory(grid, part)


def test_nothing_is_hoisted_past_an_effect():
    seen = []

    def function(a):
        body = lambda i: [df.op(seen.append)(i), i + np.linalg.inv(a).sum()][1]  # noqa: E731
        return df.while_loop(lambda i: i < 3, body, 0)

    with pytest.raises(np.linalg.LinAlgError):
        df.run(function, np.zeros((2, 2)), threads=1)
    assert seen == [0]


@df.function
def damped(x, limit):
    assert x[0] < limit, "too large"
    return x / 2


@df.function
def cleared(x):
    x[0] = 0.0
    return x


@pytest.mark.parametrize(
    ("helper", "is_hoisted"), [(lambda x: damped(x, 9), True), (cleared, False)]
)
def test_traced_code_around_a_converted_helper_is_optimized_where_that_is_safe(helper, is_hoisted):
    def solve(a):
        def step(state):
            shift = np.tanh(a) + np.tanh(a)
            return state[0] + 1, np.sin(state[1]) + shift[0] + helper(shift)

        return df.while_loop(lambda state: state[0] < 5, step, (0, a * 0))

    check(solve, X)
    nodes = df.optimize(df.trace(solve, X)).nodes
    assert any(node.moved_from and node.operation == "add" for node in nodes) == is_hoisted


def test_nothing_is_hoisted_past_a_converted_check():
    def solve(a):
        step = lambda x: damped(x, 0) + np.linalg.inv(a)[0]  # noqa: E731
        return df.while_loop(lambda x: x[0] > 0, step, a[0])

    with pytest.raises(AssertionError, match="too large"):
        df.run(solve, np.ones((2, 2)))
