import asyncio
import collections
import functools
import io
import json
import os
import platform
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import PATIENCE, assert_identical, events_of, named
from textbook import CASES

import dataflow as df
from dataflow.ops.library import registry
from dataflow.ops.library.loadable import loadable_kernel
from dataflow.primitives import enter, exit, loop_cond, merge, next_iteration, switch

Answer = collections.namedtuple("Answer", "x steps")
MATRIX = scipy.sparse.csr_array([[2.0, 1.0], [0.0, 3.0]])


def reloaded(graph, tmp_path, **options):
    df.save(graph, tmp_path / "graph.dfg")
    return df.load(tmp_path / "graph.dfg", **options)


@df.function
def settle(x, tol=1e-6):
    steps = []
    for k in range(100):
        x[0], change = x[1] / 2, abs(x[0] - x[1] / 2)
        steps.append(k)
        if change < tol:
            break
    else:
        raise ValueError("no convergence")
    return x, steps


def sample(b, options):
    """It holds something of everything, as the committed file does."""

    def step(state):
        x = state.x + (b - MATRIX @ state.x) / 4
        x[0] *= df.cond(state.steps % 2, lambda: 1.0, lambda: np.float32(1))
        return Answer(x, state.steps + 1)

    def unsolved(state):
        return np.linalg.norm(b - MATRIX @ state.x, ord=options["norm"]) > 1e-9

    answer = df.while_loop(unsolved, step, Answer(np.zeros(2), 0), name="solve", max_iterations=500)
    with np.errstate(divide="ignore"):
        logs = df.map(lambda v: np.log(v - v) + scipy.special.expit(v), b[: len(b)])
    return {"answer": answer, "logs": logs, "settled": settle(b + 0), "mode": options["mode"]}


ARGUMENTS = np.array([1.0, 2.0]), {"norm": 1, "mode": "fast"}


def test_a_graph_comes_back_with_its_frames_names_and_lines(tmp_path, fuse):
    graph = df.trace(sample, *ARGUMENTS)
    loaded = reloaded(graph, tmp_path)
    assert [(n.name, n.source) for n in loaded.nodes] == [(n.name, n.source) for n in graph.nodes]
    assert_identical(df.run(loaded, *ARGUMENTS, fuse=fuse), sample(*ARGUMENTS))
    entered = named(events_of(tmp_path, loaded, *ARGUMENTS, fuse=fuse), "frame.entered")
    assert {event["frame"] for event in entered} == {"solve", "sample", "settle"}
    with pytest.raises(df.GraphError, match="the length of b as 2"):
        df.run(loaded, np.ones(3), ARGUMENTS[1])
    only = df.load(tmp_path / "graph.dfg", outputs="logs")
    assert df.run(only, *ARGUMENTS).keys() == {"logs"}


def test_the_file_of_format_1_still_opens():
    result = df.run(df.load(Path(__file__).with_name("format_1.dfg")), *ARGUMENTS)
    expected = sample(*ARGUMENTS)
    assert_identical(tuple(result.pop("answer")), tuple(expected.pop("answer")))
    assert_identical(result, expected)


def test_an_optimized_graph_keeps_its_general_form(tmp_path):
    def flip(x):
        return x.T.T + 1

    loaded = reloaded(df.optimize(df.trace(flip, np.ones((2, 3)))), tmp_path)
    assert loaded.general and len(loaded.nodes) < len(loaded.general.nodes)
    for x in (np.ones((2, 3)), np.ma.masked_less([1, 2], 2)):
        assert_identical(df.run(loaded, x), flip(x))


def test_hand_wired_frames_come_back(tmp_path):
    def count(limit):
        i = merge(enter(0, "count"))
        if_false, if_true = switch(i, loop_cond(i < enter(limit, "count", invariant=True)))
        next_iteration(if_true + 1, i)
        return exit(if_false)

    assert df.run(reloaded(df.trace(count, 1), tmp_path), 7) == 7


