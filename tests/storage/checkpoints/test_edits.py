"""With `allow_changes`, a checkpoint resumes in an edited program."""

import itertools
import os
import sys
import textwrap

import numpy as np
import pytest
from crashing import Crash, Crashes, Recorder
from support import assert_identical, load_module, named

import dataflow as df

HEADER = """
import dataclasses, itertools
import numpy as np
import dataflow as df

seen = []
"""


@pytest.fixture(params=[False, True], ids=["anywhere", "drained"])
def edit(request, tmp_path, fuse, monkeypatch):
    """Crashes `solve` of some source, edits that, and resumes. Returns the new module too."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    numbers = itertools.count()

    def load(source):
        path = tmp_path / f"edited_{next(numbers)}.py"
        path.write_text(HEADER + textwrap.dedent(source))
        module = load_module(path)
        monkeypatch.delitem(sys.modules, path.stem)
        monkeypatch.setitem(sys.modules, path.stem, module)
        return module

    def resume(source, changes, before, after=None, steps=150):
        crashes = Crashes(steps, drains=request.param)
        options = {"checkpoint": tmp_path / "saved", "fuse": fuse}
        old = load(source)
        with pytest.raises(Crash):
            crashes.once(old.solve, *eval(before, vars(old)), **options)
        for text, replacement in changes.items():
            assert text in source
            source = source.replace(text, replacement)
        new, log = load(source), Recorder()
        new.args = lambda: eval(after or before, vars(new))
        new.result = df.run(new.solve, *new.args(), allow_changes=True, log=log, **options)
        resumed = named(log.events, "checkpoint.resumed")[0]
        assert resumed["changed"]
        # A later loop may stand at 0, waiting for its variables.
        reached = ([*filter(None, x["iterations"].values())] for x in (resumed, crashes.saved[0]))
        assert sorted(next(reached)) == sorted(next(reached))
        new.at, new.logged = min(resumed["iterations"].values()), [*new.seen]
        return new

    resume.drains, resume.load = request.param, load
    return resume


def equals_direct_call(new):
    assert_identical(new.result, new.solve(*new.args()))


DESCENT = """
    @df.function
    def solve(x, steps, tol=0.0):
        rate = 0.01
        for k in range(steps):
            x = x - rate * np.sin(x)
            # body
            if abs(x).max() < tol:
                break
        return x, k
"""


def test_a_new_log_line_runs_from_the_checkpoints_iteration_on(edit):
    new = edit(DESCENT, {"# body": "seen.append(k)"}, "np.ones(3), 300")
    assert new.at > 0 and new.logged == [*range(new.at, 300)]
    equals_direct_call(new)


@pytest.mark.parametrize("after", ["700", "120", "10**9, 1e-4"])
def test_a_loop_goes_on_in_its_new_range_and_to_its_new_tolerance(edit, after):
    equals_direct_call(edit(DESCENT, {}, "np.ones(3), 300, 0.0", f"np.ones(3), {after}"))


def test_a_range_that_is_already_used_up_ends_the_loop(edit):
    if edit.drains:
        new = edit(DESCENT, {}, "np.ones(3), 300", "np.ones(3), 1")
        assert_identical(new.result, new.solve(np.ones(3), new.at))


def test_the_code_before_the_loop_runs_again(edit):
    if edit.drains:
        new = edit(DESCENT, {"rate = 0.01": "rate = 0.02; seen.append(0)"}, "np.ones(3), 300")
        reached, _ = edit.load(DESCENT).solve(np.ones(3), new.at)
        assert new.logged == [0]
        assert_identical(new.result[0], new.solve(reached, 300 - new.at)[0])


@pytest.mark.parametrize(
    "changes",
    [
        {"rate = 0.01": "rate = 0.01\n        for j in range(3): rate = rate * 1"},
        {"range(steps)": "itertools.count()", "# body": "if k == 299: break"},
        {"def solve(": "def renamed(", "return x, k\n": "return x, k + 0\n    solve = renamed"},
        {"return x, k": "return x, k, last", "# body": "last = x[0]"},
    ],
    ids=["another loop", "no range", "another name", "a temporary"],
)
def test_the_loop_is_found_again(edit, changes):
    if edit.drains:
        equals_direct_call(edit(DESCENT, changes, "np.ones(3), 300"))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"rate = 0.01": "rate = best = 0.01", "# body": "best = min(best, x[0]); tol += best"},
            "best",
        ),
        ({"rate = 0.01": "rate, trail = 0.01, []", "# body": "trail.append(k)"}, "variable trail"),
        (
            {
                "for k in range(steps)": "for k in []",
                "    def solve": "    def solve(x, n): return x\n    def _",
            },
            "cannot be found",
        ),
    ],
)
def test_what_is_missing_is_named_and_the_checkpoint_kept(edit, changes, words, tmp_path):
    with pytest.raises(df.CheckpointError, match=words) as caught:
        edit(DESCENT, changes, "np.ones(3), 300")
    assert caught.value.cause == "mismatch" and os.listdir(tmp_path / "saved")


IN_PLACE = """
    @df.function
    def solve(rng, steps, history):
        own = np.random.default_rng(1)
        u = rng.random(8) + own.random(8)
        inner, report = u[1:-1], {"u": u, "steps": steps, "sum": 0.0}
        shift = np.eye(8) * steps
        for k in range(steps):
            u[1:-1] += (u[2:] - inner) / 4 + own.normal(size=6) + rng.normal()
            report["sum"] += float(inner.sum())
            history.append(k)
            repr(shift)
        return report, inner, history, shift[0, 0], rng.random()
