"""What `qir bench` shows for this machine: the time of a call, and each layer's share of it."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from qir.ir import Graph
from qir_backends.c.program import layer_operations
from qir_backends.c.target import CTarget
from qir_backends.native.runner import NativeRunner

T = TypeVar("T")

_SECONDS = 0.3
_FEWEST_RUNS = 5


def profile(graph: Graph, target: CTarget, threads: int) -> dict[str, Any]:
    runner = NativeRunner(graph.copy(), target, threads)
    random = np.random.default_rng(0)
    reals = [
        x.type.real(random.integers(x.bounds.lo, x.bounds.hi, (1, *x.shape), endpoint=True))
        for x in graph.data_inputs
    ]

    def call_seconds() -> float:
        start = time.perf_counter()
        runner(*reals)
        return time.perf_counter() - start

    call = float(np.median(_repeated(call_seconds)))
    kernels = runner.library.program.plan.kernels
    seconds = np.median(_repeated(runner.library.layer_seconds), axis=0)
    counts = [layer_operations(kernel.layer) for kernel in kernels]
    layers = [
        {
            **kernel.describe(),
            "microseconds": round(own * 1e6, 2),
            "share": round(own / seconds.sum(), 4),
            "operations": count,
            "giga_operations_per_second": round(count / max(own, 1e-9) / 1e9, 1),
        }
        for kernel, own, count in zip(kernels, seconds.tolist(), counts, strict=True)
    ]
    return {
        "target": target.name,
        "threads": threads,
        "microseconds": round(call * 1e6, 2),
        "operations": sum(counts),
        "giga_operations_per_second": round(sum(counts) / call / 1e9, 1),
        "layers": layers,
    }


def _repeated(measure: Callable[[], T]) -> list[T]:
    results: list[T] = []
    deadline = time.perf_counter() + _SECONDS
    while len(results) < _FEWEST_RUNS or time.perf_counter() < deadline:
        results.append(measure())
    return results
