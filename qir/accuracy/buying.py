"""Which remedies to buy, for the most accuracy at the least cost."""

from collections.abc import Sequence

import numpy as np

from qir.accuracy.attribution import Attribution
from qir.accuracy.comparison import Kind
from qir.accuracy.quantities import sqnr
from qir.accuracy.remedies import Leeway, Price, Remedy, remedies
from qir.ir import Floats, Graph, Trait
from qir.summary import estimate_cost, operations

_SPARE_ROOMS, _SPARE_NOISE = (2.0, 4.0), 0.5  # factors on a range, and the share more noise
_FREE = 1e-3  # the price of what costs nothing, so that the greatest gain comes first
_WORTHWHILE = 0.02  # the least share of the error that one remedy must remove
_BARGAIN_PRICE, _BARGAIN_DECIBELS = 0.1, 10  # what may be spent on going how far past the aim


def cheapest(
    program: Graph, found: Attribution, ratios: Floats, aim: float, leeway: Leeway
) -> tuple[list[Remedy], Floats]:
    """Remedies that should bring every quantity to `aim` dB, or as near as they can, and the
    `ratios` of noise to signal that they should leave. The best value for money is bought first."""
    sizes = estimate_cost(program)
    whole = sizes.flash_bytes + sizes.arena_bytes, sum(map(operations, program.live_nodes))

    def relative(remedy: Remedy) -> float:
        grown = remedy.price.weight_bytes + remedy.price.tensor_bytes
        return _FREE + grown / max(whole[0], 1) + remedy.time / max(whole[1], 1)

    ladders = {cause: remedies(cause, program, leeway) for cause in found.causes}
    bought = {cause: Remedy(cause, {}, 1, Price()) for cause in ladders}
    # Attribution stops at a noise that makes an output useless, so the sum must too.
    ratios = np.minimum(ratios, np.maximum(sum(cause.noise for cause in ladders), 1))
    least_share = min(_WORTHWHILE, 0.5 / max(len(ladders), 1))
    while (reached := sqnr(1, float(ratios.max()))) < aim + _BARGAIN_DECIBELS:
        failing = ratios >= min(10 ** (-aim / 10), ratios.max())
        offers = []
        for cause, ladder in ladders.items():
            for remedy in (each for each in ladder if each.left < bought[cause].left):
                removed = cause.noise * (bought[cause].left - remedy.left)
                share = float((removed[failing] / ratios[failing]).max())
                cost = max(relative(remedy) - relative(bought[cause]), 0) + _FREE
                is_bargain = share > 0.5 and cost < _BARGAIN_PRICE
                if share > least_share if reached < aim else is_bargain:
                    offers.append((share / cost, remedy, removed))
                    break
        if not offers:
            break
        _, remedy, removed = max(offers, key=lambda offer: offer[0])
        bought[remedy.cause], ratios = remedy, np.maximum(ratios - removed, 0)
    return [remedy for remedy in bought.values() if remedy.options], ratios


def spare_room(
    program: Graph, found: Attribution, bought: Sequence[Remedy], ratios: Floats, leeway: Leeway
) -> dict[str, float]:
    """Headroom, by layer, for the tensors whose rounding hardly counts beside `ratios`.

    A few dozen samples do not show the rare one that passes a range by far, and in a model that
    needed repair that one can outweigh all the rounding.
    """
    taken = {layer for remedy in bought for layer in remedy.options} | leeway.asked.keys()
    causes = [
        cause
        for cause in found.causes
        if cause.kind is Kind.ROUNDING and leeway.layer(cause.tensor) not in taken
        if leeway.fewest_bits <= cause.tensor.type.dtype.bits <= 16
        # An override for the operand of a table would hold for its result too.
        if not any(x.has(Trait.ACTIVATION) for x in program.readers(cause.tensor))
        if leeway.allows(cause.tensor, "headroom")
    ]
    rooms: dict[str, float] = {}
    budget = np.full_like(ratios, _SPARE_NOISE * ratios.max())
    for room in _SPARE_ROOMS:
        for cause in sorted(causes, key=lambda cause: cause.share):
            layer = leeway.layer(cause.tensor)
            added = cause.noise * (room**2 - rooms.get(layer, 1) ** 2)
            if (added <= budget).all():
                rooms[layer], budget = room, budget - added
    return rooms
