"""Ops on small cases, chosen where TensorFlow and NumPy differ."""

import itertools

import numpy as np
import pytest
import scipy.signal
import scipy.special
from frontend.importers.test_tensorflow import Builder, tensor

import dataflow as df

GRID = [[1, 2, 3], [4, 5, 6]]
IMAGE = np.arange(9, dtype=np.float32).reshape(1, 3, 3, 1)
POOL = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "SAME"}
NONE = np.zeros(0, np.float32)
INF, NAN = float("inf"), float("nan")


def long(values):
    return np.array(values, np.int64)


def case(op, inputs, *outputs, **attributes):
    return pytest.param(op, inputs, attributes, outputs, id=op)


CASES = [
    case("Div", [[-7, 7], 2], [-3, 3]),
    case("RealDiv", [1.0, [0.0, 4.0]], [INF, 0.25]),
    case("TruncateDiv", [-7.0, 2.0], -3.0),
    case("FloorDiv", [[-7, 7], 2], [-4, 3]),
    case("FloorDiv", [1.0, 0.1], 10.0),
    case("Mod", [-7, 2], -1),
    case("FloorMod", [-7, 2], 1),
    case("DivNoNan", [1.0, [0.0, 2.0]], [0.0, 0.5]),
    case("Xlogy", [0.0, 0.0], 0.0),
    case("Add", [2**31 - 1, 1], -(2**31)),
    case("AddN", [1, 2, 3], 6),
    case("Round", [[0.5, 1.5]], [0.0, 2.0]),
    case("Rsqrt", [4.0], 0.5),
    case("Erf", [[0.0, INF]], [0.0, 1.0]),
    case("Lgamma", [[0.0, 2.0]], [INF, 0.0]),
    case("LeftShift", [1, -1], 1),
    case("Cast", [[-1.7, 1.7]], [-1, 1], DstT=np.int32),
    case("Select", [[True, False], [[1, 2], [3, 4]], [[0, 0], [0, 0]]], [[1, 2], [0, 0]]),
    case("SelectV2", [[True, False], [[1, 2], [3, 4]], 0], [[1, 0], [3, 0]]),
    case("MatMul", [GRID, [[1], [1]]], [[5], [7], [9]], transpose_a=True),
    case("BatchMatMul", [[GRID], [[[1, 1, 1]]]], [[[6], [15]]], adj_y=True),
    case("Sum", [GRID, [-1, 1]], [[6], [15]], keep_dims=True),
    case("Sum", [GRID, long([])], GRID),
    case("Max", [NONE, 0], -INF),
    case("Min", [GRID, 0], [1, 2, 3]),
    case("All", [[True, False], 0], False),
    case("Mean", [[-1, -2], 0], -1),
    case("Mean", [np.full(200, 100, np.int8), 0], np.int8(100)),
    case("Cumsum", [GRID, 1], [[5, 3, 0], [11, 6, 0]], exclusive=True, reverse=True),
    case("Cumprod", [[2, 3, 4], 0], [1, 2, 6], exclusive=True),
    case("SegmentMean", [[1.0, 2.0, 4.0], [0, 0, 2]], [1.5, 0.0, 4.0]),
    case("MatrixDiagV3", [[1, 2], 1, -1, -1, 0], [[0, 1, 0], [0, 0, 2], [0, 0, 0]]),
    case("MatrixDiagPartV3", [GRID, [-1, 2], 9], [[9, 3], [2, 6], [1, 5], [4, 9]]),
    case("MatrixDiagPartV2", [GRID, [1, 2], 9], [[3, 9], [2, 6]]),
    case("MatrixSetDiagV3", [GRID, [7, 8], 0], [[7, 2, 3], [4, 8, 6]]),
    case("SegmentMax", [[-1, -2, -3], [0, 0, 2]], [-1, 0, -3]),
    case("UnsortedSegmentSum", [[1, 2, 4], [1, -1, 1], 3], [0, 5, 0]),
    case("ArgMax", [GRID, 1], long([2, 2])),
    case("ArgMax", [[[1.0, NAN, 3.0], [NAN, NAN, NAN], [NAN, -INF, -1.0]], 1], long([2, 0, 2])),
    case("ArgMin", [[NAN, 2.0, 1.0], 0], long(2)),
    case("Equal", [[1, 2], [1, 2, 3]], False, incompatible_shape_error=False),
    case("NotEqual", [[1, 2], [1, 2, 3]], True, incompatible_shape_error=False),
    case(
        "Equal",
        [GRID, [1, 5, 0]],
        [[True, False, False], [False, True, False]],
        incompatible_shape_error=False,
    ),
    case("Lgamma", [np.float64([1e308, 2])], np.float64([INF, 0])),
    case("Cast", [[1.5]], [1], DstT=np.int32, SrcT=np.float32, Truncate=False, _class="hint"),
    case("MaxPool", [np.where(IMAGE == 4, NAN, IMAGE)], [[[[3.0], [5.0]], [[7.0], [8.0]]]], **POOL),
    case("TopKV2", [[1, 3, 3, 2], 3], [3, 3, 2], [1, 2, 3]),
    case("Unique", [[4, 9, 1, 4]], [4, 9, 1], [0, 1, 2, 0]),
    case("Where", [[False, True]], long([[1]])),
    case("ShapeN", [GRID, 1], [2, 3], np.zeros(0, np.int32), N=2),
    case("Size", [GRID], long(6), out_type=np.int64),
    case("Range", [3, 0, -2], [3, 1]),
    case("Range", [0.0, 1.0, 0.5], [0.0, 0.5]),
    case("LinSpace", [1.0, 2.0, 3], [1.0, 1.5, 2.0]),
    case("OneHot", [[1, -1, 0], 2, 5, 0], [[0, 0, 5], [5, 0, 0]], axis=0),
    case("Reshape", [NONE.reshape(0, 6), [0, -1, 2]], NONE.reshape(0, 3, 2)),
    case("Squeeze", [[[1]]], [1], squeeze_dims=[0]),
    case("Unpack", [GRID], [1, 4], [2, 5], [3, 6], num=3, axis=-1),
    case("Split", [0, [1, 2]], [1, 2], num_split=1),
    case("SplitV", [[1, 2, 3], [-1, 1], 0], [1, 2], [3], num_split=2),
    case("PadV2", [[1], [[1, 2]], 7], [7, 1, 7, 7]),
    case("MirrorPad", [[1, 2], [[1, 0]]], [2, 1, 2], mode="REFLECT"),
    case("ReverseSequence", [GRID, [2, 3]], [[2, 1, 3], [6, 5, 4]], seq_dim=1),
    case("MatrixBandPart", [GRID, 0, 1], [[1, 2, 0], [0, 5, 6]]),
    case("MatrixDiag", [[1, 2]], [[1, 0], [0, 2]]),
    case(
        "StridedSlice", [GRID, [-1, 0], [0, 0], [1, -1]], [6, 5], shrink_axis_mask=1, begin_mask=2
    ),
    case(
        "StridedSlice",
        [[1, 2], [0, 0], [0, 0], [1, 1]],
        [[1], [2]],
        ellipsis_mask=1,
        new_axis_mask=2,
    ),
    case("Slice", [GRID, [1, 1], [1, -1]], [[5, 6]]),
    case("GatherV2", [GRID, [2, 0], -1], [[3, 1], [6, 4]]),
    case("GatherV2", [GRID, [2, 0], 1], [3, 4], batch_dims=1),
    case("GatherNd", [GRID, [[1, 0], [0, 2]]], [4, 3]),
    case("ScatterNd", [[[1], [1]], [2, 3], [3]], [0, 5, 0]),
    case("DynamicPartition", [[5, 6, 7], [1, 0, 1]], [6], [5, 7], num_partitions=2),
    case("DynamicStitch", [[0, 2], 1, [5, 7], 6], [5, 6, 7]),
    case("Sigmoid", [[-200.0, 0.0]], [0.0, 0.5]),
    case("Softplus", [200.0], 200.0),
    case("Softmax", [[1000.0, 1000.0]], [0.5, 0.5]),
    case("Selu", [[-INF, 1.0]], [-1.7580993, 1.050701]),
    case("SparseSoftmaxCrossEntropyWithLogits", [[[0.0, 0.0]], [1]], [0.6931472], [[0.5, -0.5]]),
    case("BiasAdd", [[[[0], [0]]], [1, 2]], [[[1], [2]]], data_format="NCHW"),
    case("MaxPool", [-IMAGE], [[[[0.0], [-2.0]], [[-6.0], [-8.0]]]], **POOL),
    case("AvgPool", [IMAGE], [[[[2.0], [3.5]], [[6.5], [8.0]]]], **POOL),
    case(
        "FusedBatchNorm",
        [[[[[1.0], [3.0]]]], [2.0], [1.0], NONE, NONE],
        *([[[[-1.0], [3.0]]]], [2.0], [2.0]),
        epsilon=0.0,
    ),
]


