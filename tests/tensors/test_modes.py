"""What PyTorch, JAX and CuPy keep for each thread holds for a run as for the direct call."""

import asyncio
import contextlib
import functools
import os
import signal
import threading

import numpy as np
import pytest
from support import PATIENCE, events_of, samples_in

import dataflow as df
from dataflow.values import tensors

torch = pytest.importorskip("torch")

MODES = {
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "device": lambda: torch.device("meta"),
}


def seen():
    flags = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    return *flags, torch.is_autocast_enabled("cpu"), torch.get_default_device().type


def traits(tensor):
    return tensor.requires_grad, tensor.is_inference(), tensor.dtype, tensor.device.type


timed, pooled = df.op(timeout=PATIENCE)(seen), df.op(seen)


async def awaited():
    await asyncio.sleep(0)
    return seen()


@df.function
async def probe(w, x):
    for _ in range(3):
        recorded, plain, made = w @ x, x @ x, torch.zeros(2)
    on_threads = pooled(), timed(), await awaited()
    return *map(traits, (recorded, plain, made)), *on_threads


async def in_session(*args, **options):
    async with df.Session(**options) as session:
        return await session.run(*args)


CALLS = {"df.run": df.run, "session": lambda *x, **options: asyncio.run(in_session(*x, **options))}


@pytest.fixture(params=CALLS)
def call(request, fuse):
    return lambda *args: CALLS[request.param](*args, fuse=fuse)


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_around_a_run_holds(mode, call):
    args, before = (torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)), seen()
    with MODES[mode]():
        assert call(probe, *args) == asyncio.run(probe(*args))
    assert seen() == before


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_that_the_run_enters_holds_until_it_is_left(mode, call):
    @df.function
    async def switching(w, x):
        stack = contextlib.ExitStack()
        stack.enter_context(MODES[mode]())
        inside = await probe(w, x)
        stack.close()
        return inside, await probe(w, x)

    args = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    assert call(switching, *args) == asyncio.run(switching(*args))


async def test_a_mode_reaches_no_other_run():
    def leave_on():
        torch.set_grad_enabled(False)
        torch.set_default_device("meta")
        return pooled()

    before = seen()
    async with df.Session(threads=1) as session:
        assert await session.run(leave_on) == (False, False, False, "meta")
        with torch.inference_mode():
            run = session.start(pooled)
        assert (await run)[1] and await session.run(pooled) == before
    assert df.run(leave_on) != before == seen()


def test_autocast_keeps_its_casts_as_long_as_in_the_direct_call(call):
    def gradient(call):
        torch.manual_seed(0)
        layer, x = torch.nn.Linear(8, 8), torch.randn(4, 8)

        def unrolled(x):
            for _ in range(30):
                with torch.autocast("cpu"):
                    x = layer(x).tanh()
            return x

        with torch.autocast("cpu"):
            loss = call(unrolled, x).float().sum()
        return torch.autograd.grad(loss, layer.weight)[0]

    assert torch.equal(gradient(call), gradient(lambda f, x: f(x)))


async def test_a_run_that_outlasts_autocast_leaves_no_stale_casts():
    layer, x = torch.nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    released = threading.Event()
    async with df.Session() as session:
        with torch.autocast("cpu"):
            run = session.start(lambda: released.wait(PATIENCE) and layer(x))
        released.set()
        assert (await run).dtype == torch.bfloat16
    layer.weight.data.fill_(3)
    with torch.autocast("cpu"):
        assert layer(x) == 3


def test_a_dispatch_mode_holds_in_df_run_and_is_missed_aloud_in_a_session(caplog):
    from torch.utils.flop_counter import FlopCounterMode

    def square(x):
        return x @ x

    with FlopCounterMode(display=False) as counter:
        df.run(square, torch.ones(2, 2))
        assert counter.get_total_flops() == 16 and not caplog.text
        asyncio.run(in_session(square, torch.ones(2, 2)))
    assert "a dispatch mode" in caplog.text


def test_ctrl_c_cancels_a_run_on_the_callers_thread(tmp_path):
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("needs the main thread")
    layer = torch.nn.Linear(1, 1)

    def endless(x):
        for step in range(10**9):
            layer(x)
            if step == 9:
                os.kill(os.getpid(), signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGINT, handler)
        df.run(endless, torch.ones(1), log=tmp_path / "log.jsonl")
    assert '"status": "cancelled"' in (tmp_path / "log.jsonl").read_text()


def test_a_deadline_stops_a_loop_on_the_callers_thread():
    def endless(x):
        with torch.no_grad():
            while x >= 0:
                x = x + 1

    with pytest.raises(TimeoutError):
        df.run(endless, torch.zeros(()), timeout=0.3)
    assert torch.is_grad_enabled()


