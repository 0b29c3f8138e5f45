"""The memory planner: where each buffer lies in the arena, and in what order kernels run."""

from __future__ import annotations

from dataclasses import dataclass

from qir_backends.c.buffers import Buffer
from qir_backends.c.code import Code, round_up
from qir_backends.c.kernel import Kernel
from qir_backends.c.schedule import Schedule


@dataclass
class Plan:
    kernels: list[Kernel]
    arena_bytes: int
    scratch_offsets: list[int]  # of each kernel
    live_bytes: list[int]  # in use while each kernel runs

    def write_calls(self, code: Code, functions: list[str]) -> None:
        """Write the statements that run the whole program, given each kernel's function."""
        for name, kernel, scratch in zip(
            functions, self.kernels, self.scratch_offsets, strict=True
        ):
            code.line(f"{name}(arena, arena + {scratch}, 0, {kernel.parts});")


def plan(schedule: Schedule, kernels: list[Kernel], alignment: int) -> Plan:
    """Give each buffer the first gap that holds it, from its first use to its last."""
    last_use: dict[Buffer, int] = {}
    for step, kernel in enumerate(kernels):
        last_use.update((x.owner or x, step) for x in kernel.layer.inputs)
    last_use.update((x.owner or x, len(kernels)) for x in schedule.outputs.values())
    live: list[tuple[int, int, int]] = []  # start, stop, last use
    peak = alignment

    def place(size: int, until: int) -> int:
        nonlocal peak
        size, offset = round_up(size, alignment), 0
        for start, stop, _ in sorted(live):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        live.append((offset, offset + size, until))
        peak = max(peak, offset + size)
        return offset

    for buffer in schedule.inputs.values():
        buffer.offset = place(buffer.bytes, last_use.get(buffer, 0))
    scratch_offsets, live_bytes = [], []
    for step, kernel in enumerate(kernels):
        live[:] = [block for block in live if block[2] >= step]
        output = kernel.layer.output
        output.offset = place(output.bytes, last_use[output])
        scratch_offsets.append(place(kernel.scratch_bytes, step))
        live_bytes.append(sum(stop - start for start, stop, _ in live))
    overread = max((kernel.overread_bytes for kernel in kernels), default=0)
    return Plan(kernels, peak + round_up(overread, alignment), scratch_offsets, live_bytes)
