"""The width of each activation quantizer, and whether it may have a step per channel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from qir.ir import Graph, Node, Trait
from qir.ops import Concat, Input, Softmax
from qir_passes.quantization.scheme import MOST_BITS, Scheme, Steps
from qir_passes.quantization.state import LINE_BITS, Feedback
from qir_passes.quantization.survey import FINE_BITS, Survey, moves

WIDE_BITS = 12  # from here up, one step for the tensor seldom loses anything that matters
# A score is calibrated on normal data, and used to find what is not. Its operands get room for
# values this many times larger, and squares for the square of that.
_SCORE_HEADROOM = 16
_ENTRY_HEADROOM = 2  # for a wide input, since no later layer can restore what it clips
_LOG_HEADROOM = 8  # and no more, since a logarithm suffers less from clipping than from a zero
_SPECTRAL_BITS = 24  # of a float signal whose quietest bins go into a logarithm: all that it has
_STREAM_BITS = 20  # for a residual stream with outliers: the most that norms take in 32-bit lanes


class Use(Enum):
    """What a quantizer is for. The readers of a tensor share one for each use."""

    STORED = auto()  # any reader, at the scheme's width
    UNIFORM = auto()  # a reader that needs one step for the tensor
    TRANSIENT = auto()  # on the way into a table or into the input's preprocessing
    FINE = auto()  # the readers that ask for more bits
    OPERAND = auto()  # an op that asks for its own width, one step and no zero point
    OUTPUT = auto()
    LINE = auto()  # every reader of a delay line, or of what enters one


@dataclass(frozen=True, eq=False)
class Site:
    """A quantizer whose step is still to be chosen."""

    node: Node
    scheme: Scheme
    bits: int
    widest: int  # the most bits that statistics may raise it to
    prefers_one_step: bool  # it may have a step per channel, but only if they are far apart
    entry: Node | None  # the float input that takes its type
    final: bool  # only outputs and softmaxes read it
    in_tail: bool  # no layer with weights follows it
    before_weights: bool  # no layer with weights lies between it and the inputs
    in_stream: bool  # it is the residual stream, or adds into it
    logits: Node | None  # the operand of the softmax that it moves or adds into
    line: Node | None  # the delay line whose step it shares
    is_logged: bool  # an input of a logarithm, whose error counts relative to its size


class SiteRules:
    """Decides from the float graph, so it is made before any quantizer is placed."""

    def __init__(self, graph: Graph, scheme: Scheme, survey: Survey, feedback: Feedback) -> None:
        self._scheme, self._survey, self._lines = scheme, survey, feedback.lines
        self._readers = {node: graph.readers(node) for node in survey.layers}
        self._outputs = set(graph.outputs.values())

    def is_shared(self, x: Node) -> bool:
        return len(self._readers[x]) + (x in self._outputs and bool(entry_of(x))) > 1

    def site(self, node: Node, x: Node, use: Use, asked: int, options: Mapping[str, Any]) -> Site:
        """For `node`, the quantizer of `x`. An `OPERAND` has `asked` for its bits."""
        survey, entry = self._survey, entry_of(node.inputs[0])
        scheme, given = self._scheme.overridden(options, x.name), options.get("activations")
        line = self._lines[x] if use is Use.LINE else None
        final = use is Use.OUTPUT or (x in survey.final and not line)
        most = min(scheme.widest, LINE_BITS if line else MOST_BITS)
        bits = min(asked or self._bits(x, use, final, given), most)
        is_operand = bool(asked) or (use is Use.FINE and self._is_operand(x))
        if line:
            scheme = replace(scheme, activation_steps=self._steps_of_line(line))
        elif is_operand or not self._may_vary(x, use, final):
            scheme = replace(scheme, activation_steps="tensor")
        if use in (Use.FINE, Use.OPERAND):
            scheme = replace(scheme, symmetric=True)
        if bits >= WIDE_BITS > scheme.activations:  # it has room enough never to clip
            scheme = replace(scheme, calibrator=None)
        if bits >= FINE_BITS and scheme.fuse and not is_operand:
            is_score = x in survey.tail and x in survey.energies
            room = _SCORE_HEADROOM ** (2 if is_score else x in survey.scoring)
            room *= _ENTRY_HEADROOM if entry and use is Use.TRANSIENT else 1
            scheme = replace(scheme, headroom=scheme.headroom * room)
        is_logged = bool(entry) and x in survey.logged and x not in survey.spectral
        if is_logged and not scheme.calibrator:
            scheme = replace(scheme, calibrator="minmax", headroom=scheme.headroom * _LOG_HEADROOM)
        is_pinned = is_operand or bits < 8 or not scheme.fuse or (given or FINE_BITS) < FINE_BITS
        is_wide = bits >= WIDE_BITS and not (use is Use.STORED and self._is_branch(x))
        most = bits if is_pinned else min(scheme.widest, FINE_BITS if line else MOST_BITS)
        if in_stream := use is Use.FINE and x in survey.stream and not (line or entry or given):
            most = min(scheme.widest, _STREAM_BITS)
        return Site(
            node,
            scheme,
            bits,
            widest=most,
            prefers_one_step=bool(entry or final or is_wide)
            and options.get("activation_steps") != "channel",
            entry=entry,
            final=final,
            in_tail=x in survey.tail,
            before_weights=survey.depth[x] == 0,
            in_stream=in_stream,
            logits=survey.logits.get(x),
            line=line,
            is_logged=is_logged,
        )

    def _bits(self, x: Node, use: Use, final: bool, given: int | None) -> int:
        survey, scheme, entry = self._survey, self._scheme, entry_of(x)
        least = [given or scheme.activations]
        least += [scheme.outputs] * bool(final or (entry and x in self._outputs))
        least += [scheme.vectors] * (x in survey.pooled)
        if use is Use.FINE and entry and x in survey.unrounded:
            least.append(_SPECTRAL_BITS if x in survey.spectral else MOST_BITS)
        elif use is Use.FINE:
            least.append(survey.fine.get(x, FINE_BITS))
        elif use is Use.TRANSIENT or (use is Use.LINE and survey.is_delicate(x)):
            least.append(FINE_BITS)
        elif given is None:  # a width that the user gives a layer holds at the edges too
            is_averaged = all(reader.has(Trait.POOLS) for reader in self._readers[x])
            decodes = x in survey.tail and scheme.fuse and not is_averaged
            least += [scheme.edges] * (x in survey.at_edge) + [scheme.outputs] * decodes
            least += [scheme.branches] * self._is_branch(x)
        return max(least)

    def _is_branch(self, x: Node) -> bool:
        """Whether `x` gets `branches` bits. Fewer than 8 elsewhere are a wish to be small."""
        return x in self._survey.branches and self._scheme.activations >= 8

    def _is_operand(self, x: Node) -> bool:
        """Whether `x` is, or moves into, an operand whose op asks for a width."""
        pending = [x]
        while pending:
            readers = self._readers[pending.pop()]
            if any(any(reader.op.operand_bits(reader)) for reader in readers):
                return True
            pending += [reader for reader in readers if reader.has(Trait.MOVES)]
        return False

    def _may_vary(self, x: Node, use: Use, final: bool) -> bool:
        """Whether the readers could take a step per channel."""
        survey, readers, entry = self._survey, self._readers[x], entry_of(x)
        if use is Use.UNIFORM or x in survey.spectral or not survey.has_channels(x):
            return False
        if final:
            return x not in survey.logits
        if use is Use.TRANSIENT and not entry:  # a table serves all channels
            return False
        if (use is Use.FINE or entry) and any(needs_one_step(r) for r in readers if r.is_float):
            return False
        # A flat input's axis may prove to be time only after it has been scaled or padded.
        pending = list(readers)
        while pending:
            if _mixes_channels(reader := pending.pop()):
                return False
            if reader.has(Trait.MOVES | Trait.AFFINE) and entry and x.type.size == x.type.channels:
                pending += self._readers[reader]
        return True

    def _steps_of_line(self, line: Node) -> Steps:
        """All of a delay line has a step per channel, or none of it has."""
        is_kept = all(
            self._survey.has_channels(x) and (not moves(x) or x.op.keeps_channels(x))
            for x, owner in self._lines.items()
            if owner is line
        )
        return self._scheme.activation_steps if is_kept else "tensor"


def entry_of(x: Node) -> Node | None:
    """The float input that `x` is, perhaps in another layout."""
    while x.has(Trait.LAYOUT):
        x = x.inputs[0]
    return x if isinstance(x.op, Input) and x.is_float else None


def needs_one_step(reader: Node) -> bool:
    """Whether `reader` sums or compares across channels, and has no weights to absorb steps."""
    if reader.has(Trait.WEIGHTED):
        return not reader.inputs[1].is_float
    last = len(reader.inputs[0].shape) - 1
    return isinstance(reader.op, Softmax) or last in reader.op.mixed_axes(reader)


def _mixes_channels(reader: Node) -> bool:
    """Whether `reader` would make steps per channel vary along some other axis."""
    if isinstance(reader.op, Concat):
        return reader.op.keeps_channels(reader)
    is_flat = reader.type.size == reader.type.channels
    return reader.has(Trait.LAYOUT) and not (is_flat or reader.op.keeps_channels(reader))
