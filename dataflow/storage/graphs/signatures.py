"""How a saved graph is called, as JSON."""

from typing import Any

from dataflow.frontend.conversion.environment import HasField
from dataflow.frontend.importers.ports import NamedInputs, Port
from dataflow.graph.guards import Completion, HasSort, IsFixed, Overlaps
from dataflow.graph.signature import FACTS, Guard, Kind, Signature
from dataflow.ops.source import Source
from dataflow.storage.codec import Decoder, Encoder
from dataflow.storage.graphs.templates import read_template, write_template
from dataflow.values.abstract_types import Part, Sort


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


def write_kind(kind: Kind | None, values: Encoder) -> Any:
    return kind and values.add(tuple(kind))


def read_kind(saved: Any, values: Decoder) -> Kind | None:
    return None if saved is None else Kind(*values.get(saved))


def _guard(guard: Guard, values: Encoder) -> list[Any] | None:
    """Those about globals are left out: a file has the values that they had when it was saved."""
    match guard.holds:
        case HasSort(index, sort):
            return ["sort", index, _write_sort(sort)]
        case HasField(index, names, sort, is_flag):
            return ["field", index, names, _write_sort(sort), is_flag]
        case IsFixed(index, value):
            return ["fixed", index, values.add(value)]
        case Overlaps(sorts, groups):
            return ["overlaps", [*map(_write_sort, sorts)], groups]
    return None


def _read_guard(saved: list[Any], values: Decoder) -> Any:
    match saved:
        case ["sort", int(index), sort]:
            return HasSort(index, _read_sort(sort))
        case ["field", int(index), list(names), sort, bool(is_flag)]:
            return HasField(index, tuple(map(str, names)), _read_sort(sort), is_flag)
        case ["fixed", int(index), part]:
            return IsFixed(index, values.get(part))
        case ["overlaps", sorts, list(groups)]:
            return Overlaps([*map(_read_sort, sorts)], groups)
    raise ValueError(f"{saved!r:.60} is no guard")


def _write_sort(sort: Sort) -> list[Any]:
    return sorted((x.name if isinstance(x, Part) else _write_sort(x) for x in sort), key=str)


def _read_sort(saved: list[Any]) -> Sort:
    return frozenset(Part[part] if type(part) is str else _read_sort(part) for part in saved)
