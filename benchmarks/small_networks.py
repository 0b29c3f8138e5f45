"""The default pipeline on generated networks that are not image classifiers, beside ONNX Runtime's
quantizer: `python -m benchmarks.small_networks [--each] [tuning|confirming|FAMILY|NETWORK...]`."""

import argparse
import logging
import statistics
import tempfile
from collections import defaultdict
from contextlib import redirect_stdout, suppress
from io import StringIO
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import numpy as np
import onnx

import qir
from benchmarks.cache import cached_array
from benchmarks.peers.quantizers import ort_reader
from benchmarks.tables import print_header, print_row
from tests.support.small_networks import CONFIRMING, TUNING, Network, network

GOOD = 25  # dB


class Outcome(NamedTuple):
    sqnr: float  # minus infinity if qir refused
    peer: float
    told: str  # the warning or the error, if there was one


def outcome(case: Network, pipeline: str | None, folder: Path) -> Outcome:
    onnx.save(case.model, path := folder / "model.onnx")
    name = f"small/{case.name}.{crc32(path.read_bytes()):08x}"
    peer = float(cached_array(name, lambda: np.array(peer_sqnr(case, path))))
    log = logging.getLogger("qir")
    log.handlers = [heard := BufferingHandler(1000)]
    try:
        program = qir.compile(qir.load(path), pipeline, calib=case.calib)
    except qir.QirError as error:
        return Outcome(-np.inf, peer, f"error: {error}")
    told = [r.getMessage() for r in heard.buffer if r.levelno >= logging.WARNING]
    outputs = list(qir.build(program).run(case.test).values())
    return Outcome(case.worst_sqnr(outputs), peer, "; ".join(told))


def peer_sqnr(case: Network, path: Path) -> float:
    """With steps per channel, and the better of two calibrators."""
    from onnxruntime import quantization as ortq

    figures, out = [-np.inf], path.with_name("peer.onnx")
    for method in ("MinMax", "Percentile"):
        with redirect_stdout(StringIO()), suppress(ValueError):  # a histogram of infinities
            ortq.quantize_static(
                path,
                out,
                ort_reader(iter([case.calib])),
                per_channel=True,
                activation_type=ortq.QuantType.QUInt8,
                calibrate_method=ortq.CalibrationMethod[method],
            )
            figures.append(case.worst_sqnr(case.outputs(onnx.load(out))))
    return max(figures)


def chosen(word: str) -> list[str]:
    sets = {"tuning": TUNING, "confirming": CONFIRMING}
    return sets.get(word) or [n for n in TUNING if n.startswith(f"{word}-")] or [word]


def summary(title: str, found: list[Outcome]) -> None:
    ours = [each.sqnr for each in found]
    print_row(
        title,
        str(len(found)),
        str(sum(each.sqnr >= GOOD for each in found)),
        str(sum(each.peer >= GOOD for each in found)),
        f"{statistics.median(ours):.1f}",
        f"{statistics.median(each.peer for each in found):.1f}",
        f"{min(ours):.1f}",
        str(sum(each.sqnr < each.peer - 1 for each in found)),
        str(sum(each.sqnr < GOOD and not each.told for each in found)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.small_networks", description=__doc__
    )
    parser.add_argument("networks", nargs="*", default=["tuning", "confirming"])
    parser.add_argument("--each", action="store_true", help="a line for each network")
    parser.add_argument("-p", "--pipeline")
    arguments = parser.parse_args()
    logging.getLogger().addHandler(logging.NullHandler())  # for ONNX Runtime's advice

    groups: dict[str, list[Outcome]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for word in arguments.networks:
            for name in chosen(word):
                found = outcome(network(name), arguments.pipeline, Path(folder))
                groups[word].append(found)
                if arguments.each or found.sqnr < max(GOOD, found.peer - 1):
                    print(f"{name:18}{found.sqnr:6.1f}  peer {found.peer:6.1f}  {found.told}")
    print(f"\nSQNR about the mean, in dB, of the worst output or column. Good is {GOOD} dB.\n")
    print_header(
        *("Networks", "Count", "Good", "Good, ONNX Runtime", "Median", "Median, ONNX Runtime"),
        *("Least", "Over 1 dB behind", "Bad in silence"),
    )
    for title, outcomes in groups.items():
        summary(title, outcomes)


if __name__ == "__main__":
    main()
