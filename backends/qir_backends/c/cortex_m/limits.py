"""Flash and RAM as far as they can be known without a compiler, and the limits on them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from qir.errors import BudgetError
from qir.plugins.components import Cost
from qir_backends.c.cortex_m.assembly import CONTENT_NAME
from qir_backends.c.cortex_m.emulator import Core
from qir_backends.c.program import Program

STACK_BYTES = 512  # set aside for the deepest call
_LIBRARY_BYTES = 1024  # memcpy, memset, 64-bit arithmetic and the entry points
_BYTES_PER_INSTRUCTION = 4
_NAMED = 3  # layers in a message


def code_bytes(program: Program, core: Core) -> list[int]:
    """An estimate of each layer's code. A shared routine counts for the first that calls it."""
    helpers = {
        found[0]: text for text in program.unit.helpers if (found := CONTENT_NAME.search(text))
    }
    sizes = []
    for body in program.bodies:
        text, more = "", "\n".join(body.lines)
        while more:
            text += more
            more = "".join(helpers.pop(name, "") for name in CONTENT_NAME.findall(more))
        instructions, statements = text.count('\\n"'), text.count(";")
        sizes.append(_BYTES_PER_INSTRUCTION * instructions + core.statement_bytes * statements)
    return [size + _LIBRARY_BYTES * (not step) for step, size in enumerate(sizes)]


def cost_with_code(program: Program, core: Core) -> Cost:
    cost = program.cost()
    layers = dict(cost.layers)
    for kernel, code in zip(program.plan.kernels, code_bytes(program, core), strict=True):
        own = layers[kernel.layer.name]
        layers[kernel.layer.name] = replace(own, flash_bytes=own.flash_bytes + code)
    return replace(cost, layers=layers)


def check(program: Program, core: Core, ram: int | None, flash: int | None) -> None:
    """Raise `BudgetError`, naming the layers at fault, if a limit is exceeded."""
    cost, faults = cost_with_code(program, core), []
    layers = {k.layer.name: cost.layers[k.layer.name] for k in program.plan.kernels}
    if ram and cost.arena_bytes + STACK_BYTES > ram:
        held = {name: layer.arena_bytes + STACK_BYTES for name, layer in layers.items()}
        least = min(ram + 1, max(held.values(), default=0))
        faults.append(
            f"it needs {cost.arena_bytes + STACK_BYTES:,} B of RAM ({STACK_BYTES} B of it stack), "
            f"and the limit is {ram:,} B; in use during "
            + _largest(item for item in held.items() if item[1] >= least)
        )
    if flash and cost.flash_bytes > flash:
        faults.append(
            f"it needs about {cost.flash_bytes:,} B of flash, and the limit is {flash:,} B; "
            "the largest layers are "
            + _largest((name, layer.flash_bytes) for name, layer in layers.items())
        )
    if faults:
        raise BudgetError(
            f"the model does not fit {program.target.name}: {'. Also, '.join(faults)}. Give these "
            "layers fewer bits, as the pass `mixed(by=budget)` does, or raise the limit"
        )


def _largest(sizes: Iterable[tuple[str, int]]) -> str:
    ranked = sorted(sizes, key=lambda item: -item[1])
    named = ", ".join(f"{name!r} ({size:,} B)" for name, size in ranked[:_NAMED])
    return named + (f" and {len(ranked) - _NAMED} more" if len(ranked) > _NAMED else "")
