"""The corners of Python mean in a run what they mean in a direct call.

The one difference is that a run leaves the arrays that it is passed unchanged.
"""

# The functions under test do on purpose what these rules warn of.
# ruff: noqa: B006, B007, B012, B018, B020, B023, B905, F821, F841, SIM107
# ruff: noqa: PIE800, PIE804, RUF059

import contextlib
import copy
import heapq
import io
import itertools
import math
from collections import Counter, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest
from support import PATIENCE, assert_identical

import dataflow as df

XS = np.array([3.0, -1.0, 4.0, 0.0, 2.0])
CASES = []

journal = []
level = 0


def case(*args, raises=None):
    """Compare the function on these arguments. Its direct call must end as `raises` says."""

    def register(function):
        CASES.append(pytest.param(df.function(function), args, raises, id=function.__name__))
        return function

    return register


def log(value):
    journal.append(copy.deepcopy(value))
    return value


def raise_level():
    global level
    level += 1
    return level


@contextlib.contextmanager
def logged(name):
    log(f"enter {name}")
    try:
        yield name
    finally:
        log(f"exit {name}")


Point = namedtuple("Point", "x y")


@dataclass
class Tally:
    total: float = 0.0
    seen: list = field(default_factory=list)

    @property
    def mean(self):
        return log(self.total / len(self.seen))

    def add(self, value):
        self.total += value
        self.seen.append(value)

    def __bool__(self):
        return bool(log(self.total < 5))


class Stepper:
    def __init__(self):
        self.__steps = 0

    @df.function
    def advance(self, x):
        for _ in range(2):
            self.__steps += 1
            x = x / 2
        return x, self.__steps


class DoubleStepper(Stepper):
    @df.function
    def advance(self, x):
        for _ in range(2):
            x, steps = super().advance(x)
        return x, steps


# Scopes


@case(3)
def closures_bind_late(n):
    readers = []
    for i in range(n):
        readers.append(lambda: i)
    return [read() for read in readers]


@case(3)
def defaults_bind_early(n):
    readers = []
    for i in range(n):
        readers.append(lambda i=i: i)
    return [read() for read in readers]


@case(XS)
def closure_sees_a_later_assignment(xs):
    def scaled(x):
        return scale * x

    for scale in xs:
        log(scaled(2))
    scale = 10
    return scaled(2)


@case(4)
def nonlocal_changes_within_an_expression(n):
    count = 0

    def bump():
        nonlocal count
        count += 1
        return count

    while count < n:
        log(count + bump() * count)
    count += bump()
    return count


@case(3)
def returned_closure_keeps_its_state(n):
    def counter(count):
        def bump():
            nonlocal count
            count += 1
            return count

        return bump

    first, second = counter(n), counter(0)
    return [first() + second() for _ in range(n)]


@case(3)
def helper_keeps_its_mutable_default(n):
    def remember(value, seen=[]):
        seen.append(value)
        return len(seen)

    return [remember(i) for i in range(n)]


@case(3)
def own_mutable_default(n, seen=journal):
    for i in range(n):
        seen.append(i)
    return len(seen)


@case(3)
def helper_writes_a_global(n):
    before = level
    while level < n:
        log((level, raise_level(), level))
    return before, level


@case(XS)
def global_statement(xs):
    global level
    for x in xs:
        if x > 0:
            level += 1
    return raise_level()


@case(XS)
def comprehension_has_its_own_scope(xs):
    x = "outer"
    return [x * y for x in xs if x > 0 for y in range(int(x))], x


@case(XS)
def walrus_escapes_a_comprehension(xs):
    total = 0
    sums = [total := total + x for x in xs]
    while (total := total / 2) > 1:
        log(total)
    return sums, total


@case(XS)
def builtins_are_shadowed(xs):
    def range(n):
        return [n, n]

    len = 0
    for i in range(3):
        len += xs[i]
    return len


@case(0, raises=UnboundLocalError)
def target_of_an_empty_loop_is_unbound(n):
    for i in range(n):
        pass
    return i


@case(3)
def variable_from_the_previous_iteration(n):
    for i in range(n):
        if i > 0:
            log(previous)
        previous = i * i
    return previous


