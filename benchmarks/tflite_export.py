"""The TFLite export in LiteRT, TFLite-Micro and Vela, beside the published int8 files.

Name models to run only those.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import qir
from benchmarks.metrics import sqnr, top1
from benchmarks.models import MODELS
from benchmarks.tables import print_header, print_row
from tests.support.tflite_models import micro_outputs

NAMES = ("resnet8", "kws", "vww", "ad01", "mobilenetv2")
MICRO_SAMPLES = 8


def in_litert(path, x):
    """The outputs as reals, and the inputs as they were stored."""
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    scale, zero = source["quantization"]
    stored, outputs = (np.rint(x / scale) + zero).clip(-128, 127).astype(np.int8), []
    for sample in stored:
        interpreter.set_tensor(source["index"], sample[None])
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(result["index"])[0])
    scale, zero = result["quantization"]
    return (np.float32(outputs) - zero) * scale, stored


def steps_from_micro(path, x, stored):
    """The largest difference between qir's reading of the file and TFLite-Micro's."""
    loaded = qir.load(path)
    (result,) = loaded.outputs.values()
    (expected,) = micro_outputs(path, [stored])
    ours = np.rint(qir.build(loaded)(x) / result.type.step) + result.type.zero
    return int(np.abs(ours - expected[:, 0]).max())


def operators_on_cpu(path):
    command = [sys.executable, "-m", "ethosu.vela", path, "--output-dir", path.parent]
    command += ["--accelerator-config", "ethos-u55-128"]
    return re.search(r"CPU operators = (\d+)", subprocess.check_output(command, text=True))[1]


def main():
    titles = ("Export, dB", "Published, dB", "Top-1", "Steps from TFLite-Micro", "Left to the CPU")
    print_header("Model", *titles)
    for model in (MODELS[name] for name in sys.argv[1:] or NAMES):
        source, test = qir.load(model.path, **model.preprocessing), model.test
        floats = qir.build(source, "onnxruntime")(test.raw)
        # The published kws has other weights than the float model.
        twin = model.tflite("int8") if model.name != "kws" else None
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.tflite")
            qir.save(qir.compile(source, calib=model.calib.raw, target="tflite"), path)
            y, stored = in_litert(path, test.raw)
            print_row(
                model.name,
                f"{sqnr(floats, y):.1f}",
                f"{sqnr(floats, in_litert(twin, test.x)[0]):.1f}" if twin else "",
                "" if test.y is None else f"{top1(y, test.y):.2f}",
                str(steps_from_micro(path, test.raw[:MICRO_SAMPLES], stored[:MICRO_SAMPLES])),
                operators_on_cpu(path),
            )


if __name__ == "__main__":
    main()
