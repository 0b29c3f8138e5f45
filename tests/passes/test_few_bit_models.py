"""Real few-bit networks through `fold,fixpoint`, against their own executors."""

import numpy as np
import pytest

import qir
from qir.patterns import letters
from tests.support.qonnx_executor import qonnx_outputs


def compiled(path):
    program = qir.compile(qir.load(path), "fold,fixpoint")
    assert program.stage == "integer"
    assert not set(letters(program)) & set("BS")
    return program


def cifar(zoo, count):
    data = np.load(zoo / "data/cifar10_test.npz")
    return np.float32(data["x"][:count].transpose(0, 3, 1, 2)) / 255, data["y"][:count]


def test_folding_hwgq_keeps_its_classes(zoo):
    folded = qir.compile(qir.load(zoo / "models/hwgq_cifar.onnx"), "fold")
    assert letters(folded) == "CQCPQCQCQCPQCQFQF"
    expected = np.load(zoo / "models/hwgq_cifar.expected.npy")[:200]
    got = qir.build(folded, backend="numpy")(cifar(zoo, 200)[0])
    np.testing.assert_array_equal(got.argmax(1), expected.argmax(1))


# What each network scores in PyTorch, on the whole test set.
@pytest.mark.parametrize(
    "name, top1", [("hwgq_cifar", 0.7770), ("cnv_w1a1", 0.6604), ("cnv_w2a2", 0.7516)]
)
def test_cifar_networks_keep_their_accuracy_in_c(zoo, name, top1):
    program = compiled(zoo / f"models/{name}.onnx")
    x, y = cifar(zoo, 5000)
    got = qir.build(program, backend="native")(x)
    assert abs(np.mean(got.argmax(1) == y) - top1) <= 0.005
    np.testing.assert_array_equal(qir.build(program, backend="numpy")(x[:8]), got[:8])


@pytest.mark.parametrize("name", ["tfc_1w1a", "tfc_1w2a", "tfc_2w2a"])
def test_mnist_networks_give_the_executor_s_logits(zoo, name):
    x = np.float32(np.load(zoo / "data/mnist_test.npz")["x"][:8].transpose(0, 3, 1, 2)) / 255
    path = zoo / f"models/{name}.onnx"
    got = qir.build(compiled(path), backend="native")(x)
    np.testing.assert_allclose(got, qonnx_outputs(path, x), atol=1e-5)


@pytest.mark.parametrize("name", ["kwsmlp_w3a3", "unsw_nb15", "qkeras_jettagging"])
def test_other_networks_give_the_executor_s_results(zoo, name):
    path = zoo / f"models/{name}.onnx"
    program = compiled(path)
    x = np.float32(np.random.default_rng(0).normal(size=(20, *program.inputs[0].shape)))
    if name == "unsw_nb15":  # its features are bits, and qonnx refuses anything else
        x = np.sign(x)
    got = qir.build(program, backend="native")(x)
    np.testing.assert_allclose(got, qonnx_outputs(path, x), atol=1e-3)
