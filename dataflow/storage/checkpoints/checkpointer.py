"""One run's checkpoints: whose they are, and how they are written and read."""

import contextlib
import os
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from dataflow import events
from dataflow.errors import CheckpointError, FormatError, TooNewError
from dataflow.frontend.conversion.rules import ALL, Rules
from dataflow.graph.nodes import Graph
from dataflow.scheduler.codegen.regions import RegionRule
from dataflow.scheduler.plan import Plan
from dataflow.scheduler.state.checkpointing import Postponed
from dataflow.scheduler.state.keys import Keys
from dataflow.scheduler.state.replay import ReplayingPropagator
from dataflow.scheduler.state.run_state import RunState
from dataflow.scheduler.steps import FramePlan, Step
from dataflow.scheduler.threads import blas
from dataflow.scheduler.threads.run_context import RunContext, Snapshot
from dataflow.storage.checkpoints.entries import LoopEntry
from dataflow.storage.checkpoints.folder import Folder
from dataflow.storage.checkpoints.format_1 import Format1Resume
from dataflow.storage.checkpoints.format_2 import Format2Resume
from dataflow.storage.checkpoints.objects import identity
from dataflow.storage.checkpoints.programs import Program
from dataflow.storage.checkpoints.resuming import Resume
from dataflow.storage.checkpoints.tracking import Change, Readings
from dataflow.storage.checkpoints.writer import Untimely, write_checkpoint

GraphMaker = Callable[[Rules], tuple[Graph, list[Any]]]
"""Gives a run's graph under some rules of conversion, and its parameters' values."""

_OLDER_FORMATS = {1: Format1Resume, 2: Format2Resume}
_REMEMBERED = 16
_left_changed: OrderedDict[Path, dict[Any, Change]] = OrderedDict()
"""By folder: the objects that this process's last run there had changed when it stopped. The very
same objects may be given again, as they are put back anyway."""
_TORCHS_GENERATOR = "the generator of torch"
_drawing: weakref.WeakSet["Checkpointer"] = weakref.WeakSet()
"""The live runs during which PyTorch's global generator has moved on."""


