"""The lines of log files as they really are: growing, cut, rotated and compressed."""

import contextlib
import gzip
import io
import math
import os
import sys
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

MAX_LINE = 1 << 20

_SAMPLED_LINES, _SAMPLED_LENGTH = 200, 20_000


class LogError(Exception):
    """A log cannot be read. The message says which, why, and what to do."""


class LogFile:
    """One log, or standard input for `-`. Reading again gives what has been added since."""

    def __init__(self, path: str) -> None:
        self.name = "standard input" if path == "-" else path
        self.is_stream = path == "-"
        self.skipped = 0
        self.latest_skipped: deque[str] = deque(maxlen=_SAMPLED_LINES)
        self.damage: str | None = None
        self._path = path
        self._partial = ""
        self._open()

    def _open(self) -> None:
        try:
            raw: Any = sys.stdin.buffer if self.is_stream else open(self._path, "rb")  # noqa: SIM115
            self._raw, is_gzip = raw, raw.peek(2).startswith(b"\x1f\x8b")
            self.modified = math.inf if self.is_stream else os.fstat(raw.fileno()).st_mtime
        except OSError as error:
            raise LogError(f"Cannot read {self.name}: {error.strerror}. Check the path.") from error
        binary = gzip.GzipFile(fileobj=raw) if is_gzip else raw
        self._file = io.TextIOWrapper(binary, encoding="utf-8-sig", errors="replace")

    def close(self) -> None:
        self._file.detach()
        if not self.is_stream:
            self._raw.close()

    def skip(self, line: str) -> None:
        """Count a line that a reader has no use for."""
        if not line.isspace():
            self.skipped += 1
            self.latest_skipped.append(line[:_SAMPLED_LENGTH])

    def lines(self, *, more_to_come: bool = False) -> Iterator[str]:
        """The lines up to the end. With `more_to_come`, an unfinished last line is kept back."""
        # Asked before reading, so that the old file's last lines are not missed.
        was_rotated = more_to_come and self._was_rotated()
        yield from self._read_to_end(more_to_come and not was_rotated)
        if was_rotated:
            self.close()
            self._open()
            yield from self._read_to_end(more_to_come)

    def _was_rotated(self) -> bool:
        if self.is_stream or not self._raw.seekable():
            return False
        try:
            now = os.stat(self._path)
        except OSError:
            return False  # The new file is not there yet.
        return (
            not os.path.samestat(now, os.fstat(self._raw.fileno()))
            or now.st_size < self._raw.tell()
        )

    def _read_to_end(self, keep_partial: bool) -> Iterator[str]:
        try:
            while line := self._file.readline(MAX_LINE):
                if not line.endswith("\n"):
                    self._partial = (self._partial + line)[:MAX_LINE]
                    continue
                if self._partial:
                    line, self._partial = self._partial + line, ""
                yield line
        except (OSError, EOFError, zlib.error) as error:
            self.damage = f"{self.name} is cut or damaged ({error}). What came before was read."
        if self._partial and not keep_partial:
            line, self._partial = self._partial, ""
            yield line


@contextlib.contextmanager
def opened(paths: Sequence[str]) -> Iterator[list[LogFile]]:
    with contextlib.ExitStack() as stack:
        distinct = {path if path == "-" else os.path.realpath(path): path for path in paths}
        yield [stack.enter_context(contextlib.closing(LogFile(p))) for p in distinct.values()]
