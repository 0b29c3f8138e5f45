"""What would cure a cause of error, what that costs, and which cures to buy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qir.accuracy.attribution import Attribution, Cause
from qir.accuracy.comparison import Kind
from qir.accuracy.quantities import sqnr
from qir.ir import Floats, Graph, Node, Role, Trait
from qir.pipeline.context import Override
from qir.summary import estimate_cost, operations

OPTIONS = frozenset({"weights", "activations", "activation_steps", "headroom"})

# Widths in between take the same bytes and kernels as the next. With 12 bits, sums still fit 32.
_WIDTHS = {"weights": (8, 12, 16), "activations": (8, 12, 16, 24, 31)}
# New samples pass the range that calibration saw. So 12 bits get twice the range, and from 16 up
# the calibrator itself takes about three bits for that.
_ROOMY_WIDTH, _WIDE_SPARE_BITS = 12, 3
_SPARE_ROOMS, _SPARE_NOISE = (2.0, 4.0), 0.5  # given to others, for this share more noise
_UNLIKE = 8  # steps per channel are tried where they would have this many times less power
_SPARE_RANGE = 1.5  # beyond the farthest value that was clipped
_STILL_CLIPPED = 0.05  # the share of clipping's error that more range is taken to leave
_FREE = 1e-3  # the price of what costs nothing, so that the greatest gain comes first
_WORTHWHILE = 0.02  # the least share of the error that one remedy must remove
_BARGAIN_PRICE, _BARGAIN_DECIBELS = 0.1, 10  # what may be spent on going how far past the aim


@dataclass(frozen=True)
class Price:
    weight_bytes: int = 0  # more of them
    tensor_bytes: int = 0  # more of them, some of which the arena may absorb
    operations: int = 0  # that would have an operand of over 8 bits, and so slower kernels

    def __add__(self, other: Price) -> Price:
        return Price(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def __str__(self) -> str:
        parts = [
            f"{self.weight_bytes:,} B more of weights" * (self.weight_bytes > 0),
            f"up to {self.tensor_bytes:,} B more of RAM" * (self.tensor_bytes > 0),
            f"slower kernels for {self.operations:,} operations" * (self.operations > 0),
        ]
        return ", ".join(filter(None, parts)) or "nothing"


@dataclass(frozen=True)
class Remedy:
    cause: Cause
    options: dict[str, dict[str, Any]]  # for the quantizer, by the name of a layer of the source
    left: float  # the share of the cause's noise that it is expected to leave
    price: Price


@dataclass(frozen=True)
class Leeway:
    """What a remedy may change."""

    source: Graph
    options: frozenset[str] = OPTIONS
    pinned: frozenset[tuple[str, str]] = frozenset()  # layers, each with an option
    fewest_bits: int = 0  # anything narrower is so on purpose
    asked: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # already, by layer

    def layer(self, node: Node) -> str:
        """What overrides call a node of the program."""
        is_named = node.has(Trait.WEIGHTED) and node.name in self.source.named
        return node.name if is_named else node.origin

    def allows(self, node: Node, option: str) -> bool:
        names = {(self.layer(node), option), (node.origin, option)}
        return option in self.options and not names & self.pinned

    def earlier(self, node: Node, option: str, default: Any = None) -> Any:
        return self.asked.get(self.layer(node), {}).get(option, default)


def remedies(cause: Cause, program: Graph, leeway: Leeway) -> list[Remedy]:
    """Those for one cause, each stronger than the last, which it includes."""
    tensor, found = cause.tensor, []
    layer, bits = leeway.layer(tensor), tensor.type.dtype.bits
    if cause.kind is Kind.CLIPPING:
        if leeway.allows(tensor, "headroom") and bits >= leeway.fewest_bits:
            room = leeway.earlier(tensor, "headroom", 1) * cause.overshoot * _SPARE_RANGE
            options = {layer: {"headroom": float(f"{room:.2g}")}}
            found.append(Remedy(cause, options, _STILL_CLIPPED, Price()))
        return found
    base = Remedy(cause, {}, 1, Price())
    if (
        cause.kind is Kind.ROUNDING
        and cause.unlikeness > _UNLIKE
        and leeway.allows(tensor, "activation_steps")
        and not leeway.earlier(tensor, "activation_steps")
    ):
        base = Remedy(
            cause, {layer: {"activation_steps": "channel"}}, 1 / cause.unlikeness, Price()
        )
        found.append(base)
    return found + list(_wider(base, program, leeway))


def _wider(base: Remedy, program: Graph, leeway: Leeway) -> Iterator[Remedy]:
    """`base`, with the narrowest of the nodes at fault at each greater width."""
    present = {}
    for node in base.cause.nodes:
        option = "weights" if node.has(Trait.WEIGHTED) else "activations"
        bits = _held(node).type.dtype.bits
        # What has been asked for before, and has not changed, is not the quantizer's to change.
        is_open = leeway.allows(node, option) and leeway.earlier(node, option, 0) <= bits
        if is_open and leeway.fewest_bits <= bits < _WIDTHS[option][-1] - 1:
            present[node] = option, bits
    least = min((bits for _, bits in present.values()), default=64)
    for width in (width for width in _WIDTHS["activations"] if width > least):
        options, price = {layer: dict(given) for layer, given in base.options.items()}, Price()
        gained = width - least
        for node, (option, bits) in present.items():
            if bits >= width:
                continue
            if width not in _WIDTHS[option]:
                return
            own = options.setdefault(leeway.layer(node), {})
            own[option] = width if option == "weights" else max(width, _widest_copy(node, program))
            price += _price(node, width, program)
            has_steps = option == "activations" and node.type.step.ndim
            if has_steps and leeway.allows(node, "activation_steps"):  # or it might get just one
                own["activation_steps"] = "channel"
            if option == "weights" or bits >= 16:
                continue
            if width > _ROOMY_WIDTH:
                if leeway.earlier(node, "headroom") == 2:  # as 12 bits were given
                    own["headroom"] = 1
                gained = min(gained, max(width - least - _WIDE_SPARE_BITS, 1))
            elif width - bits > 2 and leeway.allows(node, "headroom"):
                own["headroom"] = max(2, leeway.earlier(node, "headroom", 1))
                gained = min(gained, width - least - 1)
        yield Remedy(base.cause, options, base.left * 4.0**-gained, price)


def _widest_copy(node: Node, program: Graph) -> int:
    """One value can be stored at several widths, and an override would narrow the wider."""
    copies = (x for x in (*node.variables, *program.readers(node)) if x.origin == node.origin)
    placed = (
        x for x in copies if not x.inputs or (x.role is not Role.PART and x.type.dtype.bits <= 16)
    )
    return max((x.type.dtype.bits for x in placed), default=0)


def _held(node: Node) -> Node:
    """The tensor whose width is at fault, if `node` is."""
    return node.inputs[1] if node.has(Trait.WEIGHTED) else node


def _price(node: Node, width: int, program: Graph) -> Price:
    kind = _held(node).type
    slows = kind.dtype.bits <= 8 < width or kind.dtype.bits <= 16 < width
    if node.has(Trait.WEIGHTED):
        return Price(kind.size * (width - kind.dtype.bits) // 8, 0, slows * operations(node))
    readers, pending = set(), [node]
    while pending:  # a move or a pool passes the width on
        fresh = [x for x in program.readers(pending.pop()) if x not in readers]
        readers.update(fresh)
        pending += [x for x in fresh if x.type.dtype == kind.dtype and not x.has(Trait.WEIGHTED)]
    stored = [max(8, 1 << (bits - 1).bit_length()) for bits in (width, kind.dtype.bits)]
    grown = kind.size * (stored[0] - (stored[1] if kind.dtype.bits > 4 else kind.dtype.bits)) // 8
    return Price(0, grown, slows * sum(operations(x) for x in readers if x.has(Trait.WEIGHTED)))


def cheapest(
    program: Graph, found: Attribution, ratios: Floats, aim: float, leeway: Leeway
) -> tuple[list[Remedy], Floats]:
    """Remedies that should bring every quantity to `aim` dB, or as near as they can, and the
    `ratios` of noise to signal that they should leave. The best value for money is bought first."""
    sizes = estimate_cost(program)
    whole = sizes.flash_bytes + sizes.arena_bytes, sum(map(operations, program.live_nodes))

    def relative(price: Price) -> float:
        grown = price.weight_bytes + price.tensor_bytes
        return _FREE + grown / max(whole[0], 1) + price.operations / max(whole[1], 1)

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
                cost = max(relative(remedy.price) - relative(bought[cause].price), 0) + _FREE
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
    rooms, budget = {}, np.full_like(ratios, _SPARE_NOISE * ratios.max())
    for room in _SPARE_ROOMS:
        for cause in sorted(causes, key=lambda cause: cause.share):
            layer = leeway.layer(cause.tensor)
            added = cause.noise * (room**2 - rooms.get(layer, 1) ** 2)
            if (added <= budget).all():
                rooms[layer], budget = room, budget - added
    return rooms


@dataclass(frozen=True)
class Advice:
    """A cause of error, and its remedy if it has one."""

    layer: str
    kind: str
    cause: str
    error_share: float  # percent
    remedy: dict[str, dict[str, Any]]  # options for `[[layers]]` tables, by layer
    gain: float | None  # the dB that the worst output is expected to gain
    cost: Price | None

    def __str__(self) -> str:
        text = f"{self.error_share:.0f}% of the error comes from {self.cause}"
        if not self.remedy:
            return text
        spelled = ", ".join(dict.fromkeys(map(spell_options, self.remedy.values())))
        return f"{text}; {spelled} would gain about {self.gain:.1f} dB, and cost {self.cost}"

    @property
    def overrides(self) -> list[Override]:
        return [Override(options, layer) for layer, options in self.remedy.items()]


def spell_options(options: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items())


def advise(program: Graph, causes: Sequence[Cause], ratios: Floats, leeway: Leeway) -> list[Advice]:
    """For each cause, the first remedy that removes most of it."""
    advice = []
    for cause in causes:
        each = Advice(cause.layer, cause.kind.value, str(cause), cause.share, {}, None, None)
        if ladder := remedies(cause, program, leeway):
            remedy = next((x for x in ladder if x.left <= 1 / _UNLIKE), ladder[-1])
            left = np.maximum(ratios - cause.noise * (1 - remedy.left), ratios * remedy.left)
            gain = sqnr(float(ratios.max()), float(left.max()))
            each = replace(each, remedy=remedy.options, gain=gain, cost=remedy.price)
        advice.append(each)
    return advice
