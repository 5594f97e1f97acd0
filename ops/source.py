"""Places in the user's program."""

import copy
import linecache
from types import CodeType
from typing import NamedTuple, Self

MAX_TEXT = 60


class Span(NamedTuple):
    """Where an expression or a statement stands, in the terms of `ast`."""

    lineno: int
    end_lineno: int
    col_offset: int
    end_col_offset: int


class _Line(NamedTuple):
    file: str
    line: int


class Source(_Line):
    """A line of the user's code.

    The other attributes serve messages and tracebacks. A graph from a file has none of them.
    """

    function = ""
    span: Span | None = None
    caller: "Source | None" = None
    """The call that led to `function`."""
    variable = ""
    """The variable that the expression's value is assigned to."""

    def within(self, function: str, span: Span | None, caller: "Source | None") -> Self:
        self.function, self.span, self.caller = function, span, caller
        return self

    def assigned_to(self, variable: str) -> Self:
        named = copy.copy(self)
        named.variable = variable
        return named

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def code(self) -> str:
        """The text of the line, if it can be read."""
        return linecache.getline(self.file, self.line).strip()

    @property
    def expression(self) -> str:
        """The text of the span, as far as it fits in a message."""
        if self.span is None:
            return ""
        first, last, start, end = self.span
        line = linecache.getline(self.file, first).encode()
        text = line[start : end if first == last else None].decode(errors="replace").strip()
        return shortened(f"{text} ..." if text and first != last else text)

    def call_chain(self) -> list["Source"]:
        """The calls that lead here, outermost first, and then this line."""
        chain = [self]
        while (caller := chain[-1].caller) is not None:
            chain.append(caller)
        return chain[::-1]


def shortened(text: str) -> str:
    return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT - 3]}..."


def line_at(code: CodeType, offset: int) -> int:
    """The line of an instruction. A jump that the compiler added has none, and takes the last."""
    lines = [line for start, _, line in code.co_lines() if start <= offset and line]
    return lines[-1] if lines else code.co_firstlineno
