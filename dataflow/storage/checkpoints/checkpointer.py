"""One run's checkpoints: whose they are, and how they are written and read."""

import contextlib
import hashlib
import os
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from dataflow import events
from dataflow.errors import CheckpointError, FormatError, TooNewError, reading_file
from dataflow.frontend.conversion import rules
from dataflow.ops.base import Call, Slot
from dataflow.scheduler.plan import Plan
from dataflow.scheduler.snapshots import Snapshot
from dataflow.scheduler.threads import blas
from dataflow.storage.checkpoints.external_state import ExternalState
from dataflow.storage.checkpoints.folder import FORMAT, Folder
from dataflow.storage.checkpoints.objects import contents, is_iterator
from dataflow.storage.codec import Decoder, Encoder, Unsavable
from dataflow.values import nests

_REMEMBERED = 16
_left_changed: OrderedDict[Path, dict[str, Any]] = OrderedDict()
"""By folder: the objects that this process's last run there had changed when it stopped. The very
same objects may be given again, as they are put back anyway."""


class Checkpointer:
    """The `CheckpointSink` that keeps one run's checkpoints in a folder."""

    def __init__(self, path: str | os.PathLike[str], emit: Callable[..., Any]) -> None:
        self._folder = Folder(path)
        self._emit = emit
        self._last_good: Path | None = None
        self._threads: int | None = None
        self._found: ExternalState | None = None
        self._identity = ""
        self._rules = rules.ALL
        self._has_damaged = self._has_been_unsavable = False
        self._plan: Plan
        self._arguments: list[Any] = []

    def read_rules(self) -> rules.Rules:
        """The rules of conversion of the run that is to be resumed. A new run has them all."""
        with contextlib.suppress(OSError):  # `begin` reports what is wrong with the files.
            for path in self._folder.files():
                with contextlib.suppress(FormatError):
                    self._rules = rules.Rules.only(self._folder.read(path)[0].get("rules", ()))
                    break
        return self._rules

    def begin(self, plan: Plan, arguments: list[Any]) -> Snapshot | None:
        self._plan, self._arguments = plan, arguments
        if any(node.op.is_effect for node in plan.positions):
            self._external_state()  # They must be seen before the run changes them.
        try:
            for path in self._folder.files():
                if snapshot := self._try(path):
                    return snapshot
        except OSError as error:
            raise disk_error(self._folder, "read", error) from error
        self._threads = blas.pin(None if plan.is_sequential else 1)
        return None

    def save(self, snapshot: Snapshot) -> bool:
        started, external_state = time.perf_counter(), self._external_state()
        encoder, changes = Encoder(external_state.known, is_running=True), external_state.changed()
        labels = snapshot.labels + [partial(external_state.labels.get, x, x) for x in changes]
        references: list[Any] = []
        values = [*snapshot.values, *(external_state.known[name] for name in changes)]
        for value, label in zip(values, labels, strict=True):
            try:
                is_change = len(references) >= len(snapshot.values)
                references.append(encoder.add(contents(value) if is_change else value))
            except Unsavable as error:
                self._refuse(
                    f"The run cannot be saved: {label()} is or holds a {error.kind}. A checkpoint "
                    "takes numbers, strings, arrays, sparse matrices and random generators, in "
                    "tuples, lists, dicts, sets and dataclasses. Make that object outside the run, "
                    "or inside the one op that uses it. For an iterator, give a list."
                )
                return False
        rows, arrays = encoder.finish()
        document = {
            "function": self._plan.signature.name,
            "graph": self._graph_digest(),
            "rules": self._rules.names,
            "inputs": external_state.digests,
            "blas_threads": self._threads,
            "layout": snapshot.layout,
            "state": references[: len(snapshot.values)],
            "changes": dict(zip(changes, references[len(snapshot.values) :], strict=True)),
            "values": rows,
        }
        try:
            self._last_good = self._folder.write(document, arrays, keep=self._last_good)
            size = self._last_good.stat().st_size
        except OSError as error:
            raise disk_error(self._folder, "write", error) from error
        fields = {"bytes": size, "duration": time.perf_counter() - started}
        self._report(events.CHECKPOINT_SAVED, "debug", snapshot, fields)
        return True

    def end(self, *, is_done: bool) -> None:
        """A run that is done has no use for its checkpoints, and the next must not find them."""
        if self._threads is not None:
            blas.unpin()
        external_state, self._found, self._arguments = self._found, None, []
        if self._last_good is None and not self._has_damaged:
            return
        _left_changed.pop(self._folder.path, None)
        if is_done:
            try:
                self._folder.clear()
            except OSError as error:
                self._warn(str(disk_error(self._folder, "remove", error)))
        elif external_state and (changed := external_state.changed()):
            objects = {name: external_state.known[name] for name in changed}
            # An iterator cannot be wound back.
            _left_changed[self._folder.path] = {
                name: value for name, value in objects.items() if not is_iterator(value)
            }
            if len(_left_changed) > _REMEMBERED:
                _left_changed.popitem(last=False)

    def _refuse(self, message: str) -> None:
        """Converting more of a function must not make it fail where it would have run as one op."""
        if not self._plan.has_speculative_loop:
            raise CheckpointError(message, "unsavable") from None
        if not self._has_been_unsavable:
            self._has_been_unsavable = True
            self._warn(
                f"{message} The run goes on, without checkpoints for as long as it holds that."
            )

    def _external_state(self) -> ExternalState:
        self._found = self._found or ExternalState(self._plan, self._arguments)
        return self._found

    def _try(self, path: Path) -> Snapshot | None:
        external_state = self._external_state()
        try:
            document, arrays = self._folder.read(path)
            self._check(document, path)
            with reading_file(str(path), FORMAT.name):
                decoder = Decoder(document["values"], arrays, external_state.known, is_running=True)
        except TooNewError as error:
            raise CheckpointError(str(error), "newer") from None
        except FormatError as error:
            cause, self._has_damaged = error.__cause__ or error, True
            self._warn(f"{path} is damaged ({cause!r:.100}), so the run goes on from before it.")
            return None
        self._pin(document["blas_threads"], path)
        changes = {name: decoder.get(part) for name, part in document["changes"].items()}
        external_state.put_back(changes, document["inputs"])
        snapshot = Snapshot(document["layout"], [*map(decoder.get, document["state"])])
        self._last_good = path
        self._report(events.CHECKPOINT_RESUMED, "info", snapshot, {})
        return snapshot

    def _check(self, document: dict[str, Any], path: Path) -> None:
        """Refuse the checkpoint of another call."""
        external_state, name = self._external_state(), self._plan.signature.name
        ours = _left_changed.get(self._folder.path, {})
        if document["graph"] != self._graph_digest():
            is_namesake = document["function"] == name
            other = "with other code, arguments or options" if is_namesake else f"and not of {name}"
            problem = f"of another graph: {document['function']}, {other}"
        else:
            differing = (
                key
                for key, expected in document["inputs"].items()
                if external_state.digests.get(key) != expected
                and not external_state.is_among(key, ours)
            )
            if (key := next(differing, None)) is None:
                return
            problem = f"for other inputs: {external_state.labels.get(key, key)} of {name} differs"
        raise CheckpointError(
            f"{path} is a checkpoint {problem}. Make the same call to resume it. To start anew, "
            "give another folder or empty this one.",
            "mismatch",
        )

    def _pin(self, threads: int, path: Path) -> None:
        self._threads = blas.pin(threads)
        if self._threads != threads:
            raise CheckpointError(
                f"{path} needs {threads} BLAS threads to give the same bits, and another run has "
                f"pinned this process to {self._threads}. Resume it when that run has ended.",
                "blas",
            )

    def _graph_digest(self) -> str:
        """It covers what a layout refers to, and not the lines that the code stands on."""
        if not self._identity:
            plan, hasher = self._plan, hashlib.sha256()
            for node, position in plan.positions.items():
                wires = [(plan.positions[value.node], value.port) for value in node.inputs]
                waits = sorted((plan.positions[value.node], value.port) for value in node.after)
                errstate = sorted((getattr(node.op, "errstate", None) or {}).items())
                shape = node.op.kind, wires, waits, position in plan.steps, errstate
                hasher.update(repr((shape, _outline(node.op))).encode(errors="replace"))
            for frame in plan.frames.values():
                if frame.fusion:
                    sites = [
                        [x[-1].node.name for x in site] for site in plan.code.loop(frame).saved[1:]
                    ]
                    hasher.update(repr((frame.name, sites)).encode(errors="replace"))
            self._identity = hasher.hexdigest()[:32]
        return self._identity

    def _report(self, name: str, level: str, snapshot: Snapshot, fields: dict[str, Any]) -> None:
        self._emit(
            name, level, path=str(self._last_good), iterations=snapshot.iterations(), **fields
        )

    def _warn(self, message: str) -> None:
        self._emit(events.CHECKPOINT_WARNING, "warning", message=message)


def disk_error(folder: Folder, action: str, error: OSError) -> CheckpointError:
    return CheckpointError(
        f"Cannot {action} a checkpoint in {folder.path}: {error.strerror or error}. "
        "Those before it are unharmed. Make room, or give a folder that can be written.",
        "disk",
    )


def _outline(op: Any) -> Any:
    """Where a call's inputs go among its arguments. The others count as external state."""
    if not isinstance(op, Call):
        return None
    template = op.args, dict(op.kwargs)
    return nests.map_leaves(lambda leaf: leaf if type(leaf) is Slot else None, template)
