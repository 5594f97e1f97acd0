"""Converts a comprehension that calls the user's functions into the loop that it stands for."""

import ast
from typing import Any

from dataflow.frontend.conversion import expressions, inlining, opaque, rules
from dataflow.frontend.conversion.activation import Activation, expression
from dataflow.frontend.conversion.purity import pure_result
from dataflow.frontend.conversion.symbolic_values import SymbolicValue, active_scope

EagerComprehension = ast.ListComp | ast.SetComp | ast.DictComp

_AWKWARD = ast.NamedExpr, ast.Await, ast.Lambda, ast.GeneratorExp
_TEMPLATES = {
    ast.ListComp: "def _(_df_items): _df_list = []; _df_list.append(...); return _df_list",
    ast.SetComp: "def _(_df_items, _df_set): pass; _df_set.add(...); return _df_set",
    ast.DictComp: "def _(_df_items, _df_dict): pass; _df_dict.update([...]); return _df_dict",
}


@expression.register(ast.ListComp)
@expression.register(ast.SetComp)
@expression.register(ast.DictComp)
def _comprehension(node: EagerComprehension, activation: Activation) -> SymbolicValue:
    is_list = isinstance(node, ast.ListComp)
    if (
        not (is_list or activation.may_apply(rules.current().dict_and_set_comprehensions))
        or any(
            isinstance(part, _AWKWARD) or getattr(part, "is_async", 0) for part in ast.walk(node)
        )
        or pure_result(node, activation)
        or active_scope().depth + 2 * len(node.generators) >= expressions.MAX_DEPTH
    ):
        return opaque.run_expression(node, activation)
    if is_list:
        return _as_loop(node, activation)
    converted = activation.attempt(lambda: _as_loop(node, activation))
    return opaque.run_expression(node, activation) if converted is None else converted


def _as_loop(node: EagerComprehension, activation: Activation) -> SymbolicValue:
    (definition,) = opaque.parse(_TEMPLATES[type(node)], node)
    assert isinstance(definition, ast.FunctionDef)
    inner: Any = definition.body[1]
    if isinstance(node, ast.DictComp):
        inner.value.args[0].elts = [
            ast.copy_location(ast.Tuple([node.key, node.value], ast.Load()), node)
        ]
    else:
        inner.value.args = [node.elt]
    first = ast.copy_location(ast.Name("_df_items", ast.Load()), node)
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            inner = ast.copy_location(ast.If(test, [inner], []), test)
        items = first if clause is node.generators[0] else clause.iter
        inner = ast.copy_location(ast.For(clause.target, items, [inner], [], None), node)
    definition.body[1], definition.name = inner, activation.builder.source.function
    given = [activation.evaluate(node.generators[0].iter)]
    if not isinstance(node, ast.ListComp):  # The names `set` and `dict` may be the user's.
        given.append(
            expressions.builtin(set if isinstance(node, ast.SetComp) else dict, activation)
        )
    callee = inlining.nested(definition, activation.callee.name, activation)
    result = inlining.enter(callee, given, {}, activation.conversion, activation.caller)
    assert result is not None
    return result
