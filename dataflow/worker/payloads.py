"""A job's arguments and its result, as bytes to store and as words to show."""

import inspect
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dataflow.errors import FormatError
from dataflow.storage import codec
from dataflow.targets import Arguments
from dataflow.worker.jobs import MAX_VALUE_BYTES, ResultOf

MAX_SUMMARY = 500


def encode_result(value: Any) -> bytes:
    return _encode(value, "the result")


def encode_arguments(arguments: Arguments) -> tuple[bytes, list[str]]:
    """A tuple, or with keywords a dict of `args` and `kwargs`, and the ids of its `ResultOf`s."""
    inputs: list[str] = []

    def placeholder(value: Any) -> str | None:
        if type(value) is not ResultOf:
            return None
        inputs.append(value.id)
        return value.id

    args, kwargs = (*arguments.args,), arguments.kwargs
    stored = {"args": args, "kwargs": kwargs} if kwargs else args
    return _encode(stored, "the arguments", placeholder), inputs


def decode_arguments(data: bytes, inputs: Mapping[str, bytes]) -> Arguments:
    """`inputs` are the stored results that they refer to, by id."""
    stored = codec.loads(data, {job_id: codec.loads(result) for job_id, result in inputs.items()})
    return Arguments(**stored) if type(stored) is dict else Arguments(stored, {})


def _encode(value: Any, what: str, placeholder: Callable[[Any], str | None] | None = None) -> bytes:
    try:
        data = codec.dumps(value, placeholder)
    except FormatError as error:
        raise FormatError(f"Cannot store {what}. {error}") from error
    if len(data) > MAX_VALUE_BYTES:
        raise FormatError(
            f"Cannot store {what}: {len(data):,} bytes is over the limit of {MAX_VALUE_BYTES:,}. "
            "Keep the data in a file, and pass its path."
        )
    return data


def summary(arguments: Arguments) -> str:
    """As they would be written in a call, with a large value given by its type and shape."""
    parts = [*map(_brief.repr, arguments.args)]
    parts += [f"{name}={_brief.repr(value)}" for name, value in arguments.kwargs.items()]
    text = ", ".join(parts)
    return text if len(text) <= MAX_SUMMARY else f"{text[: MAX_SUMMARY - 3]}..."


class _Brief(reprlib.Repr):
    """The shortened `repr` of an argument."""

    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxlist, self.maxtuple, self.maxdict = 3, 4, 4, 6
        self.maxstring = self.maxother = 60

    def repr_int(self, value: int, level: int) -> str:
        is_printable = value.bit_length() < 1000
        return super().repr_int(value, level) if is_printable else "a huge int"

    def repr_instance(self, value: Any, level: int) -> str:
        if type(value) is ResultOf:
            return f"@{value.id}"
        is_array = isinstance(value, np.ndarray | np.generic)
        if is_array and value.dtype.kind in "biufcU" and value.size <= self.maxlist:
            return self.repr1(value.tolist(), level)
        if type(shape := getattr(value, "shape", None)) is tuple:
            kind = value.dtype.name if is_array else type(value).__name__
            return f"{kind}[{'x'.join(map(str, shape))}]"
        if (
            inspect.getattr_static(value, "__repr__") is object.__repr__
        ):  # An address would tell nothing.
            return type(value).__name__
        return " ".join(super().repr_instance(value, level).split())


_brief = _Brief()
