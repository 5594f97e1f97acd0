import numpy as np
import pytest
from support import PATIENCE, assert_identical, load_module, shared

import dataflow as df

CASES = load_module(shared("loops/corpus.py")).CASES


def cases(truth):
    chosen = [case for case in CASES if case.truth == truth]
    return pytest.mark.parametrize("case", chosen, ids=[case.name for case in chosen])


@pytest.fixture(autouse=True)
def overflow_is_expected():
    with np.errstate(all="ignore"):
        yield


@cases("ends")
def test_a_loop_that_ends_equals_its_direct_call(case):
    def solve(init):
        return df.while_loop(case.cond, case.body, init)

    assert_identical(df.run(solve, case.init), solve(case.init))


@cases("repeats")
def test_a_loop_that_repeats_is_stopped_with_a_proof(case):
    with pytest.raises(df.RunawayLoopError) as caught:
        df.run(lambda: df.while_loop(case.cond, case.body, case.init, name="it"), timeout=PATIENCE)
    report = caught.value.report
    assert (report.frame, report.certainty) == ("it", "proven")
    assert report.evidence["watched"] == [list(report.state)[index] for index in case.watched]

    state = case.init
    for _ in range(report.evidence["same_at"][0]):
        state = case.body(state)
    seen = []
    for _ in range(report.evidence["period"] + 1):
        seen.append([np.asarray(state[index]).tobytes() for index in case.watched])
        state = case.body(state)
    assert seen.index(seen[0], 1) == report.evidence["period"]


@cases("drifts")
def test_a_loop_that_drifts_is_never_called_proven(case):
    with pytest.raises(df.RunawayLoopError) as caught:
        df.run(
            lambda: df.while_loop(case.cond, case.body, case.init), watch=df.Watch(budget=20_000)
        )
    assert caught.value.report.cause == "budget"
