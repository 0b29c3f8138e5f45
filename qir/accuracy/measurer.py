"""The one measurer: programs against a reference model, and against labels."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from qir.accuracy.quantities import Quantities, Quantity, chunks, sqnr
from qir.accuracy.running import as_returned, fastest_runner, run_over
from qir.accuracy.scores import OutputScore, Scores
from qir.accuracy.tasks import Task, classes_of, task_of
from qir.data import Dataset
from qir.errors import DataError
from qir.ir import Array, Floats, Graph, Trait
from qir.ops import ArgTopK
from qir.pipeline.components import Metric
from qir.pipeline.context import Context
from qir.state import with_state


def counterparts(program: Graph, reference: Graph) -> dict[str, str]:
    """The output of `reference` for each of `program`: by name, or else in order."""
    ours, theirs = list(program.data_outputs), list(reference.data_outputs)
    theirs = ours if set(ours) == set(theirs) else theirs
    shapes = [
        [[n for n in graph.outputs[name].shape if n > 1] for name in names]
        for graph, names in ((program, ours), (reference, theirs))
    ]
    if shapes[0] != shapes[1]:
        raise DataError(
            f"the models cannot be compared: their outputs are {shapes[0]} and {shapes[1]}"
        )
    return dict(zip(ours, theirs, strict=True))


def are_comparable(program: Graph, reference: Graph) -> bool:
    """Whether two models take and give tensors of the same sizes."""
    ours, theirs = (
        [sorted(x.type.size for x in ports) for ports in (g.data_inputs, g.data_outputs.values())]
        for g in (program, reference)
    )
    return ours == theirs


def with_scores(graph: Graph) -> Graph:
    """`graph`, with the scores that an argmax ranks in place of its indices. An index is right or
    wrong by luck, and how far it is from another means nothing."""
    scores = {}
    for name, node in graph.data_outputs.items():
        while len(node.variables) == 1 and (node.has(Trait.LAYOUT) or node.letter in ("Q", "R")):
            (node,) = node.variables
        if isinstance(node.op, ArgTopK):
            scores[name] = node.inputs[0]
    if not scores:
        return graph
    twin = graph.copy()
    twin.set_outputs({**twin.outputs, **{name: twin.named[x.name] for name, x in scores.items()}})
    twin.remove_dead()
    return twin


class Measurer:
    """Runs `reference` on `data` once, and then compares any number of programs with it.

    `backend` runs it and them; by default, the fastest does. `context.metric` is a further score.
    Without `labelled`, the data's labels are ignored.
    """

    def __init__(
        self,
        reference: Graph,
        data: Dataset,
        context: Context,
        backend: str | None = None,
        *,
        labelled: bool = True,
    ) -> None:
        reference = reference if context.metric else with_scores(reference)
        self.reference, self.data, self.context, self._backend = reference, data, context, backend
        self.outputs, labels = self._run(reference, backend)
        self.labels = labels if labelled else None
        self.task: Task | None = task_of(reference, self.outputs, self.labels)

    @cached_property
    def quantities(self) -> Quantities:
        for name, y in self.outputs.items():
            for part in chunks(y):
                for row in np.flatnonzero(~np.isfinite(y[part].reshape(-1, y[0].size)).all(1)):
                    raise DataError(
                        f"sample {self.data.number(part.start + row)} makes output {name!r} of the "
                        "source infinite or NaN; check the scaling of the samples"
                    )
        classes = self.task.output if self.task and self.task.classifies else None
        return Quantities(self.reference, self.outputs, classes)

    @cached_property
    def steps(self) -> Dataset:
        """The data, with any state in which the reference meets each sample."""
        build = partial(fastest_runner, context=self.context, samples=len(self.data))
        return with_state(self.data, self.reference, build)

    @cached_property
    def class_scores(self) -> str | None:
        """The output whose largest element is the answer, if there is one."""
        if self.task:
            return self.task.output if self.task.classifies else None
        first = next(iter(self.outputs))
        return first if self.quantities.has_winners(first) else None

    def metrics(self, outputs: Mapping[str, Array], kept: Any = slice(None)) -> dict[str, float]:
        """The scores of the `kept` samples of `outputs`. The first is the one to keep high."""
        labels, scores = None if self.labels is None else self.labels[kept], {}
        if metric := self.context.metric:
            given = as_returned([y[kept] for y in outputs.values()])
            scores[_metric_name(metric)] = float(metric(given, labels))
        if self.task and labels is not None:
            scores |= self.task.scores(outputs[self.task.output][kept], labels)
        return scores

    def alone(self) -> Scores:
        """The scores of the reference itself."""
        metrics = self.metrics(self.outputs)
        return Scores(len(self.data), metrics.get("top1"), metrics=metrics)

    def measure(self, program: Graph, backend: str | None = None) -> Measurement:
        program = program if self.context.metric else with_scores(program)
        names = {theirs: ours for ours, theirs in counterparts(program, self.reference).items()}
        found, _ = self._run(program, backend or self._backend)
        outputs = {name: found[names[name]].reshape(y.shape) for name, y in self.outputs.items()}
        largest = max(outputs.values(), key=np.size)
        noise = [
            self.quantities.noise({k: y[part] - self.outputs[k][part] for k, y in outputs.items()})
            for part in chunks(largest)
        ]
        return Measurement(self, program, outputs, np.concatenate(noise))

    def _run(self, graph: Graph, backend: str | None) -> tuple[dict[str, Array], Array | None]:
        context, count = self.context, len(self.data)
        runner = context.build(graph, backend) if backend else fastest_runner(graph, context, count)
        return run_over(runner, self.data, context.reporter)


def _metric_name(metric: Callable[..., float]) -> str:
    return metric.name if isinstance(metric, Metric) else "metric"


@dataclass(frozen=True, eq=False)
class Measurement:
    """One program on the measurer's data."""

    measurer: Measurer
    program: Graph  # as it was measured
    outputs: dict[str, Array]  # under the reference's names
    noise: Floats  # [samples, quantities]

    @cached_property
    def ratios(self) -> Floats:
        """Of each quantity's noise to its signal."""
        return self.measurer.quantities.relative(self.noise.mean(0))

    @property
    def worst(self) -> Quantity:
        return self.measurer.quantities[int(self.ratios.argmax())]

    @property
    def worst_sqnr(self) -> float:
        return sqnr(1, float(self.ratios.max()))

    @cached_property
    def scores(self) -> Scores:
        measurer, agreement = self.measurer, None
        ours, theirs = measurer.metrics(self.outputs), measurer.metrics(measurer.outputs)
        if name := measurer.class_scores:
            same = classes_of(self.outputs[name]) == classes_of(measurer.outputs[name])
            agreement = 100 * int(same.sum()) / len(same)
        power = sum(quantity.power for quantity in measurer.quantities)
        return Scores(
            samples=len(self.noise),
            top1=ours.get("top1"),
            against_top1=theirs.get("top1"),
            agreement=agreement,
            sqnr=sqnr(power, float(self.noise.mean(0).sum())),
            worst_sqnr=self.worst_sqnr,
            outputs=self.output_scores,
            metrics=ours,
            against_metrics=theirs,
        )

    @property
    def output_scores(self) -> list[OutputScore]:
        return list(map(self._output_score, self.outputs))

    def _output_score(self, name: str) -> OutputScore:
        quantities = self.measurer.quantities
        own = [i for i, quantity in enumerate(quantities) if quantity.output == name]
        figures = [sqnr(1, float(ratio)) for ratio in self.ratios[own]]
        whole = sqnr(float(quantities.signal[own].sum()), float(self.noise.mean(0)[own].sum()))
        singles = {
            c[0]: f for i, f in zip(own, figures, strict=True) if (c := quantities[i].columns)
        }
        is_split = len(own) == sum(len(quantities[i].columns or ()) for i in own)
        return OutputScore(
            name,
            figures[0] if len(own) == 1 else whole,
            min(figures),
            str(quantities[own[int(np.argmin(figures))]]),
            [singles[column] for column in sorted(singles)] if is_split else None,
        )
