"""How far a `for` loop over a tensor has come, where its library's iterator is a generator."""

import contextlib
import gc
from collections.abc import Iterator
from operator import length_hint
from typing import Any

from dataflow.values.handlers import is_within


class TensorRows:
    """The rest of a loop over a tensor. It stands in for such a generator."""

    def __init__(self, tensor: Any, position: int) -> None:
        self.tensor, self.position = tensor, position

    def __iter__(self) -> "TensorRows":
        return self

    def __next__(self) -> Any:
        if self.position >= self.tensor.shape[0]:
            raise StopIteration
        self.position += 1
        return self.tensor[self.position - 1]


def loop_parts(generator: Any) -> list[Any] | None:
    """The tensor, and how many rows it has given. `None` for any other generator."""
    frame = generator.gi_frame
    is_theirs = frame and is_within(frame.f_globals.get("__name__"), "jax", "array_api_strict")
    if is_theirs and generator.gi_code.co_qualname.endswith("__iter__.<locals>.<genexpr>"):
        with contextlib.suppress(
            AttributeError, LookupError, TypeError
        ):  # It is another version's.
            return _find(generator, frame.f_locals)
    return None


def _find(generator: Any, variables: dict[str, Any]) -> list[Any]:
    source = variables[".0"]
    if "self" in variables:  # It wraps each item of another iterator.
        tensor, inner = variables["self"], hasattr(source, "gi_frame") and loop_parts(source)
        return [tensor, inner[1] if inner else tensor.shape[0] - source.__length_hint__()]
    # JAX takes chunks of rows, and then the rows of each.
    chunking = source.gi_frame.f_locals
    tensor, size = chunking["x"], chunking["size"]
    if not generator.gi_suspended:
        return [tensor, 0]
    end = len(tensor) if len(variables["chunk"]) < size else (chunking["i"] + 1) * size
    rows = [x for x in gc.get_referents(generator) if isinstance(x, Iterator)][-1]
    return [tensor, end - length_hint(rows)]
