"""The NumPy backend on integer programs, batched, beside ONNX Runtime on the float models.

Run it with OMP_NUM_THREADS=1, so that NumPy's BLAS has one thread as ONNX Runtime does.
"""

import sys

import qir
from benchmarks.models import IMAGENET, MODELS, NINE
from benchmarks.peers.runtimes import onnxruntime_call
from benchmarks.timing import race


def row(name):
    model = MODELS[name]
    batch = 8 if name in IMAGENET else 64
    source = qir.load(model.path, **model.preprocessing)
    run = qir.build(qir.compile(source, "int8", calib=model.calib.raw[:32]), backend="numpy")
    raw = model.test.raw[:batch]
    calls = {"qir": lambda: run(raw), "ort": onnxruntime_call(model.path, model.test.x[:batch])}
    ours, theirs = (1e3 * seconds / batch for seconds in race(calls, rounds=5).values())
    return f"| {name} | {batch} | {ours:.3f} | {theirs:.3f} | {ours / theirs:.1f} |"


def main():
    print("| Model | Batch | NumPy backend, ms a sample | ONNX Runtime f32 | Ratio |")
    print("|---|--:|--:|--:|--:|")
    for name in sys.argv[1:] or NINE:
        print(row(name), flush=True)


if __name__ == "__main__":
    main()
