"""The strategies of `mixed`, beside a random ranking and uniform widths.

    python -m benchmarks.mixed limit|budget|front [MODEL ...]

The search sees the first part of a model's test set, and every figure is from the rest.
"""

import argparse
import os
import sys
import tempfile
import time
from dataclasses import dataclass

import numpy as np

import qir
from benchmarks.metrics import sqnr, top1
from benchmarks.models import MODELS
from benchmarks.peers.quantizers import float_outputs
from qir_passes.mixed.strategies.base import Ranking

SEARCH_SAMPLES = 1000  # at most, and no more than half of the test set
SEEDS = 3


@dataclass(frozen=True)
class Random(Ranking):
    """Lower layers in a random order."""

    name = "random"

    seed: int = 0

    def statistics(self, search):
        draws = np.random.default_rng(self.seed).random(len(search.widest))
        return dict(zip(search.widest, draws, strict=True))


@qir.hookimpl
def qir_strategies():
    return [Random]


@dataclass(frozen=True)
class Result:
    weight_bytes: int
    seen_drop: float
    drop: float
    sqnr: float
    seconds: float
    cpu_seconds: float  # with those of the C compiler


class Bench:
    def __init__(self, name):
        self.model = model = MODELS[name]
        self.graph = qir.load(model.path, **model.preprocessing)
        self.floats = float_outputs(model)
        # ImageNet's photos are in the order of their classes, so the split is drawn at random.
        order = np.random.default_rng(0).permutation(len(self.floats))
        self.seen, self.unseen = np.split(order, [min(SEARCH_SAMPLES, len(order) // 2)])

    def run(self, pipeline):
        test = self.model.test
        data = {"calib": self.model.calib.raw, "eval": (test.raw[self.seen], test.y[self.seen])}
        start, cpu = time.perf_counter(), sum(os.times()[:4])
        program = qir.compile(self.graph, pipeline, plugins=[sys.modules[__name__]], **data)
        seconds = time.perf_counter() - start, sum(os.times()[:4]) - cpu
        outputs = qir.build(program, backend="native")(test.raw)
        drops = (
            top1(self.floats[part], test.y[part]) - top1(outputs[part], test.y[part])
            for part in (self.seen, self.unseen)
        )
        noise = sqnr(self.floats[self.unseen], outputs[self.unseen])
        return Result(qir.show(program)["weight_bytes"], *drops, noise, *seconds)


def table(*headings):
    print(f"| {' | '.join(headings)} |\n|---|---|" + "--:|" * (len(headings) - 2))


def limit(names):
    """The size that each strategy reaches at max_drop=1."""
    table("Model", "Strategy", "Of int8", "Drop, seen", "Drop, unseen", "SQNR", "s", "CPU s")
    for name in names:
        bench = Bench(name)
        full = bench.run("int8").weight_bytes
        for by in ("budget", "raise", "drift"):
            r = bench.run(f"mixed(by={by},max_drop=1)")
            print(
                f"| {name} | {by} | {r.weight_bytes / full:.1%} | {r.seen_drop:.2f} | {r.drop:.2f} "
                f"| {r.sqnr:.1f} | {r.seconds:.0f} | {r.cpu_seconds:.0f} |",
                flush=True,
            )


def budget(names):
    """by=budget at the size of uniform widths."""
    table(
        "Model", "Size of", "Bytes", "SQNR, uniform", "budget", "Drop, uniform", "budget", "CPU s"
    )
    for name in names:
        bench = Bench(name)
        for bits in (4, 3):
            uniform = bench.run(f"int8(weights={bits},edges=2)")
            r = bench.run(f"mixed(by=budget,weight_bytes={uniform.weight_bytes})")
            print(
                f"| {name} | {bits} bits | {uniform.weight_bytes:,} | {uniform.sqnr:.1f} "
                f"| {r.sqnr:.1f} | {uniform.drop:.2f} | {r.drop:.2f} | {r.cpu_seconds:.0f} |",
                flush=True,
            )


def front(names):
    """SQNR at equal limits on size. Rankings choose between 3 and 8 bits."""
    table("Model", "Of int8", "budget", "raise", "drift", "drift by harm", "random, worst to best")
    for name in names:
        bench = Bench(name)
        full = bench.run("int8").weight_bytes
        for share in (0.45, 0.7):
            size = int(share * full)
            rankings = [
                "drift",
                "drift,statistic=harm",
                *(f"random(seed={seed})" for seed in range(SEEDS)),
            ]
            choices = ["budget", "raise", *(f"{by},low=3" for by in rankings)]
            found = [bench.run(f"mixed(by={by},weight_bytes={size})").sqnr for by in choices]
            cells = [
                *(f"{x:.1f}" for x in found[:4]),
                ", ".join(f"{x:.1f}" for x in sorted(found[4:])),
            ]
            print(f"| {name} | {share:.0%} | {' | '.join(cells)} |", flush=True)


def main():
    tables = {function.__name__: function for function in (limit, budget, front)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("models", nargs="*", default=["resnet8", "resnet20"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:  # so that no build is timed as free
        os.environ["QIR_CACHE"] = cache
        tables[arguments.table](arguments.models)


if __name__ == "__main__":
    main()
