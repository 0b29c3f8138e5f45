"""The one attribution of error: which weights and tensors of a program cause that of its outputs.

Each part of each tensor's own error is put into the source, alone, and followed to the outputs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from qir.accuracy.comparison import Comparison, Kind, power
from qir.accuracy.fidelity import Fidelity, Tally
from qir.accuracy.measurer import Measurement
from qir.accuracy.pairing import is_stored
from qir.ir import Array, Floats, Graph, Ints, Node, Trait

_FEWEST_SAMPLES, _MOST_SAMPLES = 2, 128
_WORK = 2e11  # multiply-accumulates for following all the errors: a few seconds
_FEWEST_FOLLOWED = 12
_WORST = 10.0  # noise over signal: beyond it, an output is no more useless than it already was

_Error: TypeAlias = tuple[Node, Kind]


@dataclass(frozen=True, eq=False)
class Cause:
    """One kind of error in one tensor, and its part in the error of the outputs."""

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
class Attribution:
    samples: int
    layers: dict[str, Fidelity]  # by the program's names
    causes: list[Cause]  # the greatest first


def attribute(
    program: Graph,
    measured: Measurement,
    kinds: Collection[Kind] = tuple(Kind),
    work: float = _WORK,
) -> Attribution:
    """The causes of what was `measured` of `program`, on as many of those samples as about `work`
    multiply-accumulates allow."""
    batch = Comparison(program, measured.measurer.reference)
    # A tensor's weights and its rounding are each followed; clipping is rare.
    errors = sum(not x.is_float or x.has(Trait.WEIGHTED) for x in batch.stored) * min(len(kinds), 2)
    each = max(errors, 1) * batch.theirs.trace_work(_MOST_SAMPLES) / _MOST_SAMPLES
    samples = _telling(measured, int(np.clip(work / each, _FEWEST_SAMPLES, _MOST_SAMPLES)))
    most = max(int(work / batch.theirs.trace_work(len(samples))), _FEWEST_FOLLOWED)
    tallies = {node: Tally(node) for node in batch.stored}
    effects = _Effects(batch, measured, kinds, most)
    for x, _ in measured.measurer.steps.subset(samples).batches(batch.batch_size):
        batch.feed(x)
        effects.add()
        for tally in tallies.values():
            tally.add(batch)

    whole = float(np.minimum(measured.ratios, _WORST).sum())
    causes, by_tensor = [], defaultdict(list)
    for (node, kind), noise in effects.noises(tallies, len(samples)).items():
        if noise.any():
            facts = 100 * float(noise.sum()) / whole, tallies[node].overshoot
            nodes = _at_fault(kind, batch.block(node))
            causes.append(Cause(kind, node, nodes, noise, *facts, tallies[node].unlikeness))
    causes.sort(key=lambda cause: -cause.share)
    for cause in causes:
        by_tensor[cause.tensor].append(cause)
    layers = {
        node.name: tally.fidelity(
            sum((x.share for x in own), 0.0), own[0].kind.value if own else None
        )
        for node, tally in tallies.items()
        for own in [by_tensor[node]]
    }
    return Attribution(len(samples), layers, causes)


def _telling(measured: Measurement, count: int) -> Ints:
    """Samples, of which half have the most error, as that is often all in a few."""
    noise = measured.measurer.quantities.relative(measured.noise).sum(1)
    worst, others = np.split(np.argsort(-noise, kind="stable"), [count // 2])
    others = np.random.default_rng(0).permutation(others)[: count - len(worst)]
    return np.sort(np.concatenate([worst, others]))


def _at_fault(kind: Kind, block: list[Node]) -> tuple[Node, ...]:
    weighted = [x for x in block if x.has(Trait.WEIGHTED)]
    parts = [x for x in block[1:] if is_stored(x) and not x.is_float]
    return tuple({Kind.WEIGHTS: weighted + parts, Kind.ARITHMETIC: parts}.get(kind) or block[:1])


class _Effects:
    """Sums, over batches, what each error does to the outputs."""

    def __init__(
        self, batch: Comparison, measured: Measurement, kinds: Collection[Kind], most: int
    ) -> None:
        self._batch, self._measured, self._kinds, self._most = batch, measured, kinds, most
        self._skipped: set[_Error] | None = None
        self._own: dict[_Error, float] = defaultdict(float)  # its power in its tensor
        self._noise: dict[_Error, Floats] = defaultdict(lambda: np.zeros_like(measured.ratios))
        self._carried: dict[_Error, float] = defaultdict(float)  # in the next state, relatively

    def add(self) -> None:
        batch, measurer = self._batch, self._measured.measurer
        if self._skipped is None:
            # Following every error takes quadratic time, so a deep network has the largest only.
            sizes = {
                (node, kind): power(error) / (power(ideal) or 1)
                for node, ideal in batch.ideal.items()
                for kind, error in self._errors(node)
            }
            self._skipped = set(sorted(sizes, key=sizes.__getitem__, reverse=True)[self._most :])
        for node in measurer.context.reporter.progress(batch.ideal, "tracing", len(batch.ideal)):
            for kind, error in self._errors(node):
                self._own[node, kind] += power(error)
                if (node, kind) in self._skipped:
                    continue
                errors = batch.follow(node, error)
                for name in sorted(errors.keys() - measurer.outputs.keys()):
                    state = batch.theirs.reals(measurer.reference.outputs[name])
                    self._carried[node, kind] += power(errors.pop(name)) / (power(state) or 1)
                self._noise[node, kind] += measurer.quantities.noise(errors).sum(0) if errors else 0

    def _errors(self, node: Node) -> Iterator[tuple[Kind, Array]]:
        found = self._batch.own_errors(node)
        return ((kind, error) for kind, error in found if kind in self._kinds and error.any())

    def noises(self, tallies: dict[Node, Tally], samples: int) -> dict[_Error, Floats]:
        """Each error's part of each quantity's measured ratio of noise to signal."""
        relative = self._measured.measurer.quantities.relative
        sizes = {key: x / (tallies[key[0]].signal or x) for key, x in self._own.items() if x}
        followed = {
            key: np.minimum(relative(noise / samples), _WORST)
            for key, noise in self._noise.items()
            if key in sizes
        }
        if not followed:
            return {}
        # An error that was not followed is taken to reach the outputs as the others typically do.
        gain = np.median([noise / sizes[key] for key, noise in followed.items()], 0)
        noises = {key: followed.get(key, gain * size) for key, size in sizes.items()}
        measured = np.minimum(self._measured.ratios, _WORST)
        # One step shows what enters the state. What builds up there is shared out in proportion.
        if carried := sum(self._carried.values()):
            built_up = np.maximum(measured - sum(noises.values()), 0) / carried
            noises = {key: noise + built_up * self._carried[key] for key, noise in noises.items()}
        # Errors do not add up exactly, so they are scaled to what the whole program was seen to do.
        total = np.sum(list(noises.values()), 0)
        scale = np.divide(measured, total, np.zeros_like(measured), where=total > 0)
        return {key: noise * scale for key, noise in noises.items()}
