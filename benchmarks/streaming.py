"""Models with state: accuracy with the state fed back, and a step's time beside ONNX Runtime."""

import argparse
from functools import partial

import numpy as np
import onnxruntime
from onnxruntime.quantization import quantize_dynamic

import qir
from benchmarks.cache import cached_file
from benchmarks.models import ZOO
from benchmarks.streaming_models import RATE, STREAMING, speech
from benchmarks.tables import print_header, print_row
from benchmarks.timing import race
from qir_backends.c.cortex_m.target import CortexM4
from tests.support.tflite_models import micro_outputs

TFLITE = ("okay_nabu", "mnist_lstm_int8", "dtln_int8", "keyword_svdf")
TFLITE_STEPS = 1000
LONG_MINUTES = 10
CALIB_SECONDS = {"talk": 30, "noisy": 4}


class Peer:
    """The model's own file in ONNX Runtime, with its state fed back."""

    def __init__(self, model, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session = onnxruntime.InferenceSession(path, options)
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        self._name, self._state = inputs[0].name, model.state
        self._outputs = [outputs[0].name, *model.state.values()]
        shapes = {x.name: [n if isinstance(n, int) else 1 for n in x.shape] for x in inputs}
        self._feeds = {name: np.zeros(shapes[name], np.float32) for name in model.state}
        self._feeds |= {k: np.array(v) for k, v in model.options.get("constants", {}).items()}

    def step(self, x):
        self._feeds[self._name] = x
        y, *state = self._session.run(self._outputs, self._feeds)
        self._feeds.update(zip(self._state, state, strict=True))
        return y

    def __call__(self, steps):
        return np.concatenate([self.step(x[None]) for x in steps])


def decibels(got, wanted):
    noise = np.square(got - wanted, dtype=np.float64).sum()
    return f"{10 * np.log10(np.square(wanted, dtype=np.float64).sum() / noise):.1f}"


def program_of(model, goal, recompute):
    def write(path):
        calib = [model.steps(speech(name)[: n * RATE]) for name, n in CALIB_SECONDS.items()]
        qir.save(qir.compile(model.load(), calib=calib, goal=goal), path)

    name = f"programs/{model.name}-{goal or 'default'}.qir"
    return qir.load(cached_file(name, write, recompute))


def accuracy_row(model, program):
    run = qir.build(program, "native")

    def both(audio):
        run.reset()
        return run(x := model.steps(audio)), Peer(model, model.path)(x)

    unseen = [speech(name)[n * RATE :] for name, n in CALIB_SECONDS.items()]
    figures = [decibels(*both(audio)) for audio in unseen]
    # The unseen audio over and over, without a reset: its last turn beside its first.
    turn = np.concatenate(unseen)
    turns = -(-LONG_MINUTES * 60 * RATE // len(turn))
    got, wanted = (np.array_split(y, turns) for y in both(np.tile(turn, turns)))
    figures += [decibels(got[i], wanted[i]) for i in (0, -1)]
    m4 = CortexM4().bench(program, 1)
    sizes = (f"{m4[key]:,}" for key in ("instructions", "flash_bytes", "ram_bytes"))
    return model.name, *figures, *sizes


def speed_row(model, program):
    """Against the faster of the float model and its dynamic quantization."""
    dynamic = cached_file(f"peers/{model.name}-dynamic.onnx", partial(quantize_dynamic, model.path))
    x = model.steps(speech("noisy"))[50:51]
    calls = {"qir": partial(qir.build(program, "native"), x)}
    calls |= {path.name: partial(Peer(model, path).step, x) for path in (model.path, dynamic)}
    ours, *theirs = (1e6 * each for each in race(calls).values())
    return model.name, f"{ours:.1f}", f"{min(theirs):.1f}", f"{min(theirs) / ours:.1f}"


def tflite_row(name):
    path = ZOO / "models" / f"{name}.tflite"
    program = qir.load(path)
    (x,), (y,) = program.data_inputs, program.data_outputs.values()
    # Each step has its own loudness, so that the states see both small values and saturation.
    rng, kind = np.random.default_rng(0), x.type
    stored = rng.integers(kind.dtype.lo, kind.dtype.hi, (TFLITE_STEPS, *x.shape))
    loudness = 2.0 ** -rng.integers(0, 6, (TFLITE_STEPS, *(1,) * len(x.shape)))
    values = np.rint((stored - kind.zero) * loudness).astype(np.int64)
    ours = np.rint(qir.build(program, "native")(kind.real(values)) / y.type.step) + y.type.zero
    theirs = micro_outputs(path, [kind.stored(values)])[0].reshape(ours.shape)
    return name, f"{theirs.size:,}", f"{np.count_nonzero(ours != theirs):,}"


ACCURACY = "talk, dB", "noisy, dB", "first turn", "last turn", "M4 instructions", "flash", "RAM"
TABLES = {
    "accuracy": (accuracy_row, ACCURACY),
    "speed": (speed_row, ("qir, us", "ONNX Runtime, us", "ratio")),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=(*TABLES, "tflite"))
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--goal", type=int, metavar="DB")
    parser.add_argument("--recompute", action="store_true", help="compile the programs again")
    args = parser.parse_args()
    if args.table == "tflite":
        print_header("Model", "Integers", "That differ from TFLite-Micro's")
        for name in args.names or TFLITE:
            print_row(*tflite_row(name))
        return
    row, columns = TABLES[args.table]
    print_header("Model", *columns)
    for model in (STREAMING[name] for name in args.names or STREAMING):
        print_row(*row(model, program_of(model, args.goal, args.recompute)))


if __name__ == "__main__":
    main()
