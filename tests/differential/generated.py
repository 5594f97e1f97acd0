"""A Hypothesis strategy for the source of a module whose function `program` always ends.

Expressions are well typed, so most programs run to their end. The others fail as real ones do: with
a bad index, an empty list, a zero divisor, an unbound variable, an `assert` or a `raise`.
They also use an object, a global and a sparse matrix, which may share memory with their arguments,
and hand work to other threads.
"""

import itertools
import re
from dataclasses import dataclass, field, replace

from hypothesis import strategies as st

HEADER = """\
import copy
import math
import threading

import numpy as np

import dataflow as df

journal = []
SHARED = np.zeros(4)


class Box:
    def __init__(self, weights, matrix):
        self.weights, self.matrix, self.total = weights, matrix, 0.0

    def loss(self):
        return float(self.weights @ np.tanh(self.weights))

    def add(self, amount):
        self.total += amount
        return self.total


def in_thread(function, *args):
    thread = threading.Thread(target=function, args=args)
    thread.start()
    thread.join()


def log(tag, value):
    journal.append((tag, copy.deepcopy(value)))
    return value

"""

# Every array has four elements, and every pair two. A shelf is a list of arrays.
PARAMETERS = "n, a, x, y, rng, box"
PROLOGUE = [
    "i, b = 1, 0.5",
    "z = np.arange(4.0)",
    "pair = z[1:3]",
    "items, others, shelf = [a, 2.0, -1.0], [0.25], [x, z]",
]
VARIABLES = {
    "int": ["n", "i"],
    "float": ["a", "b"],
    "array": ["x", "y", "z"],
    "pair": ["pair"],
    "list": ["items", "others"],
    "shelf": ["shelf"],
}
EVERYTHING = "n, i, a, b, x, y, z, pair, items, others, shelf"

# In a template, <kind> stands for an expression, <$kind> for a variable that is read, <=kind> for
# one that is assigned, and <tag> for a number that no other tag has.
LEAVES = {
    "int": ["<$int>", "<$int>", "1", "2", "3", "0"],
    "float": ["<$float>", "<$float>", "0.5", "-1.5", "2.0"],
    "index": ["0", "-1", "2", "<$int> % 4"],
    "bool": ["<$int> % 2 == 0", "<$float> < 1", "<$int> < <$int>", "<$float> > <$float>"],
    "array": ["<$array>"],
    "pair": ["<$pair>", "<$array>[:2]", "<$array>[1:-1]", "<$array>[::2]"],
    "list": ["<$list>"],
    "shelf": ["<$shelf>"],
}
BRANCHES = {
    "int": [
        "(<int> + <int>)",
        "(<int> - <int>)",
        "(<int> * <int> % 7)",
        "(7 // <int>)",
        "len(<list>)",
        "int(<bool>)",
        "min(<int>, <int>)",
        "(<int> or <int>)",
        "(<int> and <int>)",
        "(<int> if <bool> else <int>)",
        "<array>.argmax()",
        "int(rng.integers(4))",
        "log(<tag>, <int>)",
    ],
    "float": [
        "(<float> + <float>)",
        "(<float> - <int>)",
        "(<float> * math.tanh(<float>))",
        "(<float> / <int>)",
        "max(<float>, <float>)",
        "<array>[<index>]",
        "float(<array> @ np.tanh(<array>))",
        "<pair>.sum()",
        "<list>[-1]",
        "<$list>.pop()",
        "sum(each * <float> for each in <$list>[:3])",
        "(<float> if <bool> else <float>)",
        "rng.normal()",
        "box.loss()",
        "box.total",
        "box.add(<float>)",
        "SHARED[<index>]",
        "box.matrix.max()",
        "log(<tag>, <float>)",
    ],
    "index": ["<int> % 4", "<int> % 4", "<int>"],
    "bool": [
        "(<float> < <float>)",
        "(<int> != <int>)",
        "(<int> <= <int> < <int>)",
        "(-1 < <float> <= <float>)",
        "(<bool> and <bool>)",
        "(<bool> or <bool>)",
        "(not <bool>)",
        "(not <list>)",
        "(<array> > <float>).any()",
        "(<$array> is <$array>)",
        "(rng.random() < 0.5)",
        "log(<tag>, <bool>)",
    ],
    "array": [
        "(<array> + <array>)",
        "(0.5 * <array> - <float>)",
        "<array>[::-1]",
        "<array>.copy()",
        "np.asarray(<array>)",
        "np.full(4, <float>)",
        "<$shelf>[-1]",
        "(<array> if <bool> else <array>)",
        "rng.random(4)",
        "box.weights",
        "SHARED[::-1]",
        "(box.matrix @ <array>)",
        "(abs(box.matrix) @ <array>)",
        "log(<tag>, <array>)",
    ],
    "pair": ["<array>[2:]", "(<pair> + <float>)", "np.array([<float>, <float>])"],
    "list": [
        "[<float>, <float>]",
        "<list>[:3]",
        "<array>.tolist()",
        "[each + <float> for each in <$array>]",
        "[each for each in <$list>[:4] if each > <float>]",
    ],
    "shelf": ["[<array>, <array>]", "[each[::-1] for each in <$shelf>]"],
}
SIMPLE_STATEMENTS = [
    *(f"<={kind}> = <{kind}>" for kind in VARIABLES),
    "<=int> += <int>",
    "<=float> -= <float>",
    "<=float> += <float>",
    "<=array> += <array>",
    "<=array> *= 0.5",
    "<=pair> -= <float>",
    "<=array> = <$array>",
    "<=array> = <$array>[::-1]",
    "<$array>[<index>] = <float>",
    "<$array>[<index>] += <float>",
    "<$array>[1:-1] = <pair>",
    "<$array>[1:] += <$array>[:-1]",
    "<$pair>[0] = <float>",
    "<=float>, <=float> = <$float>, <float>",
    "<=array>, <=array> = <$array>, <$array>",
    "x[<index>], x[<index>] = x[<index>], x[<index>]",
    "<$list>[0] = <float>",
    "if <$list>: <=float> = <$list>.pop()",
    "if len(items) < 6: items.append(<float>)",
    "if len(shelf) < 4: shelf.append(<array>)",
    "if len(shelf) > 1: <=array> = shelf.pop()",
    "<$shelf>[0][<index>] = <float>",
    "<$shelf>[-1] += <array>",
    "box.weights = <array>",
    "box.weights[<index>] += <float>",
    "SHARED[<index>] = <float>",
    "in_thread(box.add, <float>)",
    "in_thread(<$array>.fill, <float>)",
    "assert <bool> or <bool>, <int>",
]
UNBOUNDED_GROWTH = ["<$list>.append(<float>)", "<$shelf>.append(<array>)"]
ITERABLES = [
    ("range(3)", ["int"]),
    ("range(<int> % 5)", ["int"]),
    ("range(<int> % 5, 0, -2)", ["int"]),
    ("<array>", ["float"]),
    ("<list>", ["float"]),
    ("<shelf>", ["array"]),
    ("enumerate(<array>)", ["int", "float"]),
    ("enumerate(<list>, 1)", ["int", "float"]),
    ("zip(<array>, <list>)", ["float", "float"]),
    ("zip(range(<int> % 4), <shelf>)", ["int", "array"]),
]
CAUGHT = ["ValueError", "(IndexError, ZeroDivisionError)", "(AssertionError, NameError)"]


