"""Each TFLite operator against TFLite-Micro: close in floats, and equal in integers."""

import numpy as np
import pytest

import qir
from qir.ir import Stage
from tests.support.random_graphs import random_inputs
from tests.support.tflite_models import TfliteModel, micro_outputs

SAME, VALID = 0, 1
IMAGE = (1, 6, 7, 4)
CASES = {}


def case(*variants, types="float32 int8 int16"):
    """Register a function that adds operators on `x` to `m`, once for each variant."""

    def register(build):
        for variant in variants or [()]:
            arguments = variant if isinstance(variant, tuple) else (variant,)
            for dtype in types.split():
                CASES["-".join(map(str, (build.__name__, *arguments, dtype)))] = (
                    dtype,
                    build,
                    arguments,
                )

    return register


def sliding(m, size, padding, strides, dilation=1):
    """The options of a window, and the height and width that it gives."""
    spans = (np.array(size) - 1) * dilation + 1
    lengths = -(-(IMAGE[1:3] - (spans - 1) * (padding == VALID)) // strides)
    options = {"padding": padding, "strideH": strides[0], "strideW": strides[1]}
    return options | {"fusedActivationFunction": int(m.rng.integers(4))}, tuple(lengths)


@case((SAME, (1, 1), 1), (SAME, (2, 3), 1), (VALID, (2, 1), 1), (SAME, (1, 1), 2))
def conv(m, x, padding, strides, dilation):
    options, lengths = sliding(m, (3, 2), padding, strides, dilation)
    options |= {"dilationHFactor": dilation, "dilationWFactor": dilation}
    m.op("CONV_2D", [x, *m.parameters(x, (5, 3, 2, 4))], (1, *lengths, 5), "Conv2D", **options)


@case(1, 2)
def depthwise(m, x, multiplier):
    options, lengths = sliding(m, (3, 3), SAME, (2, 2))
    inputs, shape = (
        [x, *m.parameters(x, (1, 3, 3, 4 * multiplier), 3)],
        (1, *lengths, 4 * multiplier),
    )
    m.op(
        "DEPTHWISE_CONV_2D", inputs, shape, "DepthwiseConv2D", depthMultiplier=multiplier, **options
    )


@case((SAME, 3, (12, 14)), (VALID, 3, (13, 15)), (SAME, 4, (12, 14)), (SAME, 1, (12, 14)))
def transpose_conv(m, x, padding, size, lengths):
    (weights, bias), shape = m.parameters(x, (3, size, size, 4)), (1, *lengths, 3)
    options = {"padding": padding, "strideH": 2, "strideW": 2}
    m.op("TRANSPOSE_CONV", [m.ints(shape), weights, x, bias], shape, "TransposeConv", **options)


@case((168, False, False), (168, False, True), (4, True, False), (28, False, False))
def dense(m, x, depth, keeps, per_channel):
    inputs = [x, *m.parameters(x, (9, depth), per_channel=per_channel)]
    shape = (*IMAGE[:3], 9) if keeps else (168 // depth, 9)
    m.op("FULLY_CONNECTED", inputs, shape, "FullyConnected", keepNumDims=keeps)


@case(types="float32 int8")
def dense_without_bias(m, x):
    m.op("FULLY_CONNECTED", [x, m.parameters(x, (9, 168))[0], -1], (1, 9), "FullyConnected")


@case(types="float32 int8")
def matmul(m, x):
    m.op("BATCH_MATMUL", [x, m.input((1, 6, 3, 4))], (1, 6, 7, 3), "BatchMatMul", adjY=True)


@case(
    *((kind, other) for kind in ("Add", "Sub", "Mul") for other in ("same", "gate", "constant")),
)
def arithmetic(m, x, kind, other):
    y = (
        m.random((4,))
        if other == "constant"
        else m.input(IMAGE if other == "same" else (1, 1, 1, 4))
    )
    m.op(kind.upper(), [x, y], IMAGE, kind, fusedActivationFunction=int(m.rng.integers(2)))


@case()
def squared_difference(m, x):
    m.op("SQUARED_DIFFERENCE", [x, m.input(IMAGE)], IMAGE, grid=m.grid(20))


@case("MAXIMUM", "MINIMUM")
def extremum(m, x, kind):
    m.move(
        kind,
        [
            x,
            m.move(
                "TRANSPOSE", [m.move("RESHAPE", [x], (1, 7, 6, 4)), m.ints([0, 2, 1, 3])], IMAGE
            ),
        ],
        IMAGE,
    )


@case(
    *(
        (kind, *window)
        for kind in ("AVERAGE", "MAX")
        for window in (((3, 3), SAME, (1, 2)), ((2, 2), VALID, (2, 2)), ((6, 7), VALID, (1, 1)))
    )
)
def pool(m, x, kind, size, padding, strides):
    options, lengths = sliding(m, size, padding, strides)
    options |= {"filterHeight": size[0], "filterWidth": size[1]}
    m.move(f"{kind}_POOL_2D", [x], (1, *lengths, 4), "Pool2D", **options)


@case(("MEAN", (1, 2), True), ("MEAN", (1, 2), False), ("MEAN", (-1,), False), ("SUM", (2,), True))
def reduction(m, x, kind, axes, keeps):
    shape = np.zeros(IMAGE).sum(axes, keepdims=keeps).shape
    m.op(kind, [x, m.ints(axes)], shape, "Reducer", keepDims=keeps)


@case(types="float32 int8")
def reduce_max(m, x):
    m.move("REDUCE_MAX", [x, m.ints([1])], (1, 7, 4), "Reducer")


@case("RELU", "HARD_SWISH", "ELU", "ABS", types="float32 int8")
def function(m, x, kind):
    m.op(kind, [x], IMAGE)


@case()
def relu6(m, x):
    wider = m.op("ADD", [x, x], IMAGE, "Add", m.grid(6))
    m.move("RELU6", [wider], IMAGE)


@case(("LOGISTIC", 1 / 256, -128), ("TANH", 1 / 128, 0), types="float32 int8")
def squashing(m, x, kind, scale, zero):
    m.op(kind, [x], IMAGE, grid=(scale, zero))


@case()
def leaky_relu(m, x):
    m.op("LEAKY_RELU", [x], IMAGE, "LeakyRelu", alpha=0.1)


@case(types="float32 int8")
def prelu(m, x):
    m.op("PRELU", [x, m.random((1, 1, 4))], IMAGE)


@case("int8", "int16", types="int8 int16")
def requantize(m, x, dtype):
    m.op("QUANTIZE", [x], IMAGE, grid=(0.017 if dtype == "int8" else 0.0003, 0), dtype=dtype)


@case(types="int8")
def float_edges(m, x):
    y = m.op("QUANTIZE", [m.input(IMAGE, np.float32)], IMAGE)
    m.op("DEQUANTIZE", [m.op("ADD", [x, y], IMAGE, "Add")], IMAGE, dtype=np.float32)


@case(
    *(
        (kind, size, corners, centres)
        for kind in ("NearestNeighbor", "Bilinear")
        for size in ((12, 14), (4, 10))
        for corners, centres in ((False, False), (True, False), (False, True))
        if not (kind == "NearestNeighbor" and centres)  # which TFLite-Micro refuses
    ),
    types="float32 int8",
)
def resize(m, x, kind, size, corners, centres):
    name = "RESIZE_BILINEAR" if kind == "Bilinear" else "RESIZE_NEAREST_NEIGHBOR"
    options = {"alignCorners": corners, "halfPixelCenters": centres}
    m.move(name, [x, m.ints(size)], (1, *size, 4), f"Resize{kind}", **options)


@case("PAD", "PADV2", "MIRROR_PAD", types="float32 int8")
def pad(m, x, kind):
    inputs = [x, m.ints([[0, 0], [1, 2], [0, 3], [0, 0]])]
    if kind == "PADV2":
        inputs.append(m.constant(np.array([7], m.dtype), *m.grid_of(x)))
    m.move(kind, inputs, (1, 9, 10, 4), "MirrorPad" if kind == "MIRROR_PAD" else None)


@case(types="float32 int8")
def slices(m, x):
    y = m.move("SLICE", [x, m.ints([0, 1, 0, 1]), m.ints([1, -1, 7, 3])], (1, 5, 7, 3), "Slice")
    limits = map(m.ints, ([0, -2, 5, 0], [0, 0, 0, 2], [1, 1, -2, 1]))
    masks = {"beginMask": 1, "endMask": 1, "shrinkAxisMask": 2}
    m.move("STRIDED_SLICE", [y, *limits], (1, 3, 2), "StridedSlice", **masks)


@case(types="float32 int8")
def split_and_join(m, x):
    a = m.move("SPLIT", [m.ints(3), x], [(1, 6, 7, 2)] * 2, "Split", source=1, numSplits=2)
    y = m.move("CONCATENATION", [a + 1, a], (1, 12, 7, 2), "Concatenation", axis=1)
    b = m.move("UNPACK", [y], [(1, 12, 7)] * 2, "Unpack", num=2, axis=3)
    z = m.move("PACK", [b + 1, b], (1, 2, 12, 7), "Pack", valuesCount=2, axis=1)
    shapes = [(1, 2, 5, 7), (1, 2, 7, 7)]
    m.move("SPLIT_V", [z, m.ints([5, -1]), m.ints(2)], shapes, "SplitV", numSplits=2)


@case(types="float32 int8")
def rearrangements(m, x):
    y = m.move("DEPTH_TO_SPACE", [x], (1, 12, 14, 1), "DepthToSpace", blockSize=2)
    y = m.move("SQUEEZE", [y], (1, 12, 14), "Squeeze", squeezeDims=[3])
    y = m.move("GATHER", [y, m.ints([3, 0, 13, 3])], (1, 12, 4), "Gather", axis=2)
    y = m.move("EXPAND_DIMS", [y, m.ints([-1])], (1, 12, 4, 1))
    m.move("SPACE_TO_DEPTH", [y], (1, 6, 2, 4), "SpaceToDepth", blockSize=2)


@case(types="float32 int8")
def dilated_by_batches(m, x):
    # Padded apart: TFLite-Micro's own operator pads with whatever its memory holds.
    x = m.move("PAD", [x, m.ints([[0, 0], [2, 2], [2, 3], [0, 0]])], (1, 10, 12, 4))
    blocks, options = m.ints([2, 2]), {"padding": VALID, "strideH": 1, "strideW": 1}
    y = m.move("SPACE_TO_BATCH_ND", [x, blocks, m.ints([[0, 0]] * 2)], (4, 5, 6, 4))
    y = m.op("CONV_2D", [y, *m.parameters(y, (5, 3, 3, 4))], (4, 3, 4, 5), "Conv2D", **options)
    m.move("BATCH_TO_SPACE_ND", [y, blocks, m.ints([[0, 0], [0, 1]])], (1, 6, 7, 5))


@case(types="float32 int8")
def keras_flatten(m, x):
    plain = {"grid": (None,), "dtype": np.int32}
    shape = m.op("SHAPE", [x], (4,), "Shape", outType=2, **plain)
    limits = map(m.ints, ([0], [1], [1]))
    batch = m.op("STRIDED_SLICE", [shape, *limits], (), "StridedSlice", shrinkAxisMask=1, **plain)
    target = m.op("PACK", [batch, m.ints(168)], (2,), "Pack", valuesCount=2, **plain)
    m.move("RESHAPE", [x, target], (1, 168))


@case(
    ("L2_NORMALIZATION", "L2Norm"),
    ("LOG_SOFTMAX", None),
    ("NEG", None),
    ("SQUARE", None),
    types="float32",
)
def float_only(m, x, kind, options):
    m.op(kind, [x], IMAGE, options)


@case(types="float32")
def more_arithmetic(m, x):
    positive = m.op("EXP", [m.op("COS", [x], IMAGE)], IMAGE)
    terms = [m.op(kind, [positive], IMAGE) for kind in ("SQRT", "RSQRT", "LOG", "SIN")]
    y = m.op("DIV", [m.op("ADD_N", terms, IMAGE, "AddN"), positive], IMAGE, "Div")
    options = {"padding": SAME, "strideH": 1, "strideW": 1, "filterHeight": 2, "filterWidth": 3}
    y = m.op("L2_POOL_2D", [y], IMAGE, "Pool2D", **options)
    y = m.op("REDUCE_MIN", [y, m.ints([2])], (1, 6, 1, 4), "Reducer", keepDims=True)
    y = m.op("BROADCAST_TO", [y, m.ints([1, 6, 3, 4])], (1, 6, 3, 4))
    m.op("REVERSE_V2", [y, m.ints([1])], (1, 6, 3, 4))


def both_results(m, path, samples=24):
    """qir's program, and each output as it and TFLite-Micro store it."""
    graph = qir.load(m.save(path))
    inputs = random_inputs(graph, samples)
    trace = qir.build(graph, "numpy").trace(inputs)
    declared = [m.graph.tensors[i].quantization for i in m.graph.inputs]
    fed = [(trace if q else inputs)[x.name] for x, q in zip(graph.inputs, declared, strict=True)]
    pairs = zip(graph.outputs.values(), micro_outputs(path, fed, len(graph.outputs)), strict=True)
    results = []
    for node, theirs in pairs:
        ours = trace[node.name]
        ours = node.type.real(ours - node.type.zero) if theirs.dtype != ours.dtype else ours
        results.append((ours, theirs.reshape(ours.shape)))
    return graph, results


@pytest.mark.parametrize("name", CASES)
def test_operator_matches_tflite_micro(name, tmp_path):
    dtype, build, arguments = CASES[name]
    variety = 0
    for seed in range(1 if dtype == "float32" else 3):
        m = TfliteModel(dtype, seed)
        build(m, m.input(IMAGE), *arguments)
        graph, results = both_results(m, tmp_path / "m.tflite")
        assert graph.stage is (Stage.FLOAT if m.is_float else Stage.INTEGER)
        for ours, theirs in results:
            variety = max(variety, len(np.unique(theirs)))
            if m.is_float:
                np.testing.assert_allclose(ours, theirs, 1e-4, 1e-5)
            else:
                np.testing.assert_array_equal(ours, theirs)
    assert variety > 8


@pytest.mark.parametrize(("beta", "classes"), [(1.0, 11), (0.4, 200), (30.0, 3), (5.0, 2)])
@pytest.mark.parametrize("dtype", [np.int8, np.int16])
def test_softmax_matches_tflite_micro(beta, classes, dtype, tmp_path):
    m, shape, least = TfliteModel("int8"), (1, 20, classes), np.iinfo(dtype).min
    m.op("SOFTMAX", [m.input(shape)], shape, "Softmax", (-0.5 / least, least), dtype, beta=beta)
    graph, [(ours, theirs)] = both_results(m, tmp_path / "m.tflite")
    assert graph.stage is Stage.INTEGER
    np.testing.assert_array_equal(ours, theirs)


def test_an_operator_without_a_recipe_compiles_to_integers_too(tmp_path):
    m = TfliteModel("int8")
    m.op("LOG_SOFTMAX", [m.input((1, 10))], (1, 10), grid=(1 / 16, 127))
    graph, [(ours, theirs)] = both_results(m, tmp_path / "m.tflite")
    assert np.abs(ours.astype(int) - theirs).max() <= 1
    inputs = random_inputs(graph, 24)
    program = qir.compile(graph, calib=inputs)
    assert program.stage is Stage.INTEGER
    assert np.abs(qir.build(program)(**inputs) - qir.build(graph)(**inputs)).max() <= 1 / 16
