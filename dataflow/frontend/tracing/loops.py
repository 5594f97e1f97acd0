"""`while_loop`, `scan` and `map`: plain Python when called directly, frames inside a trace."""

import operator
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from dataflow.errors import TraceError
from dataflow.frontend.conversion import rules
from dataflow.frontend.tracing import callsite
from dataflow.frontend.tracing.bodies import refusing_draws, trace_body
from dataflow.frontend.tracing.recording import is_traced, known_of, lift, value_of
from dataflow.frontend.tracing.scope import Scope, current_scope
from dataflow.frontend.tracing.tracer import Tracer, as_tracer, record, trace_data, unpack
from dataflow.graph.builder import close_bodies
from dataflow.graph.nodes import While
from dataflow.graph.signature import same_static
from dataflow.ops.control import PARALLEL_ITERATIONS, Loop
from dataflow.ops.library import intrinsics, table
from dataflow.values import nests
from dataflow.values.arrays import is_mutable

Carry = TypeVar("Carry")

MAX_PARALLEL_ITERATIONS = 100_000


def while_loop(
    cond: Callable[[Carry], Any],
    body: Callable[[Carry], Carry],
    init: Carry,
    *,
    name: str | None = None,
    max_iterations: Any = None,
    parallel_iterations: int = PARALLEL_ITERATIONS,
) -> Carry:
    """Repeat `state = body(state)` while `cond(state)` holds, and return the last state.

    The state is any nest of tuples, lists, dicts and named tuples. Its shapes may change between
    iterations; its structure may not. At `max_iterations` the loop ends normally.
    """
    result: Carry = run_while(
        cond, body, init, operator.call, name, max_iterations, parallel_iterations
    )
    return result


def run_while(
    cond: Callable[[Any], Any],
    body: Callable[[Any], Any],
    init: Any,
    around_test: Callable[[Callable[[], Any]], Any],
    name: str | None = None,
    max_iterations: Any = None,
    parallel_iterations: int = PARALLEL_ITERATIONS,
) -> Any:
    """`around_test` is given what traces the whole test, with its cap, and gives the predicate."""
    check_options(name, parallel_iterations)
    capped = max_iterations is not None
    if capped and not is_traced(max_iterations) and max_iterations < 0:
        raise ValueError(f"max_iterations must be 0 or more, not {max_iterations}.")
    scope = current_scope()
    if scope is None:
        state, count = init, 0
        while cond(state) and (not capped or count < max_iterations):
            state, count = body(state), count + 1
        return state

    loop = _describe(scope, name, "while", parallel_iterations, capped=capped)

    def whole_test(state: Any, *count: Any) -> Any:
        wanted = _single(cond(state), loop)
        return record(intrinsics.UNDER_CAP, wanted, *count, max_iterations) if capped else wanted

    def test(*variables: Any) -> Any:
        return around_test(lambda: whole_test(*variables))

    def step(state: Any, *count: Any) -> Any:
        return body(state), *(trips + 1 for trips in count)

    return _trace_loop(scope, loop, test, step, init, (body, cond), [0] * capped)[0]


def scan(
    step: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any,
    *,
    name: str | None = None,
    parallel_iterations: int = PARALLEL_ITERATIONS,
) -> tuple[Carry, Any]:
    """Run `carry, y = step(carry, x)` for each `x` in `xs`; return the carry and the stacked `y`s.

    `xs` is an array, or a nest of arrays of one length, taken along the first axis. A range, or a
    list of numbers or strings, counts as one array.
    """
    return _scan("scan", step, init, xs, name, parallel_iterations)


def map(
    fn: Callable[[Any], Any],
    xs: Any,
    *,
    name: str | None = None,
    parallel_iterations: int = PARALLEL_ITERATIONS,
) -> Any:
    """Stack `fn(x)` for each `x` in `xs`, with up to `parallel_iterations` calls at once."""
    return _scan("map", lambda _, x: (None, fn(x)), None, xs, name, parallel_iterations)[1]


