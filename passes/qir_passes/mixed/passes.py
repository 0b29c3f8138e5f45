"""The `mixed` pass, and all else that this package registers."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from qir import Context, Pass, Strategy
from qir.errors import PipelineError, PluginError
from qir.ir import Graph, Stage
from qir.pipeline import Size, check_writable, options_of, spell_component
from qir_passes.mixed.fitting import best_within, smallest_accurate, unmet
from qir_passes.mixed.limits import Limits
from qir_passes.mixed.requantize import Requantize
from qir_passes.mixed.results import front, replay_config
from qir_passes.mixed.search import MOST_BITS, Search, Trial
from qir_passes.mixed.strategies.by_loss import Budget, Raise
from qir_passes.mixed.strategies.drift import Drift
from qir_passes.quantization.scheme import option

_STRATEGY_OPTIONS = ("count", "spare_first", "statistic", "cycles", "checkpoints")


@dataclass(frozen=True)
class Mixed(Pass):
    """Choose a width for each layer, to fit a limit on accuracy or on memory.

    With a limit on memory, the result is the most accurate program that fits; with limits on
    accuracy alone, the smallest that holds them. Every limit is checked on the finished program.
    """

    name = "mixed"
    leaves = Stage.INTEGER

    by: str = option("budget", "how widths are chosen: budget, raise or drift", kind="strategy")
    max_drop: float | None = option(None, "the most points of top-1, or of agreement, to lose")
    min_sqnr: float | None = option(None, "the least SQNR against the source, in dB")
    weight_bytes: Size | None = option(None, "the most bytes of weights, as the target packs them")
    arena_bytes: Size | None = option(None, "the most bytes of arena")
    low: int | None = option(None, "the fewest bits for weights: 4 for drift, and otherwise 2")
    high: int = option(8, "the most bits for weights that are still float")
    then: str = option("int8", "the pipeline that makes a program of the widths", kind="pipeline")
    margin: float | None = option(1.0, "standard errors to allow for new data; none trusts --eval")
    sweep: int | None = option(None, "print accuracy against size, at this many sizes")
    save: Path | None = option(None, "a .toml file for the widths, which -c replays")
    count: int | None = option(None, "for drift: how many layers to lower, in place of a search")
    spare_first: bool | None = option(None, "for drift: leave out the layer that moves least")
    statistic: Literal["distance", "harm"] | None = option(None, "for drift: what ranks the layers")
    cycles: int | None = option(None, "for drift: how many times training goes through its samples")
    checkpoints: tuple[Path, ...] | None = option(None, "for drift: files of weights to compare")

    def __post_init__(self) -> None:
        least = {"max_drop": 0, "weight_bytes": 1, "arena_bytes": 1, "margin": 0, "sweep": 2}
        for name, bound in least.items():
            if (value := getattr(self, name)) is not None and value < bound:
                raise PipelineError(f"{name} must be at least {bound}, not {value}")
        if not 2 <= (2 if self.low is None else self.low) <= self.high <= MOST_BITS:
            raise PipelineError(f"widths must keep to 2 <= low <= high <= {MOST_BITS}")

    def run(self, graph: Graph, context: Context) -> Graph:
        strategy = self._strategy(context)
        own = Limits(self.max_drop, self.min_sqnr, self.weight_bytes, self.arena_bytes, self.margin)
        limits = own.on(context.target)
        is_told = self.sweep or getattr(strategy, "count", None) is not None
        if not (limits.on_accuracy or limits.on_memory or is_told):
            raise PipelineError(
                "mixed needs a limit, as in mixed(max_drop=1) or mixed(weight_bytes=48000); "
                "or a target with ram= or flash=; or sweep=, to see what each size costs"
            )
        if self.save:
            check_writable(self.save)
        low = self.low or min(strategy.low, self.high)
        search = Search(graph, context, self.then, limits, low, self.high)
        ladder = strategy.ladder(search)
        lines = front(search, ladder, self.sweep) if self.sweep else []
        for line in lines:
            context.reporter.note(line)
        trial = None
        if own.on_accuracy and not own.on_memory:
            trial = smallest_accurate(search, [ladder, *strategy.rivals(search)])
        if limits.on_memory and (trial is None or any(limits.excess(trial.cost))):
            trial = best_within(search, strategy, ladder)
            if limits.on_accuracy and not limits.allow(trial.verdict.measured):
                raise unmet(trial, "allow more memory, or more loss")
        trial = search.finished(trial or search.trial(ladder[-1]))

        outcome = _outcome(trial)
        for line in outcome:
            context.reporter.note(line)
        for line in (doubts := _doubts(trial)):
            context.reporter.warn(line)
        context.findings.update(trial.context.findings)
        context.files.update(trial.context.files)
        if self.save:
            comment = "\n".join([spell_component(self), *outcome, *doubts, *lines])
            context.files[self.save] = replay_config(trial, comment).encode()
        return trial.program

    def _strategy(self, context: Context) -> Strategy:
        strategy = context.registry.create("strategy", self.by)
        if not isinstance(strategy, Strategy):
            raise PluginError(f"strategy {strategy.name} must derive from qir.Strategy")
        given = {k: v for k in _STRATEGY_OPTIONS if (v := getattr(self, k)) is not None}
        for name in given.keys() - options_of(strategy).keys():
            raise PipelineError(f"mixed(by={strategy.name}) takes no {name}; that is for by=drift")
        return replace(strategy, **given)


def _outcome(trial: Trial) -> list[str]:
    search = trial.search
    count = len(search.trials)
    kind = "evaluation" if search.context.eval else "calibration"
    lines = [
        f"mixed chose {trial.describe_size()}, in {count} trial{'s' * (count > 1)}",
        f"it has {trial.describe_accuracy()} on {len(search.data):,} {kind} samples",
    ]
    return lines + [f"it repaired {name!r}: {cause}" for name, cause in search.repaired.items()]


def _doubts(trial: Trial) -> list[str]:
    limits, lines = trial.search.limits, []
    if limits.on_accuracy and not trial.search.context.eval:
        lines.append("weights were rounded to fit those samples: give others with --eval")
    if limits.on_accuracy and not limits.allow(trial.verdict.expected):
        lines.append(f"these samples are too few to show that {limits} holds on new data as well")
    return lines


MIXED: tuple[type[Pass], ...] = (Mixed, Requantize)
STRATEGIES: tuple[type[Strategy], ...] = (Budget, Raise, Drift)