def test_textbook_algorithms_come_back_or_are_refused_by_line(tmp_path):
    saved = 0
    for case in CASES:
        try:
            loaded = reloaded(df.trace(case.function, *case.arguments(large=False)), tmp_path)
        except df.FormatError as error:
            assert ".py:" in str(error) and "cannot be saved" in str(error)
            continue
        saved += 1
        expected = case.function(*case.arguments(large=False))
        assert_identical(df.run(loaded, *case.arguments(large=False), timeout=PATIENCE), expected)
    assert saved >= 30


def test_a_converted_function_keeps_its_guards(tmp_path):
    graph = df.trace(functools.partial(settle, tol=0.1), np.ones(2))
    loaded, x = reloaded(graph, tmp_path), np.array([4.0, 2.0])
    assert_identical(df.run(loaded, x), settle(x.copy(), 0.1))
    assert x[0] == 4
    with pytest.raises(df.GraphError, match="the argument x is not what it was"):
        df.run(loaded, [4.0, 2.0])


@df.op(retries=1)
async def fetch(key):
    await asyncio.sleep(0)
    return 2 * key


@df.op(pure=True)
def halve(x):
    return x / 2


def test_custom_ops_are_passed_in_by_the_caller(tmp_path):
    graph = df.trace(lambda x: halve(fetch(x)), 1)
    with pytest.raises(df.FormatError, match=r"does not hold: fetch, halve\. Pass them in"):
        reloaded(graph, tmp_path)
    assert df.run(reloaded(graph, tmp_path, ops=[fetch, halve]), 3) == 3
    assert df.run(reloaded(graph, tmp_path, ops={"fetch": fetch, "halve": abs}), -3) == 6
    with pytest.raises(df.FormatError, match="saved with the op fetch as"):
        reloaded(graph, tmp_path, ops={"fetch": halve, "halve": halve})
    with pytest.raises(df.FormatError, match="two different ops are named <lambda>"):
        reloaded(df.trace(lambda x: df.op(lambda: 1)() + df.op(lambda: 2)(), 1), tmp_path)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.save("never.npy", x),
        lambda x: x.tofile("never"),
        lambda x: np.pad(x, 1, mode=print),
        df.function(lambda x: os.getpid()),
        df.function(lambda x: [y for y in x]),  # noqa: C416
    ],
)
def test_what_a_file_may_not_hold_is_refused_and_the_old_file_stays(function, tmp_path):
    path = tmp_path / "graph.dfg"
    path.write_text("old")
    with pytest.raises(df.FormatError, match=r"test_graphs.py:\d+.*@df.op"):
        df.save(df.trace(function, np.ones(2)), path)
    assert os.listdir(tmp_path) == ["graph.dfg"] and path.read_text() == "old"


def test_only_harmless_kernels_can_be_named():
    unsafe = [name for name, entry in registry.DEFINITIONS.items() if entry.ordered]
    # All that these change is NumPy's global generator.
    drawing = ["clarkson_woodruff_transform", "fractional_matrix_power", "logm"]
    unsafe = [name for name in unsafe if name.removeprefix("scipy.linalg.") not in drawing]
    unsafe += ["numpy.load", "numpy.memmap", "numpy.lib.stride_tricks.as_strided", "os.system"]
    unsafe += ["builtins.eval", "builtins.open", "builtins.print", "builtins.getattr", "time.sleep"]
    unsafe += [
        "builtins.setattr",
        "method.tofile",
        "method.dump",
        "method.__reduce__",
        "python.call",
    ]
    unsafe += ["attribute.__class__", "attribute.ctypes", "attribute.T.ctypes", "scipy.linalg.test"]
    assert not [name for name in unsafe if loadable_kernel(name, is_pure=True)]
    with pytest.raises(df.GraphError, match="only data"):
        loadable_kernel("attribute.tofile", is_pure=True).function(np.ones(1))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "graph.dfg"
    df.save(df.trace(sample, *ARGUMENTS), path)
    return path.read_bytes()


