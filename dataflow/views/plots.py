"""The report's pictures, as inline SVG."""

import math
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

from dataflow.events import decode_number
from dataflow.termination.ledger import LoopStatus
from dataflow.termination.report import show_duration
from dataflow.views import cells

_WIDTH, _HEIGHT = 440, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 22, 12, 38
_LARGEST = 1e300


class _Axis:
    """Maps values to pixels, linearly or by their logarithm."""

    def __init__(self, values: Sequence[float], start: float, end: float, is_log: bool) -> None:
        self._is_log, self._start, self._end = is_log, start, end
        self._scale: Callable[[float], float] = math.log10 if is_log else float
        self._low, self._high = self._scale(min(values)), self._scale(max(values))
        if self._high - self._low <= 1e-12 * abs(self._high):
            margin = abs(self._high) / 10 or 1
            self._low, self._high = self._low - margin, self._high + margin

    def __call__(self, value: float) -> float:
        share = (self._scale(value) - self._low) / (self._high - self._low)
        return round(self._start + share * (self._end - self._start), 1)

    def ticks(self, least_step: float = 0.0) -> list[float]:
        rough = max((self._high - self._low) / 5, 1 if self._is_log else least_step, 1e-300)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
        steps = range(math.ceil(self._low / step), math.floor(self._high / step) + 1)
        return [10.0 ** (n * step) if self._is_log else n * step for n in steps]


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _svg(width: int, height: int, label: str, parts: Sequence[str]) -> str:
    opening = f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(label)}">'
    return f"{opening}{''.join(parts)}</svg>"


def convergence(title: str, samples: Sequence[tuple[int, Any, Any]]) -> str:
    """Both sides of a comparison over the iterations. Values that are not finite are crosses."""
    numbers = [[decode_number(sample[side]) for sample in samples] for side in (1, 2)]
    iterations = [sample[0] for sample in samples]
    lines = [
        [
            (i, x)
            for i, x in zip(iterations, side, strict=True)
            if x is not None and abs(x) <= _LARGEST
        ]
        for side in numbers
    ]
    values = [value for line in lines for _, value in line]
    if not values:
        return ""
    is_log = min(values) > 0 and max(values) > 100 * min(values)
    x = _Axis([0, max(iterations[-1], 1)], _LEFT, _WIDTH - _RIGHT, False)
    y = _Axis(values, _HEIGHT - _BOTTOM - 6, _TOP, is_log)
    parts = [_text((_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 4, "middle", "iteration")]
    for tick in y.ticks():
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_WIDTH - _RIGHT}"/>')
        parts.append(_text(_LEFT - 8, y(tick) + 4, "end", f"{tick:.6g}"))
    for tick in x.ticks(least_step=1):
        label = f"{tick:,.0f}" if tick < 1e7 else f"{tick:.2g}"
        parts.append(_text(x(tick), _HEIGHT - _BOTTOM + 14, "middle", label))
    for name, line in zip(("left", "right"), lines, strict=True):
        points = " ".join(f"{x(i)},{y(value)}" for i, value in line)
        parts.append(f'<polyline class="{name}" points="{points}"/>')
    parts += [f'<circle cx="{x(i)}" cy="{y(value)}" r="2"/>' for i, value in lines[0]]
    for i, *pair in zip(iterations, *numbers, strict=True):
        if any(value is not None and not math.isfinite(value) for value in pair):
            parts.append(f'<path class="cross" d="M{x(i) - 3} {_TOP - 9}l6 6m0 -6l-6 6"/>')
    return _svg(_WIDTH, _HEIGHT, title, parts)


def timeline(loops: Sequence[LoopStatus]) -> str:
    """A bar for each loop, from its entry to its last event. A frame's entries share a row."""
    spans = [
        (loop.ended_at - loop.record.elapsed, loop.ended_at, loop)
        for loop in loops
        if loop.ended_at
    ]
    if not spans:
        return ""
    spans.sort(key=lambda span: span[0])
    origin, width, margin, step = spans[0][0], 920, 300, 20
    rows = {key: row for row, key in enumerate({(s[2].run_id, s[2].frame): 0 for s in spans})}
    x = _Axis([0, max(end - origin for _, end, _ in spans) + 1e-6], margin, width - 30, False)
    bottom = step * len(rows) + 4
    parts = []
    for tick in x.ticks():
        parts.append(f'<path class="grid" d="M{x(tick)} 0V{bottom}"/>')
        parts.append(_text(x(tick), bottom + 14, "middle", show_duration(tick) if tick else "0"))
    labels = {loop.run_id: loop.label for _, _, loop in spans}
    for (run_id, frame), row in rows.items():
        name = frame if len(frame) <= 24 else f"…{frame[-23:]}"
        run = labels[run_id] if len(labels[run_id]) <= 20 else f"{labels[run_id][:19]}…"
        parts.append(_text(margin - 8, step * row + 15, "end", f"{name} · {run}"))
    for start, end, loop in spans:
        left, top = x(start - origin), step * rows[loop.run_id, loop.frame] + 4
        tip = escape(f"{loop.record.iteration:,} iterations in {show_duration(end - start)}")
        parts.append(
            f'<rect class="{cells.mood(loop)}" x="{left}" y="{top}" height="14" rx="2" '
            f'width="{max(x(end - origin) - left, 2):.1f}"><title>{tip}</title></rect>'
        )
    return _svg(width, bottom + 20, "Timeline of frames", parts)
