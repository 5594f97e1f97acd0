"""Gives an error the traceback that the direct call would have given it."""

import ast
import traceback
from types import CodeType, FrameType, FunctionType, TracebackType

from dataflow.graph.nodes import Node
from dataflow.ops.base import Call
from dataflow.ops.source import Source, Span, line_at
from dataflow.scheduler.codegen.compiled import LINE_TABLE, line_table


def is_internal(frame: FrameType) -> bool:
    """Whether a frame runs this library's own code, or code that it generated."""
    names = frame.f_globals
    module = str(names.get("__name__"))
    is_ours = module.startswith("dataflow.") and not module.startswith("dataflow.views.solvers")
    return is_ours or LINE_TABLE in names


def node_of(error: BaseException) -> Node | None:
    """The op of a generated function that an error came out of, if any."""
    node = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        node = line_table(frame).nodes.get(line, node)
    return node


def users_traceback(raised: TracebackType | None, node: Node | None) -> TracebackType | None:
    """The calls that lead to an op in the user's program, then the real frames that it ran.

    A graph has no Python frames for the user's functions, so those are made up.
    """
    entries: list[TracebackType] = []
    while raised is not None:
        if not is_internal(raised.tb_frame):
            entries.append(raised)
        raised = raised.tb_next
    calls = [source for source in node.source.call_chain() if source.line] if node else []
    if calls and entries and node and _is_own_statement(node, entries[0].tb_frame.f_code):
        calls.pop()
    chained = None
    for entry in reversed([*map(_made_up_entry, calls), *entries]):
        line = entry.tb_lineno or line_at(entry.tb_frame.f_code, entry.tb_lasti)
        chained = TracebackType(chained, entry.tb_frame, entry.tb_lasti, line)
    return chained


def _is_own_statement(node: Node, code: CodeType) -> bool:
    """A statement that is left to Python runs in a real frame, named after its function."""
    is_compiled = isinstance(node.op, Call) and "<converted>" in code.co_qualname
    return is_compiled and code.co_filename == node.source.file


def _made_up_entry(source: Source) -> TracebackType:
    span = source.span if source.span and source.span.lineno == source.line else None
    tree = ast.parse("def stand_in(): raise LookupError")
    for part in ast.walk(tree):
        vars(part).update((span or Span(source.line, source.line, -1, -1))._asdict())
    module = compile(tree, source.file, "exec")
    code = next(constant for constant in module.co_consts if type(constant) is CodeType)
    name = source.function or "<graph>"
    try:
        FunctionType(code.replace(co_name=name, co_qualname=name), {})()
    except LookupError as error:
        assert error.__traceback__ and error.__traceback__.tb_next
        return error.__traceback__.tb_next
    raise AssertionError("The stand-in always raises.")