@dataclass
class Scope:
    """What the code at some place in a function may do."""

    assignable: dict[str, list[str]]
    result: str
    calls: list[str]
    """Templates for calls of the helpers defined so far. Each gives a float."""
    may_grow_lists: bool
    """False where a loop over a list may be under way, which appending could prolong for ever."""
    in_loop: bool = False
    bound: list[tuple[str, str]] = field(default_factory=list)
    """The kinds and names of the variables that enclosing blocks have introduced."""
    introduced: list[tuple[str, str]] = field(default_factory=list)
    """Those that any block so far has introduced, and which may be unbound."""


def indented(lines):
    return [f"    {line}" for line in lines]


class Writer:
    def __init__(self, draw):
        self.draw = draw
        self.numbers = itertools.count()

    def pick(self, options):
        return options[self.draw(st.integers(0, len(options) - 1))]

    def one_in(self, n):
        return self.pick(range(n)) == n - 1

    def fill(self, template, scope, depth=2):
        def expand(match):
            role, kind = match.groups()
            if kind == "tag":
                return str(next(self.numbers))
            if role == "=":
                return self.pick(scope.assignable[kind])
            if role == "$":
                return self.variable(kind, scope)
            return self.expression(kind, scope, depth)

        return re.sub(r"<([$=]?)([a-z]+)>", expand, template)

    def variable(self, kind, scope):
        extra = scope.introduced if scope.introduced and self.one_in(5) else scope.bound
        return self.pick([name for of, name in extra if of == kind] + VARIABLES[kind])

    def expression(self, kind, scope, depth):
        if depth == 0 or not self.one_in(2):
            return self.fill(self.pick(LEAVES[kind]), scope, 0)
        calls = scope.calls if kind == "float" else []
        return self.fill(self.pick(BRANCHES[kind] + calls), scope, depth - 1)

    def introduce(self, kind, scope):
        name = f"{kind}_{next(self.numbers)}"
        scope.bound.append((kind, name))
        scope.introduced.append((kind, name))
        return name

    def block(self, scope, depth, length=None):
        scope = replace(scope, bound=list(scope.bound))
        length = length or self.pick([1, 2, 3])
        return indented(line for _ in range(length) for line in self.statement(scope, depth))

    def clause(self, head, scope, depth):
        return [self.fill(head, scope), *self.block(scope, depth - 1)]

    def optional_clause(self, head, scope, depth):
        return self.clause(head, scope, depth) if self.one_in(3) else []

    def statement(self, scope, depth):
        writers = [self.effect, self.simple] * 2 + [self.simple] * 2 + [self.new_variable]
        writers += [self.jump] * (2 if scope.in_loop else 1)
        if scope.calls:
            writers.append(self.call)
        if depth > 0:
            writers += [self.for_loop, self.while_loop, self.branch] * depth + [self.attempt]
        return self.pick(writers)(scope, depth)

    def effect(self, scope, depth):
        value = self.pick(["<float>", "<array>", "(<int>, <list>)", "<shelf>"])
        return [self.fill(f"log(<tag>, {value})", scope)]

    def simple(self, scope, depth):
        growth = 2 * UNBOUNDED_GROWTH if scope.may_grow_lists else []
        return [self.fill(self.pick(SIMPLE_STATEMENTS + growth), scope)]

    def call(self, scope, depth):
        return [self.fill(f"<=float> += {self.pick(scope.calls)}", scope, 1)]

    def new_variable(self, scope, depth):
        kind = self.pick(["float", "int", "array", "list"])
        value = self.fill(f"<{kind}>", scope)
        return [f"{self.introduce(kind, scope)} = {value}"]

    def jump(self, scope, depth):
        jumps = ["break", "continue"] * 2 if scope.in_loop else []
        jump = self.pick([*jumps, f"return {scope.result}", "raise ValueError(<tag>, <int>)"])
        return [self.fill("if <bool>:", scope), *indented([self.fill(jump, scope)])]

    def branch(self, scope, depth):
        return [
            *self.clause("if <bool>:", scope, depth),
            *self.optional_clause("elif <bool>:", scope, depth),
            *self.optional_clause("else:", scope, depth),
        ]

    def loop(self, scope, depth):
        return self.pick([self.for_loop, self.while_loop])(scope, depth)

    def for_loop(self, scope, depth):
        template, kinds = self.pick(ITERABLES)
        iterable = self.fill(template, scope, 1)
        inside = replace(scope, in_loop=True, bound=list(scope.bound))
        inside.may_grow_lists &= "<list>" not in template and "<shelf>" not in template
        targets = ", ".join(self.introduce(kind, inside) for kind in kinds)
        return [
            f"for {targets} in {iterable}:",
            *self.block(inside, depth - 1),
            *self.optional_clause("else:", scope, depth),
        ]

    def while_loop(self, scope, depth):
        trips, limit = self.introduce("int", scope), self.pick([2, 3, 4, 0])
        test = self.pick([f"{trips} < {limit}", f"<bool> and {trips} < {limit}", "True"])
        lines = [f"{trips} = 0", self.fill(f"while {test}:", scope), f"    {trips} += 1"]
        if test == "True":
            lines += indented([f"if {trips} > {limit}:", "    break"])
        lines += self.block(replace(scope, in_loop=True), depth - 1)
        return lines + self.optional_clause("else:", scope, depth)

    def attempt(self, scope, depth):
        return [
            *self.clause("try:", scope, depth),
            f"except {self.pick(CAUGHT)} as error:",
            self.fill("    log(<tag>, error.args)", scope),
            *self.block(scope, 0),
            *self.optional_clause("else:", scope, 1),
            *self.optional_clause("finally:", scope, 1),
        ]

    def body(self, scope, depth, length=None):
        return [*self.block(scope, depth, length), self.fill(f"    return {scope.result}", scope)]

    def helper(self):
        scope = Scope(VARIABLES, "<float>", [], may_grow_lists=False)
        return [
            *self.pick([[], ["@df.function"]]),
            f"def helper({PARAMETERS}):",
            *indented(PROLOGUE),
            *indented(self.loop(scope, 2)),
            *self.body(scope, 0, 1),
        ]

    def closure(self, calls):
        shared = {kind: [self.pick(names)] for kind, names in VARIABLES.items()}
        scope = Scope(shared, "<float>", calls, may_grow_lists=False, bound=[("float", "given")])
        return [
            "def closure(given):",
            f"    nonlocal {', '.join(name for (name,) in shared.values())}",
            *self.body(scope, 1),
        ]

    def module(self):
        helper, closure, calls = [], [], []
        if self.one_in(2):
            helper = self.helper()
            calls = ["helper(<int>, <float>, <array>, <array>, rng, box)"]
        if self.one_in(3):
            closure = self.closure(calls)
            calls = [*calls, "closure(<float>)"]
        scope = Scope(VARIABLES, EVERYTHING, calls, may_grow_lists=True)
        program = [
            "@df.function",
            f"def program({PARAMETERS}):",
            *indented(PROLOGUE + closure),
            *self.block(scope, 1),
            *indented(self.loop(scope, 3)),
            *self.body(scope, 3),
        ]
        return "\n".join([HEADER, *helper, "", *program, ""])


@st.composite
def sources(draw):
    return Writer(draw).module()
