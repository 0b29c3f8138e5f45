"""`python -m benchmarks.transformers compile|accuracy|race [MODEL...]`."""

import argparse
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np

import qir
from benchmarks.metrics import sqnr
from benchmarks.tables import print_header, print_row
from benchmarks.timing import race
from benchmarks.transformers import peers
from benchmarks.transformers.programs import cost_of_compiling, program_path
from benchmarks.transformers.tasks import TASKS


def print_compiling(names: list[str], target: str, threads: int) -> None:
    print_header("Model", "CPU seconds", "Peak GB, with the test data")
    for name in names:
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            print_row(
                name, *(f"{x:.1f}" for x in fresh.submit(cost_of_compiling, name, target).result())
            )


def print_accuracy(names: list[str], target: str, threads: int) -> None:
    print("SQNR in dB, and the task's score.\n")
    print_header("Model", "Float", *peers.QUANTIZERS, "qir")
    for task in (TASKS[name]() for name in names):
        run = qir.build(qir.load(program_path(task, target)), "native", threads, target=target)
        expected, cells = peers.outputs(task, "float"), []
        for y in (expected, *(peers.outputs(task, p) for p in peers.QUANTIZERS), run(task.test)):
            noise = (
                [] if y is expected else [f"{sqnr(expected[task.counted], y[task.counted]):.1f}"]
            )
            score = task.score(y)
            cells.append(", ".join(noise + ([] if score is None else [f"{score:.2f}"])))
        print_row(task.name, *cells)


def print_race(names: list[str], target: str, threads: int) -> None:
    print(f"Median milliseconds a call, batch 1, {threads} thread(s).\n")
    print_header("Model", "qir", "Fastest peer", "Its time", "Ratio")
    ratios = []
    for task in (TASKS[name]() for name in names):
        program, x = qir.load(program_path(task, target)), next(peers.samples(task.test))
        run = qir.build(program, "native", threads, target=target)
        np.testing.assert_array_equal(run(x), qir.build(program, "numpy")(x))
        seconds = race({"qir": partial(run, x), **peers.calls(task, x, threads)})
        own = seconds.pop("qir")
        peer = min(seconds, key=seconds.__getitem__)
        ratios.append(seconds[peer] / own)
        times = (f"{1e3 * own:.1f}", peer, f"{1e3 * seconds[peer]:.1f}")
        print_row(task.name, *times, f"{ratios[-1]:.2f}")
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}.")


def main() -> None:
    tables = {"compile": print_compiling, "accuracy": print_accuracy, "race": print_race}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.transformers", description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument(
        "models", nargs="*", help=f"of {', '.join(TASKS)}; by default all but the last"
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--target", default="host")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.models if name not in TASKS]:
        parser.error(f"no model named {', '.join(unknown)}; choose from {', '.join(TASKS)}")
    tables[arguments.table](arguments.models or [*TASKS][:-1], arguments.target, arguments.threads)


if __name__ == "__main__":
    main()
