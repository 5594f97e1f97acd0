import itertools
import pickle
from fractions import Fraction

import numpy as np
import pytest
from support import PATIENCE, count_to, endless, first_event, named, read_log

import dataflow as df
from dataflow.termination.analyzer import Analyzer
from dataflow.termination.ledger import Ledger
from dataflow.termination.repeats import RepeatFinder


def ring(period, **options):
    body = lambda s: ((s[0] + 1) % period, s[1] + 1)  # noqa: E731
    return df.while_loop(lambda s: s[0] >= 0, body, (0, 0), name="ring", **options)


def report_of(function, *args, **options):
    with pytest.raises(df.RunawayLoopError) as caught:
        df.run(function, *args, timeout=PATIENCE, **options)
    assert pickle.loads(pickle.dumps(caught.value)).report == caught.value.report
    return caught.value.report


@pytest.mark.parametrize(("period", "cause"), [(1, "fixed_point"), (2, "cycle"), (60, "cycle")])
def test_a_repeat_is_proven_although_a_counter_moves(period, cause, fuse):
    report = report_of(ring, period, fuse=fuse)
    assert (report.frame, report.certainty, report.cause) == ("ring", "proven", cause)
    assert report.evidence["period"] == period
    assert report.state["s[1]"]["value"] == report.iteration


def test_the_log_alone_gives_the_same_report(tmp_path):
    live = report_of(ring, 7, log=tmp_path / "log")
    events = read_log(tmp_path / "log")
    findings = itertools.chain.from_iterable(map(Analyzer(df.Watch()).read, events))
    assert [finding.report for finding in findings if finding.report] == [live]
    assert named(events, "loop.runaway")[0]["certainty"] == "proven"
    assert named(events, "frame.exited")[0]["reason"] == events[-1]["status"] == "runaway"


def test_a_runaway_in_an_entry_that_sampling_passed_over(fuse):
    def inner(i):
        return df.while_loop(lambda x: x > 0, lambda x: np.where(i == 300, x, 0), 1, name="inner")

    function = lambda: df.while_loop(lambda i: i < 999, lambda i: i + 1 + inner(i), 0, name="outer")  # noqa: E731
    assert report_of(function, fuse=fuse).frame == "outer/inner"


def test_a_loop_with_no_kernel_in_it(fuse):
    assert (
        report_of(lambda: df.while_loop(lambda x: x, lambda x: x, True), fuse=fuse).iteration == 1
    )


def test_writes_in_place_do_not_prevent_a_proof(fuse):
    def body(state):
        x, total = state
        total += x
        x *= -1
        return x, total.__iadd__(1)

    function = lambda x: df.while_loop(lambda s: s[0][0] != 0, body, (x, x * 0))  # noqa: E731
    assert report_of(function, np.ones(2), fuse=fuse).evidence["period"] == 2


def hidden_in_an_invariant(flag):
    def body(k):
        flag[...] = k > 500
        return k + 1

    return df.while_loop(lambda k: ~flag, body, 0)


def hidden_in_a_local_array(flag):
    def test(k):
        going = np.ones_like(flag)
        going[...] = k <= 501
        return going

    return df.while_loop(test, lambda k: k + 1, 0)


def hidden_behind_a_branch(flag):
    body = lambda s: (df.cond(s[1] > 500, lambda: False, lambda: True), s[1] + 1)  # noqa: E731
    return df.while_loop(lambda s: s[0], body, (True, 0))[1]


def hidden_in_an_inner_loop(flag):
    def going(k):
        return df.while_loop(lambda x: x & (k > 500), lambda x: False, True)

    return df.while_loop(lambda s: s[0], lambda s: (going(s[1]), s[1] + 1), (True, 0))[1]


@pytest.mark.parametrize(
    "function",
    [
        hidden_in_an_invariant,
        hidden_in_a_local_array,
        hidden_behind_a_branch,
        hidden_in_an_inner_loop,
    ],
)
def test_progress_that_the_condition_sees_only_indirectly_is_no_repeat(function, fuse):
    assert df.run(function, np.array(False), fuse=fuse) == 502


