"""The default target."""

from dataclasses import dataclass

from qir_backends.c.target import CTarget, Portable
from qir_backends.c.x86.target import Avx2, Avx512


@dataclass(frozen=True)
class Host(CTarget):
    """This machine: `native` runs the best kernels that its processor has. Sizes are those of
    the portable C, which is what a `.c` file holds."""

    name = "host"

    def on_host(self) -> CTarget:
        return next((target for target in (Avx512(), Avx2()) if target.runs_here), Portable())
