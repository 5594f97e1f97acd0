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
from dataflow.storage.checkpoints.external_state import CONSTANT, ExternalState
from dataflow.storage.checkpoints.objects import Place, contents, identity, is_random
from dataflow.storage.checkpoints.outlines import LOOP, outline
from dataflow.storage.checkpoints.programs import Program
from dataflow.storage.checkpoints.tracking import Readings, TrackedObjects, Way
from dataflow.storage.codec import Encoder, Unsavable
from dataflow.values.abstract_types import is_immutable
from dataflow.values.arrays import is_dense
from dataflow.values.handlers import Medium

_CHANNELS = ("SimpleQueue", "_local")
"""As a rule, these only take a run's progress, or its scratch work."""


class Untimely(CheckpointError):
    """A refusal that may not hold between two iterations of the outermost loops."""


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
    gaps = changes.unread()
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
        **changes.given(gaps),
        "entered": {
            key: {name: changes.entered(x, name) for name, x in entry.objects.items()}
            for key, entry in entries.items()
        },
    }
    document["values"], arrays = encoder.finish()
    return document, arrays


class _ChangeWriter:
    """Writes the contents of the objects that have changed, once for all who track them."""

    def __init__(self, external: ExternalState, encoder: Encoder) -> None:
        self._external, self._encoder = external, encoder
        self._parts: dict[int, Any] = {}
        self._now = Readings()

    def unread(self) -> list[str]:
        """The given objects whose state cannot be read. Raises unless the run can do without."""
        gaps = []
        for name, kind in self._external.uncomparable():
            path = self._external.path_of(name)
            gaps.append(f"{path} is or holds a {kind}, whose state cannot be read")
            if self._external.routes[name].way is Way.GRAPH and kind not in _CHANNELS:
                raise CheckpointError(
                    f"The run cannot be saved: {gaps[-1]}. So a resumed run could neither tell it "
                    "from another nor undo a change in it. Pass its class, or that of an object "
                    "around it, to df.register_type. For an iterator, give a list.",
                    "unsavable",
                )
        return gaps

    def given(self, gaps: list[str]) -> dict[str, Any]:
        """What the run has changed of the objects that it was given, and what is left out."""
        external = self._external
        saved, failures = self._changes(external)
        for name, error in failures.items():
            subject = f"the run has changed {external.path_of(name)}, which"
            way, is_variable = external.routes[name].way, type(external.known[name]) is Place
            if way is Way.GRAPH or error.is_passing:
                raise _refusal(subject, error)
            # A pure op can only be keeping a cache, and a log that is opened late is opened again.
            if not (way is Way.PURE_OP or (error.is_outside and is_variable)):
                gaps.append(f"{subject} is or holds a {error.kind} that no checkpoint can hold")
        if any(is_random(external.known[name]) for name in saved["changes"]):
            saved["caches"] = external.grown_caches()
        tallies = external.tallies.changes(self._now)
        return saved | {"tallies": sorted(set(map(external.tallies.label, tallies))), "gaps": gaps}

    def entered(self, tracked: TrackedObjects, variable: str) -> dict[str, Any]:
        """What a loop has changed of the objects that entered it. Only an edit needs that."""
        saved, failures = self._changes(tracked)
        saved["unsaved"] = [*failures]
        if (saved["changes"] or failures) and variable != GIVEN:
            _named(lambda: self._encoder.add(tracked.known[variable]), lambda: variable)
        own = {
            name: x for name, x in tracked.known.items() if identity(x) not in self._external.names
        }
        parts = {name: self._encoder.find(value) for name, value in own.items()}
        saved["objects"] = {name: part for name, part in parts.items() if part}
        saved["taken"] = {
            name: length - operator.length_hint(tracked.known[name])
            for name, length in tracked.lengths.items()
        }
        return saved

    def _changes(self, tracked: TrackedObjects) -> tuple[dict[str, Any], dict[str, Unsavable]]:
        parts, touched, failures = {}, {}, {}
        left: list[tuple[str, Any]] = []
        for name, change in tracked.changes(self._now).items():
            try:
                parts[name] = self._part(change.value)
            except Unsavable as error:
                if owner := tracked.routes[name].owner:
                    left.append(owner)
                else:
                    failures[name] = error
                continue
            if (keys := tracked.touched(name, change)) is not None:
                touched[name] = keys
        for name, attribute in left:  # Inside a registered object, that is left to its `restore`.
            touched.get(name, []).append(repr(attribute))
        return {"changes": parts, "touched": touched}, failures

    def _part(self, value: Any) -> Any:
        if id(value) not in self._parts:
            is_own_array = is_dense(value) and id(value) not in self._external.names
            self._parts[id(value)] = self._encoder.add(value if is_own_array else contents(value))
        return self._parts[id(value)]


def _named(encode: Callable[[], Any], label: Callable[[], str]) -> Any:
    try:
        return encode()
    except Unsavable as error:
        raise _refusal(label(), error) from None


def _refusal(subject: str, error: Unsavable) -> CheckpointError:
    way_out = error.way_out or (
        "Make that object inside the one op that uses it, or pass its class to df.register_type. "
        "A lock, or a file that is only written, may be made outside the run. For an iterator, "
        "give a list."
    )
    return (Untimely if error.is_passing else CheckpointError)(
        f"The run cannot be saved: {subject} is or holds a {error.kind}, which no checkpoint can "
        f"hold. {way_out}",
        "unsavable",
    )


def _describe(key: str, keys: Keys) -> str:
    """The graph knows only the variables that loops carry, so the line shows the others."""
    node = keys.source_of(key)
    line = f" in `{node.source.code:.100}`" if node.source.code else ""
    return f"{value_text(node, 1)}{line} ({node.source}) in {keys.homes[node]}"