@case(3, raises=UnboundLocalError)
def del_unbinds_a_variable(n):
    x = 1
    for i in range(n):
        log(x)
        if i == 1:
            del x


@case(0, raises=UnboundLocalError)
def except_unbinds_its_name(n):
    error = None
    try:
        1 / n
    except ZeroDivisionError as error:
        log(error.args)
    return error


@case(0, raises=NameError)
def closure_reads_an_unbound_variable(n):
    def read():
        return late

    if n:
        late = 1
    return read()


@case(3)
def undefined_name_in_a_branch_not_taken(n):
    return n if n > 0 else nowhere


@case(3)
def variable_changes_its_type(n):
    value = None
    for i in range(n + 1):
        log(value)
        value = "text" if i == 0 else (i, [i]) if i == 1 else np.full(i, i)
    return value


# Iteration


@case(12)
def list_grows_while_iterated(n):
    queue = [n]
    for item in queue:
        if item > 1:
            queue.append(item // 2)
    return queue


@case([1, 2, 2, 3, 4])
def list_shrinks_while_iterated(items):
    for item in items:
        if item % 2 == 0:
            items.remove(item)


@case(XS)
def array_changes_while_iterated(xs):
    for i, x in enumerate(xs[:-1]):
        xs[i + 1] += x
    return xs


@case(3)
def assigning_target_or_bound_leaves_the_loop_alone(n):
    for i in range(n):
        n += 1
        i *= 10
        log(i)
    return i, n


@case([[1, 2], [3]])
def target_shadows_its_iterable(rows):
    for rows in rows:
        log(rows)
    return rows


@case(XS)
def targets_are_items_and_attributes(xs):
    last, tally = [None], Tally()
    for last[0], tally.total in enumerate(xs):
        log(last)
    return last, tally


@case({"b": 1, "a": 2})
def dict_keeps_insertion_order(table):
    for key, value in list(table.items()):
        del table[key]
        table[key * 2] = value + 1
    return list(table), [table[key] for key in table]


@case({1: 1}, raises=RuntimeError)
def dict_grows_while_iterated(table):
    for key in table:
        table[key + 1] = 0


@case(5)
def generator_runs_in_step_with_its_loop(n):
    def squares():
        for i in range(n):
            yield log(i) ** 2

    for square in squares():
        log(("got", square))
        if square > 3:
            break


@case(XS)
def generator_expression_is_lazy(xs):
    scale = 1
    scaled = (scale * x for x in xs)
    scale = 10
    xs[0] = 7
    return list(scaled), any(log(x) < 0 for x in xs)


@case(XS)
def iterator_is_shared(xs):
    rest = iter(xs)
    for x in rest:
        if x < 0:
            log(next(rest))
            break
    return list(rest)


@case(2)
def zip_takes_one_too_many(n):
    letters = iter("abcd")
    for letter, i in zip(letters, range(n)):
        log((letter, i))
    return list(letters)


@case(XS, raises=ValueError)
def strict_zip_fails_at_the_end(xs):
    for pair in zip(xs, range(3), strict=True):
        log(pair)


@case(30)
def endless_iterator(limit):
    for i in itertools.count(1):
        if i * i > limit:
            return i


@case(12)
def break_in_else_leaves_the_outer_loop(n):
    for candidate in range(n - 4, n + 4):
        for divisor in range(2, candidate):
            if candidate % divisor == 0:
                break
        else:
            break
    return candidate, divisor


@case(3)
def continue_tests_the_condition_again(n):
    while log(n) > 0:
        n -= 1
        if n % 2:
            continue
        log("even")
    else:
        log("done")


@case(2.5, raises=TypeError)
def range_refuses_a_float(n):
    for i in range(log(n)):
        log(i)


@case(2**70)
def range_of_huge_integers(start):
    total = 1
    for i in range(start, start - 7, -3):
        total *= i
    return total


# Calls and assignments


@case(XS)
def starred_calls_and_targets(xs):
    first, *middle, last = xs
    for head, *tail in [middle, [last]]:
        log((head, tail))
    return max(*middle, first), [*middle, *xs[:1]], {**{"a": first}, "b": last}


@case(2)
def every_kind_of_parameter(n, /, *rest, scale=3, **options):
    def affine(x, /, *, slope, offset=1, **others):
        return slope * x + offset, others

    return affine(n, slope=scale, **{"x": n}), rest, options


@case(2)
def operands_are_evaluated_in_order(n):
    table = {log("key"): log(n)}
    log(table)[log("slot")] = log("value")
    log(table)[log("key")] += log(1)
    return dict(b=log(1), a=log(2), **log(table))


@case(0)
def targets_are_assigned_left_to_right(i):
    items = [1, 2, 0]
    i, items[i] = items[i], 9
    first = second = []
    first.append(i)
    return items, second


@case(XS, raises=ValueError)
def unpacking_the_wrong_length(xs):
    a, b = xs


@case([1], (1,))
def augmented_assignment_changes_lists_but_not_tuples(items, values):
    same_items, same_values = items, values
    for i in range(2):
        items += [i]
        values += (i,)
    return same_items, same_values, values


@case(2)
def repeated_list_shares_its_rows(n):
    grid = [[0] * n] * n
    for i in range(n):
        grid[i][0] += 1
    return grid


@case(3)
def each_iteration_builds_new_objects(n):
    kept = []
    for i in range(n):
        row, buffer = [], np.zeros(2)
        row.append(i)
        buffer[0] += i
        kept.append((row, buffer))
    return kept


@case([0, 1, 2, 3, 4])
def del_and_slice_assignment(items):
    del items[::2]
    items[1:1] = [7, 8]
    return len(items)


@case(7)
def recursion(n):
    return n if n < 2 else recursion(n - 1) + recursion(n - 2)


@case(5)
def mutual_recursion_of_helpers(n):
    def even(k):
        return k == 0 or odd(k - 1)

    def odd(k):
        return k != 0 and even(k - 1)

    return even(n), odd(n)


@case(XS)
def lambdas_as_keys(xs):
    for centre in xs[:2]:
        log(sorted(range(len(xs)), key=lambda i: abs(xs[i] - centre)))
    return min(xs, key=lambda x: log(x * x))


@case(XS)
def function_is_chosen_in_a_branch(xs):
    for x in xs:
        transform = math.sqrt if x > 0 else partial(pow, exp=2)
        log(transform(x))


# Expressions


@case(0, 2.5)
def boolean_operators_return_an_operand(zero, x):
    return zero or x, zero and 1 / zero, x and [], [] or None, not x


@case(2)
def chained_comparison_evaluates_each_operand_once(n):
    return log(1) < log(n) < log(3), log(5) < log(n) < log("never")


@case(XS, raises=ValueError)
def array_has_no_truth_value(xs):
    if xs > 0:
        log("never")


@case(math.nan)
def nan_fails_both_comparisons(x):
    while not x >= 0:
        log((x < 0, x == x, max(x, 1), max(1, x)))
        x = 0.0
    return x


@case(XS)
def identity_and_type(xs):
    alias, other = xs, xs.copy()
    for x in xs[:2]:
        log((alias is xs, other is xs, x is None, type(x).__name__, isinstance(x, float)))
        alias, other = other, alias


@case(1)
def equal_constants_keep_their_types(n):
    return n * 1, n * 1.0, n * True, n * 0.0, n * -0.0, -7 // (n + 1), (-n) ** 0.5


@case(XS, 6)
def f_strings_and_print(xs, width):
    for i, x in enumerate(xs):
        print(f"{i=} {x:{width}.2f} {x!r}", end=";" if i % 2 else "\n")
    return f"{xs}"


@case([0, (1, 2), [3, 4, 5], {"size": 6}, Point(7, 7), Point(7, 8), "other"])
def match_statement(subjects):
    for subject in subjects:
        match subject:
            case 0:
                continue
            case Point(x, y) if x == y:
                log(x)
            case (first, *rest):
                log((first, rest))
            case {"size": size}:
                log(size)
            case _:
                break
    return first, size, y


# Errors and contexts


@case(0, raises=ZeroDivisionError)
def unused_quotient_raises(n):
    1 / n
    return n


@case(XS, raises=IndexError)
def unused_variable_raises(xs):
    for i in range(9):
        unused = xs[i]
        log(i)


@case(XS, raises=np.linalg.LinAlgError)
def unused_library_call_raises(xs):
    np.linalg.inv(np.diag(xs))


@case(XS, 0, raises=IndexError)
def error_of_the_earlier_loop_comes_first(xs, zero):
    total = 0.0
    for i in range(200):
        total += xs[i // 30]
    for j in range(3):
        ratio = j / zero
    return total, ratio


@case(XS, 0, raises=ZeroDivisionError)
def error_of_the_earlier_iteration_comes_first(xs, zero):
    for i in range(9):
        x = xs[4 * i]
        ratio = i / (i - 1 + zero)
    return x, ratio


@case([], -1.0, raises=ValueError)
def nothing_happens_after_an_error(items, x):
    items.append("before")
    root = math.sqrt(x)
    items.append("after")
    print("after")
    return root


@case(0)
def empty_loop_does_not_evaluate_its_body(n):
    total = 0
    for _ in range(n):
        total += 1 / n
    return total


@case(XS, raises=AssertionError)
def assert_evaluates_its_message_on_failure(xs):
    for x in xs:
        assert x > 0, log(x)


@case(4)
def finally_runs_on_break_and_continue(n):
    for i in range(n):
        try:
            if i == 0:
                continue
            if i == 2:
                break
            log("body")
        finally:
            log(i)
    return i


@case(XS)
def return_value_is_taken_before_finally(xs):
    for x in xs:
        try:
            if x < 0:
                return x
        finally:
            x = log(x * 2)


@case(0)
def return_in_finally_discards_the_error(n):
    try:
        return 1 / n
    finally:
        return "finally"


@case([2, 0, 1])
def assignments_before_an_error_are_kept(divisors):
    tried = total = 0
    for divisor in divisors:
        try:
            tried += 1
            total += 1 / divisor
        except ZeroDivisionError:
            log(tried)
        else:
            log(total)
    return tried, total


@case(XS)
def error_leaves_nested_loops(xs):
    try:
        for i in range(3):
            for j in range(3):
                last = xs[2 * i + j]
    except IndexError:
        pass
    return i, j, last


@case(0)
def raise_from_sets_the_cause(n):
    def invert():
        try:
            return 1 / n
        except ZeroDivisionError as error:
            raise KeyError(n) from error

    try:
        invert()
    except KeyError as error:
        return error.args, type(error.__cause__)


@case(2, raises=StopIteration)
def stop_iteration_in_a_body_does_not_end_the_loop(n):
    def drain(source):
        for _ in range(n + 1):
            log(next(source))

    drain(iter(range(n)))


@case(3)
def with_exits_on_continue_and_return(n):
    for i in range(n):
        with logged("outer"), logged(i) as name:
            if name == 0:
                continue
            return log(i)


@case(XS)
def with_suppresses_an_error(xs):
    with contextlib.suppress(IndexError):
        for i in range(9):
            last = xs[i]
    return i, last


# Objects


@case(XS, Tally())
def methods_and_properties_of_an_argument(xs, tally):
    for x in xs:
        tally.add(x)
        tally.mean
    return tally.total


@case(XS)
def truth_of_an_object_is_asked_once(xs):
    tally = Tally()
    while tally:
        tally.add(xs[len(tally.seen)])
    return tally or "full"


@case(XS)
def attribute_is_read_before_it_changes(xs):
    tally = Tally()
    alias = tally
    for x in xs:
        before = tally.total
        alias.total += x
        log(tally.total - before)
    return tally


@case(XS)
def super_and_private_names(xs):
    stepper = DoubleStepper()
    return stepper.advance(xs), vars(stepper)


@case(3)
def class_and_import_statements(n):
    from fractions import Fraction

    class Harmonic:
        terms = n

        def total(self):
            return sum(Fraction(1, k + 1) for k in range(self.terms))

    return Harmonic().total()


@case(XS)
def standard_containers(xs):
    window, groups, signs, heap, seen = deque(maxlen=2), defaultdict(list), Counter(), [], set()
    for x in xs:
        window.append(x)
        groups[x > 0].append(x)
        signs[np.sign(x)] += 1
        heapq.heappush(heap, x)
        seen |= {int(x) % 2}
    return window, groups, signs, heap, seen, Point(*window)._replace(x=0)


# NumPy


@case(XS, raises=FloatingPointError)
def errstate_applies_to_its_block(xs):
    with np.errstate(divide="ignore"):
        log(1 / xs)
    with np.errstate(divide="raise"):
        for x in xs:
            log(1 / x)


@case(XS)
def out_returns_its_buffer(xs):
    buffer = np.empty_like(xs)
    for _ in range(3):
        result = np.multiply(xs, 2, out=buffer)
        np.add(result, 1, xs)
    return xs, buffer, result is buffer


@case(XS)
def add_at_counts_repeated_indices(xs):
    buffered = xs.copy()
    for i in range(2):
        np.add.at(xs, [i, i, 4], 1)
        buffered[[i, i, 4]] += 1
    return xs, buffered


@case(np.eye(3))
def rows_are_views(matrix):
    for row in matrix:
        row += matrix[0]
    matrix[0], matrix[1] = matrix[1], matrix[0]
    return matrix


@case(XS)
def list_holds_the_array_and_not_a_copy(xs):
    history = []
    for _ in range(3):
        xs *= 2
        history.append(xs)
        history.append(xs + 0)
    return history


@case(XS, XS)
def one_array_is_passed_twice(first, second):
    for i in range(2):
        first[i] += 1
    return second


@case(XS)
def equal_expressions_are_separate_arrays(xs):
    first, second, same = xs + 1, xs + 1, xs * 1
    for i in range(2):
        first[i] = same[i] = 0
    return first, second, same, xs


@case(XS)
def expression_is_evaluated_again_after_a_write(xs):
    view = xs[::-1]
    for i in range(3):
        log(xs.sum())
        view[i] = 10
    return xs.sum()


@case(XS)
def unknown_functions_write_into_an_array(xs):
    before = xs + 0
    np.random.default_rng(0).shuffle(xs)
    shuffled = xs + 0
    xs.sort()
    heapq.heapify(listed := list(-xs))
    return before, shuffled, xs, listed


@case(np.arange(3), raises=TypeError)
def in_place_operator_keeps_the_dtype(counts):
    counts[0] = 2.7
    log(counts)
    counts += 0.5


@case(XS)
def object_holds_an_array(xs):
    tally = Tally(total=np.zeros(5))
    total = tally.total
    for _ in range(2):
        tally.add(xs)
        log(total.sum())
    return total


@case()
def reads_its_modules_globals():
    return globals()["XS"]


def direct(function, *args):
    return function(*args)


def outcome(call, function, args):
    """How the call ends, and all that it does besides to the arrays among its arguments."""
    global level
    level = 0
    journal.clear()
    result = raised = None
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        try:
            result = call(function, *args)
        except df.TraceError:
            raise
        except Exception as error:
            raised = error
    effects = {
        "stdout": stdout.getvalue(),
        "journal": list(journal),
        "level": level,
        "arguments": [arg for arg in args if not isinstance(arg, np.ndarray)],
    }
    return result, raised, effects


@pytest.mark.parametrize(("function", "args", "raises"), CASES)
def test_a_run_equals_the_direct_call(function, args, raises, fuse):
    expected, expected_error, expected_effects = outcome(direct, function, copy.deepcopy(args))
    assert isinstance(expected_error, raises or type(None))

    passed = copy.deepcopy(args)
    result, error, effects = outcome(partial(df.run, fuse=fuse, timeout=PATIENCE), function, passed)
    if error is not None and type(error) is not type(expected_error):
        raise error
    assert type(error) is type(expected_error)
    assert_identical(result, expected)
    assert_identical(effects, expected_effects)
    for after, before in zip(passed, args, strict=True):
        if isinstance(before, np.ndarray):
            assert_identical(after, before)
