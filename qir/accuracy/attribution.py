"""The one attribution of error: which weights and tensors of a program cause that of its outputs.

Each tensor that the program stores is compared with what the source's layers give on the program's
own inputs. That difference is the tensor's own error, and it splits into clipping, rounding, and
what came before them: rounded weights, or integer arithmetic. Each part is then put into the
source, alone, and followed to the outputs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np

from qir.accuracy.measurer import Measurement
from qir.accuracy.pairing import Twin, is_stored, pair, stored_tensors
from qir.accuracy.quantities import sqnr
from qir.accuracy.running import inputs_for
from qir.accuracy.tracing import Tracer, as_values
from qir.ir import Array, Floats, Graph, Node, Stage, Trait, aligned
from qir.ops import Quantize, Rescale

BINS = 32
_FEWEST_SAMPLES, _MOST_SAMPLES = 2, 128
_WORK = 2e11  # multiply-accumulates for following all the errors: a few seconds
_FEWEST_FOLLOWED = 12
_WORST = 10.0  # noise over signal: beyond it, an output is no more useless than it already was


class Kind(StrEnum):
    WEIGHTS = "weights"  # their rounding
    ROUNDING = "rounding"  # of an activation or an input
    CLIPPING = "clipping"  # values beyond the range
    ARITHMETIC = "arithmetic"  # tables, and intermediate results


@dataclass(frozen=True, eq=False)
class Cause:
    kind: Kind
    tensor: Node  # of the program: the one whose own error this is a part of
    nodes: tuple[Node, ...]  # at fault: layers with weights, or rounded tensors
    noise: Floats  # for each quantity, over its signal
    share: float  # percent of all the error
    overshoot: float  # how many times its range the tensor's values reached
    unlikeness: float  # how many times less power its steps would have, with one per channel

    @property
    def layer(self) -> str:
        node = self.nodes[0]
        return node.name if self.kind is Kind.WEIGHTS else node.origin

    def __str__(self) -> str:
        node = self.nodes[0]
        bits = (node.inputs[1] if self.kind is Kind.WEIGHTS else node).type.dtype.bits
        tensor = f"input {self.layer!r}" if not node.inputs else f"the result of {self.layer!r}"
        return {
            Kind.WEIGHTS: f"the {bits}-bit weights of {self.layer!r}",
            Kind.ROUNDING: f"rounding {tensor} to {bits} bits",
            Kind.CLIPPING: f"values beyond the range of {tensor}",
            Kind.ARITHMETIC: f"the integer arithmetic of {self.tensor.origin!r}",
        }[self.kind]


@dataclass(frozen=True)
class Fidelity:
    """One stored tensor."""

    histogram: list[int]  # of stored values, from the least that the type holds to the greatest
    contribution: list[float]  # each channel's share of the tensor's peak magnitudes
    own_sqnr: float | None = None  # against the source's layers, given the program's own inputs
    cumulative_sqnr: float | None = None
    clipped: float | None = None  # percent of values beyond the range
    error_share: float | None = None  # percent of the outputs' error
    cause: str | None = None  # the kind that makes most of that


@dataclass(frozen=True)
class Attribution:
    samples: int
    layers: dict[str, Fidelity]  # by the program's names
    causes: list[Cause]  # the greatest first


@dataclass
class _Sums:
    """What the batches so far have shown of one tensor."""

    histogram: Array | int = 0
    peaks: Array | int = 0
    lo: Array | float = 0.0
    hi: Array | float = 0.0
    overshoot: float = 1.0
    # Powers of: the ideal values, their error, the source's values, their error.
    powers: Floats = field(default_factory=lambda: np.zeros(4))
    clipped: int = 0
    own: dict[Kind, float] = field(default_factory=dict)  # the power of each part of its error
    noise: dict[Kind, Floats] = field(default_factory=dict)  # and that at the outputs
    carried: dict[Kind, float] = field(default_factory=dict)  # and in the next state, relatively


def attribute(
    program: Graph,
    measured: Measurement,
    kinds: Collection[Kind] = tuple(Kind),
    work: float = _WORK,
) -> Attribution:
    """The causes of what was `measured` of `program`, on as many of those samples as about `work`
    multiply-accumulates allow."""
    return _Attributor(program, measured, kinds, work).run()


class _Attributor:
    def __init__(
        self, program: Graph, measured: Measurement, kinds: Collection[Kind], work: float
    ) -> None:
        self._measured, self._measurer = measured, measured.measurer
        self._kinds, self._work = kinds, work
        self._ours, self._theirs = Tracer(program), Tracer(self._measurer.reference)
        self._stored = stored_tensors(program)
        self._is_integer = program.stage is Stage.INTEGER  # else most tensors are exact floats
        self._sums: dict[Node, _Sums] = defaultdict(_Sums)
        self._twins: dict[Node, Twin] = {}
        self._skipped: set[tuple[Node, Kind]] | None = None

    def run(self) -> Attribution:
        samples = self._samples()
        size = min(self._ours.batch_size, self._theirs.batch_size)
        for batch in self._measurer.steps.subset(samples).batches(size):
            for tracer in (self._ours, self._theirs):
                tracer.feed(inputs_for(tracer.graph, batch.x))
            self._twins = self._twins or pair(self._ours, self._theirs)
            ideal = self._ideal()
            for node in self._stored:
                self._observe(node, ideal.get(node))
            self._follow_all(ideal, len(samples))
        causes = self._causes(len(samples))
        by_tensor = defaultdict(list)
        for cause in causes:
            by_tensor[cause.tensor].append(cause)
        layers = {x.name: self._fidelity(x, by_tensor[x], len(samples)) for x in self._stored}
        return Attribution(len(samples), layers, causes)

    def _samples(self) -> Array:
        """Half are those with the most error, which is often all in a few; the rest are random."""
        noise = self._measurer.quantities.relative(self._measured.noise).sum(1)
        errors = len(self._stored) * min(len(self._kinds), 2) / (1 if self._is_integer else 3)
        each = errors * self._theirs.trace_work(_MOST_SAMPLES) / _MOST_SAMPLES
        count = min(int(np.clip(self._work / each, _FEWEST_SAMPLES, _MOST_SAMPLES)), len(noise))
        worst, others = np.split(np.argsort(-noise, kind="stable"), [count // 2])
        others = np.random.default_rng(0).permutation(others)[: count - len(worst)]
        return np.sort(np.concatenate([worst, others]))

    def _ideal(self) -> dict[Node, Array]:
        """The reals of each paired tensor, when the source reads the program's wherever it can."""
        theirs = self._theirs
        paired = {twin.node: (node, twin) for node, twin in self._twins.items()}
        values, ideal = {x: theirs.values[x] for x in theirs.graph.inputs}, {}
        for x in (*theirs.graph.inputs, *theirs.layers):
            if x.inputs:
                values[x] = theirs.apply(x, values)
            if x in paired:
                node, twin = paired[x]
                actual, wanted = self._ours.reals(node), twin.kept(x.type.real(values[x]))
                # If the source fails on what it is given, the fault lies with what gave it that.
                ideal[node] = np.where(np.isfinite(wanted), wanted, actual)
                values[x] = as_values(x, twin.filled(actual, theirs.reals(x)))
        return ideal

    def _observe(self, node: Node, ideal: Array | None) -> None:
        sums, x = self._sums[node], self._ours.reals(node)
        sums.histogram = sums.histogram + _histogram(node, self._ours.values[node])
        by_channel = np.nan_to_num(np.abs(x)).reshape(len(x), -1, node.type.channels)
        sums.peaks = sums.peaks + by_channel.max(1).sum(0, np.float64)
        if ideal is None:
            return
        truth = self._truth(node)
        sums.powers += [_power(each) for each in (ideal, x - ideal, truth, x - truth)]
        rows = ideal.reshape(-1, node.type.channels)
        sums.lo, sums.hi = np.minimum(sums.lo, rows.min(0)), np.maximum(sums.hi, rows.max(0))
        if not node.is_float:
            lo, hi = _limits(node)
            half = node.type.step / 2
            sums.clipped += int(np.count_nonzero((ideal < lo - half) | (ideal > hi + half)))
            beyond = np.maximum(lo - ideal, ideal - hi) / np.maximum(np.maximum(-lo, hi), half)
            sums.overshoot = max(sums.overshoot, 1 + float(beyond.max()))

    def _truth(self, node: Node) -> Array:
        twin = self._twins[node]
        return twin.kept(self._theirs.reals(twin.node))

    def _follow_all(self, ideal: dict[Node, Array], samples: int) -> None:
        if self._skipped is None:
            # Following every error takes quadratic time, so a deep network has the worst only.
            sizes = {
                (node, kind): _power(error) / (_power(x) or 1)
                for node, x in ideal.items()
                for kind, error in self._errors(node, x)
            }
            count = max(int(self._work / self._theirs.trace_work(samples)), _FEWEST_FOLLOWED)
            self._skipped = set(sorted(sizes, key=sizes.__getitem__, reverse=True)[count:])
        progress, source = self._measurer.context.reporter.progress, self._theirs.graph
        for node, x in progress(ideal.items(), "tracing errors", len(ideal)):
            twin, sums = self._twins[node], self._sums[node]
            nothing = np.zeros((len(x), *twin.node.shape), np.float32)
            for kind, error in self._errors(node, x):
                sums.own[kind] = sums.own.get(kind, 0) + _power(error)
                if (node, kind) not in self._skipped:
                    errors = self._theirs.follow(twin.node, twin.filled(error, nothing))
                    carried = sum(
                        _power(errors.pop(name))
                        / (_power(self._theirs.reals(source.outputs[name])) or 1)
                        for name in errors.keys() - self._measurer.outputs.keys()
                    )
                    sums.carried[kind] = sums.carried.get(kind, 0) + carried
                    noise = self._measurer.quantities.noise(errors).sum(0) if errors else 0
                    sums.noise[kind] = sums.noise.get(kind, 0 * self._measured.ratios) + noise

    def _errors(self, node: Node, ideal: Array) -> Iterator[tuple[Kind, Array]]:
        for kind, error in self._own_errors(node, ideal):
            if kind in self._kinds and error.any():
                yield kind, error.astype(np.float32)

    def _own_errors(self, node: Node, ideal: Array) -> Iterator[tuple[Kind, Array]]:
        """They sum to the tensor's own error, but for what weights do on purpose."""
        actual = self._ours.reals(node)
        inside = before = ideal
        if node.is_float:
            before = actual
        else:
            lo, hi, step = *_limits(node), node.type.step
            beyond = (ideal < lo - step / 2) | (ideal > hi + step / 2)
            inside = np.where(beyond, np.clip(ideal, lo, hi), ideal)
            if (unrounded := self._unrounded(node)) is not None:
                # What rounds to an end of the range has not been clipped.
                before = np.clip(unrounded, np.minimum(lo, inside), np.maximum(hi, inside))
            elif node.inputs:  # as if it had rounded the ideal value, and then gone wrong
                before = inside + (actual - np.rint(inside / step) * step)
            else:
                before = inside
            yield Kind.CLIPPING, inside - ideal
            yield Kind.ROUNDING, actual - before
        error = before - inside
        if not any(x.has(Trait.WEIGHTED) for x in self._block(node)):
            yield Kind.ARITHMETIC, error
        elif power := _power(error):
            # Weights may be fitted to undo the error of their input. That part does no harm.
            undone = -float(np.nan_to_num(np.vdot(error, ideal - self._truth(node))))
            yield Kind.WEIGHTS, error * np.sqrt(1 - np.clip(undone / power, 0, 1))

    def _unrounded(self, node: Node) -> Array | None:
        op, values = node.op, self._ours.values
        if isinstance(op, Quantize):
            return self._ours.reals(node.inputs[0])
        if not isinstance(op, Rescale):
            return None
        operands = aligned(*(values[x] for x in node.inputs), values[node])[:-1]
        products = (x * m.astype(np.float64) for x, m in zip(operands, op.multipliers, strict=True))
        return np.asarray((sum(products) + op.bias) * (node.type.step / 2.0**op.shift))

    def _block(self, node: Node) -> list[Node]:
        """The program's layers between `node` and the paired tensors before it, last first."""
        block, pending = {node: None}, [node]
        while pending:
            fresh = [x for x in pending.pop().variables if x not in self._twins and x not in block]
            block |= dict.fromkeys(fresh)
            pending += fresh
        return list(block)

    def _causes(self, samples: int) -> list[Cause]:
        relative = self._measurer.quantities.relative
        own = {
            (node, kind): power / (sums.powers[0] or power)
            for node, sums in self._sums.items()
            for kind, power in sums.own.items()
            if power
        }
        followed = {
            (node, kind): np.minimum(relative(noise / samples), _WORST)
            for node, kind in own
            if (noise := self._sums[node].noise.get(kind)) is not None
        }
        if not followed:
            return []
        # An error that was not followed is taken to reach the outputs as the others typically do.
        gain = np.median([noise / own[key] for key, noise in followed.items()], 0)
        found = [(*key, followed.get(key, gain * size)) for key, size in own.items()]
        measured = np.minimum(self._measured.ratios, _WORST)
        # One step shows what enters the state. What builds up there is shared out in proportion.
        if carried := sum(sum(sums.carried.values()) for sums in self._sums.values()):
            built_up = np.maximum(measured - sum(noise for _, _, noise in found), 0) / carried
            found = [(x, k, n + built_up * self._sums[x].carried.get(k, 0)) for x, k, n in found]
        # Errors do not add up exactly, so they are scaled to what the whole program was seen to do.
        total = np.sum([noise for _, _, noise in found], 0)
        scale = np.divide(measured, total, np.zeros_like(measured), where=total > 0)
        causes = []
        for node, kind, noise in found:
            if share := float((noise * scale).sum() / (measured.sum() or 1)):
                block, sums = self._block(node)[1:], self._sums[node]
                weighted = [x for x in (node, *block) if x.has(Trait.WEIGHTED)]
                parts = [x for x in block if is_stored(x) and not x.is_float]
                nodes = {Kind.WEIGHTS: weighted + parts, Kind.ARITHMETIC: parts}.get(kind)
                facts = noise * scale, 100 * share, sums.overshoot, _unlikeness(node, sums)
                causes.append(Cause(kind, node, tuple(nodes or [node]), *facts))
        return sorted(causes, key=lambda cause: -cause.share)

    def _fidelity(self, node: Node, causes: list[Cause], samples: int) -> Fidelity:
        sums = self._sums[node]
        histogram = list(map(int, np.ravel(sums.histogram)))
        contribution = list(map(float, np.ravel(sums.peaks) / (np.sum(sums.peaks) or 1)))
        if node not in self._twins:
            return Fidelity(histogram, contribution)
        return Fidelity(
            histogram,
            contribution,
            own_sqnr=sqnr(*map(float, sums.powers[:2])),
            cumulative_sqnr=sqnr(*map(float, sums.powers[2:])),
            clipped=None if node.is_float else 100 * int(sums.clipped) / (samples * node.type.size),
            error_share=sum((x.share for x in causes), 0.0),
            cause=causes[0].kind.value if causes else None,
        )


