"""Counts an observed loop's iterations, although only bursts of them are seen.

The count is exact where the source shows a counter. Otherwise it is estimated: from a number that
moves by equal steps, from the pace within bursts, or at worst from how often variables change.
"""

import ast
import math
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dataflow.frontend.conversion import names
from dataflow.scheduler.observer.bytecode import CodeLoop
from dataflow.scheduler.observer.readings import Unreadable, read, read_name
from dataflow.scheduler.observer.statements import LoopStatement, changed_places, used_places
from dataflow.scheduler.telemetry.iterators import gives_endless_items, is_endless
from dataflow.scheduler.telemetry.summaries import length

Variables = Mapping[str, Any]

_WRAPPERS = frozenset(["enumerate", "reversed", "sorted", "tqdm", "zip"])
_HEADS_TO_LEARN = 3
_BURSTS_TO_LEARN = 6
_PLAUSIBLE = 30
"""A number that disagrees with the clock by more than this factor is no counter."""
_MEMORY = 0.8


class Odometer(NamedTuple):
    """A variable that is `start + step * n` after `n` iterations. A list counts by its length."""

    name: str
    start: float
    step: float

    def reading(self, variables: Variables) -> float | None:
        value = _number(read_name(self.name, variables))
        return None if value is None else (value - self.start) / self.step


def declared_odometer(
    loop: LoopStatement, before: list[ast.stmt], variables: Variables
) -> Odometer | None:
    """The counter of `for k in range(...)`, of `enumerate`, or of `k = 0` and `k += 1`."""
    changed = changed_places(loop.body)
    match loop:
        case ast.For(ast.Name(name), items) if name not in changed:
            if type(steps := _items(items, changed, variables)) is range:
                return Odometer(name, steps.start - steps.step, steps.step)
        case ast.For(ast.Tuple([ast.Name(name), _]), ast.Call(ast.Name("enumerate"), [_], [])):
            if name not in changed:
                return Odometer(name, -1, 1)
    for index, node in enumerate(loop.body):
        if increment := _increment(node):
            (name, step), others = increment, [*loop.body[:index], *loop.body[index + 1 :]]
            start = _initial_value(name, before)
            if start is not None and name not in changed_places(others):
                return Odometer(name, start, step)
        if names.can_leave([node], (ast.Continue,)):
            break
    return None


def trip_count(loop: ast.For, variables: Variables) -> float | None:
    """How many items a `for` loop has, if that can be told without using them."""
    items = loop.iter
    if _never_run_out(items, changed_places(loop.body), variables):
        return math.inf
    while isinstance(items, ast.Call) and items.args and _called(items) in _WRAPPERS:
        items = items.args[0]
    return length(_items(items, changed_places(loop.body), variables))


def _never_run_out(items: ast.expr, changed: set[str], variables: Variables) -> bool:
    if not isinstance(items, ast.Call):
        return is_endless(_items(items, changed, variables))
    if items.args and _called(items) in ("enumerate", "tqdm", "zip"):
        sources = items.args if _called(items) == "zip" else items.args[:1]
        return all(_never_run_out(source, changed, variables) for source in sources)
    return gives_endless_items(_items(items.func, changed, variables))


def _increment(node: ast.stmt) -> tuple[str, int] | None:
    match node:
        case ast.AugAssign(ast.Name(name), ast.Add(), ast.Constant(int(step))) if step:
            return name, step
        case ast.Assign([ast.Name(name)], ast.BinOp(ast.Name(old), ast.Add(), ast.Constant(1))):
            return (name, 1) if old == name else None
    return None


