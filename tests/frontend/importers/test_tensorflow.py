"""Control flow in imported graphs, and the builder of small GraphDefs that all these tests use."""

import numpy as np
import pytest
from support import PATIENCE, assert_identical, named, read_log, samples_in, shared
from tensorboardX.proto import graph_pb2

import dataflow as df
from dataflow.analysis.frame_structure import Structure
from dataflow.frontend.importers.tensorflow import tensor_arrays

TYPES = {"float32": 1, "float64": 2, "int32": 3, "int8": 6, "object": 7, "int64": 9, "bool": 10}
REAL = [
    *("simple_while", "simplewhile_0", "simplewhile_0_alt", "simplewhile_1", "simplewhile_nested"),
    *("simple_cond", "simpleif_0", "simpleif_0_alt", "cond_true", "cond_false", "case_2"),
    *("case_default", "while1_iter_3", "while2_a", "is_non_decreasing", "tensor_array_loop"),
    *("primitive_gru_dynamic", "rnn_basic", "rnn_gru", "rnn_lstm", "rnn_bidir_stack"),
]


def tensor(value):
    """Python's numbers get TensorFlow's default dtypes."""
    array = np.asarray(value)
    narrow = {"float64": "float32", "int64": "int32"}.get(array.dtype.name, array.dtype)
    return array if hasattr(value, "dtype") else array.astype(narrow)


def set_shape(proto, shape):
    proto.SetInParent()
    for size in shape:
        proto.dim.add(size=size)


class Builder:
    def __init__(self, folder):
        self.proto, self.path = graph_pb2.GraphDef(), folder / "graph.pb"

    def op(self, op, *inputs, name=None, **attributes):
        """Inputs are names or values. Of the attributes, a tuple is a shape and a type a dtype."""
        inputs = [x if isinstance(x, str) else self.const(x) for x in inputs]
        name = name or f"{op}_{len(self.proto.node)}"
        node = self.proto.node.add(name=name, op=op, input=inputs)
        for key, value in attributes.items():
            if isinstance(value, type):
                node.attr[key].type = TYPES[np.dtype(value).name]
            elif isinstance(value, tuple):
                set_shape(node.attr[key].shape, value)
            elif isinstance(value, list):
                node.attr[key].list.i.extend(value)
            elif isinstance(value, str):
                node.attr[key].s = value.encode()
            else:
                setattr(node.attr[key], type(value).__name__[0], value)
        return name

    def const(self, value, *controls, name=None):
        name, array = self.op("Const", *(f"^{x}" for x in controls), name=name), tensor(value)
        proto = self.proto.node[-1].attr["value"].tensor
        set_shape(proto.tensor_shape, array.shape)
        if array.dtype.kind == "S":
            proto.dtype, proto.string_val[:] = TYPES["object"], array.ravel().tolist()
        else:
            proto.dtype, proto.tensor_content = TYPES[array.dtype.name], array.tobytes()
        return name

    def invariant(self, value, frame):
        return self.op("Enter", value, frame_name=frame, is_constant=True)

    def loop(self, frame, test, body, *start):
        """Laid out as `tf.while_loop` does. `body` gets a maker of constants, and the variables."""
        merges = [
            self.op("Merge", enter, f"{frame}/next_{i}", name=f"{frame}/v{i}")
            for i, enter in enumerate([self.op("Enter", x, frame_name=frame) for x in start])
        ]
        going = self.op("LoopCond", test(lambda x: self.const(x, merges[0]), *merges))
        switches = [self.op("Switch", merge, going) for merge in merges]
        inside = [self.op("Identity", f"{switch}:1") for switch in switches]
        for i, value in enumerate(body(lambda x: self.const(x, inside[0]), *inside)):
            self.op("NextIteration", value, name=f"{frame}/next_{i}")
        return [self.op("Exit", switch) for switch in switches]

    def count(self, frame, limit, step, *start):
        """A loop whose first variable counts up from zero."""
        return self.loop(
            frame,
            lambda c, i, *_: self.op("Less", i, c(limit)),
            lambda c, i, *rest: [self.op("Add", i, c(1)), *step(c, i, *rest)],
            0,
            *start,
        )

    def choose(self, predicate, if_false, if_true):
        switch = self.op("Switch", predicate, predicate)
        pivots = [self.op("Identity", f"{switch}:{side}") for side in (0, 1)]
        return self.op("Merge", if_false(pivots[0]), if_true(pivots[1]))

    def load(self, *outputs):
        self.path.write_bytes(self.proto.SerializeToString())
        return df.load(self.path, outputs or None)

    def run(self, *outputs, feed=None, **options):
        results = df.run(self.load(*outputs), feed or {}, timeout=PATIENCE, **options)
        return [results[name].tolist() for name in outputs]


@pytest.fixture
def g(tmp_path):
    return Builder(tmp_path)


