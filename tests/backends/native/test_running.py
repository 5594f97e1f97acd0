"""Native loops can be stopped, watched and saved, and their code is found again."""

import asyncio
import functools
import gc
import importlib.util
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest
from support import PATIENCE, events_of, first_event, named, read_log, samples_in

import dataflow as df
from dataflow.backends.native import backend, compiler, library


@df.function
def orbit(modulus, steps):
    total = 0
    for start in range(2):
        x, left = start, steps
        while left != 0:
            x = (x * 5 + 3) % modulus
            left -= left > 0
        total += x
    return total


def count(n):
    return df.while_loop(lambda i: i < n, lambda i: i + 1, 0)


def counting_by(step):
    return lambda: df.while_loop(lambda i: i < 9, lambda i: i + step, 0)


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Runs a function again after the compiler's own process has ended. Gives both runs' events."""
    monkeypatch.setattr(library, "HOT", 0)

    def run_twice(fn, *args):
        first = events_of(tmp_path, fn, *args, native=True)
        for compilation in library._compiling:
            compilation._process.wait(3 * PATIENCE)
        return first + events_of(tmp_path, fn, *args, native=True)

    return run_twice


async def reach_inner_loop(run):
    while (await first_event(run, "native.started"))["frame"] == "orbit":
        pass


async def test_a_long_inner_loop_can_be_cancelled(eager):
    async with df.Session(native=True) as session:
        run = session.start(orbit, 1009, 10**15)
        await reach_inner_loop(run)
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run


async def test_a_long_inner_loop_resumes_from_a_checkpoint(eager, tmp_path):
    steps = 50_000_000
    async with df.Session(native=True) as session:
        run = session.start(orbit, 1024, steps, checkpoint=tmp_path)
        await reach_inner_loop(run)
        assert await run.save()
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run
        run = session.start(orbit, 1024, steps, checkpoint=tmp_path)
        await first_event(run, "checkpoint.resumed")
        assert await run == orbit(1024, steps % 1024)


def test_no_run_waits_for_the_compiler(tmp_path, monkeypatch):
    requests = []
    monkeypatch.setattr(library, "HOT", 0)
    monkeypatch.setattr(library.Routine, "request", lambda routine: requests.append(routine))
    for _ in range(3):
        events = events_of(tmp_path, counting_by(5), native=True)
        assert events[-1]["status"] == "done" and not named(events, "native.started")
    assert len(set(requests)) == 1


def test_no_digest_matches_across_a_change_of_back_end(eager, tmp_path, monkeypatch):
    advance = backend.NativeBackend.advance
    monkeypatch.setattr(
        backend.NativeBackend, "advance", lambda self, it: advance(self, it) if it.iteration else 1
    )
    log = tmp_path / "events.jsonl"
    with pytest.raises(df.RunawayLoopError):
        df.run(lambda: df.while_loop(lambda i: i < 9, lambda i: i * i, 1), native=True, log=log)
    default, native, again = (e["digest"] for e in samples_in(read_log(log))[:3])
    assert default != native == again


def test_a_cycle_is_proven(eager):
    with pytest.raises(df.RunawayLoopError) as raised:
        df.run(orbit, 1009, -1, native=True, timeout=3 * PATIENCE)
    assert raised.value.report.certainty == "proven"


@pytest.mark.parametrize(("fn", "args"), [(count, (10**9,)), (orbit, (1009, 10**9))])
def test_a_budget_is_exact(eager, fn, args):
    reports = []
    for native in (True, False):
        with pytest.raises(df.RunawayLoopError) as raised:
            df.run(fn, *args, native=native, watch=df.Watch(budget=12_345))
        reports.append((raised.value.report.frame, raised.value.report.iteration))
    assert reports[0] == reports[1]


def test_a_short_loop_is_not_compiled(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "HOT", PATIENCE)
    monkeypatch.setattr(library.Routine, "request", lambda _: pytest.fail("It was compiled."))
    df.run(lambda: df.while_loop(lambda i: i > 0, lambda i: i - 7, 50), native=True)


def test_compiled_code_serves_from_the_start_of_a_run_and_for_other_counts(compiled, tmp_path):
    compiled(count, 1000)
    events = events_of(tmp_path, count, 2000, native=True)
    assert named(events, "native.started")[0]["iteration"] == 0
    assert named(events, "frame.exited")[0]["iterations"] == 2000


def test_code_is_found_on_disk_unless_it_is_damaged_or_not_private(compiled, monkeypatch):
    sources, routine_for = [], library.routine_for
    monkeypatch.setattr(library, "routine_for", lambda s: sources.append(s) or routine_for(s))
    compiled(counting_by(2))
    folder = library.cache_folder(create=False)
    assert library.Routine(sources[0]).is_from_disk

    folder.chmod(0o777)
    assert library.Routine(sources[0]).function is None
    folder.chmod(0o700)
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert library.Routine(sources[0]).function is None


def test_a_full_cache_drops_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "MAX_CACHE_BYTES", 30_000)
    for name, used_at in {"a": 3, "b": 1, "c": 2, "d": 4}.items():
        compiler.keep(tmp_path / name, bytes(10_000))
        os.utime(tmp_path / name, (used_at, used_at))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c", "d"]


def test_a_home_that_cannot_be_written_is_no_obstacle(compiled, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert named(compiled(counting_by(3)), "native.started")


def test_a_compiler_that_cannot_start_leaves_the_default_path(compiled, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    assert "could not be started" in named(compiled(counting_by(4)), "native.declined")[0]["reason"]


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=r"dataflow-frames\[native\]"):
        df.Session(native=True)


def test_other_sessions_do_not_import_it():
    code = "import sys, dataflow as df; df.run(lambda: 1); "
    code += "sys.exit('dataflow.backends.native' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_function_that_is_traced_anew_is_translated_once_and_keeps_no_data(eager, monkeypatch):
    translations, translate, references = [], backend.translate_loop, []
    monkeypatch.setattr(
        backend, "translate_loop", lambda *x, **y: translations.append(1) or translate(*x, **y)
    )

    def power(factors):
        return df.run(
            lambda: df.while_loop(lambda x: x[0] < 100, lambda x: x * factors, np.ones(2)),
            native=True,
        )

    for factor in (2.0, 3.0, 5.0):
        references.append(weakref.ref(factors := np.full(2, factor)))
        assert power(factors)[0] == {2: 128, 3: 243, 5: 125}[factor]
    del factors
    gc.collect()
    assert len(translations) == 1 and not any(reference() is not None for reference in references)


def test_loops_that_differ_in_one_literal_get_code_of_their_own(eager):
    def raised(exponent):
        return df.while_loop(lambda x: x < 100, lambda x: x**exponent, np.float64(2))

    for exponent in (2, 3, 1.5, 2.0):
        assert df.run(lambda: raised(exponent), native=True) == pytest.approx(raised(exponent))  # noqa: B023


@df.function
def ramp(table, count):
    for i in range(count):
        table[i:] += i
    return table


def test_code_that_was_made_for_some_sizes_serves_no_others_and_soon_serves_all(eager, tmp_path):
    for size in range(70, 100):
        events = events_of(tmp_path, ramp, np.zeros(size), size // 2, native=True)
        assert named(events, "native.started") and not named(events, "native.declined")
        result = df.run(ramp, np.zeros(size), size // 2, native=True)
        assert result.tolist() == ramp(np.zeros(size), size // 2).tolist()


@df.function
def shift(target, source):
    for _ in range(3):
        target[:] = source * 2
    return target


def test_code_for_separate_arrays_does_not_serve_overlapping_ones(eager):
    def outcome(run, gap):
        memory = np.arange(400.0)
        run(memory[gap:][:100], memory[:100])
        return memory.tolist()

    native = functools.partial(df.run, shift, native=True, copy_arguments=False)
    for gap in (200, 1, 200, 0):
        assert outcome(native, gap) == outcome(shift, gap)


def test_a_loop_goes_on_without_the_memory_for_all_its_branches(eager, monkeypatch, tmp_path):
    def refuse(*args):
        raise MemoryError

    monkeypatch.setattr(backend.Machine, "start", refuse)
    assert df.run(count, 9, native=True) == 9
    [event] = named(events_of(tmp_path, count, 9, native=True), "native.declined")
    assert "memory" in event["reason"]


def test_a_loop_whose_iterations_prove_long_is_left(eager, monkeypatch, tmp_path):
    monkeypatch.setattr(backend, "_LONGEST_ITERATION", 0)
    monkeypatch.setattr(backend, "_MAX_OVERRUNS", 1)
    [event] = named(events_of(tmp_path, count, 9, native=True), "native.declined")
    assert "too long" in event["reason"]


def test_a_refusal_is_not_worked_out_again_at_once(eager, monkeypatch, tmp_path):
    @df.function
    def medians(x):
        for _ in range(3):
            x = x - np.median(x)
        return x

    made, translate = [], backend.translate_loop
    monkeypatch.setattr(backend, "_TRANSLATING_SHARE", 1e-9)
    monkeypatch.setattr(
        backend, "translate_loop", lambda *x, **y: made.append(1) or translate(*x, **y)
    )
    for size in (3, 3, 4):
        assert named(events_of(tmp_path, medians, np.ones(size), native=True), "native.declined")
    assert len(made) == 2
