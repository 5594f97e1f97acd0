"""Everything that the events have said about one entry into a frame, and the verdict on it.

Taking an event is cheap, and trends are judged only when the verdict is asked for. They are judged
at the same samples whenever that is, so a live run and its log give the same verdicts.
"""

from collections import deque
from typing import Any

from dataflow.events import HEARTBEAT, Event
from dataflow.termination import causes
from dataflow.termination.fits import Forecast
from dataflow.termination.outlook import condition_outlook, holds, is_made, pace
from dataflow.termination.repeats import Confirmation, HiddenMotion, RecurrenceFinder, RepeatFinder
from dataflow.termination.trends import Outlook
from dataflow.termination.verdicts import Verdict
from dataflow.termination.watch import Watch

PATIENCE = ((10_000, 0.0), (3000, 2.0), (50, 10.0))
"""A trend is trusted after so many iterations and seconds: the cheaper the wait, the longer."""

_KEPT_RATIO = 1.15
"""Samples are kept at least this far apart, so a loop's record grows with the log of its length."""
_LATEST = 12
_HANG_FACTOR = 10
_EARLY_FACTOR = 10


class LoopRecord:
    """All that the events have said about one entry into a loop."""

    def __init__(self, entered: Event, watch: Watch) -> None:
        self.entered = entered
        """Its `frame.entered`, or its first event if the log lacks that."""
        self.frame: str = entered["frame"]
        self.latest: Event = entered
        self.last_sample: Event | None = None
        self.iteration = 0
        self.elapsed = 0.0
        self.is_observed = bool(entered.get("observed"))
        self._repeats, self._recurrences = RepeatFinder(), RecurrenceFinder()
        self._confirmation: Confirmation | None = None
        self._motion = HiddenMotion()
        self._latest_samples: deque[Event] = deque(maxlen=_LATEST)
        self._watch = watch
        self._kept: list[Event] = []
        self._judged = 0
        self._trend: Verdict | None = None
        self.repeat: Verdict | None = None
        """The proof or the suspicion that its state repeats."""
        self._hang: Verdict | None = None
        self._outlook: tuple[Event, Outlook] | None = None

    @property
    def samples(self) -> list[Event]:
        """The kept samples and the last one."""
        if self.last_sample is None or (self._kept and self._kept[-1] is self.last_sample):
            return self._kept
        return [*self._kept, self.last_sample]

    @property
    def latest_samples(self) -> list[Event]:
        """The last few, however close together they are."""
        return [*self._latest_samples]

    @property
    def wanted(self) -> int | None:
        """The iteration whose digest would help most."""
        return (self._confirmation or self._repeats).wanted

    @property
    def proof(self) -> Verdict | None:
        return self.repeat if self.repeat and self.repeat.certainty == "proven" else None

    @property
    def is_estimated(self) -> bool:
        """Whether its `iteration` is an estimate."""
        return bool(self.latest.get("estimated"))

    def add(self, event: Event) -> None:
        """Take a `loop.iteration`."""
        self.latest, self.elapsed = event, event["elapsed"]
        self.iteration = iteration = event["iteration"]
        if "heartbeat" in event:
            self._check_hang(event)
            return
        if self.last_sample and iteration <= self.last_sample["iteration"]:
            return  # The log repeats itself.
        self.last_sample, self._hang = event, None
        self._latest_samples.append(event)
        if event["continues"]:
            if not self._kept or iteration >= self._kept[-1]["iteration"] * _KEPT_RATIO:
                self._kept.append(event)
            if not self.proof:
                self._check_digest(event)

    def verdict(self) -> Verdict | None:
        last, budget = self.last_sample, self._watch.budget
        if last and not last["continues"]:
            return None
        if last and budget is not None and last["iteration"] >= budget:
            detail = f"used up its budget of {budget:,} iterations"
            detail += ", by our estimate of their number" * bool(last.get("estimated"))
            if self.proof:
                detail += f", and will never end: {self.proof.detail}"
            return Verdict("suspected", "budget", last["iteration"], detail, {"budget": budget})
        for count in range(self._judged + 1, len(self._kept) + 1):
            self._judge_trend(count)
        self._judged = len(self._kept)
        return self.proof or self._hang or self.repeat or self._trend

    def outlook(self) -> Outlook:
        """As of the last sample at which the loop went on."""
        samples, last = self._kept, self.last_sample
        if last and last["continues"] and samples[-1] is not last:
            # Two samples close together would give a noisy slope.
            samples = [*samples[:-1], last] if len(samples) > 8 else [*samples, last]
        return self._outlook_at(samples) if len(samples) >= 3 else Outlook()

    def forecast(self) -> Forecast | None:
        outlook = self.outlook()
        return None if outlook.trouble else outlook.forecast

    def remark(self, reason: str) -> Verdict | None:
        """What is odd about the way that the loop ended, if anything."""
        last = self.last_sample
        if reason == "max_iterations":
            detail = (
                f"reached its cap of {self.iteration:,} iterations before its condition was met"
            )
            names = (name for test in self.entered.get("tests", ()) for name in test["variables"])
            return Verdict(None, "cap_reached", self.iteration, detail, {}, tuple(names))
        if reason != "condition_false" or last is None or last["continues"]:
            return None
        return causes.explain_nan_ending(self.entered, last) or self._early_end()

    def _early_end(self) -> Verdict | None:
        forecast = (
            self.forecast() if self.iteration >= 20 and self.entered.get("kind") != "map" else None
        )
        if not forecast or forecast.is_upper_bound or forecast.misfit > 1e-4:
            return None
        if forecast.method == "counter" and len(self.samples[-1]["comparisons"]) > 1:
            return None  # It is the other comparison's job to end the loop before its count.
        if forecast.earliest < _EARLY_FACTOR * self.iteration:
            return None
        detail = (
            f"ended at iteration {self.iteration:,}, far earlier than the "
            f"{forecast.end:,.0f} that were forecast"
        )
        return Verdict(None, "ended_early", self.iteration, detail, {"forecast": forecast.end})

    def _outlook_at(self, samples: list[Event]) -> Outlook:
        if self._outlook is None or self._outlook[0] is not samples[-1]:
            self._outlook = samples[-1], condition_outlook(self._logic(samples[-1]), samples)
        return self._outlook[1]

    def _logic(self, sample: Event) -> Any:
        """If the log lacks the loop's start, a lone comparison that holds is taken for it all."""
        lone = sample["comparisons"][0] if len(sample["comparisons"]) == 1 else None
        return self.entered.get("logic", 0 if lone and holds(lone) else None)

    def _judge_trend(self, count: int) -> None:
        iteration, elapsed = self._kept[count - 1]["iteration"], self._kept[count - 1]["elapsed"]
        is_due = any(iteration >= trips and elapsed >= seconds for trips, seconds in PATIENCE)
        if elapsed < self._watch.grace or not is_due:
            return
        samples = self._kept[:count]
        outlook = self._outlook_at(samples)
        suspicion = causes.explain_trend(outlook, self.entered, samples, pace(samples))
        # A suspicion stands until there is progress to be seen, and not merely doubt.
        if suspicion is None and outlook.forecast and not outlook.trouble:
            self._trend = None
        elif suspicion and (not self._trend or _gravity(suspicion) > _gravity(self._trend)):
            self._trend = suspicion

    def _check_digest(self, event: Event) -> None:
        iteration, digest = event["iteration"], event["digest"]
        if digest is None:
            return
        if causes.is_provable(self.entered, event):
            if repeat := self._repeats.add(iteration, digest):
                self.repeat = causes.explain_repeat(repeat, self.entered, self.samples)
            return
        # A `for` loop's first comparison is its count, which always moves.
        comparisons = event["comparisons"][self.entered.get("kind") == "for" :]
        compared = [repr(x) if is_made(x) else None for x in comparisons]
        if self._motion.is_recent(iteration, digest, compared):
            self._forget_repeat()
        elif self.is_observed:
            self._check_recurrence(event)
        elif self.elapsed >= self._watch.grace:
            self._check_partial_digest(iteration, digest)

    def _check_partial_digest(self, iteration: int, digest: str) -> None:
        if self._confirmation is None:
            if repeat := self._repeats.add(iteration, digest):
                self._confirmation = Confirmation(repeat, iteration, digest)
        elif not self._confirmation.fits(iteration, digest):
            self._forget_repeat()
        elif self._confirmation.wanted is None and self.repeat is None:
            repeat = self._confirmation.repeat
            self.repeat = causes.explain_repeat(repeat, self.entered, self.samples)

    def _forget_repeat(self) -> None:
        self._repeats, self._recurrences = RepeatFinder(), RecurrenceFinder()
        self.repeat = self._confirmation = None

    def _check_recurrence(self, event: Event) -> None:
        repeat = self._recurrences.add(event["iteration"], event["digest"])
        if self._recurrences.has_moved_on:
            self.repeat = None
        elif repeat and self.elapsed >= self._watch.grace:
            # A short cycle may look like a fixed point for a while, but not the reverse.
            was_fixed = self.repeat is not None and self.repeat.evidence["period"] == 1
            if self.repeat is None or (was_fixed and repeat.period is None):
                self.repeat = causes.explain_repeat(repeat, self.entered, self.samples)

    def _check_hang(self, event: Event) -> None:
        op, last = event.get("waiting_on"), self.last_sample
        silence = self.elapsed - (last["elapsed"] if last else 0)
        # Until an iteration has finished, nothing says how long one should take.
        usual = (pace(self.samples) if last else 0) or self._watch.grace / 2
        if (
            op
            and not self._hang
            and silence > max(self._watch.grace, 2 * HEARTBEAT, _HANG_FACTOR * usual)
        ):
            detail = (
                f"no iteration has finished for {silence:.1f} s, as the op `{op['op']}` "
                f"({op['source']}) hangs"
            )
            self._hang = Verdict(
                "suspected", "op_hangs", self.iteration, detail, {**op, "seconds": silence}
            )


def _gravity(suspicion: Verdict) -> int:
    """Only a graver cause replaces a standing one, so that a suspicion does not flicker."""
    return {"diverging": 1, "nan_or_infinity": 2}.get(suspicion.cause, 0)