class Checkpointer:
    """The `CheckpointSink` that keeps one run's checkpoints in a folder.

    Until `prepare` is called it does nothing, as for a run whose work is all done elsewhere.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        emit: Callable[..., Any],
        context: RunContext,
        *,
        allow_changes: bool,
        is_leased: bool = False,
    ) -> None:
        self.folder = Folder.at(path)
        self._is_borrowed = self.folder is path
        """Whether this run does the work of another, which has claimed the folder."""
        self._emit, self._allow_changes = emit, allow_changes
        self._context, self._is_leased = context, is_leased
        self._first_context: Snapshot
        self._unsaved_settings: list[str] = []
        self._gaps: set[str] = set()
        self._last_good: Path | None = None
        self._threads: int | None = None
        self._has_damaged = self._has_been_unsavable = False
        self._delay_cause, self._has_been_delayed = "", False
        self._program: Program | None = None
        self._plan: Plan
        self._keys: Keys
        self._entries: dict[str, LoopEntry] = {}
        self._resume: Resume | None = None

    def read_rules(self) -> Rules:
        """The rules of conversion of the run that is to be resumed. A new run has them all."""
        self._claim()
        with contextlib.suppress(OSError):  # `prepare` reports what is wrong with the files.
            for path in self.folder.files():
                with contextlib.suppress(FormatError):
                    return Rules.only(self.folder.read(path)[0].get("rules", ()))
        return ALL

    def prepare(
        self, make: GraphMaker, *, fuse: bool, optimize: bool, regions: RegionRule | None
    ) -> tuple[Plan, list[Any]]:
        """The plan and its arguments, for the newest checkpoint that is whole, or for a new run."""
        self._claim()
        with self.folder.trying("read"):
            files = self.folder.files()
        for path in files:
            try:
                with self.folder.trying("read"):
                    document, arrays = self.folder.read(path)
            except TooNewError as error:
                raise CheckpointError(str(error), "newer") from None
            except FormatError as error:
                self._pass_over(path, error)
                continue
            rules = Rules.only(document.get("rules", ()))
            program = Program(*make(rules), rules, document.get("form", "pruned"), regions)
            options = {"fuse": fuse, "optimize": optimize, "allow_changes": self._allow_changes}
            earlier = _left_changed.get(self.folder.path, {})
            kind = _OLDER_FORMATS.get(document["version"], Resume)
            try:
                resume = kind(path, (document, arrays), program, earlier, **options)
            except FormatError as error:
                self._pass_over(path, error)
                continue
            self._pin(resume.blas_threads, path)
            self._program, self._plan = resume.program, resume.plan
            self._resume, self._last_good = resume, path
            break
        else:
            self._program = Program(*make(ALL), ALL, regions=regions)
            self._plan = self._program.plan(fuse=fuse, optimize=optimize)
            self._threads = blas.pin(None if self._plan.is_sequential else 1)
        assert self._program is not None
        if any(node.op.is_effect for node in self._plan.positions):
            _ = self._program.external  # It must be seen before the run changes it.
        return self._plan, self._program.arguments

    # As the executor's sink.

    def start(self, propagator: ReplayingPropagator, arguments: list[Any]) -> None:
        resume, self._keys = self._resume, propagator.keys
        self._first_context = self._context.snapshot()
        if resume and resume.edited is None:
            self._note_unsaved(resume.document.get("unsaved_settings", ()))
        if resume and self.folder.path not in _left_changed:
            for label in resume.document.get("tallies", ()):
                self._warn(
                    f"An op adds to {label}, which nothing in the run reads. That is an effect, "
                    "so it lacks what was added before the checkpoint. To have it saved, pass it "
                    "to the op as an argument."
                )
            for label in resume.document.get("caches", ()):
                self._warn(
                    f"The cache of {label} is not saved. If that function draws random numbers, it "
                    "now draws others. To have them saved, keep them in a dict."
                )
        if resume is None:
            propagator.start(arguments)
        elif resume.edited is None:
            self._resume = None  # It holds all the saved values.
            self._report(events.CHECKPOINT_RESUMED, "info", resume.reached(self._keys))
            resume.start(propagator, self._entry)
        else:
            if not resume.edited.loops:
                self._warn(f"No loop was running in {self._last_good}, so this code starts anew.")
            resume.start(propagator, self._entry)

    def entered(self, loop: FramePlan, enter: Step, value: Any) -> None:
        if self._program:
            self._entry(loop).take(enter, value)

    def unpark(self, propagator: ReplayingPropagator) -> None:
        assert self._resume is not None and self._resume.edited is not None
        entries = {self._keys.of_loop(x.plan): self._entry(x.plan) for x in propagator.parked}
        loops = self._resume.restore(entries)
        self._resume = self._resume if self._resume.edited.loops else None
        self._report(events.CHECKPOINT_RESUMED, "info", self._keys.reached(loops), changed=True)
        propagator.unpark(loops)

    def save(self, state: RunState, *, can_wait: bool) -> bool:
        if self._program is None:
            return True
        started = time.perf_counter()
        self._entries = {key: x for key, x in self._entries.items() if key not in state.done}
        try:
            document, arrays = write_checkpoint(self._program, state, self._entries, self._keys)
        except CheckpointError as error:
            if can_wait and isinstance(error, Untimely):
                self._delay_cause = str(error)
                raise Postponed from None
            self._refuse(error)
            return False
        self._note_unsaved(self._context.snapshot().changes_since(self._first_context))
        if _TORCHS_GENERATOR in document["changes"]:
            self._note_drawing()
        for gap in set(document["gaps"]) - self._gaps:
            self._gaps.add(gap)
            self._warn(
                f"The checkpoints are not whole: {gap}. A resume will need allow_changes=True, "
                "unless you pass its class to df.register_type."
            )
        document["unsaved_settings"] = self._unsaved_settings
        with self.folder.trying("write"):
            self.folder.claim()
            document["blas_threads"] = self._threads
            self._last_good = self.folder.write(document, arrays, keep=self._last_good)
            size = self._last_good.stat().st_size
        iterations, duration = self._keys.reached(state.loops), time.perf_counter() - started
        self._report(events.CHECKPOINT_SAVED, "debug", iterations, bytes=size, duration=duration)
        return True

    def warn_of_delay(self) -> None:
        if not self._has_been_delayed:
            self._has_been_delayed = True
            self._warn(
                f"A checkpoint waits for the outermost loop's iteration. {self._delay_cause}"
            )

    def end(self, *, is_done: bool) -> None:
        try:
            self._tidy(is_done)
        finally:
            if not self._is_borrowed:
                self.folder.release()

    def _claim(self) -> None:
        """A folder that cannot be made is no error until there is a checkpoint to write."""
        if not self._is_leased:
            with contextlib.suppress(OSError):
                self.folder.claim()

    def _tidy(self, is_done: bool) -> None:
        """A run that is done has no use for its checkpoints, and the next must not find them."""
        _drawing.discard(self)
        if self._threads is not None:
            blas.unpin()
        if is_done and self._resume and self._resume.edited and self._resume.edited.loops:
            self._warn(
                f"The changed code never came to a loop that was running in {self._last_good}."
            )
        program, self._program, self._entries, self._resume = self._program, None, {}, None
        if self._last_good is None and not self._has_damaged:
            return
        _left_changed.pop(self.folder.path, None)
        if is_done and not self._is_leased:
            try:
                with self.folder.trying("remove"):
                    self.folder.clear()
            except CheckpointError as error:
                self._warn(str(error))
        elif program and not is_done:
            changes = program.external.changes(Readings()).values()
            _left_changed[self.folder.path] = {identity(x.value): x for x in changes}
            if len(_left_changed) > _REMEMBERED:
                _left_changed.popitem(last=False)

    def _pin(self, threads: int, path: Path) -> None:
        self._threads = blas.pin(threads)
        if self._threads != threads:
            raise CheckpointError(
                f"{path} needs {threads} BLAS threads to give the same bits, and another run has "
                f"pinned this process to {self._threads}. Resume it when that run has ended.",
                "blas",
            )

    def _entry(self, loop: FramePlan) -> LoopEntry:
        program = self._program
        assert program is not None
        if (key := self._keys.of_loop(loop)) not in self._entries:
            self._entries[key] = LoopEntry(loop, lambda: program.external)
        return self._entries[key]

    # What it says.

    def _refuse(self, error: CheckpointError) -> None:
        """Converting more of a function must not make it fail where it would have run as one op."""
        if not self._plan.has_speculative_loop:
            raise CheckpointError(str(error), error.cause) from None
        if not self._has_been_unsavable:
            self._has_been_unsavable = True
            self._warn(
                f"{error} The run goes on, without checkpoints for as long as it holds that."
            )

    def _note_unsaved(self, settings: Iterable[str]) -> None:
        for setting in settings:
            if setting not in self._unsaved_settings:
                self._unsaved_settings.append(setting)
                self._warn(
                    f"The run has changed {setting}. A checkpoint does not hold that, so a resumed "
                    "run goes on without the change. Make it before you start the run."
                )

    def _note_drawing(self) -> None:
        if self not in _drawing and len(_drawing) > 0:
            self._warn(
                "Another run in this process uses PyTorch's global generator too, so what each "
                "draws depends on their timing. Run one at a time, or pass generators of their own."
            )
        _drawing.add(self)

    def _pass_over(self, path: Path, error: FormatError) -> None:
        cause, self._has_damaged = error.__cause__ or error, True
        self._warn(f"{path} is damaged ({cause!r:.100}), so the run goes on from before it.")

    def _report(self, name: str, level: str, iterations: dict[str, int], **fields: Any) -> None:
        self._emit(name, level, path=str(self._last_good), iterations=iterations, **fields)

    def _warn(self, message: str) -> None:
        self._emit(events.CHECKPOINT_WARNING, "warning", message=message)
