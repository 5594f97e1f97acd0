import random

import numpy as np
import pytest
from frontend.importers.test_tensorflow import Builder, set_shape, squares

import dataflow as df
from dataflow.errors import TooNewError
from dataflow.frontend.importers.tensorflow import graphdef, reader


@pytest.fixture
def g(tmp_path):
    return Builder(tmp_path)


def listed(g, dtype, shape, **values):
    name = g.op("Const")
    tensor = g.proto.node[-1].attr["value"].tensor
    tensor.MergeFrom(type(tensor)(dtype=dtype, **values))
    set_shape(tensor.tensor_shape, shape)
    return name


def refusal(g, *outputs):
    with pytest.raises(df.FormatError) as caught:
        g.load(*outputs)
    return str(caught.value)


def test_constants_repeat_their_last_value(g):
    names = [
        listed(g, 1, (3,), float_val=[1, 2]),
        listed(g, 9, (2,)),
        listed(g, 19, (2,), half_val=[0x3C00]),
        listed(g, 8, (), scomplex_val=[1, 2]),
        listed(g, 7, (2,), string_val=[b"a\0"]),
    ]
    assert g.run(*names) == [[1, 2, 2], [0, 0], [1, 1], 1 + 2j, [b"a\0"] * 2]


def test_all_missing_ops_are_named_if_the_outputs_need_them(g):
    fine = g.op("Neg", 1)
    g.op("Unneeded", fine)
    message = refusal(g, g.op("Add", g.op("Svd", fine), g.op("VariableV2"), f"^{g.op('While')}"))
    assert all(word in message for word in ("Svd", "VariableV2", "While", "frozen", "flow_v2"))
    assert "Unneeded" not in message
    assert g.run(fine) == [-1]


def test_unknown_outputs(g):
    g.op("Neg", 1, name="output")
    assert "Did you mean output?" in refusal(g, "outptu")
    assert "has 1 outputs" in refusal(g, "output:1")


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (lambda g: listed(g, 1, (1 << 20, 1 << 20), float_val=[1]), "too large"),
        (lambda g: listed(g, 1, (-1,), float_val=[1]), "damaged"),
        (lambda g: listed(g, 1, (2,), tensor_content=b"1234"), "damaged"),
        (lambda g: listed(g, 14, ()), "bfloat16"),
        (lambda g: g.op("Neg", "absent"), "absent, which is not there"),
        (lambda g: g.op("Neg", "self", name="self"), "cycle"),
        (lambda g: g.op("Add", 1, 2, 3), "too many"),
        (lambda g: g.op("Pack", 1, axis="last"), "axis is no int"),
        (lambda g: g.op("Unpack", [1], num=1 << 40), "claims"),
        (lambda g: g.op("Exit", 1), "in no loop"),
        (lambda g: g.count("loop", 1, lambda c, i: []) and "loop/v0", "inside frame loop"),
    ],
)
def test_malformed_graphs(g, build, problem):
    assert problem in refusal(g, build(g))


def test_a_write_that_reads_would_miss(g):
    array = g.op("TensorArrayV3", 1, dtype=np.int32, element_shape=())
    write = g.op("TensorArrayWriteV3", array, 0, 5, f"{array}:1")
    assert "flow is dropped" in refusal(
        g, g.op("TensorArrayReadV3", array, 0, f"{array}:1", f"^{write}")
    )


def test_limits(g, monkeypatch):
    value = g.const(1)
    for depth in range(reader.MAX_NESTING + 1):
        value = g.op("Enter", value, frame_name=f"loop_{depth}")
    assert "too deeply nested" in refusal(g, value)
    for limit in ("MAX_NODES", "MAX_FILE_BYTES"):
        with monkeypatch.context() as patch:
            patch.setattr(graphdef, limit, 10)
            assert "too large" in refusal(g, value)
    g.proto.versions.min_consumer = 10**6
    with pytest.raises(TooNewError):
        g.load()


def test_a_long_chain_needs_no_recursion(g):
    value = g.const(1)
    for _ in range(1201):
        value = g.op("Neg", value)
    assert g.run(value) == [-1]


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "no nodes"),
        (b"\x08\x01\x12\x00", "SavedModel"),
        (b'# A graph\nnode {\n  name: "x"\n}', "text proto"),
    ],
)
def test_other_files(g, data, problem):
    g.path.write_bytes(data)
    with pytest.raises(df.FormatError, match=problem):
        df.load(g.path)


def test_damaged_files_get_only_our_error(g):
    output = squares(g, 3)
    whole, rng, refused = g.proto.SerializeToString(), random.Random(0), 0
    for _ in range(600):
        data = bytearray(whole)
        start = rng.randrange(len(data))
        end = rng.choice([start, start + 1, start + 1, start + 8, len(data)])
        data[start:end] = rng.randbytes(rng.choice([0, 1, 1, 8]))
        g.path.write_bytes(data)
        try:
            df.load(g.path, rng.choice([None, [output]]))
        except df.FormatError:
            refused += 1
    assert refused > 400


def test_kernels_are_found_by_name():
    assert reader.kernel_named("tensorflow.Sum").name == "tensorflow.Sum"
    assert reader.kernel_named("tensorflow.PyFunc") is None
