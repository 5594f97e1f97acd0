"""Nodes to compare with onnxruntime: each op's inputs, and the values to try for its attributes.

`None` among the values leaves the attribute out. An input that is `None` is left out too.
"""

import itertools

import numpy as np
from onnx import TensorProto, numpy_helper

RNG = np.random.default_rng(0)
CASES = {}
FLAG, PADS = [None, 0, 1], [None, "SAME_UPPER", "SAME_LOWER", "VALID"]
TRANSFORMS = [None, "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]


def case(ops, *inputs, outputs=1, **choices):
    for op in ops.split():
        for values in itertools.product(*choices.values()):
            attributes = {k: x for k, x in zip(choices, values, strict=True) if x is not None}
            CASES.setdefault(op, []).append((inputs, outputs, attributes))


def only(**attributes):
    return {name: [value] for name, value in attributes.items()}


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def some(dtype, *shape, low=0, high=9):
    return RNG.integers(low, high, shape).astype(dtype)


def floats(*values):
    return np.array(values, np.float32)


def longs(*values):
    return np.array(values, np.int64)


def texts(*values):
    return np.array(values, object)


f32, i64 = np.float32, np.int64
CORNERS = floats(0, -0.0, 0.5, -0.5, 1, -1, 2.5, -3.5, 50, -50, 200, -200, np.inf, -np.inf, np.nan)
FINITE, WHOLE = CORNERS[:-3], np.int32([0, 1, -1, 2, -3, 7, -8])
CUBE, IMAGE = normal(2, 3, 4), normal(2, 2, 5, 6)

# Elementwise.
for x in (CORNERS, CORNERS.astype("f8"), CORNERS.astype("f2"), WHOLE, f32(0.5), normal(0, 2)):
    case("Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsNaN Log", x)
    case("Neg Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh", x)
    case("HardSwish Mish", x)
    case("Celu Elu LeakyRelu Selu ThresholdedRelu Swish HardSigmoid", x, alpha=[None, 0.7])
    case("Gelu", x, approximate=[None, "tanh"])
    case("Shrink", x, bias=[None, 1.5], lambd=[None, 2.0])
    case("IsInf", x, detect_negative=FLAG, detect_positive=[None, 0])
    case("Clip", x, min=[None, -1.0], max=[None, 2.0])
    low, high = x.dtype.type(-1), x.dtype.type(2)
    for bounds in [(low, high), (None, high), (low,), (high, low)]:
        case("Clip", x, *bounds)
for x in (CORNERS, WHOLE, WHOLE.astype(i64), WHOLE.astype(np.uint8)):
    column, divisors = x[:, None], x[x != 0]
    case(
        "Add Sub Mul Max Min Sum Mean PRelu Equal Less Greater LessOrEqual",
        column.repeat(len(x), 1),
        x,
    )
    case("Max Min Sum Mean", x, column, x)
    case("Div", column, divisors)
    case("Mod", column, divisors, fmod=FLAG)
    case("BitwiseAnd BitwiseOr BitwiseXor", column, x)
    case("Pow", column, np.abs(x[:5]) % 5)
case("Pow", WHOLE[1:], floats(2))
case("Pow", FINITE, longs(3))
case("PRelu", CUBE, normal(3, 1))
case("BitShift", np.uint8([[1], [200]]), np.uint8([0, 1, 7]), direction=["LEFT", "RIGHT"])
for x in (floats(0, -0.0, 0.5, 1.5, 100), WHOLE, np.array([True, False]), texts("0", "1", "12")):
    case("Cast", x, to=[*range(1, 14)])
    for like in (f32(0), i64(0), np.True_, texts("")):
        case("CastLike", x, like)
case("Cast", texts("1e-3", "-2.5", "INF", "-inf", "NaN", "+INF"), to=[1, 10, 11])
case("Cast", texts("9007199254740993", "-4"), to=[7])
case("Cast", texts("100.5", "-2.7"), to=[6, 7])
case("Cast", floats(1e-5, 1e20, 3.1415927, np.inf, -np.inf, np.nan), to=[8])
case("Cast", np.float64([1 / 3, 1e100, 123456789.125]), to=[8])
case("Dropout", CUBE, ratio=[None, 0.3])
case("Dropout", CUBE, f32(0.3), np.False_, outputs=2)

# Reductions and searches.
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
WITH_INFINITIES = floats([-np.inf, -np.inf], [np.inf, 1], [-np.inf, 2], [500, 499])
for x in (CUBE, some("i4", 2, 3, low=1), some("i8", 2, 3, low=1), normal(2, 0), WITH_INFINITIES):
    for op in (f"Reduce{name}" for name in REDUCTIONS.split()):
        case(op, x, axes=[None, [-1], [0, 1]], keepdims=[None, 0])
        case(op, x, longs(-1), keepdims=[None, 0])
        case(op, x, longs(), noop_with_empty_axes=[0, 1])
case("ReduceMax ReduceMin", some(bool, 3, 2, high=2), longs(1))
case("ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp", np.full(3000, 1.1, "f2"))
for x in (some("f4", 3, 4, high=3), some("i4", 3, 4, high=3)):
    case("ArgMax ArgMin", x, axis=[None, -1], keepdims=[None, 0], select_last_index=[None, 1])
    case("TopK", x, longs(2), outputs=2, axis=[None, 0], largest=[None, 0])
    case("TopK", x, outputs=2, axis=[None, 0], k=[2])
    case("CumSum CumProd", x, i64(-1), exclusive=[None, 1], reverse=[None, 1])
    case("Unique", x, outputs=4, axis=[None, 0, -1], sorted=[None, 0])
    case("Unique", x, sorted=[None, 0])
    case("NonZero", x)
case("TopK", longs(-(2**63), 5, 0), longs(2), outputs=2, largest=[0, 1])
case("Unique", texts("b", "a", "b"), outputs=4, sorted=[0, 1])
case("Softmax LogSoftmax Hardmax", CUBE, axis=[None, 0, 1, -1])
BOXES = floats([[0, 0, 1, 1], [0, 0.1, 1, 1.1], [1, 1, 0, 0], [0, 10, 1, 11], [0.5, 0.5, 1, 1]])
SCORES = floats([[0.9, 0.75, 0.6, 0.95, 0.5], [0.1, 0.2, 0.3, 0.4, 0.5]])
for limits in [(), (longs(3),), (longs(3), floats(0.5)), (longs(9), floats(0.5), floats(0.5))]:
    case("NonMaxSuppression", BOXES, SCORES, *limits, center_point_box=[None, 1])

# Layout.
case("DepthToSpace", normal(1, 8, 2, 3), blocksize=[2], mode=[None, "CRD"])
case("SpaceToDepth", normal(1, 2, 4, 6), blocksize=[2], mode=[None, "CRD"])
case("Compress", CUBE, np.array([False, True]), axis=[None, 0, -1])
case("CenterCropPad", CUBE, longs(5, 1), axes=[[0, 2], [-1, 1]])
case("CenterCropPad", CUBE, longs(3, 2, 7))
case("EyeLike", normal(3, 4), k=[None, 1, -2, 9], dtype=[None, 7])
case("Trilu", CUBE, upper=FLAG)
case("Trilu", CUBE, i64(-1), upper=FLAG)
case("Tile", CUBE, longs(2, 0, 1))
case("Tile", CUBE, longs(2, 1, 3))
case("Flatten", CUBE, axis=[None, 0, -1, 3])
case("Shape", CUBE, start=[None, -9, 1], end=[None, -1])
case("Squeeze", normal(1, 2, 1), axes=[None, [-1]])
case("Unsqueeze", CUBE, axes=[[0, -1]])
case("Reshape", normal(0, 3), longs(3, 0), allowzero=[1])
case("Split", normal(2, 7), outputs=3, axis=[-1], num_outputs=[3, None], split=[None, [1, 2, 4]])
case("Slice", CUBE, longs(-1, 9), longs(-9, 0), longs(2, 1), longs(-2, -1))
case("ReverseSequence", CUBE, longs(3, 0), **only(batch_axis=0, time_axis=1))
case("ReverseSequence", CUBE, longs(2, 1, 0))
case("OneHot", longs([0, -1], [5, 2]), i64(3), floats(2, 7), axis=[None, 0, 1])
case("ConstantOfShape", longs(2, 0), value=[None, numpy_helper.from_array(longs(3))])
case("ConstantOfShape", longs(), value=[None, numpy_helper.from_array(longs(3))])
for bounds in (floats(0, 1, 0.1), longs(9, 2, -3), np.int32([2, 1, 1]), np.int16([0, 9, 2])):
    case("Range", *bounds)
MODES = [None, "reflect", "edge", "wrap"]
case("Pad", CUBE, longs(0, 1, 2, 1, 0, -1), mode=MODES)
case("Pad", CUBE, longs(1, 2), f32(5), longs(-1), mode=MODES)
case("Pad", CUBE, pads=[[0, 1, 2, 1, 0, 1]], value=[None, 2.0], mode=MODES[:3])
REDUCING = [None, "add", "mul", "max", "min"]
for axis in (0, 1, -1):
    places = some(i64, 2, 2, 2, low=-2, high=2)
    case("GatherElements Gather", CUBE, places, axis=[axis])
    case("ScatterElements", CUBE, places, normal(2, 2, 2), axis=[axis], reduction=REDUCING)
    case("Scatter", CUBE, places, normal(2, 2, 2), axis=[axis])
case("GatherElements", normal(100), longs(99, 0))
case("ScatterElements", normal(4), longs(1, 1, -1), normal(3), reduction=REDUCING)
case("ScatterElements", IMAGE, some(i64, 1, 2, 2, 2), normal(1, 2, 2, 2) * 0, reduction=REDUCING)
case("ScatterElements", IMAGE, some(i64, 1, 2, 2, 2, high=2), normal(1, 2, 2, 2), reduction=["add"])
case("GatherND", CUBE, longs([[1], [0]], [[-1], [2]])[:, :1], batch_dims=[None, 1])
case("GatherND", CUBE, longs([[1, 2], [0, -1]], [[1, 1], [0, 0]]), batch_dims=[None, 1])
case("GatherND", CUBE, some(i64, 2, 3, 1, high=4), batch_dims=[2])
case("ScatterND", CUBE, longs([1, -1], [0, 2]), normal(2, 4), reduction=REDUCING)
case("ScatterND", CUBE, longs([1], [1]), normal(2, 3, 4), reduction=REDUCING[1:])
case("TensorScatter", IMAGE, normal(2, 2, 2, 6), longs(1, 3), mode=[None, "circular"])

# Linear algebra and signals.
case("Gemm", normal(3, 3), normal(3, 3), normal(3), transA=FLAG, alpha=[None, 0.5], beta=[0.0, 2.0])
case("MatMul", CUBE, normal(4))
case("Det", normal(2, 3, 3))
case("Einsum", CUBE, normal(4, 2), equation=["abc,cd->abd", "...c, cd", "abc,ca->"])
case("Einsum", some("i4", 3, 3), equation=["ii", "ij->", "ii->i", "Ba"])
for x in (normal(2, 6, 1), normal(2, 5, 2), normal(2, 3, 4, 1)):
    case("DFT", x, inverse=[None, 1], onesided=[None, 1], axis=[None, 1, -2])
    case("DFT", x, i64(8), inverse=[None, 1], onesided=[None, 1])
    case("DFT", x, i64(3), i64(1), inverse=[None, 1])
case("STFT", normal(2, 16, 1), i64(3), normal(6), onesided=FLAG)
case("STFT", normal(2, 16, 1), i64(3), None, i64(6), onesided=FLAG)
case("STFT", normal(1, 16, 2), i64(4), normal(6), i64(6), onesided=[0])
case("BlackmanWindow HammingWindow HannWindow", i64(7), periodic=FLAG, output_datatype=[None, 11])
case("MelWeightMatrix", i64(4), i64(32), i64(8000), f32(20), f32(3800), output_datatype=[None, 11])

# Layers.
WINDOW = {"strides": [None, [2, 3]], "dilations": [None, [2, 1]]}
KERNEL, MARGINS = {"kernel_shape": [[2, 3]]}, [None, [1, 0, 0, 2]]
BYTES = some("u1", 2, 2, 5, 6, high=255), some("u1", 4, 2, 2, 3, high=255)
for placing in ({"auto_pad": PADS}, {"pads": MARGINS[1:]}):
    case("Conv", IMAGE, normal(4, 1, 2, 3), normal(4), group=[2], **WINDOW, **placing)
    case("ConvTranspose", IMAGE, normal(2, 3, 2, 3), **WINDOW, **placing)
    case("ConvInteger", *BYTES, np.uint8(3), np.uint8(9), **WINDOW, **placing)
    scaled = [BYTES[0], f32(0.02), np.uint8(120), BYTES[1], floats(1, 2, 3, 4) / 99]
    scaled += [np.uint8([125] * 4), f32(0.3), np.uint8(99), np.int32([1, 200, -300, 4])]
    case("QLinearConv", *scaled, **WINDOW, **placing)
    pooling = KERNEL | WINDOW | placing | {"ceil_mode": [None, 1]}
    case("MaxPool", IMAGE, outputs=2, storage_order=[None, 1], **pooling)
    case("AveragePool", IMAGE, count_include_pad=[None, 1], **pooling)
    case("LpPool", IMAGE, p=[None, 3], **pooling)
case("ConvTranspose", IMAGE, normal(2, 3, 2, 3), **only(strides=[2, 2], output_shape=[9, 12]))
case("ConvTranspose", IMAGE, normal(2, 3, 2, 3), **only(strides=[2, 2], output_padding=[1, 0]))
case("ConvInteger", BYTES[0], BYTES[1][:, :1], group=[2])
for x in (IMAGE, CUBE, normal(1, 2, 2, 3, 2)):
    case("GlobalAveragePool GlobalMaxPool", x)
    case("GlobalLpPool", x, p=[None, 1, 3])
    case("LRN", x, size=[1, 3, 5], alpha=[0.5], beta=[None, 0.5], bias=[None, 2.0])
    case("LpNormalization", x, axis=[None, 1], p=[None, 1])
    case("MeanVarianceNormalization", x, axes=[[1, -1]])
    channels = [np.abs(normal(x.shape[1])) for _ in range(4)]
    case("InstanceNormalization", x, *channels[:2], epsilon=[None, 0.1])
    case("GroupNormalization", x, *channels[:2], num_groups=[1, x.shape[1]])
    case("BatchNormalization", x, *channels, epsilon=[None, 0.1], momentum=[None, 0.5])
    case("BatchNormalization", x, *channels, outputs=3, training_mode=[1], momentum=[None, 0.5])
    case(
        "LayerNormalization", x, *normal(2, *x.shape[1:]), outputs=3, axis=[1], epsilon=[None, 0.1]
    )
    case("LayerNormalization RMSNormalization", x, normal(x.shape[-1]), axis=[None])
case("BatchNormalization", CUBE, *np.abs(normal(4, 3, 4)), spatial=[0])
case("LpNormalization", floats([0, 0], [-1, 3]), p=[1, 2])
for dtype in ("f2", "f8"):
    wide = 200 * normal(2, 3, 64).astype(dtype)
    case("LayerNormalization RMSNormalization", wide, np.ones(64, dtype))
    case("InstanceNormalization", wide, *np.ones((2, 3), dtype))
POOLED = normal(1, 1, 2, 2), longs([[[0, 3], [9, 14]]])
case("MaxUnpool", *POOLED, **only(kernel_shape=[2, 2], strides=[2, 2]))
case("MaxUnpool", *POOLED, **only(kernel_shape=[3, 3], strides=[3, 3], pads=[1, 1, 1, 1]))
case("MaxUnpool", *POOLED, longs(1, 1, 5, 5), **only(kernel_shape=[2, 2], strides=[2, 2]))
case("Col2Im", normal(1, 8, 12), longs(4, 5), longs(2, 2))
case("Col2Im", normal(1, 4, 6), longs(4, 5), longs(2, 2), **only(strides=[2, 2], pads=[0, 1, 0, 1]))
case("DeformConv", IMAGE, normal(2, 2, 2, 2), normal(2, 8, 4, 5), normal(2), normal(2, 4, 4, 5))
for op, gates in {"RNN": 1, "GRU": 3, "LSTM": 4}.items():
    inputs = CUBE, normal(2, 2 * gates, 4), normal(2, 2 * gates, 2), normal(2, 4 * gates)
    both = only(hidden_size=2, direction="bidirectional")
    case(op, *inputs, np.int32([2, 1, 2]), outputs=2, clip=[None, 0.5], **both)
LABELS = longs([0, 2, 1, 2], [1, 1, 0, 2])
for weights in ((), (floats(1, 2, 3),)):
    losses = {"reduction": [None, "none", "sum"], "ignore_index": [None, 2]}
    case("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss", CUBE, LABELS, *weights, **losses)
HEADS = normal(2, 4, 3, 4), normal(2, 2, 5, 4), normal(2, 2, 5, 4)
case("Attention", *HEADS, is_causal=[None, 1], scale=[None, 0.3], softcap=[None, 0.5])
case("Attention", *HEADS, normal(3, 5), is_causal=[None, 1], softcap=[None, 0.5])
case("RotaryEmbedding", HEADS[0], *normal(2, 9, 2), some(i64, 2, 3), interleaved=[None, 1])

# Sampling.
COORDINATES = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric"
COORDINATES = [*COORDINATES.split(), "tf_half_pixel_for_nn"]
ROUNDINGS = [None, "round_prefer_ceil", "floor", "ceil"]
PICTURE = normal(1, 1, 5, 6)
SCALES = [floats(1, 1, *pair) for pair in [(2, 2), (0.6, 0.6), (0.5, 1.7), (1.5, 1), (0.45, 3)]]
for scales in SCALES:
    case("Resize Upsample", PICTURE, scales, mode=[None, "linear"])
    case("Upsample", PICTURE, scales=[scales.tolist()], mode=[None, "linear"])
for target in [*((scales,) for scales in SCALES), (floats(), longs(1, 1, 1, 9))]:
    inputs, where = (PICTURE, floats(), *target), {"coordinate_transformation_mode": COORDINATES}
    case("Resize", *inputs, nearest_mode=ROUNDINGS, **where)
    case("Resize", *inputs, mode=["linear", "cubic"], antialias=[None, 1], **where)
    case("Resize", *inputs, mode=["cubic"], exclude_outside=[1], cubic_coeff_a=[None, -0.5])
CROPPING = only(coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=9.0)
REGION = floats(0, 0, 0.2, -0.3, 1, 1, 1.2, 0.8)
case("Resize", PICTURE, REGION, floats(), longs(1, 1, 4, 3), mode=[None, "linear"], **CROPPING)
case("Resize", PICTURE, REGION, floats(1, 1, 2, 2), mode=[None, "linear"], **CROPPING)
POLICIES = [None, "not_larger", "not_smaller"]
case("Resize", PICTURE, None, None, longs(7, 4), axes=[[3, 2]], keep_aspect_ratio_policy=POLICIES)
case("Resize", PICTURE, None, floats(2, 0.5), axes=[[-1, 2]], mode=[None, "linear"])
for dtype in ("u1", "i4"):
    inputs = some(dtype, 1, 1, 3, 3, high=255), floats(), SCALES[0]
    case("Resize", *inputs, mode=[None, "linear"])
REGIONS = floats([0, 0, 4, 4], [1.5, 0.2, 1.7, 9]), longs(0, 1)
ALIGNING = {"mode": [None, "max"], "sampling_ratio": [None, 2], "spatial_scale": [None, 0.5]}
ALIGNING["coordinate_transformation_mode"] = [None, "half_pixel", "output_half_pixel"]
case("RoiAlign", IMAGE, *REGIONS, output_height=[2], output_width=[3], **ALIGNING)
SAMPLING = {"padding_mode": [None, "border", "reflection"], "align_corners": [None, 1]}
SAMPLING["mode"] = [None, "nearest", "linear", "cubic", "bilinear", "bicubic"]
case("GridSample", IMAGE, normal(2, 3, 2, 2), **SAMPLING)
case("AffineGrid", normal(2, 2, 3), longs(2, 1, 3, 4), align_corners=FLAG)
case("AffineGrid", normal(1, 3, 4), longs(1, 1, 2, 3, 4), align_corners=FLAG)

# Quantization.
LARGE = floats(0, 0.25, 0.75, 1.25, -0.25, -70, 300, 1e10, -1e10, np.inf, -np.inf)
for zero in (None, np.uint8(3), np.int8(-2), np.int16(1), np.uint16(1)):
    case("QuantizeLinear", LARGE, f32(0.5), zero)
case("QuantizeLinear", LARGE, f32(0.5), output_dtype=[TensorProto.INT8, TensorProto.INT16])
case("QuantizeLinear", 99 * CUBE, floats(1, 2, 3), np.int8([1, 2, 3]), axis=[None, -2])
case("QuantizeLinear", 99 * CUBE, 1 + some("f4", 2, 3, 2), axis=[2], block_size=[2])
for dtype in ("i1", "u1", "i4", "i2"):
    case("DequantizeLinear", some(dtype, 2, 3), f32(0.5))
    case("DequantizeLinear", some(dtype, 2, 3), floats(1, 2), np.zeros(2, dtype), axis=[0, -2])
case("DequantizeLinear", np.uint8([0, 255]), f32(0.5), np.uint8(128))
case("DequantizeLinear", some("i1", 2, 5), normal(2, 3), axis=[1], block_size=[2])
for x in (CUBE, np.abs(CUBE), floats(0, 0), -np.abs(CUBE)):
    case("DynamicQuantizeLinear", x, outputs=3)
MATRICES = some("u1", 3, 4, high=255), some("u1", 4, 2, high=255)
case("MatMulInteger", *MATRICES)
case("MatMulInteger", *MATRICES, np.uint8(9), np.uint8([1, 200]))
for scale in (f32(9), f32(0.01)):
    left, right = (MATRICES[0], f32(0.1), np.uint8(120)), (MATRICES[1], f32(0.2), np.uint8(130))
    case("QLinearMatMul", *left, *right, scale, np.uint8(100))

# Strings.
WORDS = texts("The", "cat  sat ", "", "a,b,,c", "\N{LATIN SMALL LETTER E WITH ACUTE}")
case("StringConcat", WORDS, WORDS[:, None])
case("StringSplit", WORDS, outputs=2, delimiter=[None, "", ","], maxsplit=[None, 1])
case("RegexFullMatch", WORDS, pattern=["[A-Z].*", r"\w*", ""])
case("Equal", WORDS, WORDS[:, None])
GRAMS = only(ngram_counts=[0, 2], ngram_indexes=[0, 1, 3, 2], pool_int64s=[1, 2, 1, 2, 2, 2])
GRAMS |= {"min_gram_length": [1, 2], "max_gram_length": [2], "max_skip_count": [0, 2]}
GRAMS |= {"mode": ["TF", "IDF", "TFIDF"], "weights": [None, [0.5, 2.0, 3.0, 4.0]]}
for x in (longs(1, 2, 2, 1, 5, 2), some("i4", 2, 6, high=3)):
    case("TfIdfVectorizer", x, **GRAMS)

# Classical models.
TABLE = floats([1, -5, 2], [0, 0, 0], [0.5, 3, -1], [-1, -2, -3])
ROWS = [TABLE, TABLE.astype("f8"), TABLE.astype(i64), TABLE[0]]
TREES = only(
    nodes_treeids=[0, 0, 0, 1, 1, 1],
    nodes_nodeids=[0, 1, 2, 0, 1, 2],
    nodes_featureids=[0, 0, 0, 1, 0, 0],
    nodes_values=[0.5, 0.0, 0.0, 0.0, 0.0, 0.0],
    nodes_truenodeids=[1, 0, 0, 1, 0, 0],
    nodes_falsenodeids=[2, 0, 0, 2, 0, 0],
)
BRANCHES = [[f"BRANCH_{x}", "LEAF", "LEAF"] * 2 for x in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
LEAVES = {"treeids": [0, 0, 1, 1], "nodeids": [1, 2, 1, 2], "weights": [0.1, 0.4, 0.2, 0.35]}
TARGETS = TREES | only(**{f"target_{k}": x for k, x in LEAVES.items()}, nodes_modes=BRANCHES[0])
CLASSES = TREES | only(**{f"class_{k}": x for k, x in LEAVES.items()}, nodes_modes=BRANCHES[0])
ONE_TARGET = TARGETS | only(n_targets=1, target_ids=[0] * 4)
TWO_TARGETS = TARGETS | only(n_targets=2, target_ids=[0, 1, 1, 1])
for x in ROWS:
    case("Binarizer", x, threshold=[None, 0.5])
    case("Normalizer", x, norm=[None, "MAX", "L1", "L2"])
    case("Scaler", x, **only(offset=[0.5, 1.0, 2.0], scale=[0.3, 2.0, -1.0]))
    case("Scaler", x, **only(offset=[0.5], scale=[0.3]))
    case("ArrayFeatureExtractor", x, longs(2, 0))
    case("FeatureVectorizer", x, x, inputdimensions=[[3, 3], [2, 4]])
    case("Imputer", x, imputed_value_floats=[[9.0], [7.0, 8.0, 9.0]], replaced_value_float=[0.0])
    case("Imputer", x, imputed_value_int64s=[[9], [7, 8, 9]], replaced_value_int64=[None, 2])
    case("OneHotEncoder", x, cats_int64s=[[0, 1, 3]])
    case("LinearRegressor", x, **only(coefficients=[0.1, 0.2, 0.3]), intercepts=[None, [0.5]])
    case("TreeEnsembleRegressor", x, **ONE_TARGET)
    three = only(classlabels_int64s=[5, 6, 7], class_ids=[0, 1, 2, 0])
    case("TreeEnsembleClassifier", x, outputs=2, **CLASSES, **three)
    line = only(coefficients=[0.1, 0.2, 0.3], intercepts=[0.1], classlabels_ints=[4, 9])
    case("LinearClassifier", x, outputs=2, **line)
GAPS = floats([np.nan, 1, 0], [2, np.nan, 0])
case("Imputer", GAPS, **only(imputed_value_floats=[7.0, 8.0, 9.0], replaced_value_float=np.nan))
case("OneHotEncoder", texts("a", "z"), cats_strings=[["a", "b"]])
case("LabelEncoder", texts("a", "z"), **only(keys_strings=["a"], values_int64s=[4]))
case("LabelEncoder", longs(1, 2), **only(keys_int64s=[1], values_strings=["a"]))
case("LabelEncoder", longs(1, 2), **only(keys_int64s=[1], values_floats=[0.5], default_float=2.0))
case("LabelEncoder", GAPS, **only(keys_floats=[np.nan, 1.0], values_int64s=[4, 5]))
MISSING = {"nodes_modes": BRANCHES, "nodes_missing_value_tracks_true": [None, [1, 0, 0, 0, 0, 0]]}
case("TreeEnsembleRegressor", np.vstack([GAPS, TABLE]), **ONE_TARGET | MISSING)
AGGREGATES = {"aggregate_function": [None, "AVERAGE", "MIN", "MAX"], "post_transform": TRANSFORMS}
case("TreeEnsembleRegressor", TABLE, **ONE_TARGET, **AGGREGATES, base_values=[None, [0.1]])
case("TreeEnsembleRegressor", TABLE, **TWO_TARGETS, **AGGREGATES, base_values=[None, [0.0, 0.2]])
for labels, ids, bases in [
    ([5, 6, 7], [[0, 1, 2, 0]], [[0.1, 0.0, 0.2]]),
    ([0, 1], [[0] * 4, [0, 1, 1, 0]], [[0.1], [0.1, 0.2]]),
]:
    voting = {"class_ids": ids, "base_values": [None, *bases], "post_transform": TRANSFORMS}
    voting["class_weights"] = [LEAVES["weights"], [-0.5, 0.4, 0.2, -0.1]]
    for names in ({"classlabels_int64s": [labels]}, {"classlabels_strings": [[*map(str, labels)]]}):
        case("TreeEnsembleClassifier", TABLE, outputs=2, **CLASSES | voting | names)
for count in (1, 2, 3):
    lines = only(coefficients=(normal(3 * count) / 20).tolist(), intercepts=[0.4] * count)
    lines["post_transform"] = TRANSFORMS
    case("LinearRegressor", TABLE, targets=[count], **lines)
    labels = [3, 1, 2][: max(count, 2)]
    for names in ({"classlabels_ints": [labels]}, {"classlabels_strings": [[*map(str, labels)]]}):
        case("LinearClassifier", TABLE, outputs=2, multi_class=[None, 1], **lines, **names)
MACHINE = {"kernel_type": [None, "POLY", "RBF", "SIGMOID"], "post_transform": TRANSFORMS[:3]}
MACHINE |= only(kernel_params=[0.2, 0.5, 2.0], support_vectors=normal(9).tolist())
ONE_MACHINE = only(coefficients=[0.5, -1.0, 0.3], rho=[0.1])
case("SVMRegressor", TABLE, n_supports=[3], one_class=[None, 1], **MACHINE, **ONE_MACHINE)
case("SVMRegressor", TABLE, **ONE_MACHINE, kernel_params=[[0.0, 0.0, 0.0]])
for sizes in ([1, 2], [1, 1, 1]):
    pairs = len(sizes) * (len(sizes) - 1) // 2
    model = only(coefficients=normal(3 * len(sizes) - 3).tolist(), rho=normal(pairs).tolist())
    model |= only(vectors_per_class=sizes, classlabels_ints=[4, 5, 6][: len(sizes)]) | MACHINE
    case("SVMClassifier", TABLE, outputs=2, **model)
    case(
        "SVMClassifier", TABLE, outputs=2, **model, prob_a=[[-1.0] * pairs], prob_b=[[0.1] * pairs]
    )
FOREST = only(n_targets=2, tree_roots=[0, 1], nodes_featureids=[0, 1], leaf_targetids=[0, 1, 1, 1])
FOREST |= only(nodes_truenodeids=[0, 2], nodes_falsenodeids=[1, 3])
FOREST |= only(nodes_trueleafs=[1, 1], nodes_falseleafs=[1, 1])
FOREST |= only(nodes_splits=numpy_helper.from_array(floats(0.5, 0)))
FOREST |= only(leaf_weights=numpy_helper.from_array(floats(*LEAVES["weights"])))
ORDERS = [numpy_helper.from_array(np.uint8([mode, mode])) for mode in range(6)]
case("TreeEnsemble", np.vstack([GAPS, TABLE]), **FOREST, nodes_modes=ORDERS)
TOTALS = {"aggregate_function": [0, 1, 2, 3], "post_transform": [0, 3, 4]}
case("TreeEnsemble", TABLE, **FOREST, nodes_modes=ORDERS[:1], **TOTALS)
