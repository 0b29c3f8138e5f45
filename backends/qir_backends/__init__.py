"""The built-in backends and targets. Each imports its libraries only when it is used."""

from __future__ import annotations

from typing import TYPE_CHECKING

from qir import hookimpl

if TYPE_CHECKING:
    from qir import Backend, Target


@hookimpl
def qir_backends() -> list[type[Backend]]:
    from qir_backends.c_file import CBackend
    from qir_backends.native.backend import NativeBackend
    from qir_backends.onnx import OnnxBackend, OnnxRuntimeBackend
    from qir_backends.reference import NumpyBackend
    from qir_backends.text import TextBackend
    from qir_backends.tflite import TfliteBackend
    from qir_backends.torch import TorchBackend

    runners = NumpyBackend, NativeBackend, OnnxRuntimeBackend, TorchBackend
    return [*runners, TextBackend, CBackend, OnnxBackend, TfliteBackend]


@hookimpl
def qir_targets() -> list[type[Target]]:
    from qir_backends.c.cortex_m.target import CortexM0, CortexM4, CortexM7, CortexM33, CortexM55
    from qir_backends.c.host import Host
    from qir_backends.c.neon.target import Neon, NeonDotProd
    from qir_backends.c.target import Portable
    from qir_backends.c.x86.target import Avx2, Avx2Vnni, Avx512, Avx512Zen
    from qir_backends.tflite import Tflite

    vectors = Avx2, Avx2Vnni, Avx512, Avx512Zen, Neon, NeonDotProd
    return [Host, Portable, *vectors, CortexM0, CortexM4, CortexM7, CortexM33, CortexM55, Tflite]
