"""Kernel selection: the place for rewrites that belong to one back end."""

from dataclasses import replace

from dataflow.graph.nodes import Node
from dataflow.ops.base import Call
from dataflow.ops.kernels.cpu import CHEAPER
from dataflow.passes.editor import Editor, Replacement, only


@only(*(name.rpartition(".")[2] for name in CHEAPER))
def select_kernels(node: Node, editor: Editor) -> Replacement:
    call = node.op
    if not isinstance(call, Call) or call.kernel.custom or call.kind not in CHEAPER:
        return None
    kernel, allowed = CHEAPER[call.kind]
    if call.kernel is kernel or not call.args or editor.arguments(node).keys() - allowed:
        return None
    node.op = replace(call, kernel=kernel)
    return node.outputs
