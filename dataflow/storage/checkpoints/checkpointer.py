"""One run's checkpoints: whose they are, and how they are written and read."""

import contextlib
import functools
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dataflow import events
from dataflow.errors import (
    CheckpointError,
    FormatError,
    TooNewError,
    UnregisteredError,
    reading_file,
)
from dataflow.frontend.conversion.rules import ALL, Rules
from dataflow.graph.nodes import Graph
from dataflow.scheduler.plan import Plan
from dataflow.scheduler.state.keys import Keys
from dataflow.scheduler.state.replay import ReplayingPropagator
from dataflow.scheduler.state.run_state import Iterations, RunState
from dataflow.scheduler.steps import FramePlan, Step
from dataflow.scheduler.threads import blas
from dataflow.storage.checkpoints import documents, format_1
from dataflow.storage.checkpoints.edits import EditedResume
from dataflow.storage.checkpoints.entries import LoopEntry
from dataflow.storage.checkpoints.external_state import ExternalState
from dataflow.storage.checkpoints.folder import FORMAT, Folder
from dataflow.storage.checkpoints.objects import is_iterator
from dataflow.storage.checkpoints.programs import Program
from dataflow.storage.checkpoints.translation import Untranslatable
from dataflow.storage.checkpoints.writer import write_checkpoint
from dataflow.storage.codec import Decoder
from dataflow.values.handlers import Medium

GraphMaker = Callable[[Rules], tuple[Graph, list[Any]]]
"""Gives a run's graph under some rules of conversion, and its parameters' values."""

_REMEMBERED = 16
_left_changed: OrderedDict[Path, dict[str, Any]] = OrderedDict()
"""By folder: the objects that this process's last run there had changed when it stopped. The very
same objects may be given again, as they are put back anyway."""


