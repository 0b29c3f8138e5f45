"""Which layers run together, and how much memory each such group needs."""

from __future__ import annotations

import heapq
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate

from qir_backends.c.buffers import Buffer
from qir_backends.c.code import round_up
from qir_backends.c.kernel import Kernel, Tile
from qir_backends.c.planner.sweeps import Reach, Sweep, reaches
from qir_backends.c.schedule import Schedule

_MOST_LAYERS = 12  # in a group
_MOST_JOINS = 32  # keeps planning quick, however deep the model
_WORTHWHILE = 0.98  # of the peak: more streaming than saves this much is not worth its calls


@dataclass(frozen=True)
class Chase:
    """`result` may overlap `source` if it stays so many bytes behind it, in a sweep down or up."""

    result: Buffer
    source: Buffer
    leads: list[int]

    @property
    def saving(self) -> int:
        return min(self.result.bytes - max(self.leads), self.source.bytes)


@dataclass
class Group:
    steps: range  # of the kernels
    results: list[Buffer]  # that are stored whole
    scratch_bytes: int
    rings: dict[Buffer, int] = field(default_factory=dict)  # and their rows
    sweeps: list[Sweep] = field(default_factory=list)  # down and up, if it can go row by row
    chase: Chase | None = None
    work_bytes: int = 0  # the scratch space and the rings
    peak: int = 0  # all that is in use while it runs


def _in_arena(buffers: Iterable[Buffer]) -> list[Buffer]:
    """The owners of the bytes of `buffers`, but for those that are state."""
    return [x.owner or x for x in buffers if (x.owner or x).memory == "arena"]


class Lifetimes:
    """When each buffer is needed. A view counts as the buffer whose bytes it views."""

    def __init__(
        self, schedule: Schedule, kernels: list[Kernel], alignment: int, *, by_rows: bool
    ) -> None:
        self.kernels, self.alignment, self._by_rows = kernels, alignment, by_rows
        self.inputs = list(schedule.inputs.values())
        self.born = dict.fromkeys(self.inputs, -1)
        self.last_use = dict.fromkeys(self.inputs, 0)
        for step, kernel in enumerate(kernels):
            self.born.update((x, step) for x in _in_arena([kernel.layer.output]))
            self.last_use.update((x, step) for x in _in_arena(kernel.layer.inputs))
        self.last_use.update((x, len(kernels)) for x in _in_arena(schedule.outputs.values()))
        changes = [0] * (len(kernels) + 2)
        for buffer, step in self.born.items():
            changes[step + 1] += self.size(buffer.bytes)
            changes[self.last_use[buffer] + 1] -= self.size(buffer.bytes)
        self._held = list(accumulate(changes))  # before each step
        self._group = cache(self._new_group)
        self._reaches = cache(self._new_reaches)

    def size(self, count: int) -> int:
        return round_up(count, self.alignment)

    def groups(self) -> list[Group]:
        """Join the group that sets the peak with its neighbours, for as long as that helps."""
        groups = best = [self._group(step, step + 1) for step in range(len(self.kernels))]
        for _ in range(_MOST_JOINS if groups else 0):
            index = max(range(len(groups)), key=lambda i: groups[i].peak)
            joined = self._best_join(groups, index)
            if joined.peak >= groups[index].peak:
                break
            apart = [group for group in groups if group.steps.start not in joined.steps]
            groups = list(heapq.merge(apart, [joined], key=lambda group: group.steps.start))
            if max(g.peak for g in groups) < _WORTHWHILE * max(g.peak for g in best):
                best = groups
        return best

    def _best_join(self, groups: list[Group], index: int) -> Group:
        joins = [groups[index]]
        for first in groups[max(index - _MOST_LAYERS, 0) : index + 1]:
            for last in groups[index : index + _MOST_LAYERS]:
                steps = range(first.steps.start, last.steps.stop)
                if len(steps) <= _MOST_LAYERS and all(map(self._sweeps, steps)):
                    joins.append(self._group(steps.start, steps.stop))
        return min(joins, key=lambda group: (group.peak, len(group.steps)))

    def _sweeps(self, step: int) -> bool:
        """Whether a kernel can be called for any rows, and finishes each before the next."""
        kernel = self.kernels[step]
        by_row = kernel.split == kernel.order[0] == "y" and kernel.tile.y == 1
        dense = not any(any(x.margins) for x in (kernel.layer.output, *kernel.layer.inputs))
        # A state is overwritten only once every layer before has finished with it.
        is_free = self._by_rows and kernel.layer.output.memory == "arena"
        return is_free and kernel.streams and by_row and dense

    def _new_reaches(self, step: int, upwards: bool) -> list[Reach]:
        return reaches(self.kernels[step], upwards)

    def _new_group(self, start: int, stop: int) -> Group:
        steps, kernels = range(start, stop), self.kernels[start:stop]
        scratch = self.size(max(kernel.scratch_bytes for kernel in kernels))
        group = Group(steps, [], scratch, work_bytes=scratch)
        if self._sweeps(start):
            for upwards in (False, True):
                reads = [self._reaches(step, upwards) for step in steps]
                group.sweeps.append(Sweep.of(kernels, reads, upwards))
        for buffer in _in_arena(kernel.layer.output for kernel in kernels):
            inner = self.last_use[buffer] < stop and not buffer.plain
            if inner and (rows := max(s.ring(buffer) for s in group.sweeps)) < buffer.grid[0]:
                group.rings[buffer] = rows
                group.work_bytes += self.size(rows * buffer.row_bytes)
            else:
                group.results.append(buffer)
        group.chase = self._chase(group) if group.sweeps else None
        stored = sum(self.size(buffer.bytes) for buffer in group.results)
        saving = group.chase.saving // self.alignment * self.alignment if group.chase else 0
        group.peak = self._held[start] + stored + group.work_bytes - saving
        return group

    def _chase(self, group: Group) -> Chase | None:
        """The largest result, over the largest buffer that the group is the last to read."""
        steps = group.steps
        read = _in_arena(x for step in steps for x in self.kernels[step].layer.inputs)
        spent = [x for x in read if self.born[x] < steps.start and self.last_use[x] < steps.stop]
        if not spent:
            return None
        result, source = (max(among, key=lambda x: x.bytes) for among in (group.results, spent))
        leads = [sweep.lead(result, source) for sweep in group.sweeps]
        if len(steps) == 1 and _works_in_place(self.kernels[steps.start], source):
            leads = [0]  # not upwards: columns would still go from left to right
        chase = Chase(result, source, leads)
        return chase if chase.saving > 0 else None


def _works_in_place(kernel: Kernel, source: Buffer) -> bool:
    """Whether it reads each element of `source` only for the same element of the result."""
    layer = kernel.layer
    views = [x for x in layer.inputs if (x.owner or x) is source]
    alike = all((x.node.shape, x.bits) == (layer.result.shape, layer.output.bits) for x in views)
    return alike and not layer.head and kernel.tile == Tile(1, 1, 1) and kernel.order == "yxc"
