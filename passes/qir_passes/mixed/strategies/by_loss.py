"""The strategies that go by each layer's measured loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qir import Search, Strategy
from qir_passes.mixed.search import Widths
from qir_passes.mixed.strategies.base import widening

_TABLE_CELLS = 1 << 23  # of the knapsack's table, over all the layers
_CAUTION = 2  # how much more than estimated each missing bit is taken to cost


@dataclass(frozen=True)
class Raise(Strategy):
    """Start every layer low, and keep widening the one that loses most."""

    name = "raise"

    def ladder(self, search: Search) -> Sequence[Widths]:
        return widening(search, lambda layer, bits, _: search.loss(layer, bits))


@dataclass(frozen=True)
class Budget(Strategy):
    """Spend each byte where it removes the most loss."""

    name = "budget"

    def ladder(self, search: Search) -> Sequence[Widths]:
        def gain_per_byte(layer: str, old: int, new: int) -> float:
            sizes = search.choices(layer)
            return (search.loss(layer, old) - search.loss(layer, new)) / (sizes[new] - sizes[old])

        return widening(search, gain_per_byte)

    def rivals(self, search: Search) -> list[Sequence[Widths]]:
        # The losses are estimates, and least sure at the fewest bits, which `raise` leaves first.
        return [Raise().ladder(search)]

    def within(self, search: Search, ladder: Sequence[Widths], weight_bytes: int) -> list[Widths]:
        (rung,) = super().within(search, ladder, weight_bytes)
        if (spare := weight_bytes - search.weight_bytes(ladder[0])) <= 0 or rung is ladder[-1]:
            return [rung]

        def packed(caution: float) -> Widths:
            items = [
                {b: (size, search.loss(x, b) / caution**b) for b, size in search.choices(x).items()}
                for x in search.widest
            ]
            return dict(zip(search.widest, knapsack(items, spare), strict=True))

        # In a very deep network the table is so coarse that the ladder can do better.
        best = min(
            packed(1), rung, key=lambda widths: sum(map(search.loss, widths, widths.values()))
        )
        # The losses are estimates, so a choice that stays nearer to one width is tried as well.
        return [best, packed(_CAUTION)]


def knapsack(items: Sequence[Mapping[int, tuple[int, float]]], spare: int) -> list[int]:
    """One key of each item, for the least total loss. Each key has a size and a loss, and the
    total size may be `spare` above that of every item's smallest."""
    unit = -(-spare * len(items) // _TABLE_CELLS) or 1
    least = np.zeros(spare // unit + 1)  # the loss of the items so far, by the units they may take
    picks, extras = [], []
    for item in items:
        smallest = min(size for size, _ in item.values())
        extras.append({key: -((smallest - size) // unit) for key, (size, _) in item.items()})
        totals = np.full((len(item), len(least)), np.inf)
        for row, (key, extra) in zip(totals, extras[-1].items(), strict=True):
            row[extra:] = least[: max(len(least) - extra, 0)] + item[key][1]
        least = totals.min(0)
        picks.append(totals.argmin(0).astype(np.uint8))
    room, chosen = len(least) - 1, []
    for pick, extra_of in zip(reversed(picks), reversed(extras), strict=True):
        chosen.append(list(extra_of)[pick[room]])
        room -= extra_of[chosen[-1]]
    return chosen[::-1]
