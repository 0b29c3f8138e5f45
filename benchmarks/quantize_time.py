"""How long quantizing takes, and how much memory, beside the peers:
`python -m benchmarks.quantize_time [--memory] [MODEL...]`."""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import qir
from benchmarks.models import MODELS, NINE, Model
from benchmarks.peers.quantizers import quantize
from benchmarks.tables import print_header, print_row

RIVALS = {"int8-fast": "ort-minmax", "int8": "nncf"}


def qir_seconds(model: Model, preset: str) -> float:
    """CPU seconds from the model's file to the program's, which is what the peers are timed on."""
    samples, path = model.calib.x, model.path
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        qir.save(qir.compile(qir.load(path), preset, calib=samples), Path(folder) / "model.qir")
        return time.process_time() - started


def print_times(models: list[Model]) -> None:
    print("CPU seconds, imports excluded; the least of three runs for the small models.\n")
    print_header("Model", *(name for pair in RIVALS.items() for name in (*pair, "Ratio")))
    qir_seconds(MODELS["ad01"], "int8")  # imports
    for model in models:
        cells = []
        for preset, peer in RIVALS.items():
            runs = [
                (qir_seconds(model, preset), quantize(model, peer, recompute=True).cpu_seconds)
                for _ in range(1 if model.timm else 3)
            ]
            ours, theirs = np.min(runs, 0)
            cells += [f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.2f}"]
        print_row(model.name, *cells)


def _peak_megabytes(name: str, data: Path) -> float:
    model = MODELS[name]
    qir.compile(qir.load(model.path, **model.preprocessing), "int8", calib=data)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def print_memory(models: list[Model]) -> None:
    print("Peak megabytes of a fresh process that reads its samples from a .npy file.\n")
    print_header("Model", "int8", "with 10 times the samples")
    # A server that starts small, since a child inherits the peak of the process that forks it.
    fresh = multiprocessing.get_context("forkserver")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool,
    ):
        for model in models:
            cells = []
            for copies in (1, 10):
                data = Path(folder) / "samples.npy"
                shifted = [np.roll(model.calib.raw, 3 * i, -2) for i in range(copies)]
                np.save(data, np.concatenate(shifted))  # since exact copies count once
                cells.append(f"{pool.submit(_peak_megabytes, model.name, data).result():.0f}")
            print_row(model.name, *cells)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantize_time", description=__doc__)
    parser.add_argument("models", nargs="*", default=NINE, help=", ".join(MODELS))
    parser.add_argument("--memory", action="store_true", help="measure memory instead of time")
    arguments = parser.parse_args()
    (print_memory if arguments.memory else print_times)([MODELS[name] for name in arguments.models])


if __name__ == "__main__":
    main()