def _power(x: Array) -> float:
    return float(np.nan_to_num(np.square(x, dtype=np.float64).sum(), nan=1e300, posinf=1e300))


def _limits(node: Node) -> tuple[Floats, Floats]:
    """The least and the greatest real that an integer tensor can hold."""
    kind = node.type
    lo, hi = kind.dtype.lo, kind.dtype.hi
    if isinstance(node.op, Quantize | Rescale):
        lo, hi = node.op.stored_limits(node)
    return (lo - kind.zero) * kind.step, (hi - kind.zero) * kind.step


def _unlikeness(node: Node, sums: _Sums) -> float:
    spans = np.ravel(np.subtract(sums.hi, sums.lo))
    if node.type.step.ndim or not spans.any():
        return 1.0
    return float(np.exp(2 * np.log(spans.max() / spans[spans > 0]).mean()))


def _histogram(node: Node, values: Array) -> Array:
    if node.is_float:
        return np.histogram(values[np.isfinite(values)].astype(np.float64), BINS)[0]
    dtype = node.type.dtype
    levels = dtype.hi - dtype.lo + 1
    bins = min(BINS, 2**dtype.bits)
    places = (node.type.stored(values).ravel().astype(np.float64) - dtype.lo) * (bins / levels)
    return np.bincount(places.astype(np.intp).clip(0, bins - 1), minlength=bins)
