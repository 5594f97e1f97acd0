"""Resumes a checkpoint in a program whose code or arguments have changed since."""

from collections.abc import Iterator, Mapping
from operator import length_hint
from typing import Any, NamedTuple, Protocol

from dataflow.errors import RestoreError
from dataflow.graph.nodes import For, Graph
from dataflow.scheduler.state.run_state import Iterations, RunState
from dataflow.storage.checkpoints import documents
from dataflow.storage.checkpoints.entries import GIVEN, LoopEntry
from dataflow.storage.checkpoints.external_state import CONSTANT, Inputs
from dataflow.storage.checkpoints.objects import filling_order, identity, is_iterator, put_back
from dataflow.storage.checkpoints.outlines import read_outline
from dataflow.storage.checkpoints.tracking import TrackedObjects
from dataflow.storage.checkpoints.translation import Translation, Untranslatable, catch_up
from dataflow.storage.codec import Decoder, Unknown, Unsavable
from dataflow.values.arrays import is_dense
from dataflow.values.handlers import Medium


class StoredRun(Protocol):
    """A checkpoint, in whichever format. `Resume` says what these are."""

    document: dict[str, Any]
    inputs: Inputs

    def objects_in(self, tracked: TrackedObjects, variable: str) -> dict[str, Any]: ...

    def touched_in(self, value: Any, touched: list[str] | None) -> list[str] | None: ...


class _Filling(NamedTuple):
    """An object, the part that has its saved contents, and its keys that were touched."""

    value: Any
    label: str
    part: Any
    touched: list[str] | None


class EditedResume:
    """The loops of one checkpoint, which wait for the code before them to run again."""

    def __init__(self, stored: StoredRun, arrays: list[Any], graph: Graph) -> None:
        self._stored, self._arrays, document = stored, arrays, stored.document
        self._roots = _present_constants(document, stored.inputs)
        self._filled: set[Any] = set()
        outlines = {key: read_outline(saved) for key, saved in document["outlines"].items()}
        records = [document, *(x for loop in document["entered"].values() for x in loop.values())]
        rebound = {
            key.strip("'") for x in records for keys in x["touched"].values() for key in keys
        }
        rebound |= {name.removeprefix("the global ") for name in document["changes"]}
        self._translation = Translation(graph, outlines, rebound)
        self.loops = self._translation.outermost(documents.read_state(document["state"]))

    def restore(self, entries: Mapping[str, LoopEntry]) -> dict[str, Iterations]:
        """The states of these loops, which have been entered. Their objects are filled too."""
        state = RunState(loops={key: self.loops.pop(key) for key in entries})
        fillings: list[_Filling] = []
        same: list[tuple[Any, Any]] = []
        lengths: list[tuple[Any, int]] = []
        for tracked, saved, known in self._records(entries):
            same += [(part, known[old]) for old, part in saved["objects"].items() if old in known]
            known = {
                old: value for old, value in known.items() if identity(value) not in self._filled
            }
            names = {
                old: name for old, x in known.items() if (name := tracked.names.get(identity(x)))
            }
            for old in names.keys() & saved.get("unsaved", ()):
                label = tracked.label(names[old])
                raise Untranslatable(f"what the loop has changed in {label} cannot be put back")
            lengths += [
                (known[old], tracked.lengths[names[old]] - taken)
                for old, taken in saved["taken"].items()
                if names.get(old) in tracked.lengths
            ]
            for old, part in saved["changes"].items():
                if old in names and not is_iterator(value := known[old]):
                    touched = self._stored.touched_in(value, saved["touched"].get(old))
                    fillings.append(_Filling(value, tracked.label(names[old]), part, touched))
        # A loop that gets its state later may have saved them too, and must not wind them back.
        self._filled |= {
            id(iterator) for iterator, length in lengths if length < length_hint(iterator)
        }
        self._filled |= {identity(filling.value) for filling in fillings}
        # An array is filled from a reading of its own, as in the other it stands for itself.
        for_arrays, for_others = self._decoder([]), self._decoder(same)
        for filling in sorted(fillings, key=lambda x: filling_order(x.value)):
            decoder = for_arrays if is_dense(filling.value) else for_others
            _fill(filling, *self._read(decoder, [filling.part]))
        self._read(for_others, [part for one in state.walk() for part in one.values.values()])
        documents.decode(state, for_others.get)
        for key, entry in entries.items():
            if isinstance((loop := self._translation.nodes[key]).op, For):
                catch_up(loop, state.loops[key], entry.cursor)
        for iterator, length in lengths:
            put_back(iterator, min(length, length_hint(iterator)))
        return state.loops

    def _records(
        self, entries: Mapping[str, LoopEntry]
    ) -> Iterator[tuple[TrackedObjects, dict[str, Any], dict[str, Any]]]:
        """What has entered the loops, what was saved of it, and its objects by their old names."""
        for key, entry in entries.items():
            records = self._stored.document["entered"].get(self._translation.old_keys[key], {})
            for variable, saved in records.items():
                tracked = entry.track_given() if variable == GIVEN else entry.objects.get(variable)
                if tracked:
                    known = self._stored.objects_in(tracked, variable)
                    yield tracked, saved, self._by_old_names(known) if variable == GIVEN else known

    def _by_old_names(self, known: dict[str, Any]) -> dict[str, Any]:
        found = {}
        for name, value in known.items():
            root, slash, path = name.partition("/")
            if root in self._roots or not root.startswith(CONSTANT):
                found[self._roots.get(root, root) + slash + path] = value
        return found

    def _decoder(self, same: list[tuple[Any, Any]]) -> Decoder:
        rows, known = self._stored.document["values"], self._by_old_names(self._stored.inputs.known)
        return Decoder(rows, self._arrays, known, Medium.CHECKPOINT, wanted=(), given=same)

    def _read(self, decoder: Decoder, parts: list[Any]) -> list[Any]:
        try:
            return decoder.read(parts)
        except Unknown as error:
            root = error.name.partition("/")[0]
            what = self._stored.document["labels"].get(root, "a function or a constant")
            raise Untranslatable(f"a loop holds {what}, which this code no longer has") from None


def _fill(filling: _Filling, saved: Any) -> None:
    value, label = filling.value, filling.label
    if is_dense(value) and not (
        is_dense(saved) and (saved.shape, saved.dtype) == (value.shape, value.dtype)
    ):
        raise Untranslatable(
            f"the loop has written into {label}, which now has another shape or type"
        )
    try:
        put_back(value, saved, filling.touched)
    except RestoreError:
        raise
    except (AttributeError, TypeError, ValueError, Unsavable) as error:
        raise Untranslatable(
            f"the loop has changed {label}, which is now of another kind"
        ) from error


def _present_constants(document: dict[str, Any], inputs: Inputs) -> dict[str, str]:
    """The checkpoint's names for this run's constants, which are found by their digests."""
    free: dict[str, list[str]] = {}
    for name, digest in inputs.digests.items():
        if name.startswith(CONSTANT) and "/" not in name:
            free.setdefault(digest, []).append(name)
    changed, found = {name.partition("/")[0] for name in document["changes"]}, {}
    for name, digest in document["inputs"].items():
        if not name.startswith(CONSTANT) or "/" in name:
            continue
        if free.get(digest):
            found[free[digest].pop(0)] = name
        elif name in changed:
            raise Untranslatable(
                f"the run had changed {document['labels'][name]}, and this code has nothing that "
                "starts out like it"
            )
    return found
