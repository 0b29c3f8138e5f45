"""What `int8` measures of its result, and the time that takes beside its passes':
`python -m benchmarks.check_time [MODEL...]`."""

import argparse
import time

import qir
from benchmarks.models import MODELS, NINE
from benchmarks.tables import print_header, print_row


class Stopwatch:
    """A plugin that sums the CPU time of the passes."""

    seconds = 0.0

    @qir.hookimpl
    def qir_before_pass(self) -> None:
        self.seconds -= time.process_time()

    @qir.hookimpl
    def qir_after_pass(self) -> None:
        self.seconds += time.process_time()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.check_time", description=__doc__)
    parser.add_argument("models", nargs="*", default=NINE, help=", ".join(MODELS))
    print_header("Model", "Held out", "SQNR, dB", "Goal", "Repairs", "Passes, CPU s", "All else")
    for number, model in enumerate(MODELS[name] for name in parser.parse_args().models):
        graph, x = qir.load(model.path), model.calib.x
        if not number:  # so that imports are not timed
            qir.compile(graph, calib=x[:1], goal=0)
        watch, started = Stopwatch(), time.process_time()
        found = qir.compile(graph, calib=x, plugins=[watch]).accuracy
        rest = (time.process_time() - started) / watch.seconds - 1
        figures = f"{found.worst_sqnr:.1f}", f"{found.goal:g}", str(len(found.repairs))
        print_row(model.name, str(found.samples), *figures, f"{watch.seconds:.2f}", f"{rest:+.0%}")


if __name__ == "__main__":
    main()
