"""The default target."""

from dataclasses import dataclass

from qir_backends.c.target import CTarget, Portable


@dataclass(frozen=True)
class Host(CTarget):
    """This machine: `native` runs the best kernels that its processor has. Sizes are those of
    the portable C, which is what a `.c` file holds."""

    name = "host"

    def on_host(self) -> CTarget:
        return Portable()
