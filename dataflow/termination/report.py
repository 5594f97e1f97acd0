"""What is known about a loop that was stopped or is suspected, for a person to read."""

import textwrap
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Report:
    frame: str | None
    """The loop's name. `None` for a timeout that found no loop running."""
    iteration: int | None
    certainty: str | None
    """`"proven"` or `"suspected"`. `None` for a timeout."""
    cause: str
    message: str
    source: str | None = None
    evidence: dict[str, Any] = field(default_factory=dict)
    condition: list[dict[str, Any]] = field(default_factory=list)
    """Both sides of each comparison in the condition, as last seen."""
    state: dict[str, Any] = field(default_factory=dict)
    """A summary of each variable, as last seen."""
    advice: str = ""

    def __str__(self) -> str:
        sides = (f"{show(c['left'])} {c['op']} {show(c['right'])}" for c in self.condition)
        rows = {
            "loop": self.source or "",
            "condition": ", ".join(sides),
            "state": "\n".join(f"{name} = {show(value)}" for name, value in self.state.items()),
            "try": textwrap.fill(self.advice, 62),
        }
        lines = [textwrap.fill(self.message, 76)]
        for label, text in rows.items():
            if text:
                lines.append(f"  {label:<12}" + text.replace("\n", "\n" + " " * 14))
        return "\n".join(lines)


def show(value: Any) -> str:
    """A number or a summary from an event, as text."""
    if not isinstance(value, dict):
        return f"{value:.6g}" if isinstance(value, float) else str(value)
    if "value" in value:
        return f"{show(value['value'])} ({value['dtype']})"
    if "shape" not in value:
        return f"a {value['type']}"
    text = f"{value['dtype']} array of shape {tuple(value['shape'])}"
    if "values" in value:
        return f"[{', '.join(map(show, value['values']))}] ({value['dtype']})"
    if value.get("nonfinite"):
        return f"{text}, with {value['nonfinite']:,} non-finite"
    return f"{text}, from {show(value['min'])} to {show(value['max'])}" if "min" in value else text
