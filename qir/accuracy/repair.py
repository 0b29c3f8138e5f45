"""The loop that makes precision follow measurement.

A pipeline's rules give the first guess. If that falls short on samples that it did not fit, the
causes are found, and the pipeline runs again with overrides that buy the cheapest remedies.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from qir.accuracy.attribution import Attribution, attribute
from qir.accuracy.buying import cheapest, spare_room
from qir.accuracy.measurer import Measurement, Measurer
from qir.accuracy.remedies import Leeway, Remedy
from qir.errors import BudgetError, GraphError, UnsupportedError
from qir.ir import Floats, Graph, Trait
from qir.pipeline.context import Context, Override
from qir.pipeline.plan import Step
from qir.summary import operations


class Goal(NamedTuple):
    """For the worst output, in dB."""

    enough: float  # to leave a first guess as it is
    wanted: float  # of a repair

    def lowered(self, decibels: float) -> Goal:
        return Goal(*(max(each - decibels, USELESS) for each in self))


# 25 dB on new data takes 30 on a few dozen samples. In a large model wide kernels cost real time,
# and outputs have more elements to measure. A classifier keeps its top-1 far below that, and a deep
# one gathers noise from every layer, which no cheap repair removes.
_SMALL, _LARGE = Goal(30, 30), Goal(26, 26)
_LARGE_CLASSIFIER, _DEEP_CLASSIFIER = Goal(22, 26), Goal(16, 20)
# Held-out steps come from the very recordings that were fitted, so they flatter.
_STATEFUL = Goal(35, 35)
_LARGE_OPERATIONS, _DEEP_OPERATIONS = 1e6, 3e7
USELESS = 6  # dB: the error is half as large as the signal
_DECIBELS_PER_BIT = 4  # by which each bit under 8 lowers the goal, as it does the zoo's figures
_AIM_OVER, _LARGE_AIM_OVER = 3, 1.5  # dB past the goal, since what remedies gain is an estimate
_LEAST_GAIN = 0.5  # dB, for another run of the pipeline to be worth making, or keeping
_MOST_ROUNDS, _MOST_DEEP_ROUNDS, _MOST_IN_VAIN = 8, 3, 2

Options = Mapping[str, Mapping[str, Any]]  # by layer


@dataclass(frozen=True, eq=False)
class Attempt:
    """One run of the pipeline."""

    program: Graph
    context: Context  # with the overrides that made it, and what its passes found
    measured: Measurement
    options: Options = field(default_factory=dict)  # the repairs among those overrides
    reasons: Mapping[str, str] = field(default_factory=dict)  # for each layer's

    @property
    def overrides(self) -> tuple[Override, ...]:
        return _overrides(self.options)

    @cached_property
    def attribution(self) -> Attribution:
        return attribute(self.measured)


def default_goal(measurer: Measurer, program: Graph) -> Goal:
    """What the worst output of `program` can be expected to reach."""
    work = _work(measurer.reference)
    goal = _SMALL if work < _LARGE_OPERATIONS else _LARGE
    if goal is _LARGE and len(measurer.outputs) == 1 and measurer.class_scores:
        goal = _LARGE_CLASSIFIER if work < _DEEP_OPERATIONS else _DEEP_CLASSIFIER
    elif goal is _SMALL and measurer.reference.state:
        goal = _STATEFUL
    if (bits := _narrowest(program)) < _narrowest(measurer.reference):
        return goal.lowered(_DECIBELS_PER_BIT * max(8 - bits, 0))
    return goal


def is_small(graph: Graph) -> bool:
    return _work(graph) < _LARGE_OPERATIONS


def _work(graph: Graph) -> int:
    return sum(map(operations, graph.live_nodes))


def _narrowest(graph: Graph) -> int:
    layers = (node for node in graph.live_nodes if node.has(Trait.WEIGHTED))
    return min((x.type.dtype.bits for node in layers for x in node.inputs[:2]), default=32)


def repairable(steps: Sequence[Step]) -> frozenset[str]:
    """The options that repairs may set: those that every pass with a `repairable` allows."""
    allowed = [x.action.repairable for x in steps if hasattr(x.action, "repairable")]
    return frozenset.intersection(*allowed) if allowed else frozenset()


def leeway_of(source: Graph, steps: Sequence[Step], context: Context) -> Leeway:
    """What repairs of a pipeline may change: no width under 8, and nothing that the user set."""
    overrides = (*(override for step in steps for override in step.overrides), *context.overrides)
    context, options = replace(context, overrides=overrides), repairable(steps)
    pinned = set()
    for node, given in context.layer_options(source).items():
        keys = {"headroom" if key == "calibrator" else key for key in given}
        # An option holds for what the layer's block stores, wherever that block ends.
        while True:
            pinned |= {(name, key) for key in keys for name in (node.name, node.origin)}
            reader = source.sole_reader(node)
            if reader is None or reader.has(Trait.WEIGHTED):
                break
            node = reader
    return Leeway(source, options, frozenset(pinned), fewest_bits=8)


def repair(
    first: Attempt, make: Callable[[Context], Graph], goals: Goal, leeway: Leeway
) -> Attempt:
    """The best of `first` and its repairs. `make` runs the pipeline in a context."""
    if first.measured.worst_sqnr >= goals.enough:
        return first
    best = attempt = first
    goal, in_vain = goals.wanted, 0
    aim = goal + (_AIM_OVER if is_small(first.program) else _LARGE_AIM_OVER)
    for _ in range(_MOST_ROUNDS if _work(first.program) < _DEEP_OPERATIONS else _MOST_DEEP_ROUNDS):
        if not leeway.options or best.measured.worst_sqnr >= goal or in_vain == _MOST_IN_VAIN:
            break
        ratios, now = attempt.measured.ratios, replace(leeway, asked=attempt.options)
        program, found = attempt.measured.program, attempt.attribution
        bought, expected = cheapest(program, found, ratios, aim, now)
        if not bought or _gain(ratios, expected, aim) < _LEAST_GAIN:
            break
        rooms = {}
        if is_small(first.program):  # a large one would buy the noise back with wide layers
            rooms = spare_room(program, found, bought, expected, now)
        try:
            attempt = _retried(first, attempt, bought, rooms, make)
        except (BudgetError, GraphError, UnsupportedError) as error:
            first.context.reporter.note(f"a repair was given up: {error}")
            break
        # A round that gains nothing can still have uncovered the next cause, so it is built on.
        reached = attempt.measured.worst_sqnr >= goal
        if reached or _gain(best.measured.ratios, attempt.measured.ratios, goal) >= _LEAST_GAIN:
            best, in_vain = attempt, 0
        else:
            in_vain += 1
    return best


def _retried(
    first: Attempt,
    last: Attempt,
    bought: list[Remedy],
    rooms: Mapping[str, float],
    make: Callable[[Context], Graph],
) -> Attempt:
    fresh: dict[str, dict[str, Any]] = {layer: {"headroom": room} for layer, room in rooms.items()}
    reasons = dict(last.reasons)
    for remedy in bought:
        for layer, given in remedy.options.items():
            own = fresh.setdefault(layer, {})
            own |= {key: max(value, own.get(key, value)) for key, value in given.items()}
            reasons.setdefault(layer, str(remedy.cause))
    options = {
        layer: {**last.options.get(layer, {}), **fresh.get(layer, {})}
        for layer in (*reasons, *last.options, *fresh)
    }
    overrides = _overrides(options) + first.context.overrides
    context = replace(first.context, overrides=overrides, findings={}, files={})
    program = make(context)
    return Attempt(program, context, first.measured.measurer.measure(program), options, reasons)


def _overrides(options: Options) -> tuple[Override, ...]:
    return tuple(Override(given, layer) for layer, given in options.items())


def _gain(before: Floats, after: Floats, goal: float) -> float:
    """By how many dB the quantities came nearer to `goal`: on average, over those that were or are
    short of it, so that one that cannot be helped does not stop the help for another."""
    short = [np.maximum(10 * np.log10(x + 1e-30) + goal, 0) for x in (before, after)]
    return float((short[0] - short[1]).sum() / max(np.count_nonzero(short[0] + short[1]), 1))
