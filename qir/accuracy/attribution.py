"""The one attribution of error: which weights and tensors of a program cause that of its outputs.

Each part of each tensor's own error is put into the source, alone, and followed to the outputs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from qir.accuracy.comparison import Comparison, Kind, power
from qir.accuracy.fidelity import Fidelity, Tally
from qir.accuracy.measurer import Measurement
from qir.ir import Array, Floats, Ints, Node, Trait
from qir.ops import Quantize, Rescale

_FEWEST_SAMPLES, _MOST_SAMPLES = 2, 128
_WORK = 2e11  # multiply-accumulates for following all the errors: a few seconds
_FEWEST_FOLLOWED = 48
_WORST = 10.0  # noise over signal: beyond it, an output is no more useless than it already was

_Error: TypeAlias = tuple[Node, Kind]
_Group: TypeAlias = tuple[_Error, ...]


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
    measured: Measurement,
    kinds: Collection[Kind] = tuple(Kind),
    work: float = _WORK,
) -> Attribution:
    """The causes of what was `measured` of a program, on as many of those samples as about `work`
    multiply-accumulates allow."""
    batch = Comparison(measured.program, measured.measurer.reference)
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
    # A step of one marks a count or an exponent, which is exact.
    parts = [
        x for x in block[1:] if isinstance(x.op, Rescale | Quantize) and (x.type.step != 1).any()
    ]
    return tuple({Kind.WEIGHTS: weighted + parts, Kind.ARITHMETIC: parts}.get(kind) or block[:1])


class _Effects:
    """Sums, over batches, what each error does to the outputs.

    Following every error alone takes quadratic time. So in a deep network neighbours are followed
    together, and the group that does most harm is halved again and again (adaptive group testing).
    """

    def __init__(
        self, batch: Comparison, measured: Measurement, kinds: Collection[Kind], most: int
    ) -> None:
        self._batch, self._measured, self._kinds, self._most = batch, measured, kinds, most
        self._errors: dict[_Error, Array] = {}  # of the present batch
        self._own: dict[_Error, float] = defaultdict(float)  # the power of each, in its tensor
        # For each group: its noise in each quantity, and last, what it puts into the next state.
        self._totals: dict[_Group, Floats] = {}

    def add(self) -> None:
        self._errors = {
            (node, kind): error.astype(np.float32)
            for node in self._batch.ideal
            for kind, error in self._batch.own_errors(node)
            if kind in self._kinds and error.any()
        }
        fresh = tuple(key for key in self._errors if key not in self._own)
        for key, error in self._errors.items():
            self._own[key] += power(error)
        for group, total in self._totals.items():
            total += self._effect(group)
        self._totals |= self._grouped(fresh) if fresh else {}

    def _grouped(self, errors: _Group) -> dict[_Group, Floats]:
        progress = self._measured.measurer.context.reporter.progress
        if len(errors) <= self._most:
            return {(x,): self._effect((x,)) for x in progress(errors, "tracing", len(errors))}
        groups = {errors: np.ones(1)}
        for _ in progress(range(self._most // 2), "tracing", self._most // 2):
            worst = max((x for x in groups if len(x) > 1), key=lambda x: groups[x].sum())
            del groups[worst]
            halves = worst[: len(worst) // 2], worst[len(worst) // 2 :]
            groups |= {half: self._effect(half) for half in halves}
        return groups

    def _effect(self, group: _Group) -> Floats:
        batch, measurer = self._batch, self._measured.measurer
        errors = batch.follow((key[0], self._errors[key]) for key in group if key in self._errors)
        effect = np.zeros(len(measurer.quantities) + 1)
        for name in sorted(errors.keys() - measurer.outputs.keys()):
            state = batch.theirs.reals(measurer.reference.outputs[name])
            effect[-1] += power(errors.pop(name)) / (power(state) or 1)
        if errors:
            effect[:-1] = measurer.quantities.relative(measurer.quantities.noise(errors).sum(0))
        return effect

    def noises(self, tallies: dict[Node, Tally], samples: int) -> dict[_Error, Floats]:
        """Each error's part of each quantity's measured ratio of noise to signal."""
        effects: dict[_Error, Floats] = {}
        for group, total in self._totals.items():
            sizes = np.array([self._own[key] / (tallies[key[0]].signal or 1) for key in group])
            shares = (sizes + 1e-300) / (sizes + 1e-300).sum()
            each = np.outer(shares, np.minimum(total / samples, _WORST))
            effects |= dict(zip(group, each, strict=True))
        if not effects:
            return {}
        noises, carried = np.split(np.array(list(effects.values())), [-1], 1)
        measured = np.minimum(self._measured.ratios, _WORST)
        # One step shows what enters the state. What builds up there is shared out in proportion.
        if carried.any():
            noises += np.maximum(measured - noises.sum(0), 0) * carried / carried.sum()
        # Errors do not add up exactly, so they are scaled to what the whole program was seen to do.
        noises *= measured / np.where(noises.any(0), noises.sum(0), 1)
        return dict(zip(effects, noises, strict=True))
