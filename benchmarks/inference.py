"""Native code against the peers, interleaved in one run: `python -m benchmarks.inference`."""

import argparse
import os
import statistics
import tempfile
import time
from functools import partial

import numpy as np

import qir
from benchmarks.cache import CACHE
from benchmarks.models import FEW_BIT, MODELS, NINE, WITH_SILU, Model
from benchmarks.peers.runtimes import peer_calls
from benchmarks.tables import print_header, print_row
from benchmarks.timing import race
from qir.ir import Graph

WIDENINGS = (12, 8), (8, 12), (12, 12), (8, 16), (12, 16), (16, 16)  # weights, activations


def program(model: Model, pipeline: str, target: str, recompute: bool) -> Graph:
    """The model's integer program. It takes the same preprocessed reals as the peers."""
    if model.name in FEW_BIT:
        return qir.compile(qir.load(model.path), "fold,fixpoint", model.calib.x, target)
    path = CACHE / "programs" / f"{model.name}-{pipeline}-{target}.qir"
    if recompute or not path.exists():
        graph = qir.compile(qir.load(model.path), pipeline, calib=model.calib.x, target=target)
        path.parent.mkdir(parents=True, exist_ok=True)
        qir.save(graph, path)
    return qir.load(path)


def print_race(
    programs: dict[str, Graph], target: str, threads: int, batch: int, is_held: bool
) -> None:
    print(f"\nMedian microseconds a call, batch {batch}, {threads} thread(s).\n")
    print_header("Model", "qir", "Fastest peer", "Its time", "Ratio")
    ratios = []
    for name, graph in programs.items():
        x = np.ascontiguousarray(MODELS[name].calib.x[:batch])
        run = qir.build(graph, "native", threads=threads, target=target)
        np.testing.assert_array_equal(run(x), qir.build(graph, "numpy")(x))
        peers = peer_calls(MODELS[name], x, threads)
        peers = {peer: call for peer, call in peers.items() if "OpenVINO" in peer or not is_held}
        seconds = race({"qir": partial(run, x), **peers})
        own = seconds.pop("qir")
        peer = min(seconds, key=seconds.__getitem__)
        ratio = seconds[peer] / own
        print_row(name, f"{own * 1e6:.1f}", peer, f"{seconds[peer] * 1e6:.1f}", f"{ratio:.2f}")
        ratios += [ratio] * (name not in FEW_BIT)
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(
            f"\nThe {len(ratios)} float models: geometric mean {mean:.2f}, least {min(ratios):.2f}."
        )


def print_builds(programs: dict[str, Graph], target: str) -> None:
    print("\nSeconds to build.\n")
    print_header("Model", "First", "Cached")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["QIR_CACHE"] = folder
        for name, graph in programs.items():
            cells = []
            for _ in range(2):
                start = time.perf_counter()
                qir.build(graph, "native", target=target)
                cells.append(f"{time.perf_counter() - start:.2f}")
            print_row(name, *cells)


def print_widths(names: list[str], target: str, recompute: bool) -> None:
    print("\nMedian microseconds a call, batch 1, one thread.\n")
    print_header("Model", "int8", "w4a8", "Ratio")
    for name in names:
        model, calls = MODELS[name], {}
        for pipeline in ("int8", "w4a8"):
            run = qir.build(program(model, pipeline, target, recompute), "native", target=target)
            calls[pipeline] = partial(run, np.ascontiguousarray(model.calib.x[:1]))
        wide, narrow = race(calls, rounds=25).values()
        print_row(name, f"{wide * 1e6:.1f}", f"{narrow * 1e6:.1f}", f"{wide / narrow:.2f}")


def print_widening(names: list[str], target: str) -> None:
    """With every layer widened alike. Only speed is asked, so a few samples calibrate."""
    print("\nTime of a call, as a multiple of that with 8-bit weights and activations.\n")
    print_header("Model", *(f"w{weights}a{activations}" for weights, activations in WIDENINGS))
    for model in (MODELS[name] for name in names):
        source, x, calls = qir.load(model.path), model.calib.x[:8], {}
        for weights, activations in ((8, 8), *WIDENINGS):
            pipeline = f"calibrate(weights={weights}, activations={activations}),lower,prune"
            run = qir.build(qir.compile(source, pipeline, calib=x, goal=0), "native", target=target)
            calls[pipeline] = partial(run, np.ascontiguousarray(x[:1]))
        narrow, *wide = race(calls).values()
        print_row(model.name, *(f"{seconds / narrow:.1f}" for seconds in wide))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.inference", description=__doc__)
    parser.add_argument("table", choices=("race", "build", "w4a8", "widening"))
    parser.add_argument(
        "models", nargs="*", help="by default, the nine, two with SiLU and hwgq_cifar"
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--target", default="host")
    parser.add_argument(
        "--only",
        choices=("avx2", "avx2-vnni"),
        help="on a newer processor, hold qir to that, and race the one peer that can be: OpenVINO",
    )
    parser.add_argument("--recompute", action="store_true", help="quantize again")
    arguments = parser.parse_intermixed_args()
    if unknown := [name for name in arguments.models if name not in MODELS]:
        parser.error(f"no model named {', '.join(unknown)}; choose from {', '.join(MODELS)}")
    target, recompute = arguments.target, arguments.recompute
    if arguments.table == "w4a8":
        print_widths(arguments.models or ["resnet18"], target, recompute)
        return
    built_for = arguments.only or target
    if arguments.only:
        os.environ["ONEDNN_MAX_CPU_ISA"] = arguments.only.upper().replace("-", "_")
    if arguments.table == "widening":
        print_widening(arguments.models or ["yolox_nano"], built_for)
        return
    names = arguments.models or [*NINE, *WITH_SILU, "hwgq_cifar"]
    programs = {name: program(MODELS[name], "int8", target, recompute) for name in names}
    if arguments.table == "build":
        print_builds(programs, built_for)
    else:
        print_race(programs, built_for, arguments.threads, arguments.batch, bool(arguments.only))


if __name__ == "__main__":
    main()
