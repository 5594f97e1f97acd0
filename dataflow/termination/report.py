"""What is known about a loop that was stopped or is suspected, for a person to read."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

_WIDTH, _MARGIN = 76, 13


@dataclass(frozen=True, kw_only=True)
class Report:
    """What is known about a loop that was stopped or is suspected. `str` gives it as text."""

    frame: str | None
    """The loop's name. `None` for a timeout that found no loop running."""
    iteration: int | None
    certainty: str | None
    """`"proven"` or `"suspected"`. `None` for a timeout or a remark."""
    cause: str
    message: str
    source: str | None = None
    code: str | None = None
    """The text of the user's line."""
    evidence: dict[str, Any] = field(default_factory=dict)
    history: dict[str, list[tuple[int, Any, Any]]] = field(default_factory=dict)
    """For each comparison in the condition: (iteration, left side, right side) at each sample."""
    state: dict[str, Any] = field(default_factory=dict)
    """A summary of each variable, as last seen."""
    patterns: dict[str, str] = field(default_factory=dict)
    context: dict[str, Any] = field(default_factory=dict)
    """`depth`, `parent`, `parent_iteration`, `children`, `siblings` and `references`. For an
    observed loop also `observed`, `why`, `called_from`, `called_from_code` and `estimated`."""
    timing: dict[str, float] = field(default_factory=dict)
    """`elapsed` seconds, and recent `seconds_per_iteration`."""
    advice: str = ""

    def __str__(self) -> str:
        rows: dict[str, Sequence[str | None]] = {
            "loop": [self.source, self.code],
            "called at": [self.context.get("called_from"), self.context.get("called_from_code")],
            "observed": [self.context.get("why") and f"It is no frame: {self.context['why']}."],
            "evidence": self._evidence(),
            "condition": self._condition(),
            "state": [self._variable(name) for name in self.state],
            "frame": self._frame(),
            "timing": self._timing(),
            "try": [self.advice],
        }
        lines = [
            textwrap.fill(self.message, _WIDTH, break_long_words=False, break_on_hyphens=False)
        ]
        for label, texts in rows.items():
            for number, text in enumerate(filter(None, texts)):
                lines += textwrap.wrap(
                    text,
                    _WIDTH,
                    initial_indent=f"  {'' if number else label}".ljust(_MARGIN),
                    subsequent_indent=" " * (_MARGIN + 2),
                    break_long_words=False,
                    break_on_hyphens=False,
                )
        return "\n".join(lines)

    def _evidence(self) -> list[str]:
        if "same_at" not in self.evidence:
            return []
        first, second = self.evidence["same_at"]
        return [f"the same state, bit for bit, at iterations {first:,} and {second:,}"]

    def _condition(self) -> list[str]:
        lines = []
        for test, samples in self.history.items():
            shown = dict.fromkeys(
                [0, len(samples) // 2, max(len(samples) - 2, 0), len(samples) - 1]
            )
            lines.append(test)
            for iteration, left, right in (samples[index] for index in shown):
                against = "" if right is None else f" against {show(right)}"
                lines.append(f"  at iteration {iteration:,}: {show(left)}{against}")
        return lines

    def _variable(self, name: str) -> str:
        pattern = f"; {self.patterns[name]}" if name in self.patterns else ""
        return f"{name} = {show(self.state[name])}{pattern}"

    def _frame(self) -> list[str]:
        context = self.context
        if not context.get("depth") or (context.get("observed") and not context["parent"]):
            return []
        place = f"{self.frame}, at depth {context['depth']}"
        if context["parent"]:
            at = context["parent_iteration"]
            place += f", inside {context['parent']}" + (
                "" if at is None else f" at iteration {at:,}"
            )
        lines = [place]
        for key, label in (("children", "contains"), ("siblings", "beside")):
            if context[key]:
                lines.append(f"{label} {', '.join(context[key])}")
        sources: dict[str, list[str]] = {}
        for reference in context["references"] or ():
            is_renamed = reference["variable"] not in (None, reference["value"])
            role = f" as {reference['variable']}" if is_renamed else ""
            origin = reference["frame"] or "the top level"
            sources.setdefault(origin, []).append(reference["value"] + role)
        return lines + [f"from {origin} it takes {', '.join(v)}" for origin, v in sources.items()]

    def _timing(self) -> list[str]:
        if not self.timing:
            return []
        text = "about " * self.context.get("estimated", False)
        text += f"{self.iteration:,} iteration{'s' * (self.iteration != 1)}"
        text += f" in {show_duration(self.timing['elapsed'])}"
        pace = self.timing["seconds_per_iteration"]
        return [text + (f", lately {show_duration(pace)} each" if pace else "")]


def show(value: Any) -> str:
    """A number or a summary from an event, as text."""
    if not isinstance(value, dict):
        return f"{value:.6g}" if isinstance(value, float) else str(value)
    if "value" in value:
        return f"{show(value['value'])} ({value['dtype']})"
    if "shape" not in value:
        return f"a {value['type']}" + (f" of {value['length']:,}" if "length" in value else "")
    text = f"{value['dtype']} array of shape {tuple(value['shape'])}"
    if "values" in value:
        kind = value["dtype"] if len(value["shape"]) == 1 else text
        return f"[{', '.join(map(show, value['values']))}] ({kind})"
    if value.get("nonfinite"):
        return f"{text}, with {value['nonfinite']:,} non-finite"
    return f"{text}, from {show(value['min'])} to {show(value['max'])}" if "min" in value else text


def printable(text: str) -> str:
    """Users' text, without what a terminal would take for control codes."""
    return re.sub("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def show_duration(seconds: float) -> str:
    units = [
        (365 * 86400, "years"),
        (86400, "days"),
        (3600, "h"),
        (60, "min"),
        (1, "s"),
        (1e-3, "ms"),
    ]
    size, unit = next((pair for pair in units if seconds >= pair[0]), (1e-6, "us"))
    amount = seconds / size
    return f"{amount:.0f} {unit}" if 10 <= amount < 1e4 else f"{amount:.2g} {unit}"
