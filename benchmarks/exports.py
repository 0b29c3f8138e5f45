"""The three forms of ONNX export, and TFLite import, each beside the program that it must equal.

Name models to run only those.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import qir
from benchmarks.metrics import sqnr, top1
from benchmarks.models import FEW_BIT, MODELS, NINE
from qir.ops import Linear
from tests.support.qonnx_executor import qonnx_outputs
from tests.support.tflite_models import micro_outputs

EXACT_SAMPLES = 8
SLOW_SAMPLES = 100  # for qonnx's executor
MICRO_SAMPLES = 400


def exported(program, form, folder):
    path = folder / f"{form}.onnx"
    qir.save(program, path, format=f"onnx(form={form})")
    onnx.checker.check_model(path, full_check=True)
    return path


def in_onnxruntime(path, x):
    """The outputs, and how many of each kernel the session runs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    session = onnxruntime.InferenceSession(path, options)
    name = session.get_inputs()[0].name
    y = np.concatenate([session.run(None, {name: np.float32(sample[None])})[0] for sample in x])
    nodes = onnx.load(options.optimized_model_filepath).graph.node
    return y, Counter(node.op_type for node in nodes)


def is_exact(program, x, folder):
    y, _ = in_onnxruntime(exported(program, "exact", folder), x[:EXACT_SAMPLES])
    return np.array_equal(y, qir.build(program, "numpy")(x[:EXACT_SAMPLES]))


def qdq_row(model, folder):
    source, test = qir.load(model.path, **model.preprocessing), model.test
    program = qir.compile(source, "int8-portable", calib=model.calib.raw)
    expected = qir.build(program, "native")(test.raw)
    y, kernels = in_onnxruntime(exported(program, "qdq", folder), test.raw)
    layers = sum(isinstance(node.op, Linear) for node in program.live_nodes)
    scores = ["" if test.y is None else f"{top1(z, test.y):.2f}" for z in (expected, y)]
    fused = f"{kernels['QLinearConv'] + kernels['QGemm']} of {layers}"
    floats = qir.build(source, "onnxruntime")(test.raw)
    ratios = (f"{sqnr(a, b):.1f}" for a, b in ((floats, expected), (floats, y), (expected, y)))
    return is_exact(program, test.raw, folder), fused, *scores, *ratios


def qonnx_row(model, folder):
    program, x = qir.compile(qir.load(model.path), "fold,fixpoint"), model.test.x[:SLOW_SAMPLES]
    y = qonnx_outputs(exported(program, "qonnx", folder), x)
    same = (y.argmax(1) == qir.build(program, "numpy")(x).argmax(1)).sum()
    return is_exact(program, x, folder), f"{same} of {len(x)}"


def tflite_row(model, folder):
    path, x = model.tflite("int8"), model.test.x[:MICRO_SAMPLES]
    program = qir.compile(qir.load(path))
    (source,), (result,) = program.inputs, program.outputs.values()
    trace = qir.build(program, "numpy").trace({source.name: x})
    (expected,) = micro_outputs(path, [trace[source.name]])
    return len(x), np.abs(trace[result.name].astype(int) - expected[:, 0]).max()


TABLES = (
    (
        NINE,
        qdq_row,
        "Exact form equal | Layers fused | Top-1, qir | Top-1, QDQ"
        " | qir to float, dB | QDQ to float, dB | QDQ to qir, dB",
    ),
    (FEW_BIT, qonnx_row, "Exact form equal | Same class in qonnx"),
    (
        [name for name, model in MODELS.items() if model.tflite("int8")],
        tflite_row,
        "Samples | Largest difference",
    ),
)


def main():
    with tempfile.TemporaryDirectory() as folder:
        for names, row, header in TABLES:
            print(f"\n| Model | {header} |\n{'|---' * (header.count('|') + 2)}|")
            for name in names:
                if name in sys.argv[1:] or len(sys.argv) == 1:
                    cells = map(str, (name, *row(MODELS[name], Path(folder))))
                    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