def check_options(name: object, parallel_iterations: int) -> None:
    if name is not None and not (isinstance(name, str) and name and "/" not in name):
        raise ValueError(
            f"A loop's name must be a non-empty string without '/', not {name!r}: "
            "'/' separates a frame's name from its parent's."
        )
    if not 1 <= operator.index(parallel_iterations) <= MAX_PARALLEL_ITERATIONS:
        raise ValueError(
            f"parallel_iterations must be from 1 to {MAX_PARALLEL_ITERATIONS:,}, "
            f"not {parallel_iterations}."
        )


def _scan(
    kind: str, step: Callable[..., Any], init: Any, xs: Any, name: str | None, window: int
) -> tuple[Any, Any]:
    check_options(name, window)
    scope = current_scope()
    whole = type(xs) is list and not any(_may_be_array(x) for x in xs)
    sequences = [xs] if whole else list(nests.leaves(xs))

    def item(take: Callable[[Any, Any], Any], index: Any) -> Any:
        taken = [take(sequence, index) for sequence in sequences]
        return taken[0] if whole else nests.with_leaves(xs, taken)

    if scope is None:
        carry, ys = init, []
        for index in range(intrinsics.common_length(*sequences)):
            carry, y = step(carry, item(operator.getitem, index))
            ys.append(y)
        return carry, intrinsics.stack(ys)

    sequences = (
        [record(intrinsics.IDENTITY, xs)] if whole else [as_tracer(x, scope) for x in sequences]
    )
    length = record(intrinsics.COMMON_LENGTH, *sequences)
    outline: Any = None

    def advance(carry: Any, index: Any, gathered: Any) -> Any:
        nonlocal outline
        pair = step(carry, item(lambda *both: record(table.OPERATORS["getitem"], *both), index))
        if not is_traced(pair) and not (nests.is_nest(pair) and len(pair) == 2):
            raise TraceError(
                f"{loop.source}: scan's step must return (carry, y), and returned "
                f"{nests.outline(pair)}. Return None as y if there is nothing to collect."
            )
        carry, y = pair
        outline = nests.map_leaves(lambda leaf: None if leaf is None else 0, y)
        return carry, index + 1, gathered if y is None else record(intrinsics.LINK, gathered, y)

    loop = _describe(scope, name, kind, window)
    carry, _, gathered = _trace_loop(
        scope, loop, lambda _, index, __: index < length, advance, init, (step,), [0, None]
    )
    return carry, _spread(record(intrinsics.STACK_LINKED, gathered, outline), outline)


def _may_be_array(value: Any) -> bool:
    if is_traced(value):
        return not known_of(value) or bool(np.ndim(value))
    return is_mutable(value) or nests.is_nest(value)


def _spread(tracer: Any, outline: Any) -> Any:
    if not nests.is_nest(outline):
        return None if outline is None else tracer
    return nests.rebuild(outline, [_spread(tracer[k], outline[k]) for k in nests.keys(outline)])


def _describe(scope: Scope, name: str | None, kind: str, window: int, capped: bool = False) -> Loop:
    unique_name = scope.unique_frame_name(name or callsite.enclosing_function())
    source, is_measured = callsite.user_source(), rules.current().measured_tests
    return Loop(unique_name, source, kind, int(window), capped, is_measured=is_measured)


def _single(predicate: Any, loop: Loop) -> Tracer:
    if nests.is_nest(predicate) or predicate is None:
        raise TraceError(
            f"{loop.source}: the condition of {loop.name} returned {nests.outline(predicate)}. "
            "It must return one true or false value."
        )
    scope = current_scope()
    assert scope is not None
    return as_tracer(predicate, scope)


