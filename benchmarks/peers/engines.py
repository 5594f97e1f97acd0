"""Each engine makes, out of a work's name, a call that runs its loops to their last states."""

import atexit
import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from workloads import run_plain

from peers.works import loops_of

Work = Callable[[], Any]


def _on_numpy(name: str, data: Path) -> Any:
    return loops_of(name, np, lambda matrix: lambda x: matrix @ x, data)


def plain(name: str, data: Path) -> Work:
    return functools.partial(run_plain, _on_numpy(name, data))


@functools.cache
def _session(*, native: bool) -> tuple[Any, Any]:
    from anyio.from_thread import start_blocking_portal

    import dataflow as df

    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    portal = stack.enter_context(start_blocking_portal())
    session = portal.wrap_async_context_manager(df.Session(native=native))
    return portal, stack.enter_context(session)


def ours(name: str, data: Path, *, native: bool = False) -> Work:
    import dataflow as df

    loops, (portal, session) = _on_numpy(name, data), _session(native=native)
    graph = df.trace(lambda: [df.while_loop(*loop) for loop in loops])
    return functools.partial(portal.call, session.run, graph)


def tensorflow(name: str, data: Path) -> Work:
    import tensorflow as tf

    tf.experimental.numpy.experimental_enable_numpy_behavior()

    def product(matrix: Any) -> Any:
        entries = matrix.tocoo()
        sparse = tf.SparseTensor(
            np.stack(entries.coords, 1).astype(int), entries.data, matrix.shape
        )
        return lambda x: tf.sparse.sparse_dense_matmul(sparse, x[:, None])[:, 0]

    def one(cond: Any, body: Any, init: Any) -> Any:
        return tf.while_loop(lambda *s: cond(s), lambda *s: body(s), init)

    loops = loops_of(name, tf.experimental.numpy, product, data)
    run = tf.function(lambda inits: [one(*x[:2], i) for x, i in zip(loops, inits, strict=True)])
    return functools.partial(run, [tuple(map(tf.constant, init)) for _, _, init in loops])


def jax(name: str, data: Path) -> Work:
    import jax
    from jax.experimental.sparse import BCSR

    jax.config.update("jax_enable_x64", True)
    loops = loops_of(name, jax.numpy, lambda a: BCSR.from_scipy_sparse(a).__matmul__, data)

    @jax.jit
    def run(inits: Any) -> Any:
        return [jax.lax.while_loop(*x[:2], init) for x, init in zip(loops, inits, strict=True)]

    inits = jax.device_put([init for _, _, init in loops])
    return lambda: jax.block_until_ready(run(inits))


def numba(name: str, data: Path) -> Work:
    from peers import compiled

    return compiled.prepare(name, data)


def dask(name: str, data: Path) -> Work:
    """Dask has no loop of its own, so each whole loop is one task on its threads."""
    import dask

    runs = (functools.partial(run_plain, [loop]) for loop in _on_numpy(name, data))
    tasks = [dask.delayed(run, pure=False)() for run in runs]
    return lambda: [state for (state,) in dask.compute(*tasks, scheduler="threads")]


ENGINES: dict[str, tuple[str, Callable[[str, Path], Work]]] = {
    "NumPy": ("numpy", plain),
    "dataflow": ("dataflow.runtime.session", ours),
    "native=True": ("dataflow.runtime.session", functools.partial(ours, native=True)),
    "TensorFlow": ("tensorflow", tensorflow),
    "JAX": ("jax", jax),
    "Numba": ("numba", numba),
    "Dask": ("dask", dask),
}
"""By name: what a program would import, and the engine."""
