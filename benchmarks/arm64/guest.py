"""Runs in the emulated Python: `guest.py RUNTIME:MODEL_FILE:INPUT_FILE...`.

It calls each model once to warm it up, and then again between two calls of `getppid`, at which
QEMU notes its count.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.cache import Array
from benchmarks.peers.runtimes import litert_call, onnxruntime_call


def qir_call(path: Path, x: Array) -> Callable[[], Array]:
    """With the default target, so this also tests that `native` picks the right one."""
    import qir
    from qir_backends.c.host import Host

    print(Host().on_host().name)
    run = qir.build(qir.load(path), "native")
    np.testing.assert_array_equal(run(x), np.load(path.with_suffix(".npy")))
    return partial(run, x)


def main() -> None:
    for job in sys.argv[1:]:
        runtime, model, sample = job.split(":")
        bind = {"qir": qir_call, "litert": litert_call, "onnxruntime": onnxruntime_call}[runtime]
        call = bind(Path(model), np.load(sample))
        call()
        os.getppid()
        call()
        os.getppid()


if __name__ == "__main__":
    main()