def _trace_loop(
    scope: Scope,
    loop: Loop,
    test: Callable[..., Any],
    step: Callable[..., Any],
    state: Any,
    users: tuple[Callable[..., Any], ...],
    own: list[Any],
) -> Any:
    """Add a While node over `(state, *own)`, where `own` are the library's variables.

    `users` are the user's own functions of the state, which give its variables their names.
    """
    state = nests.map_leaves(lambda leaf: trace_data(leaf, scope), state)
    if not own and not any(is_traced(leaf) for leaf in nests.leaves(state)):
        # A frame iterates by its variables, so it needs at least one.
        return _trace_loop(
            scope, loop, lambda s, _: test(s), lambda s, x: (*step(s), x), state, users, [None]
        )
    init = (state, *(as_tracer(value, scope) for value in own))
    state_name = callsite.parameter_names(users[0], 1, "state")[0]
    paths = zip(callsite.leaf_names(state, *users), nests.leaves(state), strict=True)
    names: list[str | None] = [path for path, leaf in paths if is_traced(leaf)]
    names += [None] * len(own)

    def with_variables(tracers: Iterator[Tracer]) -> Any:
        return nests.map_leaves(lambda leaf: next(tracers) if is_traced(leaf) else leaf, init)

    def parameters(inner: Scope) -> Any:
        values = (inner.add_parameter(name or "counter", loop.source) for name in names)
        return with_variables(Tracer(value, inner) for value in values)

    new_state = None

    def next_variables(inner: Scope) -> list[Any]:
        nonlocal new_state
        new_state, *new_own = step(*parameters(inner))
        leaves = [*_conform(state, new_state, state_name, loop), *new_own]
        return [as_tracer(leaf, inner) for leaf in leaves]

    frame_names: Counter[str] = Counter()
    with refusing_draws(loop.source, *users):
        test_scope, predicate = trace_body(
            scope, lambda inner: test(*parameters(inner)), frame_names
        )
        step_scope, results = trace_body(scope, next_variables, frame_names)
    graphs, invariants = close_bodies(
        (test_scope, step_scope), ([value_of(predicate)], [value_of(result) for result in results])
    )
    inputs = [lift(leaf, scope, loop.source) for leaf in nests.leaves(init) if is_traced(leaf)]
    node = scope.add(While(graphs, loop, names), inputs + invariants, loop.source, loop.name)
    last_state, *last_own = with_variables(Tracer(value, scope) for value in node.outputs)
    return _in_key_order(last_state, new_state), *last_own


def _in_key_order(nest: Any, like: Any) -> Any:
    if not (nests.is_nest(nest) and nests.is_nest(like)):
        return nest
    return nests.rebuild(like, [_in_key_order(nest[key], like[key]) for key in nests.keys(like)])


def _conform(old: Any, new: Any, path: str, loop: Loop) -> Iterator[Any]:
    """The leaves of the body's result that replace the state's variables."""
    if nests.is_nest(old) and is_traced(new):
        new = expand(new, old)
    if nests.is_nest(old) and nests.same_outline(old, new):
        for key in nests.keys(old):
            yield from _conform(old[key], new[key], f"{path}[{key!r}]", loop)
    elif nests.is_nest(old) or nests.is_nest(new):
        raise TraceError(
            f"{loop.source}: {path} enters the body of {loop.name} as {nests.outline(old)} and "
            f"leaves as {nests.outline(new)}. The body must return the structure that it was "
            "given; to collect a value from each iteration, use df.scan."
        )
    elif is_traced(old) and new is not None:
        yield new
    elif is_traced(old) or not same_static(old, new):
        raise TraceError(
            f"{loop.source}: {path} enters the body of {loop.name} as {old!r} and leaves as "
            f"{new!r}. Only arrays and numbers can change between iterations: check that the body "
            "returns its new state, and use a number in place of None or a string."
        )


def expand(tracer: Tracer, like: Any) -> Any:
    """Take apart a tracer that stands for a nest, such as the several results of one op."""
    items = [tracer[key] for key in like] if type(like) is dict else unpack(tracer, len(like))
    return nests.rebuild(like, items)
