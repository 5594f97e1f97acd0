import asyncio

import numpy as np
import onnx
import pytest
from support import PATIENCE, assert_identical, events_of, named, samples_in

import dataflow as df

WAYS = ({}, {"fuse": False}, {"optimize": False})


def floats(*values):
    return np.array(values, np.float32)


@pytest.fixture
def load(tmp_path):
    def load(text, opset=18, **options):
        header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
        onnx.save(onnx.parser.parse_model(header + text), tmp_path / "model.onnx")
        return df.load(tmp_path / "model.onnx", **options)

    return load


def check(graph, inputs, **expected):
    for options in WAYS:
        assert_identical(df.run(graph, inputs, timeout=PATIENCE, **options), expected)


def doubling(count, condition):
    return f"""
    doubling (int64 m, bool c, double[N] x, double limit) => (double[N] y, ys) {{
        [grow] y, ys = Loop ({count}, {condition}, x) <body = step (i, on, v) => (more, w, seen) {{
            w = Add (v, v)
            top = ReduceMax <keepdims = 0> (w)
            more = Less (top, limit)
            seen = Neg (w)
        }}>
    }}"""


@pytest.mark.parametrize(
    ("count", "condition", "m", "c", "trips"),
    [
        ("m", "c", 2, True, 2),
        ("m", "c", 9, True, 4),
        ("m", "c", 9, False, 0),
        ("m", "c", -1, True, 0),
        ("m", '""', 0, True, 0),
        ("m", '""', 3, False, 3),
        ('""', "c", 1, True, 4),
        ('""', "c", 1, False, 0),
        ('""', '""', 1, False, 4),
    ],
)
def test_each_mode_of_a_loop(load, count, condition, m, c, trips):
    x = np.array([1.0, 0.5, 0.25])
    ys = -(2.0 ** np.arange(1, trips + 1))[:, None] * x
    inputs = {"m": m, "c": c, "x": x, "limit": 10.0}
    check(load(doubling(count, condition)), inputs, y=x * 2**trips, ys=ys)


def test_a_loop_is_reported_by_its_names_and_its_count_is_a_cap(load, tmp_path):
    inputs = {"m": 2, "c": True, "x": [1.0], "limit": 10.0}
    for options in WAYS:
        events = events_of(tmp_path, load(doubling("m", "c")), inputs, **options)
        (entered,), (exited,) = named(events, "frame.entered"), named(events, "frame.exited")
        assert (exited["frame"], exited["reason"]) == ("grow", "max_iterations")
        assert [entered["tests"][0][key] for key in ("left", "op", "right")] == [
            "top",
            "<",
            "limit",
        ]
        assert samples_in(events)[-1]["variables"]["v"]["values"] == [4]


@pytest.mark.parametrize("count", ['""', "huge"])
def test_an_endless_loop_is_proven(load, count):
    graph = load(f"""
    flip (float x) => (float y, ys) <int64 huge = {{9223372036854775807}}, float top = {{5}}> {{
        ["/net/Loop"] y, ys = Loop ({count}, "", x) <body = step (i, going, v) => (more, w, i) {{
            w = Neg (v)
            more = Less (w, top)
        }}>
    }}""")
    for options in WAYS:
        with pytest.raises(df.RunawayLoopError) as caught:
            df.run(graph, {"x": 1.0}, timeout=PATIENCE, **options)
        assert (caught.value.report.frame, caught.value.report.certainty) == ("net.Loop", "proven")


async def test_a_comparison_in_the_body_gives_a_forecast(load):
    graph = load("""
    drain (double x) => (double y) <double rate = {1e-9}, double tolerance = {0.25}> {
        y = Loop ("", "", x) <body = step (i, going, v) => (more, w) {
            w = Sub (v, rate)
            done = LessOrEqual (w, tolerance)
            wanted = Not (done)
            more = And (going, wanted)
        }>
    }""")
    async with asyncio.timeout(PATIENCE), df.Session(watch=df.Watch(grace=0.1)) as session:
        async for event in session.start(graph, {"x": 1.0}):
            if event["event"] == "loop.forecast":
                break
    assert event["iterations_left"] == pytest.approx(0.75e9, rel=0.05)


@pytest.mark.parametrize("length", [0, 4])
def test_a_scan_takes_any_axis_and_direction(load, length):
    graph = load("""
    sums (int32[B] start, int32[B, T] xs) => (total, ys) {
        total, ys = Scan (start, xs) <
            num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = step (before, x) => (after, y) { after = Add (before, x)  y = Identity (after) }
        >
    }""")
    xs = np.arange(3 * length, dtype=np.int32).reshape(3, length)
    ys = np.cumsum(xs[:, ::-1], 1, np.int32)[:, ::-1]
    check(graph, {"start": [0, 0, 0], "xs": xs}, total=xs.sum(1, np.int32), ys=ys)


