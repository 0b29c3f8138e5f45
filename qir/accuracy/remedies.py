"""What would cure a cause of error, and what that costs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qir.accuracy.attribution import Cause
from qir.accuracy.comparison import Kind
from qir.accuracy.quantities import sqnr
from qir.ir import Floats, Form, Graph, Node, Role, Trait
from qir.ops import Table
from qir.pipeline.context import Override
from qir.summary import operations

OPTIONS = frozenset({"weights", "activations", "activation_steps", "headroom"})

# Widths in between take the same bytes and kernels as the next. With 12 bits, sums still fit 32.
_WIDTHS = {"weights": (8, 12, 16), "activations": (8, 12, 16, 24, 31)}
# New samples pass the range that calibration saw. So 12 bits get twice the range, and from 16 up
# the calibrator itself takes about three bits for that.
_ROOMY_WIDTH, _WIDE_SPARE_BITS = 12, 3
_FINEST_TABLE = 16  # bits of a result, beyond which a short table gains nothing
_SLOWNESS = {20: 2, 24: 2.25, 28: 3.5, 32: 6, 48: 12}  # by the bits of both operands together
_UNLIKE = 8  # steps per channel are tried where they would have this many times less power
_SPARE_RANGE = 1.5  # beyond the farthest value that was clipped
_STILL_CLIPPED = 0.05  # the share of clipping's error that more range is taken to leave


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
    time: float = 0  # that it adds, in operations on bytes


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
    at_fault, widths = _adjustable(base.cause, program)
    nodes = [x for node in at_fault for x in _joined(node, program, leeway)]
    least = min(map(_bits, nodes), default=64)
    # Operands of a concatenation that are wider already set the width for the others.
    floor = max(_bits(x) for x in _concatenated(base.cause.nodes[0], program))
    for width in (width for width in widths if width > least and width >= floor):
        options, price = {layer: dict(given) for layer, given in base.options.items()}, Price()
        spare, time = 0, 0.0
        for node in (x for x in dict.fromkeys(nodes) if _bits(x) < width):
            if node.has(Trait.WEIGHTED) and width not in _WIDTHS["weights"]:
                return
            given, unused = _widened(node, width, program, leeway)
            options.setdefault(leeway.layer(node), {}).update(given)
            price, spare = price + _price(node, width, program), max(spare, unused)
            time += _added_time(node, width, program)
        left = base.left * 4.0 ** -max(width - least - spare, 1)
        yield Remedy(base.cause, options, left, price, time)


def _adjustable(cause: Cause, program: Graph) -> tuple[list[Node], Sequence[int]]:
    """The nodes to widen, and the widths to try. The operand of a short table has no width of its
    own: it gets finer with the result, until that has 16 bits."""
    nodes = [x for x in cause.nodes if not _feeds_short_table(x, program)]
    if len(nodes) < len(cause.nodes) and not any(_bits(x) < _FINEST_TABLE for x in nodes):
        return [cause.tensor], [_FINEST_TABLE]
    return nodes, _WIDTHS["activations"]


def _feeds_short_table(node: Node, program: Graph) -> bool:
    is_looked_up = any(isinstance(x.op, Table) for x in program.readers(node))
    return is_looked_up and node.role is Role.PART and _bits(node) < _WIDTHS["activations"][-1] - 1


def _joined(node: Node, program: Graph, leeway: Leeway) -> list[Node]:
    """`node` and what must widen with it, or nothing if one of them may not."""
    option = "weights" if node.has(Trait.WEIGHTED) else "activations"
    nodes = _concatenated(node, program)
    for x in nodes:
        # What has been asked for before, and has not changed, is not the quantizer's to change.
        is_open = leeway.allows(x, option) and leeway.earlier(x, option, 0) <= _bits(x)
        if not (is_open and leeway.fewest_bits <= _bits(x) < _WIDTHS[option][-1] - 1):
            return []
    return nodes


def _concatenated(node: Node, program: Graph) -> list[Node]:
    """The stored tensors whose integers meet those of `node`. The weights that read them absorb
    their steps, so the weights for a much finer one would round to nothing."""
    if node.has(Trait.WEIGHTED):
        return [node]
    found, pending = {node: None}, [node]
    while pending:
        x = pending.pop()
        linked = [reader for reader in program.readers(x) if reader.op.form is Form.SELECT]
        linked += x.variables if x.op.form is Form.SELECT else ()
        pending += (fresh := [each for each in dict.fromkeys(linked) if each not in found])
        found |= dict.fromkeys(fresh)
    return [x for x in found if x is node or x.op.form is not Form.SELECT]


def _widened(node: Node, width: int, program: Graph, leeway: Leeway) -> tuple[dict[str, Any], int]:
    """The options that give `node` a width, and how many of the new bits go to its range."""
    if node.has(Trait.WEIGHTED):
        return {"weights": width}, 0
    options: dict[str, Any] = {"activations": max(width, _widest_copy(node, program))}
    if node.type.step.ndim and leeway.allows(node, "activation_steps"):  # or it might get just one
        options["activation_steps"] = "channel"
    room = leeway.earlier(node, "headroom", 1)
    if width > _ROOMY_WIDTH >= _bits(node):
        return options | ({"headroom": 1} if room == 2 else {}), _WIDE_SPARE_BITS - (room == 2)
    if width == _ROOMY_WIDTH > _bits(node) + 2 and leeway.allows(node, "headroom"):
        return options | {"headroom": max(2, room)}, 1
    return options, 0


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


def _bits(node: Node) -> int:
    return _held(node).type.dtype.bits


def _price(node: Node, width: int, program: Graph) -> Price:
    kind = _held(node).type
    slows = kind.dtype.bits <= 8 < width or kind.dtype.bits <= 16 < width
    if node.has(Trait.WEIGHTED):
        return Price(kind.size * (width - kind.dtype.bits) // 8, 0, slows * operations(node))
    stored = [max(8, 1 << (bits - 1).bit_length()) for bits in (width, kind.dtype.bits)]
    grown = kind.size * (stored[0] - (stored[1] if kind.dtype.bits > 4 else kind.dtype.bits)) // 8
    return Price(0, grown, slows * sum(map(operations, _multipliers(node, program))))


def _multipliers(node: Node, program: Graph) -> list[Node]:
    """The layers with weights that read the integers of `node`."""
    readers: dict[Node, None] = {}
    pending = [node]
    while pending:  # a move or a pool passes the width on
        fresh = [x for x in program.readers(pending.pop()) if x not in readers]
        readers |= dict.fromkeys(fresh)
        pending += [
            x for x in fresh if x.type.dtype == node.type.dtype and not x.has(Trait.WEIGHTED)
        ]
    return [x for x in readers if x.has(Trait.WEIGHTED)]


def _added_time(node: Node, width: int, program: Graph) -> float:
    added = 0.0
    for layer in [node] if node.has(Trait.WEIGHTED) else _multipliers(node, program):
        x, weights = (each.type.dtype.bits for each in layer.inputs[:2])
        after = _slowness(x, width) if layer is node else _slowness(width, weights)
        added += operations(layer) * max(after - _slowness(x, weights), 0)
    return added


def _slowness(*bits: int) -> float:
    """The time of a product, where that of two bytes is 1. Once either operand is wider, both are
    16-bit words; and once sums need over 32 bits, the layer is cut into pieces."""
    if max(bits) <= 8:
        return 1
    return float(np.interp(sum(bits), list(_SLOWNESS), list(_SLOWNESS.values())))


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