def test_a_loop_that_will_raise_is_not_called_endless():
    @df.op(pure=True)
    def guard(k):
        assert k < 3000
        return 0

    def spin(read):
        return lambda p: df.while_loop(
            lambda s: s[0], lambda s: (s[0], s[1] + 1, read(p, s[1])), (1, 0, 0)
        )

    with pytest.raises(IndexError):
        df.run(spin(lambda p, k: p[k]), np.ones(3000))
    with pytest.raises(AssertionError):
        df.run(spin(lambda p, k: guard(k)), 0)


def test_a_capped_loop_is_never_stopped(fuse):
    assert df.run(lambda: ring(1, max_iterations=500), fuse=fuse, watch=df.Watch(grace=0))[1] == 500


def polling(answers):
    poll = df.op(lambda: next(answers))
    return lambda: df.while_loop(lambda ready: ready == 0, lambda _: poll(), 0, name="poll")


def test_a_loop_with_an_effect_is_only_suspected(fuse, caplog):
    answers = lambda: itertools.chain([0] * 500, [1])  # noqa: E731
    assert df.run(polling(answers()), fuse=fuse, watch=df.Watch(grace=PATIENCE)) == 1
    assert caplog.messages == []
    assert df.run(polling(answers()), fuse=fuse, watch=df.Watch(grace=0)) == 1
    assert [text.split(":")[0] for text in caplog.messages] == ["loop.runaway", "loop.recovered"]
    strict = df.Watch(stop_on="suspected", grace=0)
    assert report_of(polling(itertools.repeat(0)), fuse=fuse, watch=strict).certainty == "suspected"


def test_a_value_that_cannot_be_digested_proves_nothing():
    start = df.op(pure=True)(Fraction)
    function = lambda: df.while_loop(lambda x: x < 500, lambda x: x + 1, start(0))  # noqa: E731
    assert df.run(function, watch=df.Watch(grace=0)) == 500


async def test_stop_on_never_only_warns():
    async with df.Session(watch=df.Watch(stop_on="never")) as session:
        run = session.start(ring, 1)
        verdict = await first_event(run, "loop.runaway")
        assert (await first_event(run, "loop.iteration"))["iteration"] > verdict["iteration"]


def test_the_budget(fuse):
    watch = df.Watch(stop_on="never", budget=777)
    assert df.run(count_to, 777, watch=watch, fuse=fuse) == 777
    report = report_of(count_to, 778, watch=watch, fuse=fuse)
    assert (report.cause, report.iteration) == ("budget", 777)


def test_the_budget_holds_for_every_entry_of_an_inner_loop(fuse):
    def function():
        body = lambda i: i + 1 + 0 * count_to(np.where(i == 70, 101, 1))  # noqa: E731
        return df.while_loop(lambda i: i < 99, body, 0, name="outer")

    assert report_of(function, watch=df.Watch(budget=100), fuse=fuse).frame == "outer/count"


def test_a_loop_that_drifts_is_not_called_proven():
    assert report_of(endless, watch=df.Watch(budget=100_000)).cause == "budget"


@pytest.mark.parametrize("period", [1, 2, 7, 12, 61, 360])
def test_the_finder_narrows_any_distance_to_the_least_period(period):
    finder, iteration = RepeatFinder(), 5
    while not (repeat := finder.add(iteration, str(iteration % period))):
        iteration = finder.wanted or iteration + 12 * period
    assert (repeat.period, repeat.is_least) == (period, True)


def flipping():
    return df.while_loop(lambda x: abs(x) > 1e-9, lambda x: -x, 1.0, name="flip")


@pytest.mark.parametrize("watch", [df.Watch(), df.Watch(stop_on="never", budget=4096)])
def test_a_variable_that_flips_is_not_called_constant(watch):
    assert report_of(flipping, watch=watch).patterns == {"x": "oscillating"}


def test_a_later_budget_leaves_a_proof_standing(tmp_path):
    report = report_of(flipping, watch=df.Watch(stop_on="never", budget=99), log=tmp_path / "log")
    assert report.cause == "budget" and "will never end" in report.message
    events = read_log(tmp_path / "log")
    for kept in (events, [event for event in events if event["event"] != "loop.runaway"]):
        ended = []
        ledger = Ledger(ended.append)
        for event in kept:
            ledger.read(event)
        row = ended[0].as_json()
        assert (row["reason"], row["certainty"], row["cause"]) == ("budget", "proven", "cycle")