def test_a_scan_of_opset_8_has_a_length_for_each_row(load):
    text = """
    sums (int64[2] lengths, float[2] start, float[2, 3] xs) => (total, ys) {
        total, ys = Scan (lengths, start, xs) <
            num_scan_inputs = 1,
            body = step (before, x) => (after, y) { after = Add (before, x)  y = Identity (after) }
        >
    }"""
    inputs = {"lengths": [3, 1], "start": [0, 10], "xs": [[1, 2, 3], [4, 5, 6]]}
    check(load(text, 8), inputs, total=floats(6, 14), ys=floats([1, 3, 6], [14, 0, 0]))


NESTED = """
nested (int64 n, float[2] x) => (y) {
    y = local.Twice <step = 3.0> (n, x)
}
<domain: "local", opset_import: ["": 18, "local": 1]>
Twice <step> (n, x) => (z) {
    y = local.Climb <step: float = @step> (n, x)
    z = local.Climb (n, y)
}
<domain: "local", opset_import: ["": 18]>
Climb <step: float = 100.0> (n, x) => (y) {
    [outer] y = Loop (n, "", x) <body = rows (i, c, a) => (c, b) {
        [inner] b = Loop (n, "", a) <body = columns (j, d, v) => (d, w) {
            same = Equal (i, j)
            w = If (same) <
                then_branch = up () => (raised) {
                    by = Constant <value_float: float = @step> ()
                    raised = Add (v, by)
                },
                else_branch = stay () => (v) {}
            >
        }>
    }>
}"""


def test_control_flow_inside_functions_becomes_frames(load, tmp_path):
    graph, inputs = load(NESTED), {"n": 2, "x": [0, 1]}
    check(graph, inputs, y=floats(206, 207))
    frames = {event["frame"] for event in named(events_of(tmp_path, graph, inputs), "frame.exited")}
    assert frames == {"outer", "outer/inner", "outer_2", "outer_2/inner"}


def test_an_imported_graph_can_be_saved(load, tmp_path):
    inputs = {"m": 9, "c": True, "x": [1.0], "limit": 10.0}
    for graph, given in (
        (load(doubling("m", "c")), inputs),
        (load(NESTED), {"n": 2, "x": [0, 1]}),
    ):
        df.save(graph, tmp_path / "saved.dfg")
        check(df.load(tmp_path / "saved.dfg"), given, **df.run(graph, given))


def test_only_the_taken_branch_runs(load):
    graph = load("""
    pick (bool[1] c, float[N] x) => (y) <int64 far = {9}> {
        y = If (c) <then_branch = a () => (z) { z = Gather (x, far) }, else_branch = b () => (x) {}>
    }""")
    check(graph, {"c": [False], "x": [1]}, y=floats(1))
    with pytest.raises(IndexError):
        df.run(graph, {"c": [True], "x": [1]})


def test_a_random_op_draws_in_each_iteration(load):
    graph = load("""
    draws (int64 n) => (ys) {
        ys = Loop (n, "") <body = step (i, c) => (c, y) { y = RandomUniform <shape = [4]> () }>
    }""")
    ys = df.run(graph, {"n": 5})["ys"]
    assert len(np.unique(ys, axis=0)) == 5


def test_outputs_belong_to_the_caller(load):
    graph = load("""
    views (float[2] x) => (a, b, c) <float[2] w = {1, 2}> {
        a = Identity (w)
        b = SequenceConstruct (w, x)
        c = Transpose (x)
    }""")
    x = floats(3, 4)
    for _ in range(2):
        result = df.run(graph, {"x": x})
        assert_identical(result, {"a": floats(1, 2), "b": [floats(1, 2), x], "c": floats(3, 4)})
        for array in (result["a"], *result["b"], result["c"]):
            array[:] = 0


def test_chosen_outputs_need_only_their_own_ops_and_inputs(load):
    text = """
    unsorted (float x, float other) => (z) {
        z = local.Unknown (y, other)
        y = Neg (half)
        half = Sqrt (x)
    }"""
    check(load(text, outputs=["y"]), {"x": 4.0}, y=np.array(-2, np.float32))
    with pytest.raises(df.FormatError, match="has no value w"):
        load(text, outputs=["w"])
