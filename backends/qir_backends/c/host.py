"""The default target."""

from dataclasses import dataclass

from qir_backends.c.neon.target import Neon, NeonDotProd
from qir_backends.c.target import CTarget, Portable
from qir_backends.c.x86.target import Avx2, Avx2Vnni, Avx512, Avx512Zen


@dataclass(frozen=True)
class Host(Portable):
    """This machine: `native` runs the best kernels that its processor has. Sizes are those of
    the portable C, which is what a `.c` file holds."""

    name = "host"

    def on_host(self) -> CTarget:
        best_first = Avx512Zen(), Avx512(), Avx2Vnni(), Avx2(), NeonDotProd(), Neon()
        return next((target for target in best_first if target.suits_host), Portable())
