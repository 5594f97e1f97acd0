"""Keeps track of which local variable of a generated function holds which value."""

from collections import Counter
from collections.abc import Iterable

from dataflow.graph.nodes import Value


class Registers:
    """A value lives in a register until its last use. Several may share one: they are the same."""

    def __init__(self) -> None:
        self.uses: Counter[Value] = Counter()
        self.places: dict[Value, str] = {}
        self.holders: Counter[str] = Counter()
        self.wishes: dict[Value, str] = {}
        """Where a value will have to be in the end. Putting it there at once spares a move."""
        self.reserved: set[str] = set()
        """The registers that some value wishes for, which others leave alone."""
        self._count = 0

    @property
    def live(self) -> list[str]:
        return [name for name, count in self.holders.items() if count]

    def values_in(self, name: str) -> list[Value]:
        """The values in a register that are still to be used."""
        return [v for v, place in self.places.items() if place == name and self.uses[v] > 0]

    def new(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def choose(self, value: Value, freed: Iterable[str] = (), taken: Iterable[str] = ()) -> str:
        """A free register: the value's wish, or one that has just been `freed`, or a new one."""
        spare = (name for name in freed if name not in self.reserved)
        options = (name for name in [self.wishes.get(value), *spare] if name and name not in taken)
        return next((name for name in options if not self.holders[name]), None) or self.new()

    def place(self, value: Value, name: str) -> str:
        self.places[value] = name
        if name.startswith("r") and self.uses[value]:
            self.holders[name] += 1
        return name

    def wish(self, values: Iterable[Value], names: Iterable[str]) -> None:
        for value, name in zip(values, names, strict=True):
            self.wishes.setdefault(value, name)
            self.reserved.add(name)

    def release(self, used: Iterable[Value]) -> list[str]:
        """Count one use of each value. Returns the registers that this frees."""
        freed = []
        for value in used:
            self.uses[value] -= 1
            name = self.places.get(value, "")
            if self.uses[value] == 0 and name.startswith("r"):
                self.holders[name] -= 1
                if not self.holders[name]:
                    freed.append(name)
        return freed
