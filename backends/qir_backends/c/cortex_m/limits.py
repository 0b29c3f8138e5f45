"""Limits on a program's flash and RAM."""

from __future__ import annotations

from collections.abc import Iterable

from qir.errors import BudgetError
from qir_backends.c.program import Program

_NAMED = 3  # layers in a message


def check(program: Program, ram: int | None, flash: int | None) -> None:
    """Raise `BudgetError`, naming the layers at fault, if a limit is exceeded."""
    cost, stack, faults = program.cost(), program.stack_bytes, []
    layers = {k.layer.name: cost.layers[k.layer.name] for k in program.plan.kernels}
    if ram and cost.arena_bytes + stack > ram:
        held = {name: layer.arena_bytes + stack for name, layer in layers.items()}
        least = min(ram + 1, max(held.values(), default=0))
        faults.append(
            f"it needs {cost.arena_bytes + stack:,} B of RAM ({stack} B of it stack), "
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
            "layers fewer bits, as the pass `mixed` does, or raise the limit"
        )


def _largest(sizes: Iterable[tuple[str, int]]) -> str:
    ranked = sorted(sizes, key=lambda item: -item[1])
    named = ", ".join(f"{name!r} ({size:,} B)" for name, size in ranked[:_NAMED])
    return named + (f" and {len(ranked) - _NAMED} more" if len(ranked) > _NAMED else "")
