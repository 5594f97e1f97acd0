"""Each form on arrays gives NumPy's values, types, layout and sharing, in loops and outside them.

Set DATAFLOW_EXAMPLES for a longer search.
"""

import os

import pytest
from backends.native import array_programs
from backends.native.array_programs import assert_like_numpy, functions, is_native
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import named

from dataflow.backends.native import backend
from dataflow.backends.native.forms import products
from dataflow.backends.native.translation import loop_nests
from dataflow.backends.native.translation.code import ReturnCode

pytestmark = [pytest.mark.usefixtures("eager"), pytest.mark.filterwarnings("ignore")]

EXAMPLES = int(os.environ.get("DATAFLOW_EXAMPLES", "40"))
STATEMENTS = [f"result = {text}" for text in array_programs.EXPRESSIONS] + array_programs.WRITES


@pytest.fixture
def as_if_large(monkeypatch):
    """Loops are divided among threads, and products go to BLAS."""
    monkeypatch.setattr(loop_nests, "WORK_PER_PART", 4)
    monkeypatch.setattr(loop_nests, "_NARROWEST", 1)
    monkeypatch.setattr(products, "_FEW_FOR_MATRICES", 0)
    monkeypatch.setattr(products, "_FEW_FOR_A_VECTOR", 0)


@pytest.fixture
def outcomes(monkeypatch):
    found, run = [], backend.Machine.run
    monkeypatch.setattr(backend.Machine, "run", lambda *x: found.append(run(*x)) or found[-1])
    return found


@pytest.mark.parametrize("statement", STATEMENTS)
def test_in_a_loop(statement, tmp_path, outcomes):
    looping, _ = functions(tmp_path, statement)
    events = assert_like_numpy(tmp_path, looping, 4, minds_order="order" not in statement)
    assert is_native(events), named(events, "native.declined")
    assert set(outcomes) <= {ReturnCode.PAUSED, ReturnCode.ENDED}, "It handed an iteration back."


@pytest.mark.parametrize("statement", STATEMENTS)
def test_in_parts_and_outside_loops(statement, tmp_path, as_if_large):
    looping, straight = functions(tmp_path, statement)
    assert is_native(assert_like_numpy(tmp_path, looping, 3))
    assert_like_numpy(tmp_path, straight, 2, minds_order="order" not in statement)


def test_all_writes_are_undone_when_an_iteration_fails(tmp_path, outcomes):
    kept = [text for text in array_programs.WRITES if not text.startswith("v = ")]
    looping, _ = functions(tmp_path, "\n".join([*kept, "rng.random(3)", "w[2 * k] += 1"]))
    assert is_native(assert_like_numpy(tmp_path, looping, 5))
    assert outcomes[-1] >= len(ReturnCode)


end = st.sampled_from(["", "", "1", "-1", "k", "-k", "k + 1", "2 * k", "int(n[0, 0])", "9"])
part = st.one_of(
    st.builds("{}:{}".format, end, end),
    st.builds("{}:{}:{}".format, end, end, st.sampled_from([-1, 2, -2])),
    st.sampled_from(["k", "-k", "0", "k + 3", ":", ":", "order", "order + k"]),
)
matrix = st.sampled_from(["a", "b", "f", "a", "b"])
key = st.builds("{}, {}".format, part, part)
whole = st.recursive(
    st.one_of(matrix, st.sampled_from(["a[::-1]", "b[:, ::-1]", "cube[k]", "(a + w)", "single"])),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from("+-"), inner),
        st.builds("np.tanh({} * {})".format, inner, inner),
        st.builds("np.where(mask, {}, {})".format, inner, inner),
        st.builds("np.roll({}, 1, {})".format, inner, st.sampled_from("01")),
        st.builds("({0} - {0}.mean({1}, keepdims=True))".format, inner, st.sampled_from("01")),
        st.builds("np.sin({} @ {}.T @ {})".format, inner, inner, inner),
    ),
    max_leaves=4,
)
simple = st.one_of(
    st.builds("{} = {}".format, matrix, whole.filter(lambda text: "single" not in text)),
    st.builds("{0}[{1}] {2}= {3}[{1}]".format, matrix, key, st.sampled_from(["", "+"]), whole),
    st.builds("{}[{}] = {}[{}]".format, matrix, key, whole, key),
    st.builds("{}[{}] = {}[{}].sum() / 30".format, matrix, key, whole, key),
    st.builds("result = {}[{}]".format, whole, key),
    st.sampled_from(
        [x for x in STATEMENTS if not x.startswith(("v = ", "z[")) and "linalg" not in x]
    ),
)
headers = ["if k % 2:", "if w[k] > 0:", "for k in range(k):", "for _ in range(2):"]
statement = st.one_of(
    simple, st.builds("{}\n    {}\n    {}".format, st.sampled_from(headers), simple, simple)
)


@settings(
    max_examples=EXAMPLES, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
@given(st.lists(statement, min_size=1, max_size=4), st.booleans())
def test_a_random_program_of_array_statements(tmp_path, statements, is_in_parts):
    looping, straight = functions(tmp_path, "\n".join(statements))
    with pytest.MonkeyPatch.context() as patch:
        if is_in_parts:
            patch.setattr(loop_nests, "WORK_PER_PART", 4)
        tolerance = 1e-3 if "single" in str(statements) else 1e-7
        assert_like_numpy(tmp_path, looping, 4, tolerance=tolerance)
        assert_like_numpy(tmp_path, straight, 2, tolerance=tolerance)
