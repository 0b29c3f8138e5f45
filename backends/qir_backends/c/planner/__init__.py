"""The memory planner: where each buffer lies in the arena, and in what order kernels run.

`grouping` joins the layers that set the peak into groups, `sweeps` interleaves a group's layers
row by row, and `placement` gives every buffer its address.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from qir_backends.c.code import Code, round_up
from qir_backends.c.kernel import Kernel
from qir_backends.c.planner.grouping import Lifetimes
from qir_backends.c.planner.placement import Placed, place
from qir_backends.c.schedule import Schedule


@dataclass
class Plan:
    kernels: list[Kernel]
    arena_bytes: int
    groups: list[Placed]

    @property
    def scratch_offsets(self) -> list[int]:
        return [placed.scratch for placed in self.groups for _ in placed.group.steps]

    @property
    def live_bytes(self) -> list[int]:
        """What is in use while each kernel runs."""
        return [placed.group.peak for placed in self.groups for _ in placed.group.steps]

    def write_calls(self, code: Code, write_call: Callable[[int, int, str], None]) -> None:
        """Write the loops that run the whole program. `write_call` gets a kernel's number, the
        offset of its scratch space, and the arguments `begin, end`."""

        def call(step: int, scratch: int, begin: object, end: object) -> None:
            write_call(step, scratch, f"{begin}, {end}")

        for group, scratch, sweep in self.groups:
            if not sweep or (len(group.steps) == 1 and not sweep.upwards):
                call(group.steps[0], scratch, 0, self.kernels[group.steps[0]].parts)
                continue
            counters = ", ".join(f"done{step} = 0" for step in group.steps)
            with code.block(f"for (int t = 0, {counters}; t < {sweep.ticks}; t++)"):
                for step, (first, rate, rows) in zip(group.steps, sweep.paces, strict=True):
                    with code.block(f"if (done{step} < {rows} && {rate} * t > {-first})"):
                        due = f"{rate} * t + {first}".replace("+ -", "- ")
                        code.line(f"const int due = {due} < {rows} ? {due} : {rows};")
                        if sweep.upwards:
                            call(step, scratch, f"{rows} - due", f"{rows} - done{step}")
                        else:
                            call(step, scratch, f"done{step}", "due")
                        code.line(f"done{step} = due;")


def plan(schedule: Schedule, kernels: list[Kernel], alignment: int, whole_layers: bool) -> Plan:
    """With `whole_layers`, nothing is packed, streamed or overwritten while it is being read."""
    if not whole_layers:
        _pack(kernels)
    lifetimes = Lifetimes(schedule, kernels, alignment, by_rows=not whole_layers)
    size, groups = place(lifetimes, lifetimes.groups())
    overread = max((kernel.overread_bytes for kernel in kernels), default=0)
    return Plan(kernels, size + round_up(overread, alignment), groups)


def _pack(kernels: list[Kernel]) -> None:
    refused = {x for k in kernels if not k.packs for x in (k.layer.output, *k.layer.inputs)}
    for buffer in (kernel.layer.output for kernel in kernels):
        free = not (buffer.plain or any(buffer.margins) or buffer in refused)
        buffer.packed = free and buffer.node.type.dtype.bits <= 4