class Checkpointer:
    """The `CheckpointSink` that keeps one run's checkpoints in a folder.

    Until `prepare` is called it does nothing, as for a run whose work is all done elsewhere.
    """

    def __init__(
        self, path: str | os.PathLike[str], emit: Callable[..., Any], *, allow_changes: bool
    ) -> None:
        self._folder, self._emit, self._allow_changes = Folder(path), emit, allow_changes
        self._last_good: Path | None = None
        self._threads: int | None = None
        self._has_damaged = self._has_been_unsavable = False
        self._program: Program | None = None
        self._plan: Plan
        self._keys: Keys
        self._entries: dict[str, LoopEntry] = {}
        self._resume: Callable[[ReplayingPropagator, list[Any]], None] | None = None
        self._edited: EditedResume | None = None

    def read_rules(self) -> Rules:
        """The rules of conversion of the run that is to be resumed. A new run has them all."""
        with contextlib.suppress(OSError):  # `prepare` reports what is wrong with the files.
            for path in self._folder.files():
                with contextlib.suppress(FormatError):
                    return Rules.only(self._folder.read(path)[0].get("rules", ()))
        return ALL

    def prepare(self, make: GraphMaker, *, fuse: bool, optimize: bool) -> tuple[Plan, list[Any]]:
        """The plan and its arguments, for the newest checkpoint that is whole, or for a new run."""
        with self._folder.trying("read"):
            files = self._folder.files()
        for path in files:
            try:
                with self._folder.trying("read"):
                    document, arrays = self._folder.read(path)
            except TooNewError as error:
                raise CheckpointError(str(error), "newer") from None
            except FormatError as error:
                self._pass_over(path, error)
                continue
            rules = Rules.only(document.get("rules", ()))
            program = Program(*make(rules), rules, document.get("form", "pruned"))
            try:
                self._load(path, document, arrays, program, fuse, optimize)
                break
            except FormatError as error:
                self._pass_over(path, error)
        else:
            self._program = Program(*make(ALL), ALL)
            self._plan = self._program.plan(fuse=fuse, optimize=optimize)
            self._threads = blas.pin(None if self._plan.is_sequential else 1)
        assert self._program is not None
        if any(node.op.is_effect for node in self._plan.positions):
            _ = self._program.external  # It must be seen before the run changes it.
        return self._plan, self._program.arguments

    # As the executor's sink.

    def start(self, propagator: ReplayingPropagator, arguments: list[Any]) -> None:
        resume, self._resume, self._keys = self._resume, None, propagator.keys
        if resume:
            resume(propagator, arguments)
        else:
            propagator.start(arguments)

    def entered(self, loop: FramePlan, enter: Step, value: Any) -> None:
        if self._program:
            self._entry(loop).take(enter, value)

    def unpark(self, propagator: ReplayingPropagator) -> None:
        assert self._edited is not None and self._last_good is not None
        entries = {self._keys.of_loop(x.plan): self._entry(x.plan) for x in propagator.parked}
        with _refusing_edit(self._last_good):
            loops = self._edited.restore(entries)
        self._report(events.CHECKPOINT_RESUMED, "info", self._iterations(loops), changed=True)
        propagator.unpark(loops)

    def save(self, state: RunState) -> bool:
        if self._program is None:
            return True
        started = time.perf_counter()
        self._entries = {key: x for key, x in self._entries.items() if key not in state.done}
        try:
            document, arrays = write_checkpoint(self._program, state, self._entries, self._keys)
        except CheckpointError as error:
            self._refuse(error)
            return False
        with self._folder.trying("write"):
            document["blas_threads"] = self._threads
            self._last_good = self._folder.write(document, arrays, keep=self._last_good)
            size = self._last_good.stat().st_size
        iterations, duration = self._iterations(state.loops), time.perf_counter() - started
        self._report(events.CHECKPOINT_SAVED, "debug", iterations, bytes=size, duration=duration)
        return True

    def end(self, *, is_done: bool) -> None:
        """A run that is done has no use for its checkpoints, and the next must not find them."""
        if self._threads is not None:
            blas.unpin()
        if is_done and self._edited and self._edited.loops:
            self._warn(
                f"The changed code never came to a loop that was running in {self._last_good}."
            )
        program, self._program, self._entries, self._edited = self._program, None, {}, None
        if self._last_good is None and not self._has_damaged:
            return
        _left_changed.pop(self._folder.path, None)
        if is_done:
            try:
                with self._folder.trying("remove"):
                    self._folder.clear()
            except CheckpointError as error:
                self._warn(str(error))
        elif program and (changed := program.external.changed()):
            objects = {name: program.external.known[name] for name in changed}
            # An iterator cannot be wound back.
            _left_changed[self._folder.path] = {
                name: value for name, value in objects.items() if not is_iterator(value)
            }
            if len(_left_changed) > _REMEMBERED:
                _left_changed.popitem(last=False)

    # Resuming.

    def _load(
        self,
        path: Path,
        document: dict[str, Any],
        arrays: list[Any],
        program: Program,
        fuse: bool,
        optimize: bool,
    ) -> None:
        """Make ready to resume from one file, or refuse the checkpoint of another call."""
        if document["version"] == 1:
            program, plan, external = format_1.find_plan(document, program, fuse, optimize)
            digest = format_1.plan_digest(plan)
        else:
            plan, external = program.plan(fuse=fuse, optimize=optimize), program.external
            digest = program.digest
        with _reading(path):
            problem = self._difference(document, digest, plan.signature.name, external)
        if problem and not (self._allow_changes and document["version"] > 1):
            raise _mismatch(path, problem, may_change=document["version"] > 1)
        if problem and program.form != "pruned":
            program = Program(program.source, program.arguments, program.rules)
            plan = program.plan(fuse=fuse, optimize=optimize)
        _ = program.external  # Before anything is put back.
        self._program, self._plan = program, plan
        with _reading(path):
            if problem:
                with _refusing_edit(path):
                    self._edited = EditedResume(document, arrays, program.graph, program.external)
                self._resume = self._resume_edited
            else:
                decoder = Decoder(document["values"], arrays, external.known, Medium.CHECKPOINT)
                resume = self._resume_format_1 if document["version"] == 1 else self._resume_exactly
                self._resume = functools.partial(resume, document, decoder, external)
            self._pin(document["blas_threads"], path)
        self._last_good = path

    def _difference(
        self, document: dict[str, Any], digest: str, name: str, external: ExternalState
    ) -> str | None:
        if document["graph"] != digest:
            is_namesake = document["function"] == name
            other = "with other code or arguments" if is_namesake else f"and not of {name}"
            return f"of another graph: {document['function']}, {other}"
        ours = _left_changed.get(self._folder.path, {})
        for key, expected in document["inputs"].items():
            if external.digests.get(key) != expected and not external.is_among(key, ours):
                return f"for other inputs: {external.labels.get(key, key)} of {name} differs"
        return None

    def _resume_exactly(
        self,
        document: dict[str, Any],
        decoder: Decoder,
        external: ExternalState,
        propagator: ReplayingPropagator,
        arguments: list[Any],
    ) -> None:
        for name, part in document["changes"].items():
            external.put_back(name, decoder.get(part))
        # Later checkpoints are held to the same start as the first run's.
        external.digests = document["inputs"]
        external.inherit(document["changes"], document["touched"])
        for loop in self._keys.loops:
            for name, saved in document["entered"].get(self._keys.of_loop(loop), {}).items():
                if saved["changes"]:
                    tracked = self._entry(loop).track(name, decoder.get(saved["objects"][name]))
                    tracked.inherit(saved["changes"], saved["touched"])
        state = documents.read_state(document["state"])
        documents.decode(state, decoder.get)
        self._report(events.CHECKPOINT_RESUMED, "info", self._iterations(state.loops))
        propagator.root.states = {0: state}
        propagator.start(arguments)

    def _resume_format_1(
        self,
        document: dict[str, Any],
        decoder: Decoder,
        external: ExternalState,
        propagator: ReplayingPropagator,
        arguments: list[Any],
    ) -> None:
        for name, part in document["changes"].items():
            external.put_back(name, decoder.get(part))
        self._report(events.CHECKPOINT_RESUMED, "info", format_1.iterations(document["layout"]))
        format_1.Restoration(propagator, [*map(decoder.get, document["state"])]).fill(
            document["layout"]
        )

    def _resume_edited(self, propagator: ReplayingPropagator, arguments: list[Any]) -> None:
        assert self._edited is not None
        if not self._edited.loops:
            self._warn(
                f"No loop was running in {self._last_good}, so the changed code starts anew."
            )
        propagator.awaited = set(self._edited.loops)
        propagator.start(arguments)

    def _pin(self, threads: int, path: Path) -> None:
        self._threads = blas.pin(threads)
        if self._threads != threads:
            raise CheckpointError(
                f"{path} needs {threads} BLAS threads to give the same bits, and another run has "
                f"pinned this process to {self._threads}. Resume it when that run has ended.",
                "blas",
            )

    def _entry(self, loop: FramePlan) -> LoopEntry:
        assert self._program is not None
        if (key := self._keys.of_loop(loop)) not in self._entries:
            self._entries[key] = LoopEntry(
                loop, self._program.external.names if loop.writes else ()
            )
        return self._entries[key]

    # What it says.

    def _iterations(self, loops: dict[str, Iterations]) -> dict[str, int]:
        """How far each of these outermost loops is, by its name."""
        names = {self._keys.of_loop(loop): loop.name for loop in self._keys.loops}
        return {names[key]: min(iterations) for key, iterations in loops.items()}

    def _refuse(self, error: CheckpointError) -> None:
        """Converting more of a function must not make it fail where it would have run as one op."""
        if not self._plan.has_speculative_loop:
            raise error
        if not self._has_been_unsavable:
            self._has_been_unsavable = True
            self._warn(
                f"{error} The run goes on, without checkpoints for as long as it holds that."
            )

    def _pass_over(self, path: Path, error: FormatError) -> None:
        cause, self._has_damaged = error.__cause__ or error, True
        self._warn(f"{path} is damaged ({cause!r:.100}), so the run goes on from before it.")

    def _report(self, name: str, level: str, iterations: dict[str, int], **fields: Any) -> None:
        self._emit(name, level, path=str(self._last_good), iterations=iterations, **fields)

    def _warn(self, message: str) -> None:
        self._emit(events.CHECKPOINT_WARNING, "warning", message=message)


def _mismatch(path: Path, problem: str, *, may_change: bool) -> CheckpointError:
    way_on = ", or pass allow_changes=True to take its loops' variables into this one"
    return CheckpointError(
        f"{path} is a checkpoint {problem}. Make the same call to resume it"
        f"{way_on if may_change else ''}. To start anew, give another folder or empty this one.",
        "mismatch",
    )


@contextlib.contextmanager
def _refusing_edit(path: Path) -> Iterator[None]:
    try:
        yield
    except Untranslatable as reason:
        raise CheckpointError(
            f"{path} does not fit the changed code: {reason}. Undo that change to resume it. To "
            "start anew, give another folder or empty this one.",
            "mismatch",
        ) from None


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """A refusal is no damage."""
    try:
        with reading_file(str(path), FORMAT.name):
            yield
    except UnregisteredError as error:
        raise CheckpointError(f"{path} cannot be resumed. {error}", "mismatch") from None
    except FormatError as error:
        raise error.__cause__ if isinstance(error.__cause__, CheckpointError) else error from None