def edited(whole, edit, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(whole)) as old, zipfile.ZipFile(file, "w", compression) as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, edit(data.decode()) if name == "content.json" else data)
    return file.getvalue()


def loads(data, folder):
    (folder / "damaged.dfg").write_bytes(data)
    return df.load(folder / "damaged.dfg")


def doubled(text):
    document = json.loads(text)
    rows = document["values"]
    rows += [["tuple", [n - 1], [n - 1]] for n in range(len(rows), len(rows) + 60)]
    rows.append(["frozenset", [len(rows) - 1]])
    return json.dumps(document)


def nested(text):
    document = json.loads(text)
    for _ in range(200):
        row = {"op": "Cond", "name": "c", "source": ["", 1], "graphs": [document["graph"]]}
        document["graph"] = {"nodes": [row], "parameters": 0, "results": []}
    return json.dumps(document)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda text: text.replace('"version": 1', '"version": 2'), "format version 2.*Upgrade"),
        (lambda text: text.replace("dataflow graph", "dataflow value"), "not a dataflow graph"),
        (
            lambda text: text.replace("numpy.log", "os.system").replace(
                "operator.gt", "numpy.save"
            ),
            "calls numpy.save, os.system, which a graph file may not",
        ),
        (doubled, "too large"),
        (nested, "too deeply nested"),
        (lambda text: "[" * 100_000, "damaged"),
        (lambda text: text + " " * 50_000_000, "too large"),
    ],
)
def test_a_bad_file_says_what_is_wrong(whole, edit, words, tmp_path):
    with pytest.raises(df.FormatError, match=words):
        loads(edited(whole, edit, zipfile.ZIP_DEFLATED), tmp_path)


def test_a_file_that_was_zipped_again_is_the_same(whole, tmp_path):
    graph = loads(edited(whole, str, zipfile.ZIP_DEFLATED), tmp_path)
    assert_identical(df.run(graph, *ARGUMENTS), sample(*ARGUMENTS))


def test_names_are_checked(tmp_path):
    with pytest.raises(df.FormatError, match=r"End it in \.dfg, \.onnx, \.pb"):
        df.load(tmp_path / "graph.txt")
    with pytest.raises(df.FormatError, match=r"in \.dfg"):
        df.save(df.trace(abs, 1), tmp_path / "model.onnx")
    with pytest.raises(FileNotFoundError):
        df.load(tmp_path / "absent.dfg")


JUNK = st.sampled_from([None, -1, 10**9, 0.5, "x", [], [[0]], {}, True])
PROPERTY = settings(
    derandomize=True, max_examples=200, deadline=None, suppress_health_check=list(HealthCheck)
)


@PROPERTY
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 255))
def test_damaged_bytes_get_only_our_error(whole, tmp_path, place, mask):
    damaged, position = bytearray(whole), int(place * len(whole))
    damaged[position] ^= mask
    try:
        graph = loads(damaged if mask else damaged[:position], tmp_path)
    except df.FormatError:
        return
    assert_identical(df.run(graph, *ARGUMENTS), sample(*ARGUMENTS))


@PROPERTY
@given(st.randoms(use_true_random=False), JUNK)
def test_a_damaged_document_gets_only_our_error(whole, tmp_path, random, junk):
    def damage(text):
        holders = [document := json.loads(text)]
        for holder in holders:
            items = holder.values() if type(holder) is dict else holder
            holders += [item for item in items if type(item) in (dict, list) and item]
        holder = holders[random.randrange(len(holders))]
        holder[random.choice([*holder] if type(holder) is dict else range(len(holder)))] = junk
        return json.dumps(document)

    try:
        graph = loads(edited(whole, damage), tmp_path)
    except df.FormatError:
        return
    assert df.analyze_frames(graph) is not None


