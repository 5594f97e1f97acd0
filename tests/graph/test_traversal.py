import pytest

import dataflow as df
from dataflow.graph.nodes import Node, Value
from dataflow.graph.traversal import topological_sort, use_counts
from dataflow.ops.base import Token
from dataflow.ops.source import Source


def node(name, *inputs):
    return Node(Token(), tuple(map(Value, inputs)), name, Source("test.py", 1))


def names(nodes):
    return "".join(node.name for node in nodes)


def test_only_what_the_roots_need_is_sorted():
    a = node("a")
    b, c = node("b", a), node("c", a)
    node("unused", b)
    assert names(topological_sort([node("d", b, c)])) == "abcd"


def test_control_inputs_are_dependencies():
    late = node("b")
    late.after = (Value(node("a")),)
    assert names(topological_sort([late])) == "ab"


def test_skip_cuts_off_what_is_behind_it():
    b = node("b", node("a"))
    assert names(topological_sort([node("d", b, node("c"))], skip=lambda n: n is b)) == "cd"


def test_a_cycle_is_named():
    a = node("a")
    c = node("c", node("b", a))
    a.inputs = (Value(c),)
    with pytest.raises(df.GraphError, match="c -> a -> b -> c"):
        topological_sort([node("d", c)])


def test_a_long_chain_needs_no_recursion():
    last = node("a")
    for _ in range(50_000):
        last = node("a", last)
    assert len(topological_sort([last])) == 50_001


def test_a_root_counts_as_a_use():
    a = node("a")
    b = node("b", a, a)
    assert use_counts([a, b], [Value(a), Value(b)]) == {Value(a): 3, Value(b): 1}
