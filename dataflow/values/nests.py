"""Nests of tuples, lists, dicts and named tuples. Everything else is a leaf."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any


def is_nest(value: object) -> bool:
    kind = type(value)
    return kind in (tuple, list, dict) or (issubclass(kind, tuple) and is_named_tuple(kind))


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def keys(nest: Any) -> Iterable[Any]:
    return nest if type(nest) is dict else range(len(nest))


def rebuild(like: Any, children: Iterable[Any]) -> Any:
    """A nest of the same kind as `like`, with these children."""
    kind = type(like)
    if kind is dict:
        return dict(zip(like, children, strict=True))
    return kind(children) if kind in (tuple, list) else kind._make(children)


def leaves(nest: Any) -> Iterator[Any]:
    if is_nest(nest):
        for key in keys(nest):
            yield from leaves(nest[key])
    else:
        yield nest


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    if not is_nest(nest):
        return function(nest)
    return rebuild(nest, [map_leaves(function, nest[key]) for key in keys(nest)])


def with_leaves(like: Any, new_leaves: Iterable[Any]) -> Any:
    """The inverse of `leaves`."""
    remaining = iter(new_leaves)
    return map_leaves(lambda _: next(remaining), like)


def contents(nest: Any) -> Any:
    """A value that stays equal for as long as the nest holds the very same leaves."""
    return [(key, contents(nest[key])) for key in keys(nest)] if is_nest(nest) else _Same(nest)


class _Same:
    """Compares by identity, and keeps its object alive so that the identity is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def paths(nest: Any, root: str) -> Iterator[str]:
    """How a user would write each leaf, as in `state[0].x`."""
    if not is_nest(nest):
        yield root
        return
    fields = getattr(nest, "_fields", None)
    for key in keys(nest):
        yield from paths(nest[key], f"{root}.{fields[key]}" if fields else f"{root}[{key!r}]")


def same_outline(first: Any, second: Any) -> bool:
    """Whether two nests are of one kind and have the same keys. Children are not compared."""
    if type(first) is not type(second):
        return False
    return bool(first.keys() == second.keys() if type(first) is dict else len(first) == len(second))


def outline(value: Any) -> str:
    if value is None:
        return "None"
    if type(value) is dict:
        return f"a dict with keys {list(value)}"
    return f"a {type(value).__name__} of {len(value)}" if is_nest(value) else "a single value"