"""


def test_objects_that_the_loop_changes_keep_their_ties_to_the_others(edit, fuse):
    args = "np.random.default_rng(0), {}, []"
    new = edit(IN_PLACE, {}, args.format(200), args.format(230), steps=150 if fuse else 400)
    assert new.at > 0
    equals_direct_call(new)


OBJECT = """
    CALLS = 0

    class Solver:
        def __init__(self, tol):
            self.tol, self.x = tol, np.ones(2)

    @df.function
    def solve(solver):
        global CALLS
        CALLS = 0
        while solver.x.max() > solver.tol:
            solver.x = solver.x * 0.99
            CALLS += 1
        return solver.x, CALLS
"""


def test_an_object_keeps_its_new_settings_and_takes_its_old_state(edit):
    equals_direct_call(edit(OBJECT, {}, "[Solver(1e-2)]", "[Solver(1e-4)]"))


EPOCHS = """
    @df.function
    def solve(w, epochs, batches):
        losses, rng = [], np.random.default_rng(0)
        for epoch in range(epochs):
            rate = 0.1 / (1 + epoch)
            w += rng.normal()
            for batch in range(batches):
                w = w - rate * np.tanh(w + batch)
            losses.append(w.sum())
            # after
        return w, losses
"""


@pytest.mark.parametrize("steps", [100, 250])
def test_an_outer_loop_goes_on_in_the_middle_of_its_iteration(edit, steps):
    changes = {"# after": "seen.append((epoch, rate))"}
    new = edit(EPOCHS, changes, "np.ones(2), 9, 20", "np.ones(2), 12, 20", steps=steps)
    assert new.logged == [(epoch, 0.1 / (1 + epoch)) for epoch in range(new.at, 12)]
    equals_direct_call(new)


def test_an_inner_loop_goes_on_in_its_new_range(edit):
    new = edit(EPOCHS, {}, "np.ones(2), 2, 400", "np.ones(2), 2, 500")
    assert new.at == 0
    equals_direct_call(new)


TRACED = """
    def solve(a, steps):
        def step(state):
            k, x = state
            return k + 1, x - 1e-3 * (a.T @ a) @ x

        return [df.while_loop(lambda s: s[0] < steps, step, (0, a[0] * k)) for k in (1, 2)]
"""


def test_traced_loops_side_by_side_take_a_new_limit(edit):
    args = "np.eye(2) + 1, {}"
    equals_direct_call(edit(TRACED, {}, args.format(300), args.format(500), steps=400))


def test_without_a_change_it_resumes_exactly(tmp_path):
    crashes, count = Crashes(), lambda n: df.while_loop(lambda k: k < n, lambda k: k + 1, 0)
    assert crashes.through(count, lambda: [99], tmp_path, allow_changes=True) == 99
    assert not any("changed" in event for event in named(crashes.events, "checkpoint.resumed"))


def test_it_needs_a_checkpoint():
    with pytest.raises(ValueError, match="needs checkpoint"):
        df.run(abs, 1, allow_changes=True)


TWINS = """
    @df.function
    def solve(x):
        for i in range(300):  # first
            x = x * 0.99 + i
            # one
        for i in range(300):
            x = x * 1.01 + 1
            # two
        return x
"""


@pytest.mark.parametrize(
    "changes",
    [
        {"300):  # first": "400):"},
        {"300):  # first": "400):", "# one": "seen.append(1)", "# two": "seen.append(2)"},
        {"300):  # first": "400):", "# two": "pass\n        for i in range(300): x = x + 1"},
    ],
)
def test_loops_with_one_header_are_told_apart_by_their_bodies(edit, changes):
    equals_direct_call(edit(TWINS, changes, "1.0,", steps=40))


SETTINGS = """
    class Solver:
        def __init__(self, tol=1.0):
            self.x, self.tol, self.options = 1.0, tol, {}

    # registered

    @df.function
    def solve(solver, tol):
        STORE
        while solver.x > READ:
            solver.x *= 0.99
            solver.options["steps"] = solver.options.get("steps", 0) + 1
        return solver.x, solver.options["steps"]
"""
REGISTERED = """
    def rebuilt(data):
        solver = Solver()
        vars(solver).update(data)
        return solver

    df.register_type(Solver, save=vars, restore=rebuilt)
"""


@pytest.mark.parametrize("registration", ["", REGISTERED], ids=["plain", "registered"])
@pytest.mark.parametrize(
    ("store", "read"),
    [
        ("pass", "solver.tol"),
        ("solver.tol = tol", "solver.tol"),
        ("solver.limits = np.full(2, tol)", "solver.limits[0]"),
        ("solver.options = {'tol': tol}", "solver.options['tol']"),
    ],
)
def test_what_the_loop_has_not_changed_is_the_new_calls(edit, registration, store, read):
    source = SETTINGS.replace("STORE", store).replace("READ", read)
    source = source.replace("    # registered", registration)
    equals_direct_call(edit(source, {}, "Solver(1e-3), 1e-3", "Solver(1e-5), 1e-5"))


def test_a_write_that_was_done_is_not_done_again_in_other_words(edit):
    source = """
        @df.function
        def solve(trail, x):
            for i in range(3):
                trail.append(i)
                for j in range(10_000):
                    x = x * 0.5 + j
            return trail, x
    """
    with pytest.raises(df.CheckpointError, match=r"has done `trail.append\(i\)`"):
        edit(source, {"append(i)": "extend([i])"}, "[], 1.0")


@pytest.mark.parametrize("steps", range(20, 34))
def test_an_iterator_goes_on_at_its_item_in_a_longer_one(edit, steps):
    source = """
        @df.function
        def solve(items):
            trail = [next(items)]
            for item in items:
                trail.append(item)
            return trail
    """
    equals_direct_call(edit(source, {}, "iter(range(300)),", "iter(range(400)),", steps=steps))
