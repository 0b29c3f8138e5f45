"""`fold,fixpoint` on the few-bit networks: accuracy, size, compile time, and the NumPy reference
beside qonnx's executor."""

import time

import numpy as np

import qir
from benchmarks.metrics import top1
from benchmarks.models import FEW_BIT, MODELS, ZOO
from benchmarks.peers.quantizers import simulate
from benchmarks.timing import race
from qir.ops import Linear
from tests.support.qonnx_executor import qonnx_executor, qonnx_outputs

WITHOUT_DATA = ("kwsmlp_w3a3", "unsw_nb15", "qkeras_jettagging")
SAMPLES = 1000  # for qonnx's executor, which would take minutes over a whole test set


def agreement(a, b):
    """The share of equal classes. A single output's class is its sign."""
    classes = [y[:, 0] > 0 if y.shape[1] == 1 else y.argmax(1) for y in (a, b)]
    return f"{100 * np.mean(classes[0] == classes[1]):.2f}"


def source_outputs(name, path, x):
    if name == "hwgq_cifar":
        return simulate(path, x)
    stored = path.with_suffix(".expected.npy")  # its logits on the first images
    return np.load(stored) if stored.exists() else qonnx_outputs(path, x[:SAMPLES])


def row(name):
    path = ZOO / "models" / f"{name}.onnx"
    source = qir.load(path)
    if name in MODELS:
        x, y = MODELS[name].test.x, MODELS[name].test.y
    else:
        shape = SAMPLES, *source.inputs[0].shape
        x, y = np.float32(np.random.default_rng(0).normal(size=shape)), None
        if name == "unsw_nb15":  # its features are bits, and qonnx refuses anything else
            x = np.sign(x)
    expected = source_outputs(name, path, x)
    x, y = x[: len(expected)], None if y is None else y[: len(expected)]

    start = time.perf_counter()
    program = qir.compile(source, "fold,fixpoint")
    seconds = time.perf_counter() - start
    got = qir.build(program, backend="native")(x)
    folded = qir.build(qir.compile(source, "fold"), backend="numpy")(x)
    floats = 4 * sum(n.inputs[1].type.size for n in source.nodes if isinstance(n.op, Linear))
    accuracies = "" if y is None else f"{top1(expected, y):.2f} / {top1(got, y):.2f}"
    return (
        f"| {name} | {len(x)} | {accuracies} | {agreement(expected, folded)} "
        f"| {agreement(expected, got)} | {floats / qir.show(program)['weight_bytes']:.1f} "
        f"| {seconds:.2f} |"
    )


def reference_against_qonnx():
    model = MODELS["cnv_w1a1"]
    ours = qir.build(qir.compile(qir.load(model.path), "fold,fixpoint"), backend="numpy")
    theirs, image = qonnx_executor(model.path), model.test.x[:1]
    times = race({"qir": lambda: ours(image), "qonnx": lambda: theirs(image)})
    print(
        f"\ncnv_w1a1, one image: NumPy backend {1e3 * times['qir']:.2f} ms, "
        f"qonnx {1e3 * times['qonnx']:.1f} ms ({times['qonnx'] / times['qir']:.0f} times)"
    )


def main():
    print(
        "| Model | Samples | Top-1, source / integer | Same class after `fold`, % "
        "| After `fixpoint`, % | Weights, times smaller | Compile, s |\n|---|" + "--:|" * 6
    )
    for name in (*FEW_BIT, *WITHOUT_DATA):
        print(row(name), flush=True)
    reference_against_qonnx()


if __name__ == "__main__":
    main()
