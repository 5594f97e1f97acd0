"""Checks a file's table of values before any of it is built."""

import sys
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


def without_library_classes(row: list[Any]) -> list[Any]:
    """Python's own named tuples get stand-ins: making a `platform.uname_result` runs a process."""
    if row[0] == "named_tuple_type" and row[1].partition(".")[0] in sys.stdlib_module_names:
        return [row[0], "", *row[2:]]
    return row
