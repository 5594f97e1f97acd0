"""Checks a file's table of values before any of it is built."""

from typing import Any

from dataflow.errors import FormatError

MAX_REPEATED_PARTS = 5_000_000


def check_size(rows: list[list[Any]], file: str) -> None:
    """Hashing or walking a value visits a shared part each time, so 60 rows could take for ever."""
    limit = MAX_REPEATED_PARTS + sum(map(len, rows))
    sizes: dict[int, int] = {}
    for index, row in enumerate(rows):
        sizes[index] = sum(sizes.get(x[0], limit) if type(x) is list else 1 for x in row)
        if sizes[index] > limit:
            raise FormatError(
                f"{file} is too large: a constant holds itself, or repeats more than "
                f"{MAX_REPEATED_PARTS:,} parts. Keep such data in an array."
            )
