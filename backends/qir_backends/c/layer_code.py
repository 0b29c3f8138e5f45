"""All that one call of a layer does: margins, the kernel's own work, and taps."""

from __future__ import annotations

from qir_backends.c.code import Code, string
from qir_backends.c.kernel import Kernel
from qir_backends.c.margins import write_margins


def write_layer(code: Code, kernel: Kernel) -> None:
    write_margins(code, kernel)
    kernel.write(code)
    if kernel.is_tapped:
        result, at = kernel.layer.result, kernel.at
        with code.block("if (QIR_TAPPED)"), kernel.own_part(code, "yxc"):
            stored = kernel.layer.output.load(at)
            code.line(f"QIR_TAP({string(result.name)}, {at.flat}, (int64_t){stored});")