@pytest.mark.parametrize("name", REAL)
def test_published_graphs_match_tensorflow(name, fuse, tmp_path):
    folder = shared(f"real/tensorflow/{name}")
    with np.load(folder / "case.npz") as case:
        inputs = {key[3:]: case[key] for key in case if key.startswith("in/")}
        expected = {key[4:]: case[key] for key in case if key.startswith("out/")}
    graph = df.load(folder / "graph.pb", list(expected))
    results = df.run(graph, inputs, fuse=fuse, timeout=PATIENCE)
    assert list(results) == list(expected)
    for key, value in expected.items():
        tolerance = 1e-12 if value.dtype == np.float64 else 1e-6
        np.testing.assert_allclose(results[key], value, rtol=0, atol=tolerance, strict=True)
    df.save(graph, tmp_path / "saved.dfg")
    assert_identical(df.run(df.load(tmp_path / "saved.dfg"), inputs, fuse=fuse), results)


def test_names_may_end_in_a_port(g):
    x = g.op("Placeholder", name="x", dtype=np.float32, shape=(-1,))
    g.op("Placeholder", name="unused", dtype=np.float32)
    g.op("Mul", x, g.op("PlaceholderWithDefault", 2.0, name="k", dtype=np.float32), name="y")
    assert g.run("y", "y:0", feed={"x:0": [1, 2]}) == [[2, 4]] * 2
    assert g.run("y", feed={"x": [1], "k": 3, "unused": 0}) == [[3]]
    for feed, problem in [({}, "needs the input x"), ({"x": 1}, "rank 1"), ({"z": 1}, "input z")]:
        with pytest.raises(df.GraphError, match=problem):
            g.run("y", feed=feed)


def test_default_outputs_leave_out_what_may_be_dead_or_in_a_loop(g):
    g.op("Identity", g.op("Switch", 1, True), name="untaken")
    (count,) = g.count("loop", 3, lambda c, i: g.op("Neg", i) and [])
    merge = g.choose(g.const(True), lambda p: g.const(1, p), lambda p: g.const(2, p))
    assert df.run(g.load(), {}) == {f"{count}:0": 3, f"{merge}:0": 2}


@pytest.mark.parametrize("side", [False, True])
def test_a_constant_is_dead_with_its_control_input(g, side, fuse):
    merge = g.choose(g.const(side), lambda p: g.const(5, p), lambda p: g.const(7, g.const(0, p)))
    assert g.run(merge, f"{merge}:1", fuse=fuse) == [7 if side else 5, int(side)]


@pytest.mark.parametrize("side", [False, True])
def test_a_control_edge_from_a_switch_is_live_if_the_switch_ran(g, side):
    outer = g.op("Switch", 1, side)
    inner = g.op("Switch", f"{outer}:1", False)
    assert g.run(g.const(3, outer)) == [3]
    assert g.run(g.op("Merge", g.const(9, inner), outer)) == [9 if side else 1]


def test_a_merge_takes_no_control_input_for_a_value(g):
    dead = g.op("Identity", g.op("Switch", 1, True))
    assert g.run(g.op("Merge", g.op("Neg", 4), f"^{dead}", f"^{g.op('NoOp')}")) == [-4]


def test_a_dead_output_is_an_error(g):
    with pytest.raises(df.GraphError, match="is dead"):
        g.run(g.const(1, g.op("Identity", g.op("Switch", 1, True))))


def test_a_loop_in_a_branch_in_a_loop(g, fuse):
    def step(c, i, total):
        inner = lambda p: g.loop(  # noqa: E731
            "a/inner",
            lambda c, j: g.op("Less", j, g.invariant(i, "a/inner")),
            lambda c, j: [g.op("Add", j, c(1))],
            g.const(0, p),
        )[0]
        is_odd = g.op("Equal", g.op("FloorMod", i, c(2)), c(1))
        return [g.op("Add", total, g.choose(is_odd, lambda p: g.const(100, p), inner))]

    total = g.count("a/outer", 6, step, 0)[1]
    assert g.run(total, fuse=fuse) == [309]
    frames = Structure(g.load(total)).root.walk()
    assert [(f.name, f.depth) for f in frames][1:] == [("a/outer", 1), ("a/outer/a/inner", 2)]


def test_an_endless_loop_is_proven_although_a_counter_moves(g, fuse):
    body = lambda c, i, x: [g.op("Add", i, c(1)), g.op("Mul", x, c(-1.0))]  # noqa: E731
    exits = g.loop("while", lambda c, i, x: g.op("Less", x, c(5.0)), body, 0, 1.0)
    with pytest.raises(df.RunawayLoopError) as caught:
        g.run(*exits, fuse=fuse)
    report = caught.value.report
    assert (report.frame, report.certainty, report.cause) == ("while", "proven", "cycle")
    assert set(report.state) == {"while/v0", "while/v1"}


def test_a_comparison_gives_a_forecast(g, tmp_path):
    graph = g.load(*g.count("while", 10**9, lambda c, i: []))
    with pytest.raises(TimeoutError):
        df.run(graph, {}, timeout=0.5, log=tmp_path / "log", watch=df.Watch(grace=0))
    assert named(read_log(tmp_path / "log"), "loop.forecast")


