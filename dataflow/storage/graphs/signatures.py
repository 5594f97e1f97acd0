"""How a saved graph is called, as JSON."""

from typing import Any

from dataflow.frontend.conversion.environment import HasField
from dataflow.frontend.importers.ports import NamedInputs, Port
from dataflow.graph.guards import Completion, HasAbstractType, IsFixed, Overlaps
from dataflow.graph.signature import FACTS, ArrayKind, Guard, Signature
from dataflow.ops.source import Source
from dataflow.storage.codec import Decoder, Encoder
from dataflow.storage.graphs.templates import read_template, write_template
from dataflow.values.abstract_types import AbstractType
from dataflow.values.handlers import ValueCategory


def write_signature(signature: Signature, values: Encoder) -> dict[str, Any]:
    saved = {
        "name": signature.name,
        "source": signature.source,
        "arguments": write_template(signature.arguments, values),
        "argument_names": list(signature.argument_names),
        "result": write_template(signature.result, values),
        "facts": [[*key, values.add(fact)] for key, fact in signature.facts.items()],
        "kinds": [write_kind(kind, values) for kind in signature.kinds],
        "memory_groups": list(signature.memory_groups.items()),
        "written_groups": sorted(signature.written_groups),
        "in_order": signature.in_order,
        "guards": [[g.subject, *spec] for g in signature.guards if (spec := _guard(g, values))],
    }
    match signature.complete:
        case NamedInputs(_, ports, suffix):
            saved["ports"] = [suffix, [values.add(tuple(port)) for port in ports]]
        case Completion(_, count, first, last):
            saved["completion"] = [count, values.add(first), values.add(last)]
    return saved


def read_signature(saved: dict[str, Any], values: Decoder) -> Signature:
    signature = Signature(
        str(saved["name"]),
        read_source(saved["source"]),
        tuple(read_template(saved["arguments"], values)),
        [*map(str, saved["argument_names"])],
        read_template(saved["result"], values),
        kinds=[read_kind(kind, values) for kind in saved["kinds"]],
        memory_groups={int(index): int(group) for index, group in saved["memory_groups"]},
        written_groups={*map(int, saved["written_groups"])},
        in_order=bool(saved["in_order"]),
        guards=[Guard(str(text), _read_guard(spec, values)) for text, *spec in saved["guards"]],
    )
    for index, fact, part in saved["facts"]:
        if fact not in FACTS:
            raise ValueError(f"{fact!r:.40} is no fact about an input")
        signature.facts[int(index), fact] = values.get(part)
    if "ports" in saved:
        suffix, ports = saved["ports"]
        listed = tuple(Port(*values.get(port)) for port in ports)
        signature.complete = NamedInputs(signature.name, listed, str(suffix))
    elif "completion" in saved:
        count, *given = saved["completion"]
        first, last = (tuple(values.get(part)) for part in given)
        signature.complete = Completion(signature.name, int(count), first, last)
    return signature


def read_source(saved: list[Any]) -> Source:
    file, line = saved
    return Source(str(file), int(line))


def write_kind(kind: ArrayKind | None, values: Encoder) -> Any:
    return kind and values.add(tuple(kind))


def read_kind(saved: Any, values: Decoder) -> ArrayKind | None:
    return None if saved is None else ArrayKind(*values.get(saved))


def _guard(guard: Guard, values: Encoder) -> list[Any] | None:
    """Those about globals are left out: a file has the values that they had when it was saved."""
    match guard.holds:
        case HasAbstractType(index, abstract_type):
            return ["sort", index, _write_abstract_type(abstract_type)]
        case HasField(index, names, abstract_type, is_flag):
            return ["field", index, names, _write_abstract_type(abstract_type), is_flag]
        case IsFixed(index, value):
            return ["fixed", index, values.add(value)]
        case Overlaps(abstract_types, groups):
            return ["overlaps", [*map(_write_abstract_type, abstract_types)], groups]
    return None


def _read_guard(saved: list[Any], values: Decoder) -> Any:
    match saved:
        case ["sort", int(index), abstract_type]:
            return HasAbstractType(index, _read_abstract_type(abstract_type))
        case ["field", int(index), list(names), abstract_type, bool(is_flag)]:
            return HasField(
                index, tuple(map(str, names)), _read_abstract_type(abstract_type), is_flag
            )
        case ["fixed", int(index), part]:
            return IsFixed(index, values.get(part))
        case ["overlaps", abstract_types, list(groups)]:
            return Overlaps([*map(_read_abstract_type, abstract_types)], groups)
    raise ValueError(f"{saved!r:.60} is no guard")


def _write_abstract_type(abstract_type: AbstractType) -> list[Any]:
    return sorted(
        (
            x.name if isinstance(x, ValueCategory) else _write_abstract_type(x)
            for x in abstract_type
        ),
        key=str,
    )


def _read_abstract_type(saved: list[Any]) -> AbstractType:
    return frozenset(
        ValueCategory[part] if type(part) is str else _read_abstract_type(part) for part in saved
    )
