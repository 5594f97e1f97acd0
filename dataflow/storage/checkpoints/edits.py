"""Resumes a checkpoint in a program whose code or arguments have changed since."""

from collections.abc import Iterator, Mapping
from operator import length_hint
from typing import Any

from dataflow.errors import RestoreError
from dataflow.graph.nodes import For, Graph
from dataflow.scheduler.state.run_state import Iterations, RunState
from dataflow.storage.checkpoints import documents
from dataflow.storage.checkpoints.entries import GIVEN, LoopEntry
from dataflow.storage.checkpoints.external_state import CONSTANT, ExternalState
from dataflow.storage.checkpoints.objects import is_iterator, is_registered, refill
from dataflow.storage.checkpoints.outlines import read_outline
from dataflow.storage.checkpoints.tracking import TrackedObjects
from dataflow.storage.checkpoints.translation import Translation, Untranslatable, catch_up
from dataflow.storage.codec import Decoder, Unknown
from dataflow.values.arrays import is_dense
from dataflow.values.handlers import Medium

_Change = tuple[TrackedObjects, str, Any, list[str] | None]
"""An object by its name, the part that has its saved contents, and its keys that were touched."""


class EditedResume:
    """The loops of one checkpoint, which wait for the code before them to run again."""

    def __init__(
        self, document: dict[str, Any], arrays: list[Any], graph: Graph, external: ExternalState
    ) -> None:
        self._document, self._arrays, self._external = document, arrays, external
        self._names = _present_names(document, external)
        self._filled: set[int] = set()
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
        changes: list[_Change] = []
        same: list[tuple[Any, Any]] = []
        lengths: list[tuple[Any, int]] = []
        for tracked, saved, names in self._records(entries):
            known = {old: tracked.known[new] for old, new in names.items()}
            same += [(part, known[old]) for old, part in saved["objects"].items() if old in known]
            known = {old: value for old, value in known.items() if id(value) not in self._filled}
            lengths += [
                (known[old], tracked.lengths[names[old]] - taken)
                for old, taken in saved["taken"].items()
                if old in known and names[old] in tracked.lengths
            ]
            changes += [
                (tracked, names[old], part, saved["touched"].get(old))
                for old, part in saved["changes"].items()
                if old in known and not is_iterator(known[old])
            ]
        # A loop that gets its state later may have saved them too, and must not wind them back.
        self._filled |= {
            id(iterator) for iterator, length in lengths if length < length_hint(iterator)
        }
        self._filled |= {id(tracked.known[name]) for tracked, name, _, _ in changes}
        # An array is filled from a reading of its own, as in the other it stands for itself.
        arrays = [change for change in changes if is_dense(change[0].known[change[1]])]
        contents = self._decoder([part for _, _, part, _ in arrays], [])
        for change in arrays:
            _put_back(change, contents)
        others = [x for x in changes if not is_dense(x[0].known[x[1]])]
        wanted = [part for one in state.walk() for part in one.values.values()]
        decoder = self._decoder(wanted + [part for _, _, part, _ in others], same)
        documents.decode(state, decoder.get)
        # A cursor reads its list as the checkpoint had it, and may take from a saved iterator.
        for change in sorted(others, key=lambda x: is_registered(x[0].known[x[1]])):
            _put_back(change, decoder)
        for key, entry in entries.items():
            if isinstance((loop := self._translation.nodes[key]).op, For):
                catch_up(loop, state.loops[key], entry.cursor)
        for iterator, length in lengths:
            refill(iterator, min(length, length_hint(iterator)))
        return state.loops

    def _records(
        self, entries: Mapping[str, LoopEntry]
    ) -> Iterator[tuple[TrackedObjects, dict[str, Any], dict[str, str]]]:
        """What has entered the loops, what was saved of it, and its names now by those then."""
        for key, entry in entries.items():
            records = self._document["entered"].get(self._translation.old_keys[key], {})
            for variable, saved in records.items():
                tracked = entry.track_given() if variable == GIVEN else entry.objects.get(variable)
                names = {}
                for old in [*saved["objects"], *saved["changes"], *saved["taken"]]:
                    root, slash, path = old.partition("/")
                    new = self._names.get(root, root) + slash + path if variable == GIVEN else old
                    if tracked and new in tracked.known:
                        names[old] = new
                if tracked:
                    yield tracked, saved, names

    def _decoder(self, wanted: list[Any], same: list[tuple[Any, Any]]) -> Decoder:
        known = {old: self._external.known[new] for old, new in self._names.items()}
        rows = self._document["values"]
        try:
            return Decoder(rows, self._arrays, known, Medium.CHECKPOINT, wanted=wanted, given=same)
        except Unknown as error:
            what = self._document["labels"].get(error.name, "a function or a constant")
            raise Untranslatable(f"a loop holds {what}, which this code no longer has") from None


def _put_back(change: _Change, decoder: Decoder) -> None:
    tracked, name, part, touched = change
    value, saved = tracked.known[name], decoder.get(part)
    if is_dense(value) and not (
        is_dense(saved) and (saved.shape, saved.dtype) == (value.shape, value.dtype)
    ):
        raise Untranslatable(
            f"the loop has written into {tracked.labels[name]}, which now has another shape or type"
        )
    try:
        tracked.put_back(name, saved, touched)
    except RestoreError:
        raise
    except (TypeError, ValueError) as error:
        label = tracked.labels.get(name, name)
        raise Untranslatable(
            f"the loop has changed {label}, which is now of another kind"
        ) from error


def _present_names(document: dict[str, Any], external: ExternalState) -> dict[str, str]:
    """What this run calls the checkpoint's external objects. A constant is found by its digest."""
    names = {name: name for name in external.known if not name.startswith(CONSTANT)}
    free: dict[str, list[str]] = {}
    for name, digest in external.digests.items():
        if name.startswith(CONSTANT):
            free.setdefault(digest, []).append(name)
    for name, digest in document["inputs"].items():
        if name.startswith(CONSTANT) and free.get(digest):
            names[name] = free[digest].pop(0)
        elif name.startswith(CONSTANT) and name in document["changes"]:
            raise Untranslatable(
                f"the run had changed {document['labels'][name]}, and this code has nothing that "
                "starts out like it"
            )
    return names
