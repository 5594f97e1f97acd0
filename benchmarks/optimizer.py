"""How analysis and optimization scale, and what hoisting and folding gain."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from measure import race, row

import dataflow as df


def many_ops(count: int) -> df.Graph:
    """A chain in which three ops in ten fold, one merges and one gets a cheaper kernel."""

    def function(x: Any) -> Any:
        for _ in range(count // 10):
            x = (np.sin(x).T.T + np.sin(x)) * np.exp(np.ones(2, like=x) / 4) + np.sum(x)
        return x

    return df.trace(function, np.ones((2, 2)))


def many_frames(count: int) -> df.Graph:
    """Each loop waits for an earlier one, and has an invariant and an unused variable."""

    def function(x: Any) -> Any:
        def body(state: Any) -> Any:
            return state[0] + np.exp(x), state[1] + 1

        results = [x, x]
        for _ in range(count):
            results.append(df.while_loop(lambda s: s[0] < 9, body, (results[-2], 0))[0])
        return sum(results)

    return df.trace(function, 1.0)


async def scaling(name: str, build: Callable[[int], df.Graph], count: int) -> None:
    small, large = build(count // 10), build(count)
    for action in (df.analyze_frames, df.optimize):
        few, many = await race(partial(action, small), partial(action, large), rounds=3)
        detail = f"{many / few / 10:.2f} x the time each at a tenth of the size"
        row(f"{action.__name__}, {count:,} {name}", many, "s", 10, detail)


def ridge(a: Any, b: Any) -> Any:
    """Gradient descent as one writes it from the formula, with the constants left in the loop."""

    def step(state: Any) -> Any:
        i, x = state
        penalty = np.eye(200, like=x) * 0.1
        return i + 1, x - ((a.T @ a + penalty) @ x - a.T @ b) / np.linalg.norm(a) ** 2

    return df.while_loop(lambda state: state[0] < 300, step, (0, np.zeros(200)))[1]


async def main() -> None:
    await scaling("ops", many_ops, 100_000)
    await scaling("frames", many_frames, 1000)
    rng = np.random.default_rng(0)
    args = rng.normal(size=(400, 200)), rng.normal(size=400)
    async with df.Session() as session:
        assert np.array_equal(await session.run(ridge, *args), ridge(*args))
        direct, ours = await race(
            partial(ridge, *args), partial(session.run, ridge, *args), rounds=5
        )
    row("invariants left in a loop / direct call", ours / direct, "x", 0.5)


if __name__ == "__main__":
    asyncio.run(main())
