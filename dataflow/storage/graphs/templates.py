"""A call's arguments, with their slots, as JSON: each part is [tag, *contents]."""

import builtins
import numbers
from typing import Any

import numpy as np

from dataflow.ops.base import Slot, Verbatim
from dataflow.ops.library import syntax
from dataflow.storage.codec import Decoder, Encoder
from dataflow.values import nests

_ABSTRACT_SCALARS = (
    *("character", "complexfloating", "flexible", "floating", "generic", "inexact", "integer"),
    *("number", "signedinteger", "unsignedinteger"),
)
LITERALS: dict[str, Any] = {
    "unbound": syntax.UNBOUND,
    "ndarray": np.ndarray,
    "matrix": np.matrix,
    "abs": abs,
    "len": len,
    **{kind.__name__: kind for kind in (dict, frozenset, object, range, set)},
    **{f"numbers.{name}": getattr(numbers, name) for name in numbers.__all__},
    **{f"numpy.{name}": getattr(np, name) for name in _ABSTRACT_SCALARS},
    "LinAlgError": np.linalg.LinAlgError,
    **{
        name: kind
        for name, kind in vars(builtins).items()
        if isinstance(kind, type) and issubclass(kind, Exception)
    },
}
"""What a graph may name besides data. Calling any of them is harmless."""


def write_template(template: Any, values: Encoder) -> list[Any]:
    kind = type(template)
    if kind is Slot:
        return ["slot", template.index]
    if kind is Verbatim:
        return ["verbatim", values.add(template.value)]
    if kind is syntax.Failure:
        return ["failure", template.kind, template.message]
    if kind is slice:
        bounds = template.start, template.stop, template.step
        return ["slice", *(write_template(bound, values) for bound in bounds)]
    if not nests.is_nest(template):
        return ["value", values.add(template)]
    outline = nests.rebuild(template, [None] * len(template))
    items = (write_template(template[key], values) for key in nests.keys(template))
    return ["nest", values.add(outline), *items]


def read_template(saved: list[Any], values: Decoder) -> Any:
    match saved:
        case ["slot", int(index)] if index >= 0:
            return Slot(index)
        case ["verbatim", part]:
            return Verbatim(values.get(part))
        case ["failure", "NameError" | "UnboundLocalError" as kind, str(message)]:
            return syntax.Failure(kind, message)
        case ["slice", *bounds]:
            return slice(*(read_template(bound, values) for bound in bounds))
        case ["value", part] if not nests.is_nest(values.get(part)):
            return values.get(part)
        case ["nest", outline, *items] if nests.is_nest(values.get(outline)):
            return nests.rebuild(values.get(outline), [read_template(x, values) for x in items])
    raise ValueError(f"{saved!r:.60} is no argument")
