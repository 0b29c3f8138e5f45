"""Loading, compiling, exporting and building: what the API and the commands share."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qir.accuracy import Check, Measurer, Scores, are_comparable, leeway_of, repairable
from qir.accuracy.holdout import affordable, chosen, split
from qir.data import Dataset, Reading, open_data
from qir.data.constants import fix_inputs, named_constants
from qir.data.screening import screened
from qir.errors import ModelError, OutputError, PipelineError, QirError
from qir.files import MODEL, is_stream, protect
from qir.ir import Graph, Stage
from qir.ir.verify import verify
from qir.options import options_of
from qir.pipeline.components import Backend, LoadOptions, Pass
from qir.pipeline.config import Config, read_config
from qir.pipeline.context import Catalog, Context
from qir.pipeline.plan import Step, plan
from qir.pipeline.run import run_pipeline
from qir.preprocessing import Preprocessing, set_input_range
from qir.quantization import Refinement
from qir.state import state_pairs, suggestion, tie, with_state


@dataclass(frozen=True)
class Settings:
    """What a command line, a call or a pipeline file can each say. None says nothing."""

    calib: Any = None
    eval: Any = None
    target: str | None = None
    scale: Any = None
    mean: Any = None
    std: Any = None
    input_range: Any = None
    outputs: str | Iterable[str] | None = None
    goal: float | None = None
    constants: Any = None
    state: Any = None
    reading: Mapping[str, Any] = field(default_factory=dict)  # the options of `Reading`

    def over(self, pipeline: Any) -> Settings:
        """These settings, and where they say nothing, those of a pipeline file."""
        below = dict(pipeline.settings) if isinstance(pipeline, Config) else {}
        reading = {key: below.pop(key) for key in options_of(Reading) if key in below}
        reading |= {key: value for key, value in self.reading.items() if value is not None}
        silent = {key: value for key, value in below.items() if getattr(self, key) is None}
        return replace(self, **silent, reading=reading)

    @property
    def output_names(self) -> tuple[str, ...]:
        names = self.outputs.split(",") if isinstance(self.outputs, str) else self.outputs or ()
        return tuple(name.strip() for name in names)

    def adapt(self, graph: Graph) -> Graph:
        """`graph`, which this may edit, with this state, these outputs, preprocessing and range."""
        names = self.output_names
        graph = tie(graph, state_pairs(self.state)) if self.state else graph
        graph = graph.cut(names) if names and names != tuple(graph.data_outputs) else graph
        if names:
            graph.meta["outputs"] = names
        fix_inputs(graph, named_constants(self.constants))
        Reading.recorded(graph).updated(self.reading).record(graph)
        Preprocessing.of(self.scale, self.mean, self.std).apply(graph)
        if self.input_range is not None:
            set_input_range(graph, self.input_range)
        return graph


def load(
    source: Any,
    registry: Catalog,
    settings: Settings,
    example_inputs: Any = None,
    dims: Mapping[str, int] | None = None,
) -> Graph:
    is_file = isinstance(source, str | os.PathLike)
    source = Path(source) if is_file else source
    what = str(source) if is_file else f"the {type(source).__name__}"
    if is_file and not source.is_file():
        raise ModelError(f"{what}: there is no such file")
    if is_file:
        protect(source, MODEL)
    frontends = [cls() for cls in registry.classes("frontend").values()]
    frontend = next((each for each in frontends if each.accepts(source)), None)
    if frontend is None:
        suffixes = ", ".join(sorted(suffix for each in frontends for suffix in each.suffixes))
        raise ModelError(f"cannot read {what}: a model is a {suffixes} file, or a torch.nn.Module")
    cuts = settings.output_names
    options = LoadOptions(
        registry.classes("op"),
        example_inputs,
        cuts and tuple(dict.fromkeys([*cuts, *state_pairs(settings.state).values()])),
        dims or {},
        registry.classes("source op"),
        named_constants(settings.constants),
    )
    try:
        graph = frontend.load(source, options)
        verify(graph)
    except QirError:
        raise
    except Exception as error:  # a damaged file can trip a format's library anywhere
        raise ModelError(f"cannot read {what}, which may be damaged: {error!r}") from error
    return settings.adapt(graph)


def read_pipeline(pipeline: Any) -> Any:
    """`pipeline` as `plan` takes it: a path is read, and None leaves the choice to the stage."""
    is_file = isinstance(pipeline, str) and pipeline.lower().endswith(".toml")
    if is_file or isinstance(pipeline, os.PathLike):
        protect(Path(pipeline), "the pipeline file")
        return read_config(Path(pipeline))
    if not isinstance(pipeline, str | Config | Pass | list | tuple | None):
        raise PipelineError(f"a pipeline is text, a .toml path or passes, not {pipeline!r}")
    return Config() if pipeline is None else pipeline


@dataclass(frozen=True)
class PassRecord:
    action: Pass
    graph: Graph  # after it
    seconds: float


@dataclass
class Compilation:
    """One model's way through a pipeline. Making one checks all that can be checked beforehand."""

    source: Graph
    steps: list[Step]
    context: Context
    records: list[PassRecord] = field(default_factory=list)  # of the passes that have run
    measured: Graph = field(default_factory=Graph)  # the result, as it compares with the source

    @staticmethod
    def prepare(
        source: Graph, pipeline: Any, settings: Settings, registry: Catalog, **context: Any
    ) -> Compilation:
        target = registry.create("target", settings.target or "host")
        steps = plan(pipeline, registry, source.stage, target)
        calib, test = settings.calib, settings.eval
        if hint := suggestion(source):
            context["reporter"].warn(hint)
        if calib is not None:
            calib = open_data(calib, source, "the calibration data", strict_labels=False)
            if calib.reading:  # later files must have the columns and the sample rate of these
                calib.reading.record(source)
            calib = with_state(calib, source, Context(registry, target).simulator)
        if test is not None:
            test = open_data(test, source, "the evaluation data")
        goal = settings.goal
        if goal is not None and not (isinstance(goal, int | float) and 0 <= goal < math.inf):
            raise PipelineError(f"the goal must be a number of dB from 0 up, not {goal!r}")
        context["metric"] = metric_of(context.get("metric"), registry)
        return Compilation(
            source, steps, Context(registry, target, calib, test, goal=goal, **context)
        )

    def run(self, after: Callable[[PassRecord], None] | None = None) -> Graph:
        """The result, with its `accuracy` if there are samples to measure it on. `after` is called
        with the record of each pass, again in each round of repairs."""
        runs: dict[Graph, tuple[Graph, list[PassRecord]]] = {}

        def make(context: Context) -> Graph:
            made: list[PassRecord] = []

            def observe(action: Pass, graph: Graph, seconds: float) -> None:
                made.append(PassRecord(action, graph.copy(), seconds))
                if after:
                    after(made[-1])

            graph = run_pipeline(self.source, self.steps, context, observe)
            if graph.stage is Stage.INTEGER:
                context.target.check(graph)
            # `stream` changes what a program takes, so what such a pass was given is measured.
            graphs = [*(record.graph for record in made[:-1]), graph]
            alike = [x for x in graphs if x.stage is graph.stage and are_comparable(x, self.source)]
            runs[measured := alike[-1] if alike else graph] = graph, made
            return measured

        context, samples = self._divided()
        context = replace(
            context, draft=samples is not None and any(x.action.polishes for x in self.steps)
        )
        self.measured, accuracy = make(context), None
        if not are_comparable(self.measured, self.source):
            samples = None
        if samples is not None and self.measured.stage is Stage.INTEGER:
            best, accuracy = self._check(samples, context).run(self.measured, context, make)
            self.measured, context = best.program, best.context
        elif context.draft:
            self.measured = make(context := replace(context, draft=False))
        graph, self.records = runs[self.measured]
        graph.accuracy = accuracy
        self.context = replace(self.context, findings=context.findings, files=context.files)
        return graph

    def _divided(self) -> tuple[Context, Dataset | None]:
        """The context for the passes, and the samples on which to check what they make."""
        context, source = self.context, self.source
        leaves = [step.action.leaves for step in self.steps]
        if context.calib is not None and repairable(self.steps):
            self.context = context = replace(context, calib=_screened(source, context))
        if context.calib is None or Stage.INTEGER not in leaves:
            return context, None
        fit = data = context.calib
        if source.stage is Stage.FLOAT or repairable(self.steps):
            fit, data = split(source, context.calib)
        return replace(context, calib=fit), data.subset(chosen(data, affordable(source)))

    def _check(self, samples: Dataset, context: Context) -> Check:
        source = self.source
        default = plan(Config(), context.registry, source.stage, context.target)
        ours, usual = ([(x.action, x.overrides) for x in steps] for steps in (self.steps, default))
        backend = None if source.state else "numpy"
        return Check(
            Measurer(source, samples, replace(context, metric=None), backend, labelled=False),
            refined=any(isinstance(step.action, Refinement) for step in self.steps),
            held_out=context.calib is not self.context.calib,
            leeway=leeway_of(source, self.steps, context),
            goal=context.goal,
            refuses=ours == usual and source.stage is Stage.FLOAT,
        )

    def scores(self) -> Scores | None:
        """How the result compares with the source on the evaluation data, if there is any."""
        data = self.context.eval
        return score(self.measured, data, self.context, self.source) if data else None


