"""Decides whether a checkpoint fits a call, and starts the run from it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dataflow.errors import CheckpointError, FormatError, reading_file
from dataflow.scheduler.plan import Plan
from dataflow.scheduler.state.keys import Keys
from dataflow.scheduler.state.replay import ReplayingPropagator
from dataflow.scheduler.state.run_state import Iterations
from dataflow.scheduler.steps import FramePlan
from dataflow.storage.checkpoints import documents
from dataflow.storage.checkpoints.edits import EditedResume
from dataflow.storage.checkpoints.entries import GIVEN, LoopEntry
from dataflow.storage.checkpoints.external_state import Inputs
from dataflow.storage.checkpoints.folder import FORMAT
from dataflow.storage.checkpoints.objects import filling_order, identity, is_registered, put_back
from dataflow.storage.checkpoints.programs import Program
from dataflow.storage.checkpoints.tracking import Change, TrackedObjects
from dataflow.storage.checkpoints.translation import Untranslatable
from dataflow.storage.codec import Decoder
from dataflow.values.handlers import Medium

EntryOf = Callable[[FramePlan], LoopEntry]

_START_ANEW = "To start anew, give another folder or empty this one."


class Resume:
    """One checkpoint, read and made ready. Making it raises if it is damaged or does not fit.

    `earlier` is what this process's last run in the folder had changed when it stopped. The older
    formats have subclasses.
    """

    can_follow_edits = True

    def __init__(
        self,
        path: Path,
        content: tuple[dict[str, Any], list[Any]],
        program: Program,
        earlier: Mapping[Any, Change],
        *,
        fuse: bool,
        optimize: bool,
        allow_changes: bool,
    ) -> None:
        self._path, (self.document, arrays) = path, content
        program, self.plan, digest = self.find_plan(program, fuse=fuse, optimize=optimize)
        program.earlier = earlier
        self.program, self.inputs = program, self.find_inputs(program)
        with self._reading():
            problem = self._difference(digest)
            gaps = [*self.document.get("gaps", ())]
            self.blas_threads = int(self.document["blas_threads"])
        if problem and not (allow_changes and self.can_follow_edits):
            way_on = ", or pass allow_changes=True to go on in this one" * self.can_follow_edits
            raise CheckpointError(
                f"{path} is a checkpoint {problem}. Make the same call to resume it{way_on}. "
                f"{_START_ANEW}",
                "mismatch",
            )
        if gaps and not allow_changes:
            raise CheckpointError(
                f"{path} is not whole: {gaps[0]}. If no result depends on that, pass "
                f"allow_changes=True. Otherwise pass its class to df.register_type. {_START_ANEW}",
                "unsavable",
            )
        if problem and (program.form != "pruned" or earlier):
            self.program = program = Program(
                program.source, program.arguments, program.rules, regions=program.regions
            )
            self.plan = program.plan(fuse=fuse, optimize=optimize)
            self.inputs = self.find_inputs(program)
        _ = program.external  # It must be seen before anything is put back.
        with self._reading():
            self.edited = EditedResume(self, arrays, program.graph) if problem else None
            rows, known = self.document["values"], self.inputs.known
            self._decoder = Decoder(rows, arrays, known, Medium.CHECKPOINT, wanted=())

    # What depends on the format.

    def find_plan(
        self, program: Program, *, fuse: bool, optimize: bool
    ) -> tuple[Program, Plan, str]:
        """The program and the plan to go on in, and the digest that identifies them."""
        return program, program.plan(fuse=fuse, optimize=optimize), program.digest

    def find_inputs(self, program: Program) -> Inputs:
        external = program.external
        return Inputs(external.known, external.digests, external.labels)

    def objects_in(self, tracked: TrackedObjects, variable: str) -> dict[str, Any]:
        """What has entered a loop in one variable, by the names that the file would give it."""
        return tracked.known

    def touched_in(self, value: Any, touched: list[str] | None) -> list[str] | None:
        """The keys of an object that take their saved items, given those that the file lists."""
        return touched

    def reached(self, keys: Keys) -> dict[str, int]:
        """How far each outermost loop is, by its name."""
        return keys.reached(documents.read_state(self.document["state"]).loops)

    def start_exactly(self, propagator: ReplayingPropagator, entry_of: EntryOf) -> None:
        with self._applying():
            state = documents.read_state(self.document["state"])
            self.decode([part for one in state.walk() for part in one.values.values()])
            documents.decode(state, self._decoder.get)
            self._inherit_changes(propagator.keys, entry_of)
        propagator.root.states = {0: state}
        propagator.start(self.program.arguments)

    # The rest.

    def start(self, propagator: ReplayingPropagator, entry_of: EntryOf) -> None:
        if self.edited:
            propagator.awaited = set(self.edited.loops)
            return propagator.start(self.program.arguments)
        with self._applying():
            self._put_back()
        return self.start_exactly(propagator, entry_of)

    def restore(self, entries: dict[str, LoopEntry]) -> dict[str, Iterations]:
        """After an edit: the states of the loops that have been entered."""
        assert self.edited is not None
        with self._applying():
            return self.edited.restore(entries)

    def decode(self, parts: Sequence[Any]) -> list[Any]:
        with self._applying():
            return self._decoder.read(parts)

    def _put_back(self) -> None:
        """Each object is filled before the next is decoded, as rebuilding one may read others."""
        known, changes, external = (
            self.inputs.known,
            self.document["changes"],
            self.program.external,
        )
        for change in external.moved_on.values():
            for first in change.undo:
                put_back(change.value, first)
        for name in sorted(changes, key=lambda name: filling_order(known[name])):
            value, touched = known[name], None
            if is_registered(value):
                touched = self.touched_in(value, self.document["touched"][name]) or []
                if name in external.moved_on:
                    touched += external.touched(name, external.moved_on[name]) or []
            put_back(value, self.decode([changes[name]])[0], touched)

    def _inherit_changes(self, keys: Keys, entry_of: EntryOf) -> None:
        """What a loop had changed counts in later checkpoints too."""
        for loop in keys.loops:
            for variable, saved in self.document["entered"].get(keys.of_loop(loop), {}).items():
                if not (saved["changes"] or saved.get("unsaved")):
                    continue
                if variable == GIVEN:
                    tracked = entry_of(loop).track_given()
                else:
                    tracked = entry_of(loop).track(
                        variable, *self.decode([saved["objects"][variable]])
                    )
                objects = self.objects_in(tracked, variable)
                names = {old: tracked.names.get(identity(x), old) for old, x in objects.items()}
                changed = [*saved["changes"], *saved.get("unsaved", ())]
                touched = {names.get(old, old): x for old, x in saved["touched"].items()}
                tracked.inherit([names.get(old, old) for old in changed], touched)
                for old, taken in saved["taken"].items():
                    if names.get(old) in tracked.lengths:
                        tracked.lengths[names[old]] += taken

    def _difference(self, digest: str) -> str | None:
        document, inputs, name = self.document, self.inputs, self.plan.signature.name
        if document["graph"] != digest:
            is_namesake = document["function"] == name
            other = "with other code or arguments" if is_namesake else f"and not of {name}"
            return f"of another graph: {document['function']}, {other}"
        for key, expected in document["inputs"].items():
            if inputs.digests.get(key) != expected:
                label = inputs.labels.get(key) or document.get("labels", {}).get(key, key)
                return f"for other inputs: {label} of {name} differs"
        external = self.program.external
        for key, change in external.moved_on.items():
            if not (change.undo or key in document["changes"]):
                return (
                    f"for other inputs: the stopped run first changed {external.path_of(key)} "
                    "after it, and that cannot be undone, so give a new one"
                )
        return None

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Any error but a refusal means that the file is damaged."""
        try:
            with reading_file(str(self._path), FORMAT.name):
                yield
        except Untranslatable as reason:
            raise self._misfit(reason) from None

    @contextlib.contextmanager
    def _applying(self) -> Iterator[None]:
        """The objects may be half filled by now, so it is too late to fall back on another file."""
        try:
            yield
        except CheckpointError:
            raise
        except Untranslatable as reason:
            raise self._misfit(reason) from None
        except Exception as error:
            is_worded = isinstance(error, FormatError)
            why = str(error) if is_worded else f"Rebuilding its values raised {error!r:.200}."
            raise CheckpointError(
                f"{self._path} cannot be resumed. {why} {_START_ANEW}", "mismatch"
            ) from (error.__cause__ if is_worded else error)

    def _misfit(self, reason: Untranslatable) -> CheckpointError:
        return CheckpointError(
            f"{self._path} does not fit the changed code: {reason}. Undo that change to resume "
            f"it. {_START_ANEW}",
            "mismatch",
        )