def outputs_of(folder, op, inputs, count=1, **attributes):
    g = Builder(folder)
    name = g.op(op, *inputs, **attributes)
    return list(df.run(g.load(*(f"{name}:{port}" for port in range(count))), {}).values())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("op", "inputs", "attributes", "expected"), CASES)
def test_op(tmp_path, op, inputs, attributes, expected):
    results = outputs_of(tmp_path, op, inputs, len(expected), **attributes)
    for result, value in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, tensor(value), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("op", "inputs", "error"),
    [
        ("Gather", [[1, 2], -1], IndexError),
        ("Slice", [[1, 2], [1], [2]], IndexError),
        ("FloorDiv", [1, 0], ZeroDivisionError),
        ("Range", [3, 0, 1], ValueError),
        ("MatMul", [[1], [1]], ValueError),
        ("CheckNumerics", [INF], FloatingPointError),
    ],
)
def test_what_tensorflow_refuses_and_numpy_does_not(tmp_path, op, inputs, error):
    with pytest.raises(error):
        outputs_of(tmp_path, op, inputs)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "named"),
    [
        ("Cast", [1.0], {"DstT": np.float32, "Truncate": True}, "Truncate=True of Cast"),
        ("GatherNd", [GRID, [[9, 9]]], {"bad_indices_policy": "IGNORE"}, "policy='IGNORE'"),
        ("MaxPool", [IMAGE], POOL | {"data_format": "NCHW_VECT_C"}, "data_format='NCHW_VECT_C'"),
        ("MaxPool", [IMAGE], POOL | {"ksize": [1, 1, 1, 2]}, r"ksize=\(1, 1, 1, 2\)"),
        ("AvgPool", [IMAGE], POOL | {"strides": [2, 1, 1, 1]}, "strides="),
        ("AvgPool", [IMAGE], POOL | {"padding": "CAUSAL"}, "padding='CAUSAL'"),
        ("MaxPool", [IMAGE], POOL | {"explicit_paddings": [0, 0, 1, 1, 1, 1, 0, 0]}, "explicit"),
        ("MirrorPad", [[1, 2], [[1, 0]]], {"mode": "WRAP"}, "mode='WRAP'"),
        ("GatherV2", [GRID, 0, 0], {"validate_indices": False}, "validate_indices of GatherV2"),
        ("Add", [1, 2], {"saturate": True}, r"saturate of Add \(at Add_2\)"),
        ("Identity", [1], {"negate": True}, "negate of Identity"),
    ],
)
def test_an_attribute_that_is_not_honoured_is_refused(tmp_path, op, inputs, attributes, named):
    g = Builder(tmp_path)
    with pytest.raises(df.FormatError, match=f"attributes that are not supported: .*{named}"):
        g.load(g.op(op, *inputs, **attributes))


