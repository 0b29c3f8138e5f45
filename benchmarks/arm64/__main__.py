"""Instructions for one call from an emulated Arm64 Python: `python -m benchmarks.arm64`."""

import argparse
import json
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import qir
from benchmarks.arm64.system import CORES, count, set_up
from benchmarks.cache import CACHE
from benchmarks.inference import program
from benchmarks.models import MODELS
from benchmarks.peers.quantizers import quantize
from benchmarks.tables import print_header, print_row
from qir_backends.c.neon.bench import bench
from qir_backends.c.neon.target import Neon, NeonDotProd

TINY = ("resnet8", "kws", "vww", "ad01")


def peer_counts(core: str, names: list[str], folder: Path) -> dict[str, dict[str, int]]:
    """By model and runtime. Counts do not vary, so they are kept."""
    paths = {name: CACHE / "peers" / f"{name}.{core}.json" for name in names}
    jobs = {}
    for model in (MODELS[name] for name in names if not paths[name].exists()):
        files = {"litert": model.tflite("int8"), "onnxruntime": quantize(model, "ort-minmax").path}
        sample = folder / f"{model.name}-input.npy"
        jobs |= {(model.name, x): f"{x}:{path}:{sample}" for x, path in files.items() if path}
    counted = dict(zip(jobs, count(core, list(jobs.values()))[1] if jobs else (), strict=True))
    for name in {name for name, _ in jobs}:
        paths[name].write_text(json.dumps({x: n for (own, x), n in counted.items() if own == name}))
    return {name: json.loads(path.read_text()) for name, path in paths.items()}


def own_counts(core: str, names: list[str], folder: Path) -> dict[str, int]:
    """An emulated Python would take many minutes to generate a large model's C, so those are
    counted as `qir bench` counts them: from integer inputs, without Python."""
    target = next(x for x in (Neon(), NeonDotProd()) if x.cpu == core)
    small = [name for name in names if name in TINY]
    jobs = [f"qir:{folder}/{name}.qir:{folder}/{name}-input.npy" for name in small]
    printed, counts = count(core, jobs) if jobs else ("", [])
    assert set(printed.split()) <= {target.name}, f"`native` chose {printed}"
    return dict(zip(small, counts, strict=True)) | {
        name: bench(qir.load(folder / f"{name}.qir"), target, core)["instructions"]
        for name in names
        if name not in TINY
    }


def print_counts(core: str, names: list[str], folder: Path) -> None:
    print(f"\nInstructions on a {core}.\n")
    print_header("Model", "qir", "LiteRT", "ONNX Runtime", "Ratio")
    ratios, theirs = [], peer_counts(core, names, folder)
    for name, own in own_counts(core, names, folder).items():
        peers = theirs[name]
        cells = (f"{peers[x]:,}" if x in peers else "" for x in ("litert", "onnxruntime"))
        print_row(name, f"{own:,}", *cells, f"{min(peers.values()) / own:.2f}")
        ratios += [min(peers.values()) / own] * (name in TINY)
    if ratios:
        print(f"\nGeometric mean over MLPerf Tiny: {statistics.geometric_mean(ratios):.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.arm64", description=__doc__)
    parser.add_argument("models", nargs="*", default=[*TINY, "mobilenetv2", "resnet18"])
    parser.add_argument("--cores", nargs="+", choices=CORES, default=list(CORES))
    parser.add_argument("--recompute", action="store_true", help="quantize again")
    arguments = parser.parse_args()
    set_up()
    with TemporaryDirectory() as name:
        folder = Path(name)
        for model in (MODELS[name] for name in arguments.models):
            graph = program(model, "int8", "host", arguments.recompute)
            x = np.ascontiguousarray(model.calib.x[:1])
            qir.save(graph, folder / f"{model.name}.qir")
            np.save(folder / f"{model.name}-input.npy", x)
            np.save(folder / f"{model.name}.npy", qir.build(graph, "numpy")(x))
        for core in arguments.cores:
            print_counts(core, arguments.models, folder)


if __name__ == "__main__":
    main()