def while_flag(g, step, *start):
    """A loop whose condition reads only a flag. Its other variables are a counter and `start`."""

    def body(c, on, i, *rest):
        on, *rest = step(c, on, i, *rest)
        return [on, g.op("Add", i, c(1)), *rest]

    return g.loop("while", lambda c, on, *_: on, body, True, 0, *start)


def test_no_proof_when_a_control_edge_decides(g):
    def step(c, on, i):
        gated = lambda value: lambda p: g.const(value, g.op("NoOp", f"^{p}"))  # noqa: E731
        return [g.choose(g.op("Less", i, c(50)), gated(False), gated(True))]

    assert g.run(while_flag(g, step)[1]) == [51]


def test_no_proof_when_an_assertion_will_fail(g, fuse):
    def step(c, on, i):
        check = g.op("Assert", g.op("Less", i, c(50)), c(b"too far"), i)
        return [g.op("Identity", on, f"^{check}")]

    with pytest.raises(AssertionError, match=r"\[too far\] \[50\]"):
        g.run(while_flag(g, step)[0], fuse=fuse)


def test_no_proof_when_an_array_will_overflow(g):
    array = g.op("TensorArrayV3", 50, dtype=np.int32)
    write = lambda i, flow: g.op("TensorArrayWriteV3", g.invariant(array, "while"), i, i, flow)  # noqa: E731
    exits = while_flag(g, lambda c, on, i, flow: [on, write(i, flow)], f"{array}:1")
    with pytest.raises(IndexError, match="50 is outside"):
        g.run(exits[2])


def squares(g, count):
    array = g.op("TensorArrayV3", 0, dtype=np.int32, dynamic_size=True)
    handle = g.invariant(array, "map")
    step = lambda c, i, flow: [g.op("TensorArrayWriteV3", handle, i, g.op("Square", i), flow)]  # noqa: E731
    flow = g.count("map", count, step, f"{array}:1")[1]
    indices = g.op("Range", 0, g.op("TensorArraySizeV3", array, flow), 1)
    return g.op("TensorArrayGatherV3", array, indices, flow, element_shape=())


@pytest.mark.parametrize("count", [0, 1, 1100])
def test_each_run_has_its_own_tensor_array(g, count):
    graph = g.load(name := squares(g, count))
    for _ in range(2):
        assert_identical(df.run(graph, {})[name], np.arange(count, dtype=np.int32) ** 2)


async def test_a_tensor_array_survives_a_checkpoint(g, tmp_path):
    graph, folder = g.load(name := squares(g, 4000)), tmp_path / "checkpoints"
    async with df.Session() as session:
        run = session.start(graph, {}, checkpoint=folder)
        async for event in run:
            if event["event"] == "loop.iteration" and event["iteration"] > 40:
                await run.save()
                break
    assert list(folder.iterdir())
    async with df.Session(log=tmp_path / "log") as session:
        results = await session.run(g.load(name), {}, checkpoint=folder)
    assert_identical(results[name], np.arange(4000, dtype=np.int32) ** 2)
    assert samples_in(read_log(tmp_path / "log"))[0]["iteration"] > 40


def test_a_write_shares_all_but_one_path():
    _, empty = tensor_arrays.create(np.int32(2**31 - 1), dtype="int32")
    before = tensor_arrays.write(None, np.int32(2**30), np.int32(1), empty)
    after = tensor_arrays.write(None, np.int32(0), np.int32(2), before)
    assert after.tree[1] is before.tree[1] and before.tree[0] is None


def test_tensor_array_rules(g):
    array = g.op("TensorArrayV3", 3, dtype=np.float32, identical_element_shapes=True)
    flow = g.op("TensorArrayScatterV3", array, [2, 0], [[1.0], [2.0]], f"{array}:1")
    joined = g.op("TensorArrayConcatV3", array, flow)
    assert g.run(joined, f"{joined}:1", flow) == [[2, 0, 1], [1, 1, 1], 0]
    pieces = g.op("TensorArrayV3", 2, dtype=np.float32)
    cut = g.op("TensorArraySplitV3", pieces, [1.0, 2.0, 3.0], [1, 2], f"{pieces}:1")
    assert g.run(g.op("TensorArrayReadV3", pieces, 1, cut)) == [[2, 3]]
    for op, problem in [
        (g.op("TensorArrayWriteV3", array, 0, [1.0], flow), "written twice"),
        (g.op("TensorArrayWriteV3", array, 1, [1.0, 2.0], flow), "have the shape"),
        (g.op("TensorArrayReadV3", array, 0, f"{array}:1"), "nothing was written"),
    ]:
        with pytest.raises(ValueError, match=problem):
            g.run(op)


def test_outputs_are_the_callers_to_change(g):
    graph = g.load(name := g.op("Reshape", [1, 2], [2, 1]))
    df.run(graph, {})[name][:] = 0
    assert df.run(graph, {})[name].tolist() == [[1], [2]]
