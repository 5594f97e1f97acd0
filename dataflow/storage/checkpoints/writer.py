"""Makes the document of a checkpoint. docs/checkpoints.md describes the format."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from dataflow.analysis.descriptions import value_text
from dataflow.errors import CheckpointError
from dataflow.graph.nodes import While
from dataflow.scheduler.state.keys import Keys
from dataflow.scheduler.state.run_state import RunState
from dataflow.storage.checkpoints.documents import write_state
from dataflow.storage.checkpoints.entries import GIVEN, LoopEntry
from dataflow.storage.checkpoints.external_state import CONSTANT
from dataflow.storage.checkpoints.objects import contents
from dataflow.storage.checkpoints.outlines import LOOP, outline
from dataflow.storage.checkpoints.programs import Program
from dataflow.storage.checkpoints.tracking import TrackedObjects
from dataflow.storage.codec import Encoder, Unsavable
from dataflow.values.abstract_types import is_immutable
from dataflow.values.arrays import is_dense
from dataflow.values.handlers import Medium


def write_checkpoint(
    program: Program, state: RunState, entries: Mapping[str, LoopEntry], keys: Keys
) -> tuple[dict[str, Any], list[Any]]:
    """The document and its arrays. Raises `CheckpointError` at a value that cannot be saved."""
    external, graph = program.external, program.graph
    assert graph.signature is not None
    encoder = Encoder(external.known, Medium.CHECKPOINT)

    def encode(key: str, value: Any) -> Any:
        return _named(lambda: encoder.add(value), lambda: _describe(key, keys))

    changes = _ChangeWriter(external, encoder)
    running = {key for one in state.walk() for key in one.loops}
    loops = (node for node in graph.nodes if running.intersection(node.keys))
    outlines = {x.keys[0]: [*outline(x.op.graphs)] for x in loops if isinstance(x.op, While)}
    document = {
        "function": graph.signature.name,
        "graph": program.digest,
        "form": program.form,
        "rules": program.rules.names,
        "inputs": external.digests,
        "labels": {
            name: label
            for name, label in external.labels.items()
            if not (name.startswith(CONSTANT) and is_immutable(external.known[name]))
        },
        "state": write_state(state, encode),
        "outlines": {"": [x for x in outline([graph]) if x.kind == LOOP], **outlines},
        **changes.of(external),
        "entered": {
            key: {name: changes.entered(x, name) for name, x in entry.objects.items()}
            for key, entry in entries.items()
        },
    }
    document["values"], arrays = encoder.finish()
    return document, arrays


class _ChangeWriter:
    """Writes the contents of the objects that have changed, once for all who track them."""

    def __init__(self, external: TrackedObjects, encoder: Encoder) -> None:
        self._external, self._encoder = external, encoder
        self._parts: dict[int, Any] = {}

    def of(self, tracked: TrackedObjects) -> dict[str, Any]:
        names = tracked.changed()
        touched = tracked.touched(names)
        # What cannot be saved inside a registered object is left to its `restore`.
        left = [x for x in names if x in tracked.owners and not self._can_save(tracked.known[x])]
        for owner, attribute in map(tracked.owners.__getitem__, left):
            touched.get(owner, []).append(attribute)
        parts = {name: self._part(tracked, name) for name in names if name not in left}
        return {"changes": parts, "touched": touched}

    def entered(self, tracked: TrackedObjects, name: str) -> dict[str, Any]:
        saved = self.of(tracked)
        if saved["changes"] and name != GIVEN:
            _named(lambda: self._encoder.add(tracked.known[name]), lambda: name)
        own = {inner: x for inner, x in tracked.known.items() if id(x) not in self._external.names}
        parts = {inner: self._encoder.find(value) for inner, value in own.items()}
        saved["objects"] = {inner: part for inner, part in parts.items() if part}
        saved["taken"] = {
            inner: length - operator.length_hint(tracked.known[inner])
            for inner, length in tracked.lengths.items()
        }
        return saved

    def _part(self, tracked: TrackedObjects, name: str) -> Any:
        value = tracked.known[name]
        if id(value) not in self._parts:
            is_own_array = is_dense(value) and id(value) not in self._external.names
            self._parts[id(value)] = _named(
                lambda: self._encoder.add(value if is_own_array else contents(value)),
                lambda: tracked.labels.get(name, name),
            )
        return self._parts[id(value)]

    def _can_save(self, value: Any) -> bool:
        try:
            if not is_dense(value):
                Encoder(self._external.known, Medium.CHECKPOINT).add(contents(value))
        except Unsavable:
            return False
        return True


def _named(encode: Callable[[], Any], label: Callable[[], str]) -> Any:
    try:
        return encode()
    except Unsavable as error:
        raise CheckpointError(
            f"The run cannot be saved: {label()} is or holds a {error.kind}. A checkpoint takes "
            "numbers, strings, arrays, sparse matrices and random generators, in tuples, lists, "
            "dicts, sets and dataclasses. Make that object outside the run, or inside the one op "
            "that uses it, or pass its class to df.register_type. For an iterator, give a list.",
            "unsavable",
        ) from None


def _describe(key: str, keys: Keys) -> str:
    """The graph knows only the variables that loops carry, so the line shows the others."""
    node = keys.source_of(key)
    line = f" in `{node.source.code:.100}`" if node.source.code else ""
    return f"{value_text(node, 1)}{line} ({node.source}) in {keys.homes[node]}"
