"""From float ops to integer programs: accuracy, exactness everywhere, indices and memory."""

import numpy as np
import pytest

import qir
from benchmarks.metrics import sqnr
from qir import ops
from qir.errors import DataError
from qir.ir import I32, Stage
from tests.support.random_graphs import random_inputs
from tests.transformers.networks import Network, keyword_transformer, sentences, text_encoder


def compiled(graph, pipeline="int8", data=random_inputs):
    """The program before any repair, and its SQNR on other data. Exact ONNX must agree with it."""
    program = qir.compile(graph, pipeline, calib=data(graph, 64, 0), goal=0)
    assert program.stage is Stage.INTEGER
    x = data(graph, 16, 1)
    y = qir.build(program, "numpy")(x)
    np.testing.assert_array_equal(qir.build(program, "onnxruntime")(x), y)
    return program, sqnr(qir.build(graph, "numpy")(x), y)


def one_op(op, *shapes):
    n = Network()
    return n.finish(n.add(op, *(n.graph.input(f"x{i}", s) for i, s in enumerate(shapes))))


NORMS = {
    "layer": (ops.Normalize((1,)), (5, 48)),
    "rms": (ops.Normalize((1,), centered=False), (5, 48)),
    "instance": (ops.Normalize((0, 1)), (40, 40, 3)),
    "group": (ops.Normalize((0, 1, 3)), (6, 5, 2, 4)),
    "l2": (ops.Normalize((2,), centered=False, epsilon=0, floor=1e-24), (3, 4, 16)),
    "large epsilon": (ops.Normalize((0,), epsilon=30), (20,)),
    "large floor": (ops.Normalize((0,), centered=False, floor=1.0), (20,)),
}


@pytest.mark.parametrize("pipeline", ["int8", "fixpoint"])
@pytest.mark.parametrize("kind", NORMS)
def test_norms_keep_nearly_all_of_16_bits(kind, pipeline):
    assert compiled(one_op(*NORMS[kind]), pipeline)[1] > 55


@pytest.mark.parametrize("kind", NORMS)
def test_float_norms_equal_torch(kind):
    torch = pytest.importorskip("torch")
    op, shape = NORMS[kind]
    x, functional = torch.randn(2, *shape, generator=torch.manual_seed(0)), torch.nn.functional
    expected = {
        "layer": lambda: functional.layer_norm(x, (48,)),
        "rms": lambda: functional.rms_norm(x, (48,), eps=1e-5),
        "instance": lambda: functional.instance_norm(x.movedim(-1, 1)).movedim(1, -1),
        "group": lambda: functional.group_norm(x.flatten(3).movedim(-1, 1), 2).movedim(1, -1),
        "l2": lambda: functional.normalize(x, dim=-1) * 4,
        "large epsilon": lambda: functional.layer_norm(x, (20,), eps=30),
        "large floor": lambda: functional.normalize(x, dim=-1, eps=20**0.5) * 20**0.5,
    }[kind]().reshape(x.shape)
    for backend in ("numpy", "onnxruntime", "torch"):
        np.testing.assert_allclose(qir.build(one_op(op, shape), backend)(x), expected, 1e-4, 1e-5)


@pytest.mark.parametrize("pipeline", ["int8", "fixpoint"])
def test_a_product_of_activations_is_rounded_once(pipeline):
    assert compiled(one_op(ops.MatMul(), (2, 5, 64), (64, 7)), pipeline)[1] > 50


def test_a_mask_costs_a_softmax_nothing():
    def data(graph, count, seed):
        rng = np.random.default_rng(seed)
        return {"x0": rng.normal(0, 3, (count, 4, 9)), "x1": rng.random((count, 9)) < 0.3}

    graph = one_op(ops.MaskedSoftmax(1), (4, 9), (9,))
    program, ratio = compiled(graph, data=data)
    assert ratio > 55
    x = data(graph, 8, 2)
    x["x1"][0], x["x1"][1:, 0] = False, True
    y = qir.build(program, "numpy")(x)
    np.testing.assert_allclose(y[0], 1 / 9, atol=1e-4)
    assert not (y * ~x["x1"][:, None])[1:].any()


def test_a_bias_far_greater_than_the_products_still_fits():
    bias = np.random.default_rng(0).normal(0, 2, (6, 6)) + np.arange(6)[:, None] * 1e3
    graph = one_op(ops.Attention(2, scale=1e-4, bias=bias), *[(6, 8)] * 3)
    assert compiled(graph)[1] > 50


def test_argmax_and_top_k_are_outputs():
    n = Network()
    x = n.graph.input("x", (300,))
    ranked = {"class": ops.ArgTopK(0), "best": ops.ArgTopK(0, 3), "values": ops.TopK(0, 3)}
    n.graph.set_outputs({name: n.add(op, x) for name, op in ranked.items()})
    program = qir.compile(n.graph, calib=random_inputs(n.graph, 64))
    x = np.float32([np.random.default_rng(i).permutation(300) / 100 for i in range(8)])
    first, best, values = qir.build(program, "native")(x)
    np.testing.assert_array_equal(best, np.argsort(-x)[:, :3])
    np.testing.assert_array_equal(first, best[:, :1])
    np.testing.assert_allclose(values, np.broadcast_to([2.99, 2.98, 2.97], (8, 3)), atol=1e-3)


