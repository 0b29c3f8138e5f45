"""Addresses for buffers.

Each goes as near to an end of the arena as it can, which keeps the free space in one piece. Along
a chain of layers, results then take turns at the two ends, and sweeps go up and down in turn.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from qir_backends.c.buffers import Buffer
from qir_backends.c.planner.grouping import Chase, Group, Lifetimes
from qir_backends.c.planner.sweeps import Sweep


class Placed(NamedTuple):
    group: Group
    scratch: int  # its offset
    sweep: Sweep | None


class _Full(Exception):
    """The arena is too small."""


class _Arena:
    def __init__(self, lifetimes: Lifetimes, size: int) -> None:
        self.lifetimes, self.size = lifetimes, size
        self.taken: dict[object, tuple[int, int]] = {}

    def gaps(self, ignored: object = None) -> Iterator[tuple[int, int]]:
        start = 0
        for begin, end in sorted(span for x, span in self.taken.items() if x is not ignored):
            yield start, begin
            start = max(start, end)
        yield start, self.size

    def take(self, owner: object, count: int, gaps: list[tuple[int, int]]) -> int:
        """Put `count` bytes in one of `gaps`, as near to an end of the arena as can be."""
        size = self.lifetimes.size(count)
        offsets = [x for start, stop in gaps if stop - start >= size for x in (start, stop - size)]
        if not offsets:
            raise _Full
        offset = min(offsets, key=lambda offset: min(offset, self.size - size - offset))
        self.taken[owner] = offset, offset + size
        return offset

    def admit(self, group: Group) -> Placed:
        before, upwards = dict(self.taken), False
        results = sorted(group.results, key=lambda buffer: -buffer.bytes)
        try:  # results outlive the work space, so they have the first choice if all can fit apart
            for buffer in results:
                self.store(buffer)
            work = self._work(group)
        except _Full:
            self.taken = before
            work = self._work(group)
            for buffer in results:
                if group.chase and buffer is group.chase.result:
                    upwards = self._chase(group.chase)
                else:
                    self.store(buffer)
        self.taken = {
            x: span
            for x, span in self.taken.items()
            if isinstance(x, Buffer) and self.lifetimes.last_use[x] >= group.steps.stop
        }
        return Placed(group, work, group.sweeps[upwards] if group.sweeps else None)

    def store(self, buffer: Buffer) -> None:
        buffer.offset = self.take(buffer, buffer.bytes, list(self.gaps()))

    def _work(self, group: Group) -> int:
        """Put the scratch space and the rings in the tightest gap that holds them."""
        fitting = [gap for gap in self.gaps() if gap[1] - gap[0] >= group.work_bytes]
        work = self.take("work", group.work_bytes, sorted(fitting, key=lambda g: g[1] - g[0])[:1])
        offset = work + group.scratch_bytes
        for buffer, rows in group.rings.items():
            buffer.ring, buffer.offset = rows, offset
            offset += self.lifetimes.size(rows * buffer.row_bytes)
        return work

    def _chase(self, chase: Chase) -> bool:
        """Lay a result over its source: starting below it or, for a sweep upwards, ending above."""
        result, source = chase.result, chase.source
        size, unit = self.lifetimes.size, self.lifetimes.alignment
        gaps = list(self.gaps(source))
        highest = (source.offset - chase.leads[0]) // unit * unit
        allowed = [(start, min(stop, highest + size(result.bytes))) for start, stop in gaps]
        for lead in chase.leads[1:]:
            lowest = size(source.offset + source.bytes + lead - result.bytes)
            allowed += [(max(start, lowest), stop) for start, stop in gaps]
        result.offset = self.take(result, result.bytes, [*self.gaps(), *allowed])
        return highest < result.offset < source.offset + source.bytes


def place(lifetimes: Lifetimes, groups: list[Group]) -> tuple[int, list[Placed]]:
    """Set every buffer's offset and ring, and give the size of the arena."""
    inputs = sum(lifetimes.size(buffer.bytes) for buffer in lifetimes.inputs)
    least = max([inputs, *(group.peak for group in groups)])
    spare = 0
    while True:
        arena = _Arena(lifetimes, least + lifetimes.size(spare))
        try:
            for buffer in lifetimes.inputs:
                arena.store(buffer)
            return arena.size, [arena.admit(group) for group in groups]
        except _Full:
            spare += spare // 2 + least // 128 + 1
