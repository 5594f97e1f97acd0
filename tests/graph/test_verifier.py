"""The verifier, and the text form of a graph."""

import numpy as np
import pytest

import dataflow as df
from dataflow.graph.nodes import Value
from dataflow.graph.verifier import verify


def halve(x):
    return -df.while_loop(lambda x: x > 1, lambda x: x / 2, x + 1)


def use_from_outside(graph, loop):
    loop.op.step.body[0].inputs = (Value(graph.body[0]),)


def take_a_missing_output(graph, loop):
    graph.results[0] = Value(loop, 1)


def drop_an_input(graph, loop):
    graph.body[0].inputs = ()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda graph, loop: graph.body.reverse(), "neg .* uses halve, which is not before it"),
        (lambda graph, loop: graph.body.append(loop), "stands in the graph twice"),
        (lambda graph, loop: graph.body.pop(), "a result uses neg"),
        (lambda graph, loop: loop.op.test.results.clear(), "gives no predicate"),
        (lambda graph, loop: loop.op.step.results.clear(), "one value for each variable"),
        (lambda graph, loop: loop.op.step.parameters.clear(), "parameters are not its inputs"),
        (use_from_outside, "truediv .* uses add"),
        (take_a_missing_output, "an output that halve lacks"),
        (drop_an_input, "lacks an input or a slot"),
    ],
)
def test_a_broken_invariant_is_named(damage, message):
    graph = df.trace(halve, 8.0)
    verify(graph)
    damage(graph, graph.body[1])
    with pytest.raises(df.GraphError, match=message):
        verify(graph)


def test_a_graph_as_text():
    assert str(df.trace(halve, 8.0)).splitlines() == [
        "graph halve(x):",
        "  add = operator.add(x, 1)",
        "  halve = While(add)",
        "    test(x#2):",
        "      gt = operator.gt(x#2, 1)",
        "      return gt",
        "    step(x#3):",
        "      truediv = operator.truediv(x#3, 2)",
        "      return truediv",
        "  neg = operator.neg(halve)",
        "  return neg",
    ]


def test_constants_are_shown_in_short():
    text = str(df.trace(lambda x: np.sum(x[1:] + np.ones((900, 2)), axis=(0,)), np.ones(3)))
    assert "= <float64 [900, 2]>" in text and "numpy.sum(add, axis=(0,))" in text