def test_a_print_node_is_said_to_be_silent(tmp_path, caplog):
    assert outputs_of(tmp_path, "Print", [1, 2], message="x is ") == [1]
    assert "print nothing" in caplog.text


def test_a_comparison_of_any_shapes_can_be_saved(tmp_path):
    g = Builder(tmp_path)
    name = g.op("Equal", [1, 2], [1, 2, 3], incompatible_shape_error=False)
    df.save(g.load(name), tmp_path / "saved.dfg")
    assert df.run(df.load(tmp_path / "saved.dfg"), {}) == {name: False}


def test_convolutions_match_scipy(tmp_path):
    rng = np.random.default_rng(0)
    x, filters = rng.normal(size=(1, 5, 6, 2)), rng.normal(size=(3, 3, 2, 3))
    planes = np.empty((1, 3, 3, 2, 3))
    for c, m in itertools.product(range(2), range(3)):
        whole = scipy.signal.correlate(x[0, ..., c], filters[..., c, m], "same")
        planes[0, ..., c, m] = whole[::2, 1::2]  # An odd margin goes at the end.
    options = {"strides": [1, 2, 2, 1], "padding": "SAME"}
    (each,) = outputs_of(tmp_path, "DepthwiseConv2dNative", [x, filters], **options)
    np.testing.assert_allclose(each, planes.reshape(1, 3, 3, 6))
    options |= {"strides": [1, 1, 2, 2], "data_format": "NCHW"}
    (summed,) = outputs_of(tmp_path, "Conv2D", [np.moveaxis(x, -1, 1), filters], **options)
    np.testing.assert_allclose(summed, np.moveaxis(planes.sum(3), -1, 1))


def test_block_cells_match_their_equations(tmp_path):
    normal, sigmoid = np.random.default_rng(0).normal, scipy.special.expit
    xs, (c, h), w, b = (normal(size=s) for s in [(3, 1, 2), (2, 1, 2), (4, 8), 8])
    peepholes = normal(size=(3, 2))
    inputs = [long(2), xs, c, h, w, *peepholes, b]
    found = outputs_of(tmp_path, "BlockLSTM", inputs, 7, use_peephole=True, cell_clip=0.5)
    for x in xs[:2]:
        i, j, f, o = np.split(np.hstack([x, h]) @ w + b, 4, 1)
        c = sigmoid(f + 1 + c * peepholes[1]) * c + sigmoid(i + c * peepholes[0]) * np.tanh(j)
        c = c.clip(-0.5, 0.5)
        h = sigmoid(o + c * peepholes[2]) * np.tanh(c)
    np.testing.assert_allclose(found[6][1:], [h, 0 * h])

    found = outputs_of(tmp_path, "GRUBlockCell", [x, h, w[:, :4], w[:, 6:], b[:4], b[6:]], 4)
    r, u = np.split(sigmoid(np.hstack([x, h]) @ w[:, :4] + b[:4]), 2, 1)
    candidate = np.tanh(np.hstack([x, r * h]) @ w[:, 6:] + b[6:])
    np.testing.assert_allclose(found[3], u * h + (1 - u) * candidate)
