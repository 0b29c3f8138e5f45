"""Ladders that widen one layer at a time."""

import heapq
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from qir import Ranking, Search, Strategy
from qir_passes.mixed.search import Widths

__all__ = ["Ranking", "Strategy", "widening"]

_MOST_RUNGS = 64  # so that six trials bisect them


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
