"""From a strategy's proposals to a program that keeps to the limits."""

import math
from collections.abc import Sequence

from qir import Strategy
from qir.errors import BudgetError
from qir_passes.mixed.search import Search, Trial, Widths

_PACKED_WIDTHS = 4, 2  # an activation of 5 to 7 bits would still take a byte
_MOST_CORRECTIONS = 4


def smallest_accurate(search: Search, ladders: Sequence[Sequence[Widths]]) -> Trial:
    """The smallest program that is accurate enough, on this data and on new data."""
    best: Trial | None = None
    for ladder in ladders:
        below = math.inf if best is None else search.weight_bytes(best.weights)
        best = _first_accurate(search, ladder, below) or best
    return best or _last_resort(search)


def _first_accurate(search: Search, ladder: Sequence[Widths], below: float) -> Trial | None:
    """Bisect a ladder. Rungs of `below` bytes or more could gain nothing, so they are not tried."""
    limits, lo, hi = search.limits, 0, len(ladder) - 1
    for _ in search.context.reporter.progress(range(hi.bit_length()), "searching widths"):
        if lo < hi:
            rung = ladder[middle := (lo + hi) // 2]
            is_beaten = search.weight_bytes(rung) >= below
            accurate = is_beaten or limits.allow(search.trial(rung).verdict.expected)
            lo, hi = (lo, middle) if accurate else (middle + 1, hi)
    # The steadier expected loss did the steering, but the measured one must hold as well.
    stride = 1
    while search.weight_bytes(ladder[hi]) < below:
        if limits.allow((trial := search.trial(ladder[hi])).verdict.measured):
            return trial
        if hi == len(ladder) - 1:
            break
        hi, stride = min(hi + stride, len(ladder) - 1), 2 * stride
    return None


def _last_resort(search: Search) -> Trial:
    """The widest program is not accurate enough, so only a lucky narrower one can be."""
    limits = search.limits

    def shortfall(trial: Trial) -> tuple[float, float]:
        drop, sqnr = trial.verdict.measured
        return 0 if limits.max_drop is None else max(drop, limits.max_drop), -sqnr

    best = min(search.trials.values(), key=shortfall)
    if not limits.allow(best.verdict.measured):
        raise unmet(best, "allow more bits with high=, or more loss")
    return best


def best_within(search: Search, strategy: Strategy, ladder: Sequence[Widths]) -> Trial:
    """The best of the strategy's proposals for the memory. Where the real programs turn out larger
    than their estimates, aim lower by the difference."""
    limits = search.limits

    def excess(trial: Trial) -> int:
        return sum(limits.excess(trial.cost))

    def loss(trial: Trial) -> tuple[bool, float]:
        drop, sqnr = measured = trial.verdict.measured
        # SQNR is far steadier than top-1, but a caller's own metric is what they care about.
        return not limits.allow(measured), drop if search.context.metric else -sqnr

    weight_bytes, arena_bytes = limits.weight_bytes, limits.arena_bytes
    if limits.flash_bytes is not None:
        widest = search.probe.cost(search.widest, {})
        spare = limits.flash_bytes - (widest.flash_bytes - widest.weight_bytes)
        weight_bytes = spare if weight_bytes is None else min(spare, weight_bytes)
    for attempt in range(_MOST_CORRECTIONS):
        proposals = (
            ladder[-1:] if weight_bytes is None else strategy.within(search, ladder, weight_bytes)
        )
        activations = {} if arena_bytes is None else _activations(search, proposals[0], arena_bytes)
        progress = search.context.reporter.progress(proposals, "fitting memory", len(proposals))
        trials = [search.trial(weights, activations) for weights in progress]
        if fitting := [trial for trial in trials if not excess(trial)]:
            return min(fitting, key=loss)
        nearest = min(trials, key=excess)
        over_weights, over_arena = limits.excess(nearest.cost)
        if weight_bytes is not None and over_weights:
            if nearest.weights == ladder[0]:
                break
            weight_bytes = min(weight_bytes, search.weight_bytes(nearest.weights))
            weight_bytes -= over_weights << attempt
        if arena_bytes is not None and over_arena:
            if (
                estimate := search.probe.cost(nearest.weights, activations).arena_bytes
            ) > arena_bytes:
                break
            arena_bytes = estimate - (over_arena << attempt)
    remedy = "allow fewer bits with low=, or " if over_weights and search.low > 2 else "allow "
    raise unmet(min(search.trials.values(), key=excess), f"{remedy}more memory")


def _activations(search: Search, weights: Widths, arena_bytes: int) -> Widths:
    """The activations to narrow. The planner overlaps and streams them, so sizes do not add up:
    narrow all until the arena fits, and then widen again those that can be, the touchiest first."""
    probe = search.probe
    own = probe.activations

    def capped(bits: int, names: Sequence[str]) -> dict[str, int]:
        return {name: min(bits, own[name]) for name in names}

    def size(widths: Widths) -> int:
        return probe.cost(weights, widths).arena_bytes

    starts: list[tuple[int, int]] = []
    for bits in (8, *_PACKED_WIDTHS):
        starts.append((size(capped(bits, list(own))), bits))
        if starts[-1][0] <= arena_bytes:
            break
    least, floor = min(starts, key=lambda start: start[0])
    widths, arena_bytes = capped(floor, list(own)), max(arena_bytes, least)
    for bits in sorted(wider for wider in (8, *_PACKED_WIDTHS) if wider > floor):
        pending = [sorted(own, key=lambda name: -probe.activation_losses[name])]
        while pending:
            names = pending.pop()
            if size(wider := widths | capped(bits, names)) <= arena_bytes:
                widths = wider
            elif len(names) > 1:
                pending += names[len(names) // 2 :], names[: len(names) // 2]
    return {name: bits for name, bits in widths.items() if bits < own[name]}


def unmet(best: Trial, remedy: str) -> BudgetError:
    return BudgetError(
        f"mixed cannot meet {best.search.limits}: the best that it reached is "
        f"{best.describe_accuracy()}, with {best.describe_size()}; {remedy}"
    )
