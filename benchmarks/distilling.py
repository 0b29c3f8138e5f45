"""The `-best` presets beside the quick ones: `python -m benchmarks.distilling [MODEL...]`."""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.accuracy import integer_outputs, score
from benchmarks.metrics import top1
from benchmarks.models import MODELS
from benchmarks.peers.quantizers import float_outputs
from benchmarks.tables import print_header, print_row

DEFAULT = ("resnet8", "kws", "resnet20", "resnet18", "mobilenetv2", "mobilenetv3_small")


def cells(name: str, preset: str) -> list[str]:
    """Time and memory include running the test data."""
    model = MODELS[name]
    quick, start = integer_outputs(model, preset), time.perf_counter()
    best = integer_outputs(model, f"{preset}-best")
    seconds = time.perf_counter() - start
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    accuracy = top1(float_outputs(model), model.test.y)
    scores = [
        "-" if accuracy is None else f"{accuracy:.2f}",
        score(model, quick),
        score(model, best),
    ]
    return [*scores, f"{seconds:.0f}", f"{gigabytes:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distilling", description=__doc__)
    parser.add_argument("models", nargs="*", default=DEFAULT, help=", ".join(MODELS))
    parser.add_argument("--presets", default="w4a8,w4a4")
    arguments = parser.parse_args()
    print_header("Model", "Preset", "Float", "Quick", "Best", "Seconds", "Peak GB")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
        for preset in arguments.presets.split(","):
            for name in arguments.models:
                print_row(name, f"`{preset}`", *fresh.submit(cells, name, preset).result())


if __name__ == "__main__":
    main()