def _screened(source: Graph, context: Context) -> Dataset:
    data = context.calibration("quantizing", source)
    found = screened(data, source)
    if found.glitches:
        numbers = ", ".join(str(data.number(i)) for i in found.glitches)
        context.reporter.warn(
            f"calibration leaves out sample {numbers}, which lies far from all the others, as a "
            "glitch does. If such values are real, give more samples like it"
        )
    if 2 * found.distinct <= len(data):
        context.reporter.note(f"of {len(data)} samples, all but {found.distinct} repeat others")
    return found.data


def exporter(path: Path, registry: Catalog, formats: Iterable[str] = ()) -> Backend:
    """The backend that writes `path`: the one of `formats` with its suffix, or else the default."""
    suffix, classes = path.suffix.lower(), registry.classes("backend").values()
    named: list[Backend] = [registry.create("backend", text) for text in formats]
    for backend in [*named, *(cls() for cls in classes if suffix in cls.suffixes)]:
        if suffix in backend.suffixes:
            return backend
    if len(named) == 1:
        return named[0]
    if is_stream(path):
        return exporter(path, registry, ["qir(inline=true)"])
    suffixes = ", ".join(sorted({each for cls in classes for each in cls.suffixes}))
    raise OutputError(f"cannot tell the format of {path}; end its name with one of {suffixes}")


