"""Further loops for judging the analyzer. Their labels are model-labelled, and checked by running.

`cause` is the verdict that a runaway should get. `steady` marks a loop that converges by one law.
`misleads` marks one that looks like a runaway for a while, though its state shows that it is none.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Case(NamedTuple):
    name: str
    truth: str
    init: Any
    cond: Callable[[Any], Any]
    body: Callable[[Any], Any]
    cause: str | None = None
    steady: bool = False
    misleads: bool = False


f32, f64 = np.float32, np.float64
ROTATION = np.array([[np.cos(0.3), -np.sin(0.3)], [np.sin(0.3), np.cos(0.3)]])
RING = 0.5 * (np.roll(np.eye(60), 1, 0) + np.roll(np.eye(60), -1, 0))
CURVATURES = np.geomspace(1e-3, 1, 20)


def draw(seed: Any) -> Any:
    seed = seed * 16807 % (2**31 - 1)
    return seed, seed / (2**31 - 1)


def noisy(update: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    def body(state: Any) -> Any:
        seed, uniform = draw(state[1])
        return update(state[0], uniform - 0.5), seed

    return body


def counted(update: Callable[[Any, Any], Any]) -> Callable[[Any], Any]:
    return lambda state: (update(*state), state[1] + 1)


def above(bound: float) -> Callable[[Any], Any]:
    return lambda state: state[0] > bound


def henon(state: Any) -> Any:
    return 1 - 1.4 * state[0] ** 2 + state[1], 0.3 * state[0]


def steady(name: str, init: Any, cond: Any, body: Any) -> Case:
    return Case(name, "ends", init, cond, body, steady=True)


def misleading(name: str, init: Any, cond: Any, body: Any) -> Case:
    return Case(name, "ends", init, cond, body, misleads=True)


def orbit(state: Any) -> Any:
    place, velocity = state
    velocity = velocity - 0.02 * place / (place @ place) ** 1.5
    return place + 0.02 * velocity, velocity


def epidemic(state: Any) -> Any:
    sick, healthy = state
    infected = 2e-12 * healthy * sick
    return sick + infected - 1e-3 * sick, healthy - infected


def unstable_spring(state: Any) -> Any:
    return state[0] + 0.005 * state[1], state[1] - 0.005 * state[0]


CASES = [
    Case(
        "update_forgotten", "repeats", (1.0, 0), above(0.5), counted(lambda x, k: x), "fixed_point"
    ),
    Case("three_ring", "repeats", 0, lambda i: i != 5, lambda i: (i + 2) % 6, "cycle"),
    Case("overflow", "repeats", f64(2), lambda x: x > 1, lambda x: x * x, "nan_or_infinity"),
    Case(
        "root_of_two",
        "repeats",
        f64(1),
        lambda x: abs(x * x - 2) > 1e-20,
        lambda x: (x + 2 / x) / 2,
        "tolerance_below_resolution",
    ),
    Case(
        "float32_count",
        "repeats",
        f32(2**24 - 99),
        lambda x: x < 2e7,
        lambda x: x + 1,
        "step_lost_in_rounding",
    ),
    Case(
        "unstable_rotation",
        "drifts",
        np.ones(2),
        lambda v: np.linalg.norm(v) > 1e-6,
        lambda v: 1.0005 * ROTATION @ v,
        "diverging",
    ),
    Case(
        "diverges_unseen",
        "drifts",
        np.ones(3),
        lambda v: ~np.asarray(np.allclose(v, 0), like=v),
        lambda v: 1.01 * v,
        "diverging",
    ),
    Case(
        "floor_above_bound",
        "drifts",
        (2.0, 1),
        above(1e-6),
        counted(lambda x, k: 0.3 + 1 / k**2),
        "stalled",
    ),
    Case(
        "lossless_rotation",
        "drifts",
        np.ones(2),
        lambda v: abs(v).max() > 1e-3,
        lambda v: ROTATION @ v,
        "oscillating",
    ),
    Case("henon_never_escapes", "drifts", (0.1, 0.1), lambda s: s[0] < 100, henon, "oscillating"),
    Case("doubling_integer", "drifts", 1, lambda n: n > 0, lambda n: 2 * n, "diverging"),
    Case(
        "tolerance_per_element",
        "drifts",
        np.ones(3),
        lambda v: np.any(v > np.full(3, 1e-6)),
        lambda v: 1.002 * v,
        "diverging",
    ),
    Case("wrong_sign", "drifts", 10.0, lambda x: x > 0, lambda x: x + 0.25, "moving_away"),
    Case(
        "walk_drifting_off",
        "drifts",
        (5.0, 7),
        above(0),
        noisy(lambda x, e: x + 0.2 + e),
        "moving_away",
    ),
    Case(
        "odd_steps_even_target", "drifts", 1, lambda i: i != 1000, lambda i: i + 2, "stepped_over"
    ),
    Case(
        "inverse_root", "drifts", (1.0, 1), above(1e-9), counted(lambda x, k: k**-0.5), "too_slow"
    ),
    Case("tiny_step", "drifts", 0.0, lambda t: t < 1, lambda t: t + 1e-14, "too_slow"),
    Case(
        "either_half_stuck",
        "drifts",
        (1.0, 0),
        lambda s: (s[0] > 0) | (s[1] < 10),
        counted(lambda x, k: x + 1),
        "moving_away",
    ),
    Case("slow_growth", "drifts", 1.0, lambda x: x > 0, lambda x: 1.0002 * x, "moving_away"),
    Case(
        "spring_gains_energy",
        "drifts",
        (1.0, 0.0),
        lambda s: s[0] ** 2 + s[1] ** 2 > 1e-6,
        unstable_spring,
        "moving_away",
    ),
    Case(
        "escape_orbit",
        "drifts",
        (np.array([1.2, 0]), np.array([0.3, 1.4])),
        lambda s: s[0] @ s[0] > 1,
        orbit,
        "moving_away",
    ),
    Case(
        "sum_falls_short",
        "drifts",
        (0.0, 1),
        lambda s: s[0] < 3,
        counted(lambda x, k: x + k**-1.5),
        "stalled",
    ),
    Case(
        "pursuit_at_equal_speed",
        "drifts",
        (0.0, 10),
        lambda s: s[0] < s[1],
        counted(lambda x, k: x + 1),
        "stalled",
    ),
    Case(
        "never_close",
        "drifts",
        (np.zeros(12), np.ones(12)),
        lambda s: np.logical_not(np.allclose(s[0], s[1], rtol=0)),
        lambda s: (s[0] - 0.04, s[0]),
        "stalled",
    ),
    Case(
        "stalled_behind_a_guard",
        "drifts",
        (1.0, f64(0)),
        lambda s: np.isfinite(s[1]) & (s[0] > 1e-6),
        counted(lambda x, k: x + 0 * k),
        "stalled",
    ),
    steady("countdown", 30_000, lambda i: i != 0, lambda i: i - 3),
    steady("geometric_decay", 1.0, lambda x: x > 1e-9, lambda x: 0.999 * x),
    steady("quick_decay", 1.0, lambda x: x > 1e-9, lambda x: 0.7 * x),
    steady("compound_interest", 1.0, lambda x: x < 1e6, lambda x: 1.001 * x),
    steady("saturation", 0.0, lambda x: x < 0.9999, lambda x: x + 0.001 * (1 - x)),
    steady("inverse_square", (1.0, 1), above(1e-9), counted(lambda x, k: 1 / k**2)),
    steady("sine_iteration", 1.0, lambda x: x > 0.01, np.sin),
    steady("diffusion", np.eye(60)[0], lambda u: np.ptp(u) > 1e-10, lambda u: (u + RING @ u) / 2),
    steady(
        "gradient_descent",
        np.ones(20),
        lambda x: np.linalg.norm(x) > 1e-8,
        lambda x: x - CURVATURES * x,
    ),
    steady("every_element", np.ones(20), lambda x: np.any(x > 1e-8), lambda x: x - CURVATURES * x),
    steady(
        "stuck_but_counted",
        (1.0, 0),
        lambda s: (s[0] > 0) & (s[1] < 25_000),
        counted(lambda x, k: x + 1),
    ),
    Case(
        "damped_rotation",
        "ends",
        np.ones(2),
        lambda v: abs(v).max() > 1e-6,
        lambda v: 0.9995 * ROTATION @ v,
    ),
    Case("noisy_decay", "ends", (1.0, 3), above(1e-8), noisy(lambda x, e: x * (0.999 + 0.02 * e))),
    Case("walk_drifting_home", "ends", (3000.0, 7), above(0), noisy(lambda x, e: x - 0.1 + 4 * e)),
    Case("noise_reaches_bound", "ends", (0.0, 11), above(-3.5), noisy(lambda x, e: 0.95 * x + e)),
    Case("logistic_growth", "ends", 1e-30, lambda x: x < 0.99, lambda x: x + 0.003 * x * (1 - x)),
    Case("bottleneck", "ends", -1.0, lambda x: x < 1, lambda x: x + 0.01 * (1e-4 + x * x)),
    Case(
        "long_plateau",
        "ends",
        (1.0, 0),
        above(1e-6),
        counted(lambda x, k: np.where(k * k < 4e8, x, 0.9998 * x)),
    ),
    misleading(
        "one_element_escapes",
        np.r_[1e-20, np.ones(29)],
        lambda x: np.sum((x - 1) ** 2) > 1e-8,
        lambda x: x + 2e-3 * x * (1 - x),
    ),
    misleading(
        "escape_from_an_offset",
        3 + 1e-11,
        lambda x: abs(x - 4) > 1e-3,
        lambda x: x + 1e-3 * (x - 3) * (4 - x),
    ),
    misleading("epidemic_peaks", (1.0, 1e9), above(0.5), epidemic),
    misleading(
        "growth_chokes_itself",
        (10.0, 0.0),
        above(1),
        lambda s: (s[0] * (1.001 - s[1]), s[1] + 1e-17 * s[0]),
    ),
    misleading("integer_wraps", np.int32(1), lambda n: n > 0, lambda n: n + np.int32(50_000)),
    misleading("until_overflow", f64(1), np.isfinite, lambda x: 1.02 * x),
    misleading("until_rounding", f64(1), lambda x: x + 1 != x, lambda x: 1.001 * x),
    misleading(
        "comet", (np.array([1.2, 0]), np.array([0.3, 1.24])), lambda s: s[0] @ s[0] > 1.4, orbit
    ),
    misleading("phase_wraps", 0.01, lambda x: x > 1e-4, lambda x: (x + 3e-5) % 1),
    misleading(
        "fuel_runs_out",
        (100.0, 20.0),
        above(0),
        lambda s: (s[0] + np.where(s[1] > 0, 0.01, -0.05), s[1] - 1e-3),
    ),
    misleading(
        "warm_up", (1.0, 0), above(1e-6), counted(lambda x, k: np.where(k < 25_000, x, 0.99 * x))
    ),
]
