"""The memory that a program keeps between calls: where each state lies in it, and its reset."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qir import ops
from qir.ir import Array, Graph, Node
from qir_backends.c.buffers import Buffer
from qir_backends.c.code import Code, round_up
from qir_backends.c.delays import Delay
from qir_backends.c.kernel import Kernel
from qir_backends.c.schedule import Schedule


@dataclass
class StateLayout:
    bytes: int
    buffers: dict[Buffer, Buffer]  # of each state, and of its next value

    @staticmethod
    def of(schedule: Schedule, kernels: list[Kernel], alignment: int) -> StateLayout:
        """Place each state, and with it the buffer in which its next value is stored."""
        size, phases = 0, []
        for old, new in schedule.state.items():
            old.offset = new.offset = size
            if isinstance(new.node.op, Delay):
                new.mirrored = not all(_reads_rings(kernel, new) for kernel in kernels)
                phases.append(new)
            size += round_up(new.bytes * (1 + new.mirrored), alignment)
        for buffer in phases:
            buffer.phase, size = size, size + 4
        overread = max((kernel.overread_bytes for kernel in kernels), default=0)
        return StateLayout(size and round_up(size + overread, alignment), schedule.state)

    def write_reset(self, code: Code) -> None:
        code.line(f"memset(state, 0, {self.bytes});")
        for old, buffer in self.buffers.items():
            stored = old.node.type.stored(first_values(old.node))
            _fill(
                code, f"state + {buffer.offset}", np.concatenate([stored] * (1 + buffer.mirrored))
            )

    def read(self, memory: Array) -> list[Array]:
        """The bytes of each state in `memory`, with a delay line's rows in their order."""
        saved = []
        for x in self.buffers.values():
            phase = 0 if x.phase is None else int(memory[x.phase :][:4].view(np.int32)[0])
            saved.append(np.roll(memory[x.offset :][: x.bytes], -phase * x.row_bytes))
        return saved

    def image(self, saved: list[Array]) -> Array:
        """The memory from which `read` gives `saved`."""
        memory = np.zeros(self.bytes, np.uint8)
        for x, raw in zip(self.buffers.values(), saved, strict=True):
            memory[x.offset :][: raw.size * (1 + x.mirrored)] = np.tile(raw, 1 + x.mirrored)
        return memory


def first_values(state: Node) -> Array:
    """The values of a state after a reset, as a batch of one."""
    assert isinstance(state.op, ops.State)
    return state.op.admit(state, np.full((1, *state.shape), state.op.initial, np.float32))


def _reads_rings(kernel: Kernel, window: Buffer) -> bool:
    """Whether `kernel`, if it reads `window` at all, finds each of its rows by itself."""
    read = [x for x in kernel.layer.inputs if (x.owner or x) is window]
    return all(kernel.streams and x is window for x in read)


def _fill(code: Code, start: str, stored: Array) -> None:
    """Keep in flash only as much of `stored` as it takes to repeat it."""
    raw = np.ascontiguousarray(stored).view(np.uint8).ravel()
    if (raw == raw[0]).all():
        if raw[0]:
            code.line(f"memset({start}, {raw[0]}, {raw.size});")
        return
    periods = (stored.itemsize * int(np.prod(stored.shape[n:])) for n in range(stored.ndim, -1, -1))
    period = next(n for n in periods if (raw.reshape(-1, n) == raw[:n]).all())
    with code.loop("i", raw.size, step=period):
        code.line(f"memcpy({start} + i, {code.constant(raw[:period])}, {period});")


def without_state(graph: Graph) -> Graph:
    """One step of `graph`, whose state is inputs and outputs like any other."""
    graph = graph.copy()
    for x in graph.state:
        assert isinstance(x.op, ops.State)
        graph.update(x, ops.Input(x.shape, x.op.range, x.op.rounding))
    return graph
