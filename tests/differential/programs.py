"""A Hypothesis strategy for programs of nested loops, branches, writes and ops, to be traced."""

import asyncio
import itertools
import operator

import numpy as np
from hypothesis import strategies as st

import dataflow as df


@df.op
async def shift(x):
    await asyncio.sleep(0)
    return x + 0.25


@df.op(pure=True)
def same(x):
    return x


@df.op(ordered=True)
def note(journal, x):
    journal.append(x.tolist())


@df.op
def jitter(rng, x):
    return x + rng.random()


SHAPES = [
    lambda x: np.squeeze(np.expand_dims(x, 0), 0),
    lambda x: x.reshape(3, 1).T.T.reshape(1, 3).reshape(3),
    lambda x: np.concatenate([np.concatenate([x[:1], x[2:]]), x[1:2]]),
    lambda x: np.sin(x) * np.sin(x) - np.sum(x * -0.0) / 7 + np.linalg.norm(np.cos(x)),
]
UNARY = [
    *SHAPES,
    np.sin,
    np.tanh,
    operator.neg,
    np.cumsum,
    same,
    shift,
    lambda x: x[::-1],
    lambda x: x,
]
BINARY = [operator.add, operator.sub, np.maximum, lambda a, b: np.tanh(a * b + 0.5 * (a - b))]
NATIVE = [np.sin, np.tanh, operator.neg]
SLOTS = 3

slot = st.integers(0, SLOTS - 1)
simple = st.one_of(
    st.tuples(st.just("unary"), slot, slot, st.integers(0, len(UNARY) - 1)),
    st.tuples(st.just("binary"), slot, slot, slot, st.integers(0, len(BINARY) - 1)),
    st.tuples(
        st.sampled_from(["add_into", "set_item", "outer", "fresh", "note", "draw", "invariant"]),
        slot,
        slot,
    ),
)


compilable = st.one_of(
    st.tuples(st.just("unary"), slot, slot, st.sampled_from([*map(UNARY.index, NATIVE)])),
    st.tuples(st.just("binary"), slot, slot, slot, st.integers(2, len(BINARY) - 1)),
    st.tuples(st.sampled_from(["add_into", "set_item"]), slot, slot),
)
"""The statements that have a native form, and do not let rounding errors grow."""


def compound(block, leaves):
    kinds = ["while", "capped"] + ["scan", "map"] * (leaves is simple)
    return st.one_of(
        st.tuples(st.sampled_from(kinds), st.integers(0, 3), block),
        st.tuples(st.just("while"), st.just(12), block),
        *[st.tuples(st.just("loop_in_test"), slot, block)] * (leaves is simple),
        st.tuples(st.sampled_from(["cond", "constant_cond"]), slot, block, block),
    )


def blocks(depth, leaves=simple):
    statement = st.one_of(leaves, compound(blocks(depth - 1, leaves), leaves)) if depth else leaves
    return st.lists(statement, min_size=1, max_size=4)


class Interpreter:
    """Runs a program on three vectors. `outer` are those of the enclosing block."""

    def __init__(self, journal, rng):
        self.journal, self.rng = journal, rng

    def block(self, statements, values, outer):
        values = list(values)
        for kind, *rest in statements:
            values = list(getattr(self, f"do_{kind}")(values, outer, *rest) or values)
        return tuple(values)

    def do_unary(self, v, outer, target, a, which):
        v[target] = UNARY[which](v[a])

    def do_binary(self, v, outer, target, a, b, which):
        v[target] = BINARY[which](v[a], v[b])

    def do_add_into(self, v, outer, target, a):
        v[target] += np.sin(v[a])

    def do_set_item(self, v, outer, target, a):
        v[target][a] = np.cos(v[a][0])

    def do_outer(self, v, outer, target, a):
        v[target] = outer[a]

    def do_invariant(self, v, outer, target, a):
        v[target] = v[target] + np.cumsum(np.cos(outer[a])) / 4

    def do_constant_cond(self, v, outer, a, if_true, if_false):
        pred = np.ones(2, like=v[a]).sum() > 1.5 * a
        return df.cond(pred, lambda: self.block(if_true, v, v), lambda: self.block(if_false, v, v))

    def do_fresh(self, v, outer, target, a):
        v[target] = np.full(3, float(a), like=v[a])

    def do_note(self, v, outer, _, a):
        note(self.journal, v[a])

    def do_draw(self, v, outer, target, a):
        v[target] = jitter(self.rng, v[a])
        v[a] = v[a] + jitter(self.rng, v[target]) if a != target else v[a]

    def do_while(self, v, outer, trips, body):
        def step(state):
            return state[0] + 1, self.block(body, state[1], v)

        return df.while_loop(lambda s: s[0] < trips, step, (0, tuple(v)), parallel_iterations=3)[1]

    def do_capped(self, v, outer, trips, body):
        return df.while_loop(
            lambda s: s[0][0] < 0.9,
            lambda s: self.block(body, s, v),
            tuple(v),
            max_iterations=trips,
        )

    def do_loop_in_test(self, v, outer, a, body):
        def test(state):
            return self.do_while(state, v, 2, body)[a][1] < 0.5

        return df.while_loop(test, lambda s: (s[1], s[2], np.sin(s[0])), tuple(v), max_iterations=2)

    def do_scan(self, v, outer, trips, body):
        def step(carry, x):
            carry = self.block(body, (carry[0] + x, *carry[1:]), v)
            return carry, carry[1]

        carry, ys = df.scan(step, tuple(v), np.arange(trips + 1.0))
        return *carry[:2], ys.sum(axis=0)

    def do_map(self, v, outer, trips, body):
        ys = df.map(lambda x: self.block(body, (v[0] + x, *v[1:]), v), np.arange(trips + 1.0))
        return [y.mean(axis=0) for y in ys]

    def do_cond(self, v, outer, a, if_true, if_false):
        return df.cond(
            v[a][2] > 0.3,
            lambda *s: self.block(if_true, s, v),
            lambda *s: self.block(if_false, s, v),
            *v,
        )


def outcome(program, kept, runner):
    journal, rng = [], np.random.default_rng(1)
    args = np.array([0.1, 0.7, -0.4]), np.array([1.5, -0.2, 0.9])

    def function(a, b):
        values = a, b, np.ones(3, like=a)
        return Interpreter(journal, rng).block(program, values, values)[:kept]

    results = runner(function, *args)
    return (results, journal, rng.random()), overlaps([*results, *args])


def overlaps(arrays):
    pairs = itertools.combinations(enumerate(arrays), 2)
    return {(i, j) for (i, a), (j, b) in pairs if np.shares_memory(a, b)}
