"""Settings that belong to a context or a thread follow a run from thread to thread."""

import asyncio
import contextvars
import decimal

import numpy as np
import pytest
import scipy.special
from crashing import Crashes
from support import UpAfter, named

import dataflow as df
from dataflow.scheduler.tuning import Tuning

TENANT = contextvars.ContextVar("tenant", default="nobody")


@df.function
def sets_and_resets(name):
    token = TENANT.set(name)
    decimal.getcontext().prec = 3
    np.seterr(divide="ignore")
    total = 0
    for i in range(3000):
        total += i
    seen = TENANT.get(), str(decimal.Decimal(1) / 3), float(np.float64(1) / 0)
    TENANT.reset(token)
    return *seen, TENANT.get()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fuse", [True, False])
async def test_what_a_run_sets_lasts_to_its_end_and_no_further(fuse):
    tuning = Tuning(pause_flag=lambda: UpAfter(50))
    with decimal.localcontext():
        async with df.Session(threads=2, fuse=fuse, _tuning=tuning) as session:
            results = await asyncio.gather(*(session.run(sets_and_resets, x) for x in "abcd"))
    assert results == [(name, "0.333", np.inf, "nobody") for name in "abcd"]
    assert (TENANT.get(), np.geterr()["divide"]) == ("nobody", "warn")


def test_awaited_code_shares_the_runs_context():
    async def rename(name):
        before = TENANT.get()
        await asyncio.sleep(0)
        TENANT.set(name)
        return before

    @df.op(ordered=True)
    async def ordered_rename(name):
        return await rename(name)

    @df.function
    async def job():
        TENANT.set("a")
        return await ordered_rename("b"), TENANT.get()

    assert df.run(job) == ("a", "b")


@df.function
def at_a_pole(x):
    return scipy.special.gammaln(x)


@df.function
def at_a_pole_strictly(x):
    scipy.special.seterr(singular="raise")
    return scipy.special.gammaln(x)


async def test_scipys_error_settings_follow_the_run_and_stay_with_it():
    async with df.Session(threads=1, fuse=False) as session:
        with scipy.special.errstate(singular="raise"):
            strict = session.start(at_a_pole, np.zeros(1))
        for run in (strict, session.start(at_a_pole_strictly, np.zeros(1))):
            with pytest.raises(scipy.special.SpecialFunctionError):
                await run
        assert await session.run(at_a_pole, np.zeros(1)) == np.inf


@df.function
def counts_after(change):
    change()
    total = 0
    for i in range(100):
        total += i
    return total


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        (lambda: TENANT.set("a") and None, "the context variable tenant"),
        (lambda: np.seterr(all="raise") and None, "the context variable numpy.ufunc.extobj"),
        (lambda: decimal.setcontext(decimal.Context(prec=3)), "the settings of decimal"),
        (lambda: scipy.special.seterr(all="warn") and None, "the settings of scipy.special"),
        (lambda: decimal.Decimal(1) / 3, None),
    ],
)
def test_a_change_that_a_resume_would_lose_gets_a_warning(tmp_path, change, lost):
    crashes = Crashes()
    assert crashes.through(counts_after, lambda: [change], tmp_path) == 4950
    messages = [event["message"] for event in named(crashes.events, "checkpoint.warning")]
    assert crashes.saved and (len(messages) > 1 if lost else not messages)  # Resumes warn too.
    assert all(f"has changed {lost}." in message for message in messages)
