"""Times importing beside the format's own reader: `python -m benchmarks.importing`.

Figures are CPU seconds, the least of three runs. For the PyTorch models it also gives the SQNR of
the imported graph, and of the integer program by each route, against PyTorch.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

import qir
from benchmarks.metrics import sqnr, top1
from benchmarks.models import IMAGENET, MODELS


def seconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def deep_model(layers: int, path: Path) -> Path:
    """Convolutions, each with a ReLU."""
    rng, nodes, weights = np.random.default_rng(0), [], []
    for i in range(0, layers, 2):
        weights.append(numpy_helper.from_array(rng.random((8, 8, 1, 1), np.float32), f"w{i}"))
        nodes.append(helper.make_node("Conv", [f"v{i}", f"w{i}"], [f"v{i + 1}"]))
        nodes.append(helper.make_node("Relu", [f"v{i + 1}"], [f"v{i + 2}"]))
    source = helper.make_tensor_value_info("v0", onnx.TensorProto.FLOAT, ["n", 8, 4, 4])
    result = onnx.ValueInfoProto(name=f"v{layers}")
    onnx.save(
        helper.make_model(helper.make_graph(nodes, "deep", [source], [result], weights)), path
    )
    return path


def print_times(folder: Path) -> None:
    def row(name: str, reader: str, read: Callable[[], object], *source: object) -> None:
        own, whole = seconds(read), seconds(lambda: qir.load(*source))
        print(f"{name:24} {reader:18} {own:5.2f}   qir.load {whole:5.2f}")

    paths = {name: MODELS[name].path for name in ("resnet18", "resnet50")}
    paths |= {f"{n} layers": deep_model(n, folder / f"{n}.onnx") for n in (1000, 10_000)}
    for name, path in paths.items():
        row(f"{name}, .onnx", "onnx.load", lambda path=path: onnx.load(path), path)
    module, example = MODELS["resnet18"].module(), (torch.zeros(1, 3, 224, 224),)
    row(
        "resnet18, module",
        "torch.export",
        lambda: torch.export.export(module, example),
        module,
        example,
    )
    saved = folder / "resnet18.pt2"
    torch.export.save(torch.export.export(module, example), saved)
    row("resnet18, .pt2", "torch.export.load", lambda: torch.export.load(saved), saved)


def print_accuracy(name: str, pipeline: str, count: int) -> None:
    model = MODELS[name]
    module, x, y = model.module(), model.test.x[:count], model.test.y[:count]
    with torch.no_grad():
        expected = torch.cat([module(part) for part in torch.from_numpy(x).split(8)]).numpy()
    graph = qir.load(module, x[:1])
    line = f"{name:20} float {sqnr(expected[:4], qir.build(graph)(x[:4])):.0f} dB"
    for route, source in (("module", graph), (".onnx", qir.load(model.path))):
        result = qir.build(qir.compile(source, pipeline, calib=model.calib.x), "native")(x)
        line += f"   {route} {sqnr(expected, result):.1f} dB, top-1 {top1(result, y):.1f}"
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pipeline", default="int8-fast")
    parser.add_argument("--images", type=int, default=400, help="0 for the times alone")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print_times(Path(folder))
    for name in IMAGENET if arguments.images else ():
        print_accuracy(name, arguments.pipeline, arguments.images)


if __name__ == "__main__":
    main()
