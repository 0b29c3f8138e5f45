"""The check that ends every compilation: measure, repair, and tell the user what came of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qir.accuracy.measurer import Measurer
from qir.accuracy.misfed import misfed
from qir.accuracy.quantities import FEWEST_SAMPLES
from qir.accuracy.remedies import Advice, Leeway, Price, advise, spell_options
from qir.accuracy.repair import USELESS, Attempt, Goal, default_goal, is_small, repair
from qir.accuracy.scores import OutputScore, Scores
from qir.display import html_table
from qir.errors import AccuracyError
from qir.ir import Graph, Trait
from qir.pipeline.context import Context
from qir.summary import estimate_cost, operations

_FAIR, _GOOD = 25, 27  # dB: on new samples; and on a few, to be sure of that
_UNREPAIRED = 10  # dB less are expected of a pipeline that settles its own widths, as `mixed` does
_UNREFINED = 6  # dB less of a large model that is not refined: its repair would cost far more time
_MOST_TRACED = 1e8  # elements in all the tensors of one sample; tracing more takes over 3 GB
_SHOWN_REPAIRS = 4


@dataclass(frozen=True)
class Repair:
    layer: str
    options: dict[str, Any]  # as in a `[[layers]]` table
    cause: str


@dataclass(frozen=True)
class Accuracy:
    """What `compile` measured of its result. Figures are dB about the mean."""

    samples: int
    held_out: bool  # whether the passes never saw those samples
    worst_sqnr: float
    outputs: list[OutputScore]
    goal: float
    first_guess: float  # the worst figure before any repair
    repairs: list[Repair]
    cost: Price  # of the repairs
    cause: Advice | None  # of most of the error, if the program falls short

    def describe(self) -> Iterator[tuple[str, str]]:
        """Lines of a summary, each with its heading."""
        (figure,) = Scores(self.samples, outputs=self.outputs).describe()
        kind = "held-out" if self.held_out else "calibration"
        yield "checked", f"{figure}, on {self.samples:,} {kind} sample{'s' * (self.samples > 1)}"
        if self.repairs:
            shown = [f"{x.layer} ({spell_options(x.options)})" for x in self.repairs]
            if len(shown) > _SHOWN_REPAIRS + 1:
                shown[_SHOWN_REPAIRS:] = [f"and {len(shown) - _SHOWN_REPAIRS} more layers"]
            yield "repaired", f"from {self.first_guess:.1f} dB: {', '.join(shown)}"
            yield "at a cost", f"of {self.cost}"

    def _repr_html_(self) -> str:
        outputs = Scores(self.samples, outputs=self.outputs)._repr_html_()
        return outputs + self.repairs_html() * bool(self.repairs)

    def repairs_html(self) -> str:
        rows = [(x.layer, spell_options(x.options), x.cause) for x in self.repairs]
        caption = f"From {self.first_guess:.1f} to {self.worst_sqnr:.1f} dB, for {self.cost}."
        return html_table(caption, ("layer", "repair", "for"), rows)


@dataclass(frozen=True)
class Check:
    measurer: Measurer
    held_out: bool
    leeway: Leeway
    goal: float | None  # None for the default, and 0 to keep the first guess in silence
    refuses: bool  # whether a useless program is an error, rather than a warning
    refined: bool  # whether the pipeline spends time on accuracy

    def run(
        self, program: Graph, context: Context, make: Callable[[Context], Graph]
    ) -> tuple[Attempt, Accuracy]:
        """`program`, which `make` gave in `context`, or its best repair. A draft is finished."""
        first = Attempt(program, context, self.measurer.measure(program))
        goals, reporter = self._goals(program), context.reporter
        if fault := misfed(self.measurer):
            reporter.warn(
                f"the model's output {fault}, so they are probably not what it expects: check "
                "--scale, --mean and --std, and that the samples differ"
            )
        # Repairs for the wrong samples would be wasted, and in a large model they take long.
        is_huge = (
            sum(x.type.size for x in self.measurer.reference.nodes if x.variables) > _MOST_TRACED
        )
        is_wasted = self.goal is None and (is_huge or (fault and not is_small(program)))
        best = first if is_wasted else repair(first, make, goals, self.leeway)
        if context.draft:
            own = replace(best.context, draft=False, findings={}, files={})
            program = make(own)
            best = replace(
                best, program=program, context=own, measured=self.measurer.measure(program)
            )
        reached, cause = best.measured.worst_sqnr, None
        if reached < (goals.enough if self.goal is not None else min(goals.enough, _GOOD)):
            cause = None if is_wasted else self._cause(best)
            complaint = f"{best.measured.worst} has an SQNR of only {reached:.1f} dB"
            complaint += f": {cause}" if cause else ""
            complaint += "; so large a model is repaired only to a --goal" * (is_huge and not cause)
            is_sure = not fault and len(self.measurer.data) >= FEWEST_SAMPLES
            if self.refuses and is_sure and reached < USELESS:
                raise AccuracyError(
                    f"the program is useless, as {complaint}. Cut the model before that layer with "
                    "--outputs, or give --goal 0 to have the program as it is"
                )
            reporter.warn(complaint)
        elif self.goal is None and self.refuses and reached < _FAIR:
            reporter.note(
                f"an SQNR of {reached:.1f} dB is usual for so large a classifier; --report shows "
                "where the error arises, and --goal buys more"
            )
        repairs = [
            Repair(x, dict(given), best.reasons.get(x, "new samples beyond the range"))
            for x, given in best.options.items()
        ]
        return best, Accuracy(
            samples=len(self.measurer.data),
            held_out=self.held_out,
            worst_sqnr=reached,
            outputs=best.measured.output_scores,
            goal=max(goals.enough, 0),
            first_guess=first.measured.worst_sqnr,
            repairs=repairs,
            cost=_growth(first.program, best.program) if repairs else Price(),
            cause=cause,
        )

    def _goals(self, program: Graph) -> Goal:
        if self.goal is not None:
            return Goal(*[self.goal or -np.inf] * 2)
        goals = default_goal(self.measurer, program)
        if not self.leeway.options:
            return goals.lowered(_UNREPAIRED)
        return goals if self.refined or is_small(program) else goals.lowered(_UNREFINED)

    def _cause(self, attempt: Attempt) -> Advice | None:
        """What harms the worst quantity most, with what the user could still do about it."""
        ratios = attempt.measured.ratios
        worst = int(ratios.argmax())
        cause = max(attempt.attribution.causes, key=lambda x: x.noise[worst], default=None)
        if cause is None or not cause.noise[worst]:
            return None
        whole = sum(each.noise[worst] for each in attempt.attribution.causes)
        cause = replace(cause, share=100 * cause.noise[worst] / max(whole, min(ratios[worst], 1)))
        leeway = Leeway(self.leeway.source, asked=attempt.options)
        return advise(attempt.measured.program, [cause], ratios, leeway)[0]


def _growth(before: Graph, after: Graph) -> Price:
    def price(graph: Graph) -> tuple[int, int, int]:
        layers = (node for node in graph.live_nodes if node.has(Trait.WEIGHTED))
        wide = (x for x in layers if any(operand.type.dtype.bits > 8 for operand in x.inputs[:2]))
        cost = estimate_cost(graph)
        return cost.weight_bytes, cost.arena_bytes, sum(map(operations, wide))

    return Price(*(max(new - old, 0) for old, new in zip(price(before), price(after), strict=True)))
