"""Slots: where values from several places meet, as after a branch or at the head of a loop."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from dataflow.backends.native.ir.builder import INT, IRBuilder
from dataflow.backends.native.ir.instructions import Instr, MutableCell
from dataflow.backends.native.kinds import ArrayLayout, NativeType, NoNativeForm, covers
from dataflow.backends.native.translation.symbols import (
    MemoryRoot,
    Stored,
    TaggedUnion,
    field_types,
    fields_of,
    from_fields,
    kind_of_symbol,
)

_MAX_KINDS = 4
_MAX_WIDENINGS = 6


@dataclass(eq=False)
class Phi:
    """What one slot may hold. It outlasts an attempt: attempts go on until none adds to it."""

    kinds: list[NativeType] = field(default_factory=list)
    roots: frozenset[MemoryRoot] = frozenset()
    widenings: int = 0
    is_read: bool = False
    """This attempt has relied on its kinds and roots."""


class SlotTable:
    """One attempt's slots: a tag, and the fields for each kind, in local variables."""

    def __init__(self, ir: IRBuilder, phis: dict[Hashable, Phi]) -> None:
        self._ir, self._phis = ir, phis
        self._cells: dict[Hashable, list[MutableCell]] = {}
        self.is_stale = False
        """A slot has grown since it was read, so there must be another attempt."""
        self.carried: list[Phi] = []
        """The variables of the loops around the present node."""
        self.escaping: set[MemoryRoot] = set()
        """The roots of the results, and of all loops' variables."""
        for phi in phis.values():
            phi.is_read = False

    def __getitem__(self, key: Hashable) -> Phi:
        return self._phis.setdefault(key, Phi())

    def admit(self, phi: Phi, kind: NativeType, roots: frozenset[MemoryRoot]) -> int:
        """Returns the tag for a kind. Arrays of changing lengths share one."""
        before = [*phi.kinds], phi.roots
        phi.roots |= roots
        tag = next((i for i, other in enumerate(phi.kinds) if covers(other, kind)), None)
        if tag is None:
            tag = _make_room(phi, kind)
        self.is_stale |= phi.is_read and before != (phi.kinds, phi.roots)
        return tag

    def assign(self, phi: Phi, value: Any) -> None:
        ir = self._ir
        if isinstance(value, TaggedUnion):
            for tag, option in enumerate(value.options):
                with ir.only_if(value.tag.equals(tag)):
                    self.assign(phi, option)
            return
        roots = value.roots if isinstance(value, Stored) else frozenset()
        tag = self.admit(phi, kind_of_symbol(value), roots)
        self.put(phi, ir.constant(tag), tag, fields_of(value, phi.kinds[tag]))

    def put(self, phi: Phi, tag: Instr, option: int, fields: list[Instr]) -> None:
        self._ir.set(self._tag(phi), tag)
        for cell, value in zip(self._fields(phi, phi.kinds[option]), fields, strict=True):
            self._ir.set(cell, value)

    def read(self, phi: Phi) -> Any:
        """A copy of the slot's value, which later assignments leave alone."""
        ir, phi.is_read = self._ir, True
        options = tuple(
            from_fields(ir, kind, [*map(ir.get, self._fields(phi, kind))], phi.roots)
            for kind in phi.kinds
        )
        return options[0] if len(options) == 1 else TaggedUnion(ir.get(self._tag(phi)), options)

    def holders(self, root: MemoryRoot) -> list[Instr]:
        """The addresses, in the loops' variables, that may lie in a buffer."""
        return [
            self._ir.get(self._fields(phi, kind)[0])
            for phi in self.carried
            if root in phi.roots
            for kind in phi.kinds
            if isinstance(kind, ArrayLayout)
        ]

    def _tag(self, phi: Phi) -> MutableCell:
        return self._cells.setdefault(phi, [MutableCell(INT)])[0]

    def _fields(self, phi: Phi, kind: NativeType) -> list[MutableCell]:
        return self._cells.setdefault((phi, kind), [*map(MutableCell, field_types(kind))])


def _make_room(phi: Phi, kind: NativeType) -> int:
    for tag, other in enumerate(phi.kinds):
        if isinstance(kind, ArrayLayout) and isinstance(other, ArrayLayout) and kind.is_like(other):
            joined = other.joined(kind)
            if joined.varying and phi.widenings < _MAX_WIDENINGS:
                phi.kinds[tag], phi.widenings = joined, phi.widenings + 1
                phi.is_read = True  # Earlier assignments went to the narrower kind's fields.
                return tag
    if len(phi.kinds) == _MAX_KINDS or phi.widenings == _MAX_WIDENINGS:
        raise NoNativeForm("a variable keeps changing its type or its shape")
    phi.kinds.append(kind)
    return len(phi.kinds) - 1