def metric_of(metric: Any, registry: Catalog) -> Callable[..., float] | None:
    """A caller's function, or the plugin's metric that it names."""
    if isinstance(metric, str):
        metric = registry.create("metric", metric)
    if metric is not None and not callable(metric):
        raise PipelineError(f"a metric is a function or the name of a plugin's, not {metric!r}")
    return metric  # type: ignore[no-any-return]


def comparable(graph: Graph, against: Graph) -> tuple[Graph, Graph]:
    """Copies of two models. If only one has preprocessing or tied state, the other gets it."""
    pairs = state_pairs(graph.meta.get("state") or checked(against).meta.get("state"))
    graph, against = (x.copy() if x.state else tie(x, pairs) for x in (graph, checked(against)))
    for model, partner in ((against, graph), (graph, against)):
        if not Preprocessing.recorded(model):
            Preprocessing.recorded(partner).apply(model)
    return graph, against


def score(
    graph: Graph,
    data: Dataset,
    context: Context,
    against: Graph | None = None,
    backend: str | None = None,
) -> Scores:
    if against is None:
        return Measurer(graph, data, context, backend).alone()
    graph, against = comparable(graph, against)
    return Measurer(against, data, context).measure(graph, backend).scores


def checked(graph: Graph) -> Graph:
    if not isinstance(graph, Graph):
        raise ModelError(f"expected a graph, not {type(graph).__name__}; call qir.load first")
    return graph
