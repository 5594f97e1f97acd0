"""Decides whether a checkpoint fits a call, and starts the run from it."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dataflow.errors import CheckpointError, RestoreError, reading_file
from dataflow.scheduler.state.keys import Keys
from dataflow.scheduler.state.replay import ReplayingPropagator
from dataflow.scheduler.state.run_state import Iterations
from dataflow.scheduler.steps import FramePlan
from dataflow.storage.checkpoints import documents, format_1
from dataflow.storage.checkpoints.edits import EditedResume
from dataflow.storage.checkpoints.entries import GIVEN, LoopEntry
from dataflow.storage.checkpoints.folder import FORMAT
from dataflow.storage.checkpoints.objects import is_registered, is_same
from dataflow.storage.checkpoints.programs import Program
from dataflow.storage.checkpoints.translation import Untranslatable
from dataflow.storage.codec import Decoder
from dataflow.values.handlers import Medium

EntryOf = Callable[[FramePlan], LoopEntry]

_START_ANEW = "To start anew, give another folder or empty this one."


class MovedOn(NamedTuple):
    """The objects that a stopped run of this process has changed, maybe since its checkpoint."""

    objects: dict[str, Any]
    touched: dict[str, list[str]]


class Resume:
    """One checkpoint, read and made ready. Making it raises if it is damaged or does not fit."""

    def __init__(
        self,
        path: Path,
        content: tuple[dict[str, Any], list[Any]],
        program: Program,
        moved_on: MovedOn,
        *,
        fuse: bool,
        optimize: bool,
        allow_changes: bool,
    ) -> None:
        document, arrays = content
        self._moved_on = moved_on
        self._path, self._document, self._is_old = path, document, document["version"] == 1
        if self._is_old:
            program, plan, self._external = format_1.find_plan(document, program, fuse, optimize)
        else:
            plan, self._external = program.plan(fuse=fuse, optimize=optimize), program.external
        digest = format_1.plan_digest(plan) if self._is_old else program.digest
        with self._reading():
            problem = self._difference(digest, plan.signature.name)
        if problem and (self._is_old or not allow_changes):
            way_on = "" if self._is_old else ", or pass allow_changes=True to go on in this one"
            raise CheckpointError(
                f"{path} is a checkpoint {problem}. Make the same call to resume it{way_on}. "
                f"{_START_ANEW}",
                "mismatch",
            )
        if problem and program.form != "pruned":
            program = Program(program.source, program.arguments, program.rules)
            plan = program.plan(fuse=fuse, optimize=optimize)
        self.program, self.plan, self.edited = program, plan, None
        external = program.external  # It must be seen before anything is put back.
        with self._reading():
            self.blas_threads = int(document["blas_threads"])
            if problem:
                self.edited = EditedResume(document, arrays, program.graph, external)
            else:
                known = self._external.known
                self._decoder = Decoder(document["values"], arrays, known, Medium.CHECKPOINT)

    def reached(self, keys: Keys) -> dict[str, int]:
        """How far each outermost loop is, by its name."""
        if self._is_old:
            return format_1.iterations(self._document["layout"])
        return keys.reached(documents.read_state(self._document["state"]).loops)

    def not_put_back(self) -> list[str]:
        """What is given again as a stopped run left it, though the checkpoint lacks its past."""
        objects, external = self._moved_on.objects, self._external
        return [
            external.labels.get(name, name)
            for name in objects.keys() - self._document["changes"].keys()
            if name not in external.owners and is_same(objects[name], external.known.get(name))
        ]

    def start(self, propagator: ReplayingPropagator, entry_of: EntryOf) -> None:
        document = self._document
        if not self.edited:
            with self._refusing():
                self._put_back()
        if self._is_old:
            values = [*map(self._decoder.get, document["state"])]
            return format_1.Restoration(propagator, values).fill(document["layout"])
        if self.edited:
            propagator.awaited = set(self.edited.loops)
        else:
            self._inherit_changes(propagator, entry_of)
            propagator.root.states = {0: documents.read_state(document["state"])}
            documents.decode(propagator.root.states[0], self._decoder.get)
        return propagator.start(self.program.arguments)

    def restore(self, entries: dict[str, LoopEntry]) -> dict[str, Iterations]:
        """After an edit: the states of the loops that have been entered."""
        assert self.edited is not None
        with self._refusing():
            return self.edited.restore(entries)

    def _put_back(self) -> None:
        """Registered objects come last, as their `restore` may read the others."""
        external, changes = self._external, self._document["changes"]
        for name in sorted(changes, key=lambda name: is_registered(external.known[name])):
            touched = None
            if is_registered(external.known[name]):
                touched = self._document["touched"][name] + self._moved_on.touched.get(name, [])
            external.put_back(name, self._decoder.get(changes[name]), touched)

    def _inherit_changes(self, propagator: ReplayingPropagator, entry_of: EntryOf) -> None:
        """Later checkpoints are held to the same start as the first run's."""
        document, keys = self._document, propagator.keys
        self._external.digests = document["inputs"]
        self._external.inherit(document["changes"], document["touched"])
        for loop in keys.loops:
            for name, saved in document["entered"].get(keys.of_loop(loop), {}).items():
                if not saved["changes"]:
                    continue
                if name == GIVEN:
                    tracked = entry_of(loop).track_given()
                else:
                    tracked = entry_of(loop).track(name, self._decoder.get(saved["objects"][name]))
                tracked.inherit(saved["changes"], saved["touched"])
                for inner in tracked.lengths.keys() & saved["taken"].keys():
                    tracked.lengths[inner] += saved["taken"][inner]

    def _difference(self, digest: str, name: str) -> str | None:
        document, external, moved_on = self._document, self._external, self._moved_on.objects
        if document["graph"] != digest:
            is_namesake = document["function"] == name
            other = "with other code or arguments" if is_namesake else f"and not of {name}"
            return f"of another graph: {document['function']}, {other}"
        for key, expected in document["inputs"].items():
            if external.digests.get(key) != expected and not external.is_among(key, moved_on):
                return f"for other inputs: {external.labels.get(key, key)} of {name} differs"
        return None

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except RestoreError as error:
            message = f"{self._path} cannot be resumed. {error}"
            raise CheckpointError(message, "mismatch") from error.__cause__
        except Untranslatable as reason:
            raise CheckpointError(
                f"{self._path} does not fit the changed code: {reason}. Undo that change to resume "
                f"it. {_START_ANEW}",
                "mismatch",
            ) from None

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """Any other error means that the file is damaged."""
        with self._refusing(), reading_file(str(self._path), FORMAT.name):
            yield
