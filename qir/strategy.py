"""What a strategy of the `mixed` pass is. See docs/mixed-precision.md."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np

from qir.errors import PipelineError
from qir.ir import Graph
from qir.pipeline.components import Component
from qir.pipeline.context import Context

Widths: TypeAlias = Mapping[str, int]  # bits, by layer name

_MOST_COUNTS = 255  # of a ranking; a deeper network is lowered several layers at a time


class Search(Protocol):
    """What `mixed` offers a strategy."""

    source: Graph
    context: Context
    low: int  # the fewest bits that a layer may have
    widest: Widths  # the most, for each layer whose width is open, in the order of the network

    def loss(self, layer: str, bits: int) -> float:
        """An estimate of the noise that the layer's weights add to the outputs. Losses add up."""

    def choices(self, layer: str) -> dict[int, int]:
        """The bytes of the layer's weights at each width worth having, rising."""

    def weight_bytes(self, weights: Widths) -> int:
        """An estimate for the whole program."""

    def trial(self, weights: Widths) -> Any:
        """The real `program` with these widths, with its `cost` and its `verdict`."""


@dataclass(frozen=True)
class Strategy(Component):
    """Proposes widths for the weights. `mixed` holds the proposals to the user's limits."""

    low: ClassVar[int] = 2  # unless the user says otherwise

    def ladder(self, search: Search) -> Sequence[Widths]:
        """Choices of widths, from the smallest program up to `search.widest`."""
        raise NotImplementedError

    def rivals(self, search: Search) -> list[Sequence[Widths]]:
        """Further ladders, on which a smaller program may hold a limit on accuracy."""
        return []

    def within(self, search: Search, ladder: Sequence[Widths], weight_bytes: int) -> list[Widths]:
        """Widths to try for that many bytes or, if none fit, the smallest. The best is kept."""
        over = bisect_right(ladder, weight_bytes, key=search.weight_bytes)
        return [ladder[max(over - 1, 0)]]


@dataclass(frozen=True)
class Ranking(Strategy):
    """A strategy that lowers layers to one low width, in the order of a statistic."""

    low = 4

    count: int | None = field(
        default=None, metadata={"help": "how many layers to lower, in place of a search"}
    )
    spare_first: bool = field(
        default=False, metadata={"help": "leave out the layer with the smallest statistic"}
    )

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