def test_an_edited_file_cannot_reach_builtins_through_a_generator(tmp_path):
    marker = tmp_path / "marker"

    @df.function
    def touch(matrix, code):
        return max([code], key=iter(matrix).real.imag["eval"])

    code = f"open({str(marker)!r}, 'w').close()"
    df.save(df.trace(touch, MATRIX, code), tmp_path / "graph.dfg")
    data = edited(
        (tmp_path / "graph.dfg").read_bytes(),
        lambda text: text.replace(".real", ".gi_frame").replace(".imag", ".f_builtins"),
    )
    with pytest.raises(df.GraphError, match="only data"):
        df.run(loads(data, tmp_path), MATRIX, code)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("method.format", ("{0.real}", 1)),
        ("method.format", ("{0:{0.real}}", 1)),
        ("numpy.index_trick", ("r_", "operator")),
    ],
)
def test_text_cannot_name_what_a_file_may_not(name, args):
    with pytest.raises(df.GraphError, match="A loaded graph"):
        loadable_kernel(name, is_pure=True).function(*args)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: f"{x[0]:{len(x) + 4}.2f} {x!r} {'é'!a:>8} {x[1]=} {{}}",
        lambda x: "{:.1f} {last!s}".format(x[0], last=x[1]),  # noqa: UP032
        lambda x: (np.issubdtype(x.dtype, np.floating), isinstance(x[0], (dict, np.integer))),
        lambda x: (x.dtype.type(3), np.ones(2, x.dtype.type), x.astype(object).tolist()),
        lambda x: Answer(x, 1)._replace(steps=2)._asdict(),
        lambda x: (np.r_[x, 1:3], np.c_[x, x], np.mgrid[: len(x), :2]),
    ],
)
def test_everyday_python_comes_back(function, tmp_path, fuse):
    x = np.float32([1, 2])
    loaded = reloaded(reloaded(df.trace(df.function(function), x), tmp_path), tmp_path)
    assert_identical(df.run(loaded, x, fuse=fuse), function(x))


def test_a_named_tuple_of_the_standard_library_runs_none_of_its_code(whole, tmp_path, monkeypatch):
    def add_uname(text):
        document = json.loads(text)
        rows, fields = document["values"], platform.uname_result._fields
        rows.append(["tuple", *fields])
        rows.append(["named_tuple_type", "platform", "uname_result", [len(rows) - 1]])
        rows.append(["named_tuple", [len(rows) - 1], *fields])
        return json.dumps(document)

    monkeypatch.setattr(platform.uname_result, "_make", None)
    assert loads(edited(whole, add_uname), tmp_path).nodes


def test_fused_code_checks_format_fields_too(tmp_path, fuse):
    graph = df.trace(df.function(lambda text, x: text.format(x + 1) * 2), "{0}", 1)
    with pytest.raises(df.GraphError, match="cannot format"):
        df.run(reloaded(graph, tmp_path), "{0.real}", 1, fuse=fuse)


def test_an_error_keeps_its_formatted_message(tmp_path):
    @df.function
    def root(x):
        if x < 0:
            raise ValueError(f"{x:.1f} is negative")
        return x**0.5

    with pytest.raises(ValueError, match=r"-2\.0 is negative"):
        df.run(reloaded(df.trace(root, 1.0), tmp_path), -2.0)


def test_the_fields_of_a_named_tuple_argument_stay_guarded(tmp_path):
    graph = df.trace(df.function(lambda a: a.x.x * a.steps), Answer(Answer(np.ones(2), 0), 2))
    loaded = reloaded(graph, tmp_path)
    assert df.run(loaded, Answer(Answer(np.ones(1), 0), 3)).tolist() == [3]
    with pytest.raises(df.GraphError, match=r"a\.x\.x is not what it was"):
        df.run(loaded, Answer(Answer(0, np.ones(1)), 3))
