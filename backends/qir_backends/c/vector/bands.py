"""Layers that run together, a band of rows at a time, so that a large tensor between two of them
never leaves the cache: the expand, depthwise and project layers of a mobile block, for one.

Such a tensor exists only as a window of rows in the scratch space. Kernels reach it as if it were
whole, from an origin that moves. Rows that the next band shares are moved to the window's start.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from qir.ir import Array, Node
from qir_backends.c.buffers import Buffer
from qir_backends.c.code import Code, round_up
from qir_backends.c.kernel import Kernel
from qir_backends.c.layer_code import write_layer
from qir_backends.c.portable.movement import Gather, RowCopy
from qir_backends.c.schedule import Layer
from qir_backends.c.vector.copies import RowConversion
from qir_backends.c.vector.kernel import VectorKernel
from qir_backends.c.vector.weighted import SECOND_LEVEL_BYTES
from qir_backends.c.vector.winograd import Winograd

_LARGE_BYTES = SECOND_LEVEL_BYTES  # of a tensor that is worth a window
_WINDOW_BYTES = SECOND_LEVEL_BYTES // 2  # of all the windows together
_MOST_LAYERS = 4  # each adds to the rows that neighbouring threads both compute


@dataclass(eq=False)
class Joined(Layer):
    members: list[Layer] = field(default_factory=list)

    @property
    def nodes(self) -> list[Node]:
        return [node for layer in self.members for node in layer.nodes]


class Stage(NamedTuple):
    """A layer before the last. For each part of the last, `begins` to `ends` are the parts that it
    needs of this one."""

    kernel: Kernel
    begins: Array
    ends: Array

    @property
    def buffer(self) -> Buffer:
        return self.kernel.layer.output

    @property
    def edges(self) -> Array:
        """The first row of each part, and the end; counted from the top margin, and with both."""
        top, _, bottom, _ = self.buffer.margins
        inner = top + np.arange(1, self.kernel.parts) * self.kernel.tile.y
        return np.concatenate([[0], inner, [top + self.kernel.extent.y + bottom]], dtype=np.int32)

    def window_bytes(self, band: int) -> int:
        """For a `band` of so many parts of the last layer."""
        ends = self.ends.take(np.arange(len(self.ends)) + band - 1, mode="clip")
        rows = (self.edges[ends] - self.edges[self.begins]).max()
        return round_up(int(rows) * self.buffer.row_bytes, 64)


class Bands(Kernel):
    """Its parts are those of the last layer, whose margins and taps are therefore its own."""

    def __init__(self, kernels: list[Kernel]) -> None:
        layers, self.last = [kernel.layer for kernel in kernels], kernels[-1]
        super().__init__(Joined(self.last.layer.buffers, members=layers))
        self.tile, self.fills_groups = self.last.tile, self.last.fills_groups
        self.overread_bytes = max(kernel.overread_bytes for kernel in kernels)
        self.stages = _stages(kernels)
        fitting = (n for n in range(self.parts, 1, -1) if self._windows_bytes(n) <= _WINDOW_BYTES)
        self.band = next(fitting, 1)
        self.windows_start = round_up(max(kernel.scratch_bytes for kernel in kernels), 64)
        self.scratch_bytes = self.windows_start + self._windows_bytes(self.band)

    def _windows_bytes(self, band: int) -> int:
        return sum(stage.window_bytes(band) for stage in self.stages)

    def describe(self) -> dict[str, str]:
        kernels = (*(stage.kernel for stage in self.stages), self.last)
        return super().describe() | {"kernel": "+".join(type(x).__name__ for x in kernels)}

    def write(self, code: Code) -> None:
        # Of each stage: the parts that are done, and the row that its window starts with.
        counters = [[code.variable("int", "0") for _ in range(2)] for _ in self.stages]
        with code.loop("head", "end", "begin", self.band):
            code.line(f"const int tail = head + {self.band} < end ? head + {self.band} : end;")
            start = self.windows_start
            for stage, (done, first) in zip(self.stages, counters, strict=True):
                self._advance(code, stage, f"scratch + {start}", done, first)
                start += stage.window_bytes(self.band)
            with code.block():
                code.line("const int begin = head, end = tail; (void)begin, (void)end;")
                self.last.write(code)

    def _advance(self, code: Code, stage: Stage, window: str, done: str, first: str) -> None:
        """Move a stage's window on to the band from `head` to `tail`, and fill it."""
        edges, begins, ends = map(code.constant, (stage.edges, stage.begins, stage.ends))
        size, needed = stage.buffer.row_bytes, code.variable("int", f"{begins}[head]")
        with code.block(f"if ({done} > {needed})"):
            kept = f"{window} + ({edges}[{needed}] - {first}) * {size}"
            rows = f"{edges}[{done}] - {edges}[{needed}]"
            code.line(f"memmove({window}, {kept}, (size_t)({rows}) * {size});")
        code.line(f"else {done} = {needed};")
        code.line(f"{first} = {edges}[{needed}];")
        # The origin lies outside the window, where a pointer may not point.
        origin = f"(uintptr_t)({window}) - {first} * {size}"
        stage.buffer.memory = code.variable("uintptr_t", origin)
        with code.block(f"if ({done} < {ends}[tail - 1])"):
            code.line(f"const int begin = {done}, end = {done} = {ends}[tail - 1];")
            write_layer(code, stage.kernel)


def _stages(kernels: list[Kernel]) -> list[Stage]:
    reader, stages = kernels[-1], list[Stage]()
    begins = np.arange(reader.parts, dtype=np.int32)
    ends = begins + 1
    for kernel in reversed(kernels[:-1]):
        spans = [reader.layer.rows_read(kernel.layer.output, y) for y in range(reader.extent.y)]
        starts, stops = np.array([(span.start, span.stop) for span in spans], np.int32).T
        # A row that reads only padding still needs the part that writes that margin.
        first = starts[begins * reader.tile.y].clip(max=kernel.extent.y - 1)
        last = (stops.take(ends * reader.tile.y - 1, mode="clip") - 1).clip(min=0)
        reader, begins, ends = kernel, first // kernel.tile.y, last // kernel.tile.y + 1
        stages.insert(0, Stage(kernel, begins, ends))
    return stages


def in_bands(kernels: list[Kernel]) -> list[Kernel]:
    """Join each layer to the next, if that alone reads its result and the result is large."""
    readers = Counter(x for kernel in kernels for x in kernel.layer.inputs)
    runs: list[list[Kernel]] = []
    for kernel in kernels:
        before = runs[-1][-1] if runs and len(runs[-1]) < _MOST_LAYERS else None
        if before and readers[before.layer.output] == 1 and _can_follow(before, kernel):
            runs[-1].append(kernel)
        else:
            runs.append([kernel])
    return [Bands(run) if run[1:] else run[0] for run in runs]


def _can_follow(before: Kernel, after: Kernel) -> bool:
    between = before.layer.output
    if between.plain or between.bytes <= _LARGE_BYTES or between not in after.layer.inputs:
        return False
    is_local = len(after.layer.rows_read(between, after.extent.y // 2)) < between.grid[0] // 2
    return is_local and all(map(_keeps_to_its_rows, (before, after)))


def _keeps_to_its_rows(kernel: Kernel) -> bool:
    """Winograd's last tiles step back into the rows before them."""
    layer = kernel.layer
    is_known = isinstance(kernel, VectorKernel | Gather | RowCopy | RowConversion)
    has_state = any((x.owner or x).memory != "arena" for x in (layer.output, *layer.inputs))
    return is_known and kernel.split == "y" and not (has_state or isinstance(kernel, Winograd))
