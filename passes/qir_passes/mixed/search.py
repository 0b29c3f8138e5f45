"""The evaluator that all strategies share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from qir import Context, Cost, Override
from qir.accuracy import Attempt, Goal, default_goal, leeway_of, repair
from qir.data import Dataset
from qir.errors import PipelineError, unknown
from qir.ir import Graph, Stage
from qir.pipeline import plan
from qir_passes.mixed.judge import Judge, Verdict
from qir_passes.mixed.limits import Limits
from qir_passes.mixed.probe import Probe
from qir_passes.mixed.requantize import can_round, weight_bits

Widths: TypeAlias = Mapping[str, int]  # bits, by layer name

MOST_BITS = 16  # that qir rounds to; a fixed-point network can bring more


@dataclass(frozen=True, eq=False)
class Trial:
    """The finished program for some widths. It is counted and run only when someone asks."""

    search: Search
    weights: Widths
    activations: Widths
    context: Context  # with the overrides that made it, and what its passes found
    program: Graph

    @cached_property
    def cost(self) -> Cost:
        return self.context.target.cost(self.program)

    @cached_property
    def verdict(self) -> Verdict:
        return self.search.judge.verdict(self.search.judge.measurer.measure(self.program))

    def describe_size(self) -> str:
        parts = [f"{self.cost.weight_bytes:,} B of weights ({_census(self.weights)})"]
        narrowed = f" ({_census(self.activations)})" if self.activations else ""
        return " and ".join([*parts, f"{self.cost.arena_bytes:,} B of arena{narrowed}"])

    def describe_accuracy(self) -> str:
        drop, sqnr = self.verdict.measured
        unit = self.search.judge.unit
        lost = f"a drop of {drop:#.3g} {unit} and " if unit else ""
        return f"{lost}an SQNR of {sqnr:.1f} dB"


def _census(widths: Widths) -> str:
    counts = sorted(Counter(widths.values()).items())
    return (
        ", ".join(f"{count} at {bits} bits" for bits, count in counts) or "no layer to choose for"
    )


class Search:
    """The layers whose widths are open, estimates for each, and real programs for any choice."""

    def __init__(
        self, source: Graph, context: Context, then: str, limits: Limits, low: int, high: int
    ) -> None:
        context = replace(context, draft=True)
        self.source, self.context, self.then, self.low = source, context, then, low
        self.limits = limits
        self.pipeline = then if source.stage is Stage.FLOAT else f"requantize(then=[{then}])"
        self.data: Dataset = context.eval or context.calibration("mixed", source)
        self.judge = Judge(source, self.data, context, limits)
        self.trials: dict[object, Trial] = {}
        _check_names(source, context)
        pinned = context.layer_options(source)
        # The most bits that each layer may have, in the order of the network.
        self.widest: Widths = {
            node.name: bits
            for node in source.live_nodes
            if can_round(node) and "weights" not in pinned.get(node, {})
            for bits in [high if node.inputs[1].is_float else weight_bits(node)]
            if bits > low or node.inputs[1].is_float
        }
        self.repaired: Mapping[str, str] = {}  # the cause, by layer
        if source.stage is Stage.FLOAT and context.goal != 0:
            self._repair()

    def _repair(self) -> None:
        """Mend what no width of the weights could, and keep that for every trial."""
        context, measurer = self.context, self.judge.measurer
        leeway = leeway_of(self.source, plan(self.then, context.registry, Stage.FLOAT), context)
        searched = {"weights"} if self.limits.arena_bytes is None else {"weights", "activations"}
        widest = self.trial({})
        first = Attempt(widest.program, widest.context, measurer.measure(widest.program))
        goals = [context.goal] * 2 if context.goal else default_goal(measurer, first.program)
        best = repair(
            first,
            lambda context: context.run(self.source, self.pipeline),
            Goal(*(max(x, self.limits.min_sqnr or 0) for x in goals)),
            replace(leeway, options=leeway.options - searched),
        )
        if best is not first:
            self.context = replace(context, overrides=best.overrides + context.overrides)
            self.trials, self.repaired = {}, best.reasons

    @cached_property
    def probe(self) -> Probe:
        return Probe(self.source, list(self.widest), self.then, self.data, self.context)

    def loss(self, layer: str, bits: int) -> float:
        """An estimate of the noise that the layer's weights add to the outputs. Losses add up."""
        return self.probe.loss(layer, bits)

    def choices(self, layer: str) -> dict[int, int]:
        """The bytes of the layer's weights at each width worth having, rising: where the target
        packs 3 bits as it does 4, there is no 3."""
        sizes: dict[int, int] = {}
        for bits in (bits for bits in reversed(self._uniform) if bits <= self.widest[layer]):
            if (size := self._bytes(layer, bits)) < min(sizes.values(), default=size + 1):
                sizes[bits] = size
        return dict(sorted(sizes.items()))

    def weight_bytes(self, weights: Widths) -> int:
        """An estimate for the whole program, layers that are not searched included."""
        saved = (self._bytes(x, top) - self._bytes(x, weights[x]) for x, top in self.widest.items())
        return self._uniform[max(self._uniform)].weight_bytes - sum(saved)

    def _bytes(self, layer: str, bits: int) -> int:
        cost = self._uniform[bits].layers.get(layer)
        return cost.weight_bytes if cost else 0

    @cached_property
    def _uniform(self) -> dict[int, Cost]:
        tops = {self.low, *self.widest.values()}
        widths = sorted(tops.union(range(self.low, min(max(tops), MOST_BITS) + 1)))
        return {
            bits: self.probe.cost({x: min(bits, top) for x, top in self.widest.items()}, {})
            for bits in self.context.reporter.progress(widths, "counting bytes", len(widths))
        }

    def trial(self, weights: Widths, activations: Widths | None = None) -> Trial:
        """The program in which layers have these widths; those left out have their widest."""
        if strange := [name for name in weights if name not in self.widest]:
            raise PipelineError(unknown("layer to choose a width for", strange[0], self.widest))
        weights = {name: int(weights.get(name, top)) for name, top in self.widest.items()}
        activations = dict(activations or {})
        key = tuple(weights.values()), tuple(sorted(activations.items()))
        if key not in self.trials:
            options = {
                name: {"weights": bits} for name, bits in weights.items() if bits <= MOST_BITS
            }
            for name, bits in activations.items():
                options.setdefault(name, {})["activations"] = bits
            chosen = (Override(given, name) for name, given in options.items())
            overrides = (*chosen, *self.context.overrides)
            context = replace(self.context, overrides=overrides, findings={}, files={})
            program = context.run(self.source, self.pipeline)
            if program.stage is not Stage.INTEGER:
                raise PipelineError(
                    f"mixed needs then= to leave an integer program, but {self.then!r} stops at "
                    f"the {program.stage} stage; end it with lower"
                )
            self.trials[key] = Trial(self, weights, activations, context, program)
        return self.trials[key]

    def finished(self, trial: Trial) -> Trial:
        """`trial` with the slow passes that drafts leave out, unless it then breaks a limit."""
        steps = plan(self.then, self.context.registry, Stage.FLOAT)
        if not any(step.action.polishes for step in steps):
            return trial
        context = replace(trial.context, draft=False, findings={}, files={})
        final = replace(trial, context=context, program=context.run(self.source, self.pipeline))
        limits = self.limits
        is_short = limits.allow(trial.verdict.measured) and not limits.allow(final.verdict.measured)
        return trial if is_short or any(limits.excess(final.cost)) else final


def _check_names(source: Graph, context: Context) -> None:
    """A width pinned to a misspelt layer would otherwise be searched in silence."""
    names = [node.name for node in source.nodes if not node.is_constant]
    for override in context.overrides:
        if "weights" in override.options and override.name and not override.layers(source):
            raise PipelineError(f"in [[layers]]: {unknown('layer', override.name, names)}")