def _called(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _items(items: ast.expr, changed: set[str], variables: Variables) -> Any:
    if isinstance(items, ast.Call) and items.args and _called(items) == "tqdm":
        items = items.args[0]
    try:
        return read(items, variables) if changed.isdisjoint(used_places(items)) else None
    except Unreadable:
        return None


def _initial_value(name: str, before: list[ast.stmt]) -> int | None:
    last = next((node for node in reversed(before) if name in changed_places([node])), None)
    for target in last.targets if isinstance(last, ast.Assign) else ():
        value = vars(last)["value"]
        pairs = zip(
            getattr(target, "elts", [target]), getattr(value, "elts", [value]), strict=False
        )
        for pair in pairs:
            match pair:
                case ast.Name(found), ast.Constant(int(start)) if found == name:
                    return start
    return None


def _number(value: Any) -> float | None:
    if type(value) in (list, deque):
        return len(value)
    is_number = type(value) is int or isinstance(value, float)
    return value if is_number and abs(value) < 2**62 else None


class IterationCounter:
    """The count of an observed loop's iterations, exact or estimated.

    `look` is called between bursts, by the clock. `step` is called within them.
    """

    def __init__(self, loop: CodeLoop, started: float, declared: Odometer | None) -> None:
        self.count = 0.0
        self.is_exact = declared is not None
        self.has_restarted = False
        """Its counter has gone back, so the loop has ended and begun again."""
        self._loop = loop
        self._odometer = declared
        self._counted_until = started
        self._unmeasured = 0.0
        """The seconds that passed before there was a pace to count them by."""
        self._seconds = self._timed = 0.0
        self._identities: dict[str, int] = {}
        self._changes: Counter[str] = Counter()
        self._recent: list[dict[str, float]] = []
        self._bursts = 0

    @property
    def pace(self) -> float | None:
        return self._seconds / self._timed if self._timed else None

    @property
    def has_odometer(self) -> bool:
        return self._odometer is not None

    @property
    def is_calibrated(self) -> bool:
        """Whether the count takes in the iterations that passed before there was a pace."""
        return self.is_exact or (self.pace is not None and not self._unmeasured)

    def has_moved(self, variables: Variables) -> bool:
        """Whether the loop has run statements of its own since this was last asked."""
        before = self._identities
        self._identities = {n: id(variables[n]) for n in self._loop.once if n in variables}
        moved = [name for name in before if before[name] != self._identities.get(name)]
        self._changes.update(moved)
        return bool(moved)

    def skip_to(self, now: float, variables: Variables) -> None:
        """Account for the time since the last burst, in which iterations passed unseen."""
        seconds, self._counted_until = now - self._counted_until, now
        if self.pace is None:
            self._unmeasured += seconds
        guess = self.count + (seconds / self.pace if self.pace else 0)
        reading = self._odometer.reading(variables) if self._odometer else None
        if self.is_exact:
            # A `for` loop's variable is already that of the iteration under way.
            self._settle(None if reading is None else reading - (self._loop.kind == "for"))
        elif reading is not None and 0 <= reading - self.count + 1 <= _PLAUSIBLE * (guess + 1):
            self.count = max(self.count, reading)
        else:
            self._odometer, self.count = None, max(guess, *self._changes.values(), 0)

    def begin_burst(self) -> None:
        self._bursts += 1
        self._recent = []
        self._seconds, self._timed = self._seconds * _MEMORY, self._timed * _MEMORY

    def end_burst(self, now: float) -> None:
        self._counted_until = now

    def step(self, seconds: float | None, variables: Callable[[], Variables]) -> None:
        """Count an iteration that has just ended. `seconds` is its time, if all of it was seen."""
        self.count += 1
        if seconds is not None:
            self._seconds, self._timed = self._seconds + seconds, self._timed + 1
        is_learning = self._odometer is None and self._bursts <= _BURSTS_TO_LEARN
        if is_learning and len(self._recent) < _HEADS_TO_LEARN:
            self._learn(variables())

    def at_head(self, variables: Variables) -> int:
        """The count, between two iterations."""
        if self.is_exact and self._odometer:
            self._settle(self._odometer.reading(variables))
        elif self._unmeasured and self.pace and self._odometer is None:
            self.count = max(self.count, self._unmeasured / self.pace)
            self._unmeasured = 0.0
        return round(self.count)

    def _settle(self, reading: float | None) -> None:
        if reading is not None:
            self.has_restarted |= reading < self.count - 2
            self.count = reading

    def _learn(self, variables: Variables) -> None:
        listed = dict.fromkeys([*self._loop.assigned, *self._loop.mentioned])
        numbers = {name: _number(read_name(name, variables)) for name in listed}
        self._recent.append({name: x for name, x in numbers.items() if x is not None})
        if len(self._recent) < _HEADS_TO_LEARN or self.pace is None:
            return
        first, second, third = self._recent
        steps = {
            name: step
            for name in third
            if name in first and name in second and (step := third[name] - second[name])
            if abs(second[name] - first[name] - step) <= 1e-9 * abs(step)
        }
        if steps:
            name = min(steps, key=lambda name: (type(steps[name]) is not int, abs(steps[name])))
            guess, own = self.count + self._unmeasured / self.pace, third[name] / steps[name]
            # Most counters start near zero, and then they know better than the clock.
            self.count = max(self.count, own if guess / 4 <= own <= guess * _PLAUSIBLE else guess)
            self._odometer = Odometer(name, third[name] - self.count * steps[name], steps[name])
            self._unmeasured = 0.0
