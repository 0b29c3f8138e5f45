"""What a TFLite file can say of its tensors and operators, against the runtimes."""

import re

import numpy as np
import pytest
from PIL import Image

import qir
from qir import tflite_schema as schema
from qir.errors import ModelError, UnsupportedError
from qir.tflite_schema import fields
from tests.support.tflite_models import TfliteModel, litert_outputs, micro_outputs

RNG = np.random.default_rng(0)


def normal(*shape):
    return np.float32(RNG.normal(size=shape))


def ours(path, *inputs, **options):
    return qir.build(qir.load(path, **options))(*inputs)


def dense(m, weights, shape):
    m.op("FULLY_CONNECTED", [m.input((1, shape[1])), weights, -1], (1, shape[0]), "FullyConnected")
    return m


def packed(m, values, kind, *quantization):
    bits = int(kind[-1])
    digits = np.pad(values.ravel(), (0, -values.size % (8 // bits))) % 2**bits
    data = np.uint8(digits.reshape(-1, 8 // bits) @ 2 ** np.arange(0, 8, bits))
    index = m.constant(data, *quantization)
    m.graph.tensors[index].shape = list(values.shape)
    m.graph.tensors[index].type = getattr(m.schema.TensorType, kind)
    return index


def test_the_schema_agrees_with_the_generated_one():
    generated = pytest.importorskip("ai_edge_litert.schema_py_generated")
    for names, enum in ((schema.OPERATORS, "BuiltinOperator"), (schema.TENSOR_TYPES, "TensorType")):
        assert {i: getattr(getattr(generated, enum), k) for i, k in names.items()} == {
            i: i for i in names
        }
    union = {number: name for name, number in vars(generated.BuiltinOptions).items()}
    tables = {union[number]: declared for number, declared in schema.OPTIONS.values()} | {
        "Model": schema.MODEL,
        "Buffer": schema.BUFFER,
        "SubGraph": schema.SUBGRAPH,
        "Tensor": schema.TENSOR,
        "QuantizationParameters": schema.QUANTIZATION,
        "BlockwiseQuantization": schema.BLOCKWISE,
        "SparsityParameters": schema.SPARSITY,
        "DimensionMetadata": schema.DIMENSION,
        "OperatorCode": schema.OPERATOR_CODE,
        "Operator": schema.OPERATOR,
    }

    class Recorder:
        def __getattr__(self, method):
            return lambda slot, value, default: seen.append((method[7:-4], slot, default))

    codes = {"i": "Int", "u": "Uint", "f": "Float"}
    for table, declared in tables.items():
        for name, (slot, kind, default) in fields(declared).items():
            if name in ("new_height", "new_width"):  # deprecated, so they have no accessors
                continue
            seen = []
            getattr(generated, f"{table}Add{name.title().replace('_', '')}")(Recorder(), 0)
            scalar = re.fullmatch(r"([iuf])(\d)", kind)
            wanted = f"{codes[scalar[1]]}{8 * int(scalar[2])}" if scalar else "UOffsetTRelative"
            assert seen == [("Bool" if kind == "b1" else wanted, slot, default)], (table, name)


@pytest.mark.parametrize("field", ["builtinCode", "deprecatedBuiltinCode"])
def test_an_operators_code_may_be_in_either_field(field, tmp_path):
    m, x = TfliteModel("float32"), normal(1, 5)
    m.op("MUL", [m.input((1, 5))] * 2, (1, 5))
    setattr(m.model.operatorCodes[0], field, 0)
    path = m.save(tmp_path / "m.tflite")
    np.testing.assert_array_equal(ours(path, x), micro_outputs(path, [x])[0][0])
    np.testing.assert_array_equal(ours(path, x), x * x)


def by_blocks(m, values, scales, zeros=None, **details):
    weights = packed(m, values, "INT4", 1.0)
    table = m.graph.tensors[weights].quantization = m.schema.QuantizationParametersT()
    table.detailsType, table.details = 2, m.schema.BlockwiseQuantizationT()
    table.details.scales = m.constant(scales)
    table.details.zeroPoints = -1 if zeros is None else m.constant(zeros)
    vars(table.details).update(details)
    return dense(m, weights, values.shape)


def test_weights_with_a_scale_for_each_block(tmp_path):
    values, scales = RNG.integers(-8, 8, (8, 96)), np.float16(RNG.uniform(0.01, 1, (8, 3)))
    path = by_blocks(TfliteModel("float32"), values, scales, blockSize=32).save(
        tmp_path / "m.tflite"
    )
    got = ours(path, np.eye(96))
    np.testing.assert_array_equal(got, (values * np.float32(scales).repeat(32, 1)).T)
    (theirs,) = litert_outputs(path, [np.eye(96, dtype=np.float32)], delegate=True)
    np.testing.assert_allclose(got, theirs, 0.02, 1e-3)


def test_blocks_of_any_shape_with_zero_points(tmp_path):
    values, scales = RNG.integers(-8, 8, (4, 5)), np.float32([[1, 2], [4, 8]])
    zeros = np.int8([[0, 1], [-2, 3]])
    m = by_blocks(TfliteModel("float32"), values, scales, zeros, blockShape=[2, 3])
    zeros, scales = (np.kron(a, np.ones((2, 3)))[:, :5] for a in (zeros, scales))
    got = ours(m.save(tmp_path / "m.tflite"), np.eye(5))
    np.testing.assert_array_equal(got, ((values - zeros) * scales).T)


@pytest.mark.parametrize("kind", ["INT2", "INT4", "UINT4", "BFLOAT16", "FLOAT16", "UINT8"])
def test_weights_in_other_types(kind, tmp_path):
    m, values = TfliteModel("float32"), np.array([[1, -2, 0], [-1, 0, 1], [1, 1, -2]])
    if kind == "BFLOAT16":
        stored = m.constant(np.uint16(np.float32(values / 2).view(np.uint32) >> 16))
        m.graph.tensors[stored].type = m.schema.TensorType.BFLOAT16
    elif kind == "FLOAT16":
        stored = m.constant(np.float16(values / 2))
    else:
        stored = packed(m, values + (zero := 9 * kind.startswith("U")), kind, 0.5, zero)
    path = dense(m, m.op("DEQUANTIZE", [stored], (3, 3)), (3, 3)).save(tmp_path / "m.tflite")
    np.testing.assert_array_equal(ours(path, np.eye(3)), values.T / 2)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_hybrid_weights_are_signed_whatever_their_type(dtype, tmp_path):
    m, x = TfliteModel("float32"), np.eye(16, dtype=np.float32)
    weights = m.constant(RNG.integers(-127, 128, (4, 16), np.int8).view(dtype), 0.5)
    path = dense(m, weights, (4, 16)).save(tmp_path / "m.tflite")
    np.testing.assert_allclose(ours(path, x), litert_outputs(path, [x])[0], 1e-5)


def sparse(m, array, block):
    """`array` in compressed rows, of single elements or of blocks along its last axis."""
    blocks = array.reshape(-1, array.shape[-1] // block, block)
    kept = blocks.any(-1)
    index, s = m.constant(blocks[kept]), m.schema
    levels = [s.DimensionMetadataT() for _ in range(array.ndim + (block > 1))]
    for level, size in zip(levels, (*array.shape[:-1], 0, block), strict=False):
        level.denseSize = size
    last = levels[array.ndim - 1]
    last.format, last.arraySegmentsType, last.arrayIndicesType = 1, 1, 3
    last.arraySegments, last.arrayIndices = s.Int32VectorT(), s.Uint8VectorT()
    last.arraySegments.values = np.int32([0, *kept.sum(1).cumsum()])
    last.arrayIndices.values = np.uint8(kept.nonzero()[1])
    tensor = m.graph.tensors[index]
    tensor.shape, tensor.sparsity = list(array.shape), s.SparsityParametersT()
    tensor.sparsity.traversalOrder, tensor.sparsity.dimMetadata = list(range(len(levels))), levels
    tensor.sparsity.blockMap = [array.ndim - 1] if block > 1 else None
    return index


@pytest.mark.parametrize("block", [1, 4])
@pytest.mark.parametrize("densify", [False, True])
def test_sparse_weights(block, densify, tmp_path):
    m, x = TfliteModel("float32"), normal(1, 16)
    array = normal(6, 16) * (RNG.random((6, 16 // block)) < 0.4).repeat(block, 1)
    weights = sparse(m, array, block)
    weights = m.op("DENSIFY", [weights], (6, 16)) if densify else weights
    path = dense(m, weights, (6, 16)).save(tmp_path / "m.tflite")
    np.testing.assert_array_equal(ours(path, np.eye(16)), array.T)
    np.testing.assert_allclose(ours(path, x), litert_outputs(path, [x])[0], 1e-4, 1e-6)


def test_sparse_indices_outside_the_tensor_are_refused(tmp_path):
    m = TfliteModel("float32")
    weights = sparse(m, normal(2, 4), 1)
    m.graph.tensors[weights].sparsity.dimMetadata[1].arrayIndices.values[3] = 4
    with pytest.raises(ModelError, match="sparse indices"):
        qir.load(dense(m, weights, (2, 4)).save(tmp_path / "m.tflite"))


@pytest.mark.parametrize(("padding", "size", "lengths"), [(1, 4, (8, 12)), (2, 3, (9, 13))])
def test_mediapipes_transposed_convolution(padding, size, lengths, tmp_path):
    m, x = TfliteModel("float32"), normal(1, 4, 6, 3)
    source = m.input(x.shape)
    m.op("CUSTOM", [source, *m.parameters(source, (2, size, size, 3))], (1, *lengths, 2))
    m.model.operatorCodes[0].customCode = "Convolution2DTransposeBias"
    m.graph.operators[0].customOptions = np.int32([padding, 2, 2]).view(np.uint8)
    path = m.save(tmp_path / "m.tflite")
    (theirs,) = litert_outputs(path, [x], delegate=True)
    np.testing.assert_allclose(ours(path, x), theirs, 1e-4, 1e-5)


@pytest.mark.parametrize("name", ["mp_face_sparse", "mp_selfie"])
def test_mediapipe_models_match_litert(name, zoo):
    path = zoo / "models" / f"{name}.tflite"
    graph = qir.load(path)
    photo = Image.open(min((zoo / "data" / "coco" / "test").iterdir())).convert("RGB")
    x = np.float32(photo.resize(graph.inputs[0].shape[:2]))[None] / 255
    results = qir.build(graph, "onnxruntime").run({graph.inputs[0].name: x})
    for got, theirs in zip(results.values(), litert_outputs(path, [x], delegate=True), strict=True):
        np.testing.assert_allclose(got, theirs, 1e-2, 1e-3 * np.abs(theirs).max() + 1e-6)


@pytest.mark.parametrize(
    "table", ["Tensor", "QuantizationParameters", "Operator", "FullyConnectedOptions", "Buffer"]
)
def test_a_field_from_a_later_schema_is_refused(table, tmp_path, monkeypatch):
    m = TfliteModel("float32")
    dense(m, m.constant(np.ones((2, 3), np.int8), 0.5), (2, 3))

    def end(builder):
        builder.PrependInt32Slot(19, 1, 0)
        return builder.EndObject()

    monkeypatch.setattr(m.schema, f"{table}Start", lambda builder: builder.StartObject(20))
    monkeypatch.setattr(m.schema, f"{table}End", end)
    with pytest.raises(UnsupportedError, match=r"unknown field \(number 19"):
        qir.load(m.save(tmp_path / "m.tflite"))


@pytest.mark.parametrize("what", ["multi-axis", "custom", "another file", "compressed"])
def test_storage_that_is_not_covered_is_named(what, tmp_path):
    m = TfliteModel("float32")
    dense(m, m.constant(np.ones((2, 3), np.int8), 0.5), (2, 3))
    tensor = m.graph.tensors[0]
    tensor.quantization.detailsType = {"custom": 1, "multi-axis": 3}.get(what, 0)
    tensor.externalBuffer = int(what == "another file")
    m.model.metadata = [m.schema.MetadataT()]
    m.model.metadata[0].name = "COMPRESSION_METADATA" if what == "compressed" else "other"
    with pytest.raises(UnsupportedError, match=what):
        qir.load(m.save(tmp_path / "m.tflite"))


def test_outputs_that_share_a_name_are_all_kept(tmp_path):
    m, x = TfliteModel("float32"), normal(1, 4)
    source = m.input(x.shape)
    first, second = m.op("RELU", [source], x.shape), m.op("NEG", [source], x.shape)
    m.graph.outputs = [first, second, first]
    m.graph.tensors[first].name = m.graph.tensors[second].name = "y"
    path = m.save(tmp_path / "m.tflite")
    assert list(qir.load(path).outputs) == ["y", "y_1", "y_2"]
    np.testing.assert_array_equal(ours(path, x), litert_outputs(path, [x]))


def test_begin_mask_on_a_shrunk_axis(tmp_path):
    m, x = TfliteModel("float32"), normal(1, 4, 3)
    inputs = [m.input(x.shape), *map(m.ints, ([0, 2, 0], [1, 3, 3], [1, 1, 1]))]
    m.op("STRIDED_SLICE", inputs, (1, 3), "StridedSlice", beginMask=2, shrinkAxisMask=2)
    path = m.save(tmp_path / "m.tflite")
    np.testing.assert_array_equal(ours(path, x), litert_outputs(path, [x])[0])


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("oddity", ["no bias scale", "bias zero point", "weight zero point"])
def test_quantization_tables_that_kernels_do_not_read(dtype, oddity, tmp_path):
    m = TfliteModel(dtype)
    source = m.input((1, 3, 3, 4))
    weights, bias = m.parameters(source, (5, 2, 2, 4))
    m.op("CONV_2D", [source, weights, bias], (1, 3, 3, 5), "Conv2D", strideH=1, strideW=1)
    if oddity == "no bias scale":
        m.graph.tensors[bias].quantization = None
    else:
        m.graph.tensors[bias if "bias" in oddity else weights].quantization.zeroPoint += 50
    path = m.save(tmp_path / "m.tflite")
    trace = qir.build(qir.load(path)).trace({"t0": normal(8, 3, 3, 4)})
    np.testing.assert_array_equal(trace["t3"], micro_outputs(path, [trace["t0"]])[0][:, 0])


def test_dynamic_sizes_are_set_by_dims(tmp_path):
    m, x = TfliteModel("float32"), normal(1, 6, 5, 3)
    source = m.input((1, 1, 1, 3))
    m.graph.tensors[source].shapeSignature = [-1, -1, -1, 3]
    inputs = [source, *m.parameters(source, (4, 3, 3, 3))]
    y = m.op("CONV_2D", inputs, (1, 1, 1, 4), "Conv2D", strideH=2, strideW=1)
    m.op("RESHAPE", [y], (1, 4), "Reshape", newShape=[1, -1])
    path = m.save(tmp_path / "m.tflite")
    got = ours(path, x, dims={"t0.1": 6, "t0.2": 5})
    np.testing.assert_allclose(got, litert_outputs(path, [x])[0], 1e-4, 1e-6)
    with pytest.raises(ModelError, match=r"dims=..t0\.2.: SIZE"):
        qir.load(path, dims={"t0.1": 6})
    with pytest.raises(ModelError, match="dynamic dimension 'height'"):
        qir.load(path, dims={"height": 6})


@pytest.mark.parametrize("fill", [-np.inf, -3.4e38, -1e4, -0.5])
@pytest.mark.parametrize("activation", [0, 1])
def test_padding_with_a_low_number_before_a_max_pool(fill, activation, tmp_path):
    m, x = TfliteModel("float32"), normal(32, 6, 6, 2)
    source = m.input((1, 6, 6, 2))
    options = {"strideH": 1, "strideW": 1, "fusedActivationFunction": activation}
    y = m.op(
        "CONV_2D", [source, *m.parameters(source, (3, 3, 3, 2))], (1, 6, 6, 3), "Conv2D", **options
    )
    amounts = m.ints([[0, 0], [1, 1], [1, 0], [0, 0]])
    y = m.op("PADV2", [y, amounts, m.constant(np.float32([fill]))], (1, 8, 7, 3))
    window = {"padding": 1, "strideH": 2, "strideW": 2, "filterHeight": 2, "filterWidth": 3}
    m.op("MAX_POOL_2D", [y], (1, 4, 3, 3), "Pool2D", **window)
    path = m.save(tmp_path / "m.tflite")
    (theirs,) = litert_outputs(path, [x])
    np.testing.assert_allclose(ours(path, x), theirs, 1e-4, 1e-5)
    error = qir.build(qir.compile(qir.load(path), calib=x))(x) - theirs
    assert np.std(error) < 0.03 * np.std(theirs)
