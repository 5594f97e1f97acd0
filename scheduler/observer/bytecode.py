"""Finds the loops and the cleanup code of a function in its bytecode. It needs no source."""

import dis
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, pairwise
from types import CodeType

from dataflow.frontend.conversion.activation import is_hidden

_MAX_CACHED = 4096

_BACKWARD = {code for name, code in dis.opmap.items() if "JUMP_BACKWARD" in name}
_JUMPS = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_NO_NEXT = {*_JUMPS, "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_NO_WORK = {*_JUMPS, "NOP", "NOT_TAKEN", "EXTENDED_ARG"}
_NAMING = {*dis.haslocal, *dis.hasfree} | {
    dis.opmap[f"{verb}_{scope}"] for verb in ("LOAD", "STORE") for scope in ("NAME", "GLOBAL")
}


@dataclass(eq=False)
class CodeLoop:
    """One `for`, `while` or comprehension of a code object."""

    line: int
    kind: str
    targets: set[int]
    """The offsets that it jumps back to. Before Python 3.14, a `while` may have two."""
    offsets: set[int]
    assigned: list[str] = field(default_factory=list)
    """The variables that it assigns, and attributes such as `self.error`."""
    mentioned: list[str] = field(default_factory=list)
    once: list[str] = field(default_factory=list)
    """The variables that an iteration assigns at most once."""

    @property
    def head(self) -> int:
        """The offset that each iteration passes exactly once, between two runs of the body."""
        return max(self.targets)


class CodeMap:
    """What is where in one code object. All but `may_loop` is worked out on first use."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.may_loop = not _BACKWARD.isdisjoint(code.co_code[::2])

    @cached_property
    def loops(self) -> list[CodeLoop]:
        """Each comes before those inside it."""
        found: dict[tuple[int, int | None], CodeLoop] = {}
        for target, offsets in self._natural_loops().items() if self.may_loop else ():
            first = next(self._working(target))
            lines = filter(None, map(self._line, offsets))
            line, is_for = min(lines, default=0), first.opname in ("FOR_ITER", "GET_ANEXT")
            if first.opname != "SEND":  # `await` and `yield from` are loops too.
                loop = CodeLoop(line, "for" if is_for else "while", set(), set())
                loop = found.setdefault((line, target if is_for else None), loop)
                loop.targets.add(target)
                loop.offsets |= offsets
        loops = sorted(found.values(), key=lambda loop: -len(loop.offsets))
        for loop in loops:
            self._name_variables(loop, [x for x in loops if x.offsets < loop.offsets])
        # A statement that is left to Python is wrapped in a loop of ours, to catch `continue`.
        return [loop for loop in loops if "_df_again" not in loop.assigned]

    @cached_property
    def heads(self) -> dict[int, CodeLoop]:
        return {loop.head: loop for loop in self.loops}

    @cached_property
    def targets(self) -> dict[int, CodeLoop]:
        return {target: loop for loop in self.loops for target in loop.targets}

    @cached_property
    def safepoints(self) -> dict[int, CodeLoop]:
        """The offsets between two iterations at which an exception finds the right handler.

        CPython leaves some jumps and NOPs out of its exception table. An exception raised at one
        of those would skip the `finally` or `with` around the loop.
        """
        points: dict[int, CodeLoop] = {}
        for loop in self.loops:
            inside = [self._instructions[offset] for offset in loop.offsets]
            is_guarded = all(x.offset in self._handlers for x in inside if x.opname not in _NO_WORK)
            jumps = [x.offset for x in inside if x.opname in _JUMPS and x.argval in loop.targets]
            # A long jump starts with its prefix, and a tracer sees only that.
            jumps += [x - 2 for x in jumps if self.code.co_code[x - 2] == dis.EXTENDED_ARG]
            starts = [loop.head, next(self._working(loop.head)).offset]
            guarded = [x for x in jumps + starts if x in self._handlers and is_guarded]
            points |= dict.fromkeys(guarded or jumps + starts, loop)
        return points

    def loops_at(self, offset: int) -> list[CodeLoop]:
        """The loops that a frame is in, given its `f_lasti`."""
        while offset > 0 and offset not in self._instructions:
            offset -= 2  # A caller may stand on the inline cache behind its call.
        return [loop for loop in self.loops if offset in loop.offsets]

    def is_guarded(self, offset: int) -> bool:
        """Whether a `try` or a `with` of the user's is around an offset."""
        handler = self._handlers.get(offset)
        return handler is not None and not _is_ours(islice(self._working(handler), 3))

    @cached_property
    def finally_lines(self) -> set[int]:
        """The compiler copies a `finally` block for each way out, and all keep its lines."""
        return self._lines_of(body for body in self._handler_bodies if not self._is_except(body))

    @cached_property
    def raising_handler_lines(self) -> set[int]:
        """Those of the `except` blocks that hold a `raise`."""
        blocks = filter(self._is_except, self._handler_bodies)
        return self._lines_of(b for b in blocks if any(x.opname == "RAISE_VARARGS" for x in b))

    @cached_property
    def _instructions(self) -> dict[int, dis.Instruction]:
        return {x.offset: x for x in dis.get_instructions(self.code)}

    @cached_property
    def _handlers(self) -> dict[int, int]:
        entries = vars(dis.Bytecode(self.code))["exception_entries"]
        return {x: entry.target for entry in entries for x in range(entry.start, entry.end, 2)}

    def _line(self, offset: int) -> int | None:
        positions = self._instructions[offset].positions
        return positions.lineno if positions else None

    def _working(self, start: int) -> Iterator[dis.Instruction]:
        idle = _NO_WORK - _JUMPS
        return (
            x for x in self._instructions.values() if x.offset >= start and x.opname not in idle
        )

    def _natural_loops(self) -> dict[int, set[int]]:
        """For each target of a back edge, the offsets that lead back to it."""
        successors, predecessors = self._successors(), defaultdict(list)
        back_edges, path, seen = [], {0: iter(successors[0])}, {0}
        while path:
            offset = next(reversed(path))
            for following in path[offset]:
                predecessors[following].append(offset)
                if following in path:
                    back_edges.append((offset, following))
                elif following not in seen:
                    seen.add(following)
                    path[following] = iter(successors[following])
                    break
            else:
                path.popitem()
        loops: dict[int, set[int]] = {}
        for source, target in back_edges:
            inside, pending = loops.setdefault(target, {target}), [source]
            while pending:
                if (offset := pending.pop()) not in inside:
                    inside.add(offset)
                    pending += predecessors[offset]
        return loops

    def _successors(self) -> dict[int, list[int]]:
        edges: dict[int, list[int]] = {offset: [] for offset in self._instructions}
        for one, following in pairwise(self._instructions.values()):
            if one.opname not in _NO_NEXT:
                edges[one.offset].append(following.offset)
        for one in self._instructions.values():
            if one.opcode in dis.hasjrel:
                edges[one.offset].append(one.argval)
            if one.offset in self._handlers:
                edges[one.offset].append(self._handlers[one.offset])
        return edges

    def _name_variables(self, loop: CodeLoop, inner: list[CodeLoop]) -> None:
        stores: Counter[str] = Counter()
        mentioned: dict[str, None] = {}
        holder = None
        for one in (self._instructions[offset] for offset in sorted(loop.offsets)):
            if one.opname == "STORE_ATTR" and holder:
                stores[f"{holder}.{one.argval}"] += 2
            holder = None
            if one.opcode in _NAMING:
                # From Python 3.13, one instruction may name two variables.
                names = one.argval if type(one.argval) is tuple else [one.argval]
                verbs = [word for word in one.opname.split("_") if word in ("LOAD", "STORE")]
                for verb, name in zip(verbs, names, strict=False):
                    mentioned[name], holder = None, name if verb == "LOAD" else None
                    if verb == "STORE":
                        stores[name] += 1 + any(one.offset in x.offsets for x in inner)
        loop.assigned = list(stores)
        loop.once = [name for name, count in stores.items() if count == 1]
        loop.mentioned = [name for name in mentioned if not is_hidden(name)]

    @cached_property
    def _handler_bodies(self) -> list[list[dis.Instruction]]:
        """The instructions of each `except` and `finally`, from its first."""
        # A block is all that the handler which restores the exception state is responsible for.
        pairs = pairwise(self._instructions.values())
        starts = {
            one.offset: following for one, following in pairs if one.opname == "PUSH_EXC_INFO"
        }
        bodies: dict[int | None, list[dis.Instruction]] = {
            self._handlers.get(start): []
            for start, first in starts.items()
            if first.opname != "WITH_EXCEPT_START"
        }
        for one in (x for x in self._instructions.values() if x.offset not in starts):
            handler = self._handlers.get(one.offset)
            while handler is not None:
                if handler in starts:  # The `try` body is no part of the block that it leads to.
                    handler = self._handlers.get(handler, -1)
                else:
                    bodies.get(handler, []).append(one)
                handler = self._handlers.get(handler)
        return [body for body in bodies.values() if body and not _is_ours(body)]

    def _is_except(self, body: list[dis.Instruction]) -> bool:
        own = self._handlers[body[0].offset]
        return body[0].opname == "POP_TOP" or any(
            x.opname.startswith("CHECK_E") and self._handlers[x.offset] == own for x in body
        )

    def _lines_of(self, bodies: Iterable[list[dis.Instruction]]) -> set[int]:
        spans = ([*filter(None, (self._line(x.offset) for x in body))] for body in bodies)
        return {line for lines in spans if lines for line in range(min(lines), max(lines) + 1)}


def _is_ours(body: Iterable[dis.Instruction]) -> bool:
    """A statement that is left to Python hands back its variables in a `finally` of ours."""
    return any("_df_kept" in one.argrepr for one in body)


_maps: dict[int, CodeMap] = {}


def map_of(code: CodeType) -> CodeMap:
    """By identity: hashing a code object takes as long as reading it."""
    found = _maps.get(id(code))
    if found is None:
        if len(_maps) >= _MAX_CACHED:
            _maps.clear()
        found = _maps[id(code)] = CodeMap(code)
    return found
