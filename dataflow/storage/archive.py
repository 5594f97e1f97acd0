"""The container of all our files: a zip of one JSON document and `.npy` arrays.

The zip's own checksums cover both.
"""

import contextlib
import errno
import json
import math
import os
import secrets
import sys
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from dataflow.errors import FormatError, TooNewError, reading_file

MAX_DOCUMENT_BYTES = 1 << 30

_DOCUMENT = "content.json"
_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}
_MAX_INFLATION = 200
"""We store files as they are, but a user may have zipped one again. More than this is a bomb."""


class Format(NamedTuple):
    """A kind of file, and the version of it that this release writes."""

    name: str
    version: int


def write(file: IO[bytes], form: Format, document: dict[str, Any], arrays: Sequence[Any]) -> None:
    text = json.dumps({"format": form.name, "version": form.version, **document}, allow_nan=False)
    if len(text) > MAX_DOCUMENT_BYTES:
        raise FormatError(
            f"Apart from arrays, a {form.name} may hold {MAX_DOCUMENT_BYTES:,} bytes, and this one "
            f"needs {len(text):,}. Keep long runs of numbers in arrays."
        )
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_DOCUMENT), text)
        for index, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"{index}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read(file: IO[bytes], form: Format, name: str) -> tuple[dict[str, Any], list[Any]]:
    """The document and the arrays. `name` is what messages call the file."""
    with reading_file(name, form.name), zipfile.ZipFile(file) as archive:
        limit = _MAX_INFLATION * file.seek(0, os.SEEK_END)
        sizes = {member.filename: member.file_size for member in archive.infolist()}
        if sum(sizes.values()) > limit or sizes[_DOCUMENT] > MAX_DOCUMENT_BYTES:
            raise FormatError(f"{name} is too large: it claims {sum(sizes.values()):,} bytes.")
        document = json.loads(archive.read(_DOCUMENT))
        if document["format"] != form.name:
            raise FormatError(f"{name} is a {document['format']!s:.40}, and not a {form.name}.")
        if document["version"] > form.version:
            raise TooNewError(
                f"{name} has format version {document['version']}, and this release reads up to "
                f"{form.version}. Upgrade dataflow-frames."
            )
        count = sum(member.endswith(".npy") for member in sizes)
        return document, [_read_array(archive, f"{index}.npy") for index in range(count)]


def _read_array(archive: zipfile.ZipFile, name: str) -> Any:
    with archive.open(name) as member:
        # NumPy allocates what the header says, before it reads.
        shape, _, dtype = _HEADER_READERS[np.lib.format.read_magic(member)](member)
        if member.tell() + math.prod(shape) * dtype.itemsize != archive.getinfo(name).file_size:
            raise ValueError(f"{name} has the wrong size")
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole and on the disk, and not before."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(temporary, "xb") as file:
            yield file
            file.flush()
            _sync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
    if os.name == "posix":  # The new name must reach the disk too.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            _sync(folder)
        finally:
            os.close(folder)


def _sync(descriptor: int) -> None:
    """Wait until a file or a folder is on the disk. On macOS, `fsync` ends in the drive's cache."""
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.ENOTTY):
                raise  # Only a file system that lacks it, such as a network's, does without.
    os.fsync(descriptor)
