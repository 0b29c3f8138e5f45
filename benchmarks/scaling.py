"""Times every command and pass on small, deep and large models: `python -m benchmarks.scaling`.

Figures are CPU seconds. A command is timed as a whole process, and a pass by itself.
"""

import argparse
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import qir
from benchmarks.models import MODELS
from qir.cli.terminal import table
from qir.ir import BIPOLAR, DType, Graph
from qir.ops import Add, BatchNorm, Dense, Quantize, Relu
from qir.plugins.registry import Registry

WIDTH = 8
SAMPLES = 32
EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "binary_net" / "model.onnx"
COMMANDS = {
    "compile -p '' (.qir)": "compile float.qir --pipeline= -o copy.qir",
    "compile -p '' (to .onnx)": "compile float.qir --pipeline= -o float.onnx",
    "compile -p '' (from .onnx)": "compile float.onnx --pipeline= -o copy.qir",
    "compile -p int8-fast": "compile float.qir -p int8-fast --calib x.npy -o int.qir",
    "compile --report": "compile float.qir -p int8-fast --calib x.npy -o int.qir --report r.html",
    "compile -o .c": "compile int.qir -o int.c",
    "show": "show int.qir",
    "run": "run int.qir x.npy -b numpy -o y.npy",
    "eval": "eval int.qir x.npy -b numpy --against float.qir",
    "bench": "bench int.qir",
}
# Those that need an option to run at all.
OPTIONS = {"mixed": "(by=drift,count=1,then=int8-fast)"}


def chain(layers: int, few_bit: bool) -> Graph:
    """Blocks of five layers: residual float ones, or binary ones with their own quantizers."""
    rng, graph = np.random.default_rng(0), Graph("chain")
    x = graph.input("x", (WIDTH,), range=(-4, 4))
    for _ in range(layers // 5):
        real = rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH))
        if few_bit:
            weights = graph.constant(np.sign(real), "w", BIPOLAR, step=WIDTH**-0.5)
        else:
            weights = graph.constant(real, "w")
        gain = 1 if few_bit else 1 / layers
        statistics = [gain * rng.uniform(0.5, 2, WIDTH), *rng.normal(0, gain / 4, (2, WIDTH))]
        constants = map(graph.constant, [*statistics, np.ones(WIDTH)])
        y = graph.add(BatchNorm(), graph.add(Dense(), x, weights), *constants)
        y = graph.add(Relu(), y)
        if few_bit:
            y = graph.add(Add(), y, graph.constant(0.1))
            x = graph.add(Quantize(), y, dtype=DType.parse("u2"), step=0.5)
        else:
            x = graph.add(Add(), x, graph.add(Dense(), y, weights))
    graph.set_outputs({"y": x})
    return graph


def process_seconds(arguments: list[str], folder: Path, limit: float) -> float | str:
    def spent() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before, call = spent(), [sys.executable, "-m", "qir", *arguments]
    try:
        subprocess.run(
            call, cwd=folder, capture_output=True, text=True, check=True, timeout=5 * limit
        )
    except subprocess.TimeoutExpired:
        return "timed out"
    except subprocess.CalledProcessError as error:
        print(error.stderr, file=sys.stderr)
        return "failed"
    return spent() - before


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise TimeoutError

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def pass_seconds(
    graphs: list[Graph], x: np.ndarray, only: list[str], limit: float
) -> Iterator[tuple[str, float | str]]:
    """Each pass and preset, on the first of `graphs` that it is meant for."""
    floating, few_bit = graphs[0], graphs[-1]
    prepared = {"compact": (few_bit, "fold"), "fold": (few_bit, ""), "fixpoint": (few_bit, "fold")}
    for name, cls in [
        *Registry().classes("pass").items(),
        *dict.fromkeys(Registry().classes("preset")).items(),
    ]:
        # These take minutes, or need a model over time.
        is_apart = name.endswith("-best") or name in ("distill", "stream")
        if name not in only and (only or is_apart):
            continue
        first = "" if cls is None or qir.Stage.FLOAT in cls.needs else "calibrate"
        source, first = prepared.get(name, (floating, first))
        try:
            source = qir.compile(source, first, calib=x)
            started = time.process_time()
            with time_limit(limit):
                qir.compile(source, name + OPTIONS.get(name, ""), calib=x)
            yield name, time.process_time() - started
        except TimeoutError:
            yield name, f"over {limit:g}"
        except qir.QirError as error:
            print(f"{name}: {error}", file=sys.stderr)
            yield name, "failed"


def measure(model: str, only: list[str], limit: float) -> Iterator[tuple[str, float | str]]:
    if model.isdecimal():
        graphs = [chain(int(model), few_bit) for few_bit in (False, True)]
        x = np.random.default_rng(1).normal(size=(SAMPLES, WIDTH)).astype(np.float32)
    else:
        graphs, x = [qir.load(MODELS[model].path)], MODELS[model].calib.x[:SAMPLES]
    with tempfile.TemporaryDirectory() as name:
        qir.save(graphs[0], (folder := Path(name)) / "float.qir")
        np.save(folder / "x.npy", x)
        for label, command in COMMANDS.items():
            if not only or command.split()[0] in only:
                yield f"qir {label}", process_seconds(command.split(), folder, limit)
    yield from pass_seconds(graphs, x, only, limit)


def start_up() -> None:
    with tempfile.TemporaryDirectory() as name:
        qir.save(qir.load(EXAMPLE, scale=1 / 255, input_range=(0, 255)), Path(name) / "example.qir")
        for command in ("--help", "compile example.qir -p fold,fixpoint -o out.qir"):
            best = min(float(process_seconds(command.split(), Path(name), 60)) for _ in range(5))
            print(f"qir {command}: {best:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["10", "1000", "10000", "resnet50"]
    parser.add_argument("models", nargs="*", default=default, help="layer counts or model names")
    parser.add_argument("--only", default="", help="commands and passes, separated by commas")
    parser.add_argument(
        "--limit", type=float, default=300, help="CPU seconds for one command or pass"
    )
    args = parser.parse_args()
    start_up()
    rows: dict[str, list[float | str]] = {}
    for model in args.models:
        for label, seconds in measure(model, [*filter(None, args.only.split(","))], args.limit):
            print(f"{model}: {label}: {seconds}", file=sys.stderr)
            rows.setdefault(label, []).append(seconds)
    print(table(["", *args.models], ([label, *cells] for label, cells in rows.items())))


if __name__ == "__main__":
    main()
