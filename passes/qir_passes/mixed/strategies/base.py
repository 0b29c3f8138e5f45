"""What a strategy is, and the two usual ways to write one."""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import numpy as np

from qir.errors import PipelineError
from qir.plugins.components import Component
from qir_passes.mixed.search import Search, Widths
from qir_passes.quantization.scheme import option

_MOST_RUNGS = 64  # so that six trials bisect them
_MOST_COUNTS = 255  # of a ranking; a deeper network is lowered several layers at a time


@dataclass(frozen=True)
class Strategy(Component):
    """Proposes widths for the weights. `mixed` holds the proposals to the user's limits."""

    low: ClassVar[int] = 2  # unless the user says otherwise

    def ladder(self, search: Search) -> Sequence[Widths]:
        """Choices of widths, from the smallest program up to `search.widest`."""
        raise NotImplementedError

    def within(self, search: Search, ladder: Sequence[Widths], weight_bytes: int) -> list[Widths]:
        """Widths to try for that many bytes or, if none fit, the smallest. The best is kept."""
        over = bisect_right(ladder, weight_bytes, key=search.weight_bytes)
        return [ladder[max(over - 1, 0)]]


@dataclass(frozen=True)
class Ranking(Strategy):
    """Lowers layers to one low width, in the order of a statistic."""

    low = 4

    count: int | None = option(None, "how many layers to lower, in place of a search")
    spare_first: bool = option(False, "leave out the layer with the smallest statistic")

    def __post_init__(self) -> None:
        if self.count is not None and self.count < 0:
            raise PipelineError(f"count must be 0 or more, not {self.count}")

    def statistics(self, search: Search) -> dict[str, float]:
        """By layer. The smallest is lowered first, and a layer without one is never lowered."""
        raise NotImplementedError

    def ladder(self, search: Search) -> Sequence[Widths]:
        statistics = self.statistics(search) if search.widest else {}
        search.context.findings[self.name] = dict(statistics)
        order = sorted(statistics, key=statistics.__getitem__)[self.spare_first :]
        if self.count is not None and self.count > len(order):
            raise PipelineError(f"count is {self.count}, but {len(order)} layers can be lowered")
        every = np.linspace(len(order), 0, min(len(order), _MOST_COUNTS) + 1).round().astype(int)
        counts = every if self.count is None else [self.count]
        return [{**search.widest, **dict.fromkeys(order[:n], search.low)} for n in counts]


def widening(search: Search, urgency: Callable[[str, int, int], float]) -> list[Widths]:
    """A ladder that starts low, and keeps widening the most urgent layer by one width.

    `urgency` takes a layer, its width and the next. Rungs that differ little in size are left out.
    """
    widths = {layer: min(search.choices(layer)) for layer in search.widest}
    steps = list(_by_urgency(search, urgency))
    added = [search.choices(layer)[new] - search.choices(layer)[old] for layer, old, new in steps]
    sizes = max(search.weight_bytes(widths), 1) + np.cumsum([0, *added])
    marks = np.geomspace(sizes[0], sizes[-1], _MOST_RUNGS)
    # Of the rungs between two marks the last is kept, since it is the most accurate.
    kept = set(np.searchsorted(sizes, marks, "right") - 1) | {len(steps)}
    ladder: list[Widths] = [dict(widths)]
    for done, (layer, _, bits) in enumerate(steps, 1):
        widths[layer] = bits
        if done in kept:
            ladder.append(dict(widths))
    return ladder


def _by_urgency(
    search: Search, urgency: Callable[[str, int, int], float]
) -> Iterator[tuple[str, int, int]]:
    each = (
        [(layer, old, new) for old, new in pairwise(search.choices(layer))]
        for layer in search.widest
    )
    return heapq.merge(*each, key=lambda step: -urgency(*step))