def test_large_sums_keep_their_bits_beside_another_loop():
    def total(x):
        for _ in range(20):
            x = x + x.sum() * 1e-9
        return x.sum()

    x = torch.randn(1 << 20)
    assert df.run(lambda: (total(x), total(-x))) == (total(x), total(-x))


async def test_a_session_follows_the_callers_number_of_threads(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    count = df.op(lambda: torch.get_num_threads())

    def switch():
        before = count()
        torch.set_num_threads(5)
        return before, count()

    async with df.Session(threads=1) as session:
        for threads in (2, 1, 3):
            torch.set_num_threads(threads)
            assert await session.run(switch) == (threads, 5)


def test_denormals_are_flushed_as_the_run_says(call):
    def tiny(x):
        is_supported = torch.set_flush_denormal(True)
        flushed = x * 1e-39
        torch.set_flush_denormal(False)
        return is_supported, flushed.item(), (x * 1e-39).item()

    assert call(tiny, torch.ones(())) == tiny(torch.ones(()))


@pytest.mark.filterwarnings("ignore")
def test_torch_jit_traces_through_df_run():
    traced = torch.jit.trace(lambda x: df.run(lambda x: x * 8, x), torch.ones(1), check_trace=False)
    assert traced(torch.full((1,), 5.0)) == 40


# JAX.


def newton(a):
    x = a
    for _ in range(6):
        x = (x + a / x) / 2
    return x.sum()


def test_jax_options_hold(call):
    jax = pytest.importorskip("jax")
    with jax.enable_x64(True):
        assert call(lambda: jax.numpy.ones(1) / 3).dtype == np.float64
    assert call(lambda: jax.numpy.ones(1) / 3).dtype == np.float32


@pytest.mark.parametrize("is_on_host", [True, False])
def test_jaxs_checks_hold_and_do_not_stop_a_sample(call, is_on_host, tmp_path, monkeypatch):
    jax = pytest.importorskip("jax")
    monkeypatch.setattr(type(tensors.LIBRARIES["jax"]), "is_on_host", lambda *_: is_on_host)
    x, half, one = jax.numpy.ones(10_000), jax.numpy.float32(0.5), jax.numpy.float32(1)

    def drain(x):
        while x.sum() > one:
            x = x * half
        return x

    def root(x):
        return jax.numpy.sqrt(x)

    root(x)  # A call that JAX has compiled is checked in another way.
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        call(root, -x)
    with jax.transfer_guard("disallow"):
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed"):
            call(root, np.ones(3))
        samples = samples_in(events_of(tmp_path, drain, x))
    assert samples[1]["variables"]["x"]["max"] == 0.5
    assert call(root, np.ones(3)).sum() == 3


def test_jax_differentiates_and_compiles_through_df_run(fuse, tmp_path):
    jax = pytest.importorskip("jax")

    def converge(a):
        x = a
        while abs(x * x - a).max() > 1e-4:
            x = (x + a / x) / 2
        return x.sum()

    def logged(a):
        samples = samples_in(events_of(tmp_path, converge, a))
        assert samples[0]["comparisons"][0]["left"] == 6
        return df.run(converge, a, fuse=fuse)

    a = jax.numpy.array([2.0, 3.0])
    assert (jax.grad(logged)(a) == jax.grad(converge)(a)).all()
    assert jax.jit(lambda a: df.run(newton, a, fuse=fuse))(a) == jax.jit(newton)(a)
    with pytest.raises(jax.errors.TracerBoolConversionError):  # So does the direct call.
        jax.jit(lambda a: df.run(converge, a, fuse=fuse))(a)
    with pytest.raises(df.GraphError, match=r"jax\.grad.*Use df\.run"):
        jax.grad(lambda a: asyncio.run(in_session(newton, a)))(a)


def test_donated_arrays_are_watched(tmp_path):
    jax = pytest.importorskip("jax")
    halve = jax.jit(lambda x: x / 2, donate_argnums=0)

    def shrink(x):
        while x.max() > 1:
            last, x = x, halve(x)
        return x, last.is_deleted()

    samples = samples_in(events_of(tmp_path, shrink, jax.numpy.full(3, 8.0)))
    assert [x["variables"]["x"]["max"] for x in samples] == [8, 4, 2, 1]


# A GPU.


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_run_keeps_the_callers_stream(call):
    current = df.op(lambda: (torch.cuda.current_device(), torch.cuda.current_stream()))
    with torch.cuda.device(torch.cuda.device_count() - 1), torch.cuda.stream(torch.cuda.Stream()):
        assert call(current) == current()
    assert call(current) == current()


def test_a_run_keeps_cupys_stream(call):
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("needs a GPU")
    current = df.op(lambda: cupy.cuda.get_current_stream().ptr)
    with cupy.cuda.Stream() as stream:
        assert call(current) == stream.ptr
    assert call(current) == current()