@pytest.mark.parametrize(("bits", "least"), [(8, 42), (4, 18)])
def test_embedding_tables_take_the_bits_asked_for(bits, least):
    n = Network()
    table = n.rng.normal(0, 1, (300, 32)) * 10 ** n.rng.uniform(-1, 1, (300, 1))
    graph = n.finish(n.add(ops.Embedding(), n.graph.input("x", (6,)), n.graph.constant(table)))

    def data(graph, count, seed):  # float ids, of which calibration sees only small ones
        return {
            "x": np.float32(np.random.default_rng(seed).integers(0, 200 + 100 * seed, (count, 6)))
        }

    program, ratio = compiled(graph, f"quantize(embeddings={bits})", data)
    assert ratio > least
    assert qir.show(program)["weight_bytes"] <= table.size * bits / 8 + 2 * len(table)


@pytest.fixture(scope="module")
def encoder():
    return compiled(text_encoder(), data=sentences)


def test_a_text_encoder_is_accurate_and_exact_in_c(encoder):
    program, ratio = encoder
    assert ratio > 32
    x = sentences(program, 4, 2)
    np.testing.assert_array_equal(qir.build(program, "native")(x), qir.build(program, "numpy")(x))


@pytest.mark.parametrize("index", [-1, 200, 2**40])
def test_python_refuses_an_index_outside_the_table(encoder, index):
    x = sentences(encoder[0], 3, 0)
    x["ids"][2, 1] = index
    message = f"sample 2 .* index {index}, from input 'ids', .* rows 0 to 199"
    for graph, backend in (
        (encoder[0], "native"),
        (encoder[0], "numpy"),
        (text_encoder(), "onnxruntime"),
    ):
        with pytest.raises(DataError, match=message):
            qir.build(graph, backend)(x)
    with pytest.raises(DataError, match=message):
        qir.compile(text_encoder(), calib=x)


def test_the_shortest_native_call_checks_indices_too():
    n = Network()
    graph = n.finish(n.add(ops.Embedding(), n.graph.input("x", (2,), I32), n.random(5, 4)))
    with pytest.raises(DataError, match="index 5"):
        qir.build(qir.compile(graph, "fixpoint"), "native")(np.float32([[0, 5]]))


def test_an_outlier_in_the_residual_stream_costs_little():
    plain, strong = (compiled(keyword_transformer(outlier=size))[1] for size in (0, 1000))
    assert plain > 38
    assert strong > plain - 4


@pytest.mark.parametrize("pipeline", ["int8-fast", "int8-portable", "pow2", "w4a8", "fixpoint"])
def test_every_preset_compiles_a_transformer(pipeline):
    assert compiled(keyword_transformer(blocks=1), pipeline)[1] > (12 if pipeline == "w4a8" else 22)


@pytest.mark.parametrize("form", ["qdq", "qonnx"])
def test_other_forms_of_export_take_a_transformer(encoder, form, tmp_path):
    import onnx

    qir.save(encoder[0], tmp_path / "m.onnx", format=f"onnx(form={form})")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    if form == "qdq":
        from tests.support.onnx_models import onnxruntime_outputs

        x = {name: np.float32(array) for name, array in sentences(encoder[0], 4, 2).items()}
        (y,) = onnxruntime_outputs(tmp_path / "m.onnx", x)
        assert sqnr(qir.build(encoder[0], "numpy")(x), y) > 30


def test_gradients_of_the_integer_program_follow_the_float_ones():
    torch = pytest.importorskip("torch")
    graph = keyword_transformer(blocks=1)
    x, gradients = random_inputs(graph, 2, 1), []
    for each in (graph, compiled(graph)[0]):
        tensors = qir.build(each, "torch").forward(x, ["x", "y"])
        gradients += torch.autograd.grad(tensors["y"][:, 0].sum(), tensors["x"])
    assert sqnr(*(gradient.cpu().numpy() for gradient in gradients)) > 15


def test_dead_features_of_an_embedding_are_no_failure():
    n, gains = Network(), np.ones(48)
    gains[[5, 17]] = 1e-8, 1e-32
    y = n.add(ops.Normalize((1,)), n.dense(n.graph.input("x", (4, 16)), 48))
    graph = n.finish(n.add(ops.Mul(), y, n.graph.constant(gains)))
    accuracy = qir.compile(graph, calib=random_inputs(graph, 64)).accuracy
    assert accuracy.worst_sqnr > 30 and not accuracy.repairs


@pytest.mark.parametrize("refinement", ["biascorrect", "errorfeedback"])
def test_what_pads_a_sentence_takes_no_part_in_a_fit(refinement):
    graph = text_encoder()
    x = sentences(graph, 48, 0)
    other = {**x, "ids": np.where(x["mask"], x["ids"], 77)}
    calibrated = qir.compile(graph, "calibrate", calib=x)
    texts = [qir.to_text(qir.compile(calibrated, refinement, calib=each)) for each in (x, other)]
    assert texts[0] == texts[1] != qir.to_text(calibrated)
