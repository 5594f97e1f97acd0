"""Runs that are saved after a few steps, and then die."""

import itertools

from support import PATIENCE, UpAfter

import dataflow as df
from dataflow.scheduler.tuning import Tuning

_STEP = 1e-6
"""The seconds that pass each time that the scheduler looks at the clock."""


class Crash(BaseException):
    pass


class Recorder:
    """The log of a run that is left to end."""

    def __init__(self):
        self.events = []

    def bind(self): ...

    def debug(self, **event):
        self.events.append(event)

    info = warning = debug


class Crashes(Recorder):
    """The log of such runs. Each gets further than the last before it is saved."""

    def __init__(self, steps=12, growth=12, drains=False):
        self.steps, self.growth, self.drains = steps, growth, drains
        self.events, self.saved = [], []

    def once(self, function, *args, checkpoint, **options):
        """One run. It raises `Crash`, unless it ends before its first checkpoint."""
        steps, ticks = self.steps + self.growth * len(self.saved) ** 2, itertools.count()
        tuning = Tuning(
            clock=lambda: next(ticks) * _STEP,
            checkpoint_interval=steps * _STEP,
            patience=1.0 if self.drains else 0.0,
            pause_flag=lambda: UpAfter(2 + (steps - self.steps) // 4),
        )
        options.update(checkpoint=checkpoint, timeout=PATIENCE, log=self, _tuning=tuning)
        return df.run(function, *args, **options)

    def through(self, function, arguments, folder, each=dict, **options):
        """The result, after as many crashes as it takes. `each` gives each run's own options."""
        for _ in range(500):
            try:
                return self.once(function, *arguments(), checkpoint=folder, **options, **each())
            except Crash:
                pass
        raise AssertionError("The run makes no progress.")

    def debug(self, **event):
        self.events.append(event)
        if event["event"] == "checkpoint.saved":
            self.saved.append(event)
            raise Crash

    info = warning = debug


def all_settings():
    """A function that gives another combination of `fuse` and `optimize` each time."""
    pairs = [(1, 1), (0, 0), (1, 0), (0, 1), (0, 1), (1, 1), (1, 1), (1, 0), (0, 0), (0, 1), (1, 0)]
    return itertools.cycle({"fuse": bool(a), "optimize": bool(b)} for a, b in pairs).__next__
