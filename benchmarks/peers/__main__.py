"""Where the peers stand without qir: `python -m benchmarks.peers latency|accuracy [MODEL...]`."""

import argparse

from benchmarks.metrics import sqnr, top1
from benchmarks.models import MODELS, NINE, Model
from benchmarks.peers.quantizers import QUANTIZERS, float_outputs, peer_outputs, quantize
from benchmarks.peers.runtimes import peer_calls
from benchmarks.tables import print_header, print_row
from benchmarks.timing import race

RUNTIMES = ("ORT f32", "ORT int8", "OpenVINO f32", "OpenVINO int8", "LiteRT f32", "LiteRT int8")


def print_latency(models: list[Model], threads: int, batch: int) -> None:
    print(f"Median microseconds a call, batch {batch}, {threads} thread(s).\n")
    print_header("Model", *RUNTIMES)
    for model in models:
        seconds = race(peer_calls(model, model.calib.x[:batch], threads))
        cells = (f"{seconds[name] * 1e6:.1f}" if name in seconds else "" for name in RUNTIMES)
        print_row(model.name, *cells)


def print_accuracy(models: list[Model], recompute: bool) -> None:
    print("SQNR in dB, top-1, and CPU seconds to quantize.\n")
    print_header("Model", "Float top-1", *QUANTIZERS)
    for model in models:
        reference, labels = float_outputs(model, recompute), model.test.y
        cells = [_percent(top1(reference, labels))]
        for peer in QUANTIZERS:
            seconds = quantize(model, peer, recompute).cpu_seconds
            outputs = peer_outputs(model, peer)
            noise = sqnr(reference, outputs)
            cells.append(f"{noise:.1f}, {_percent(top1(outputs, labels))}, {seconds:.1f}")
        print_row(model.name, *cells)


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    tables = parser.add_subparsers(dest="table", required=True)
    latency, accuracy = tables.add_parser("latency"), tables.add_parser("accuracy")
    for table in (latency, accuracy):
        table.add_argument("models", nargs="*", default=NINE, help=", ".join(MODELS))
    latency.add_argument("--threads", type=int, default=1)
    latency.add_argument("--batch", type=int, default=1)
    accuracy.add_argument("--recompute", action="store_true", help="ignore cached results")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.models if name not in MODELS]:
        parser.error(f"no model named {', '.join(unknown)}; choose from {', '.join(MODELS)}")
    models = [MODELS[name] for name in arguments.models]
    if arguments.table == "latency":
        print_latency(models, arguments.threads, arguments.batch)
    else:
        print_accuracy(models, arguments.recompute)


if __name__ == "__main__":
    main()
