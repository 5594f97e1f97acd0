"""Reduces a run's events to how far it has come, and says that in words."""

from typing import Any

from dataflow import events
from dataflow.events import Event
from dataflow.termination.report import show_duration

_FORECAST = (
    "iteration",
    "iterations_left",
    "iterations_range",
    "seconds_left",
    "seconds_range",
    "method",
    "upper_bound",
)


class Progress:
    """Follows the outermost live loop: of several, the one that should end last."""

    def __init__(self) -> None:
        self._live: dict[tuple[str, int], dict[str, Any]] = {}
        self._last: dict[str, Any] | None = None

    def read(self, event: Event) -> None:
        name, key = event["event"], (event.get("frame", ""), event.get("instance", 0))
        if name == events.FRAME_ENTERED:
            self._live[key] = {"frame": key[0], "iteration": 0, "depth": event["depth"]}
        elif (loop := self._live.get(key)) is None:
            return
        elif name == events.LOOP_ITERATION:
            loop.update(iteration=event["iteration"], estimated=event.get("estimated", False))
        elif name == events.LOOP_FORECAST:
            loop["forecast"] = {field: event[field] for field in _FORECAST}
        elif name == events.LOOP_RUNAWAY:
            loop.update(warning=event["message"], forecast=None)
        elif name == events.LOOP_RECOVERED:
            loop["warning"] = None
        elif name == events.FRAME_EXITED:
            self._last = self._live.pop(key) | {"iteration": event["iterations"], "forecast": None}

    def fields(self) -> dict[str, Any]:
        """A job's `progress` and `forecast`, or nothing before its first loop."""
        live = self._live.values()
        loop = max(live, key=_importance, default=self._last)
        if loop is None:
            return {}
        warning = next(filter(None, (other.get("warning") for other in live)), None)
        progress = {"frame": loop["frame"], "iteration": loop["iteration"], "warning": warning}
        progress |= {"estimated": True} if loop.get("estimated") else {}
        return {"progress": progress, "forecast": loop.get("forecast")}


def _importance(loop: dict[str, Any]) -> tuple[int, float]:
    return -loop["depth"], (loop.get("forecast") or {}).get("seconds_left", 0)


def progress_text(progress: dict[str, Any] | None) -> str:
    if not progress:
        return ""
    about = "about " * progress.get("estimated", False)
    return f"{progress['frame']}, {about}iteration {progress['iteration']:,}"


def fraction_done(forecast: dict[str, Any]) -> float:
    done, left = forecast["iteration"], forecast["iterations_left"]
    return float(done / (done + left)) if left else 1.0


def forecast_text(forecast: dict[str, Any] | None) -> str:
    if not forecast:
        return ""
    bound = "at most " * forecast["upper_bound"]
    return f"{fraction_done(forecast):.0%}, {bound}{show_duration(forecast['seconds_left'])} left"
