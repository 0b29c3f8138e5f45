"""Instructions for one call from an emulated Arm64 Python: `python -m benchmarks.arm64`."""

import argparse
import json
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import qir
from benchmarks.arm64.system import CORES, count, set_up
from benchmarks.cache import cached_file
from benchmarks.inference import program
from benchmarks.models import MODELS, Model
from benchmarks.peers.quantizers import quantize
from benchmarks.tables import print_header, print_row

TINY = ("resnet8", "kws", "vww", "ad01")


def peer_counts(core: str, model: Model, sample: Path) -> dict[str, int]:
    """Counts do not vary, so they are kept."""
    files = {"litert": model.tflite("int8"), "onnxruntime": quantize(model, "ort-minmax").path}
    jobs = {name: f"{name}:{path}:{sample}" for name, path in files.items() if path}

    def write(path: Path) -> None:
        _, counts = count(core, list(jobs.values()))
        path.write_text(json.dumps(dict(zip(jobs, counts, strict=True))))

    counts: dict[str, int]
    counts = json.loads(cached_file(f"peers/{model.name}.{core}.json", write).read_text())
    return counts


def print_counts(core: str, names: list[str], folder: Path) -> None:
    printed, counts = count(core, [f"qir:{folder}/{x}.qir:{folder}/{x}-input.npy" for x in names])
    print(f"\n{core}, for which `native` chose {printed.split()[0]}.\n")
    print_header("Model", "qir", "LiteRT", "ONNX Runtime", "Ratio")
    ratios = []
    for name, own in zip(names, counts, strict=True):
        peers = peer_counts(core, MODELS[name], folder / f"{name}-input.npy")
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
