"""Runs a model over a whole data set."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qir.accuracy.tracing import numpy_calls
from qir.data import Batch, Dataset
from qir.data.fitting import fitted
from qir.data.stored import scratch_array
from qir.errors import DataError, ToolError, UnsupportedError
from qir.ir import Array, Graph, Stage
from qir.pipeline.context import Context, Reporter
from qir.runner import Runner
from qir.state import Played, play
from qir.summary import operations

_BATCH_ELEMENTS = 1 << 21
_WORTH_BUILDING = 5e9  # below this many operations, NumPy is done before a C compiler would be
_CALL_OPERATIONS = 25_000  # that NumPy does in the time that calling one layer takes


def batches(data: Dataset, graph: Graph, reporter: Reporter, doing: str) -> Iterable[Batch]:
    """`data` in batches of a bounded size, with a progress bar."""
    ports = (*graph.inputs, *graph.outputs.values())
    size = max(1, _BATCH_ELEMENTS // max(node.type.size for node in ports))
    return reporter.progress(data.batches(size), doing, -(-len(data) // size))


def fastest_runner(graph: Graph, context: Context, samples: int) -> Runner:
    """The backend that gets through `samples` soonest, of those that keep every integer exact."""
    name = {Stage.INTEGER: "native", Stage.FLOAT: "onnxruntime"}.get(graph.stage)
    work = samples * sum(map(operations, graph.live_nodes))
    if graph.state:  # steps cannot share a call
        work += samples * numpy_calls(graph) * _CALL_OPERATIONS
    if name and name in context.registry.classes("backend") and work > _WORTH_BUILDING:
        # Every target gives the same integers, and this machine's own is the quickest.
        context = replace(context, target=context.registry.create("target", "host"))
        try:
            return context.build(graph, name)
        except (ToolError, UnsupportedError) as error:
            context.reporter.note(f"using the numpy backend, as {name} cannot be used: {error}")
    return context.build(graph, "numpy")


def as_returned(outputs: Sequence[Any]) -> Any:
    """A model's outputs as calling it gives them: one as it is, and several in a tuple."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def inputs_for(graph: Graph, x: Mapping[str, Array]) -> dict[str, Array]:
    """A batch for another model's inputs, fitted to those of `graph`: by name, or else in order."""
    state = {node.name: x[node.name] for node in graph.state if node.name in x}
    x = {name: each for name, each in x.items() if name not in state}
    names = [node.name for node in graph.data_inputs]
    given = [x[name] for name in names] if x.keys() == set(names) else list(x.values())
    if len(given) != len(names):
        raise DataError(f"one model has {len(given)} inputs, and the other {len(names)}")
    pairs = zip(graph.data_inputs, given, strict=True)
    return {node.name: np.ascontiguousarray(fitted(each, node)[0]) for node, each in pairs} | state


def run_over(
    runner: Runner, data: Dataset, reporter: Reporter
) -> tuple[dict[str, Array], Array | None]:
    """The outputs for all of `data`, on disk if they are large, and its labels."""
    shapes = {name: node.shape for name, node in runner.graph.data_outputs.items()}
    outputs = {name: scratch_array((len(data), *shape)) for name, shape in shapes.items()}
    labels = None
    for part in _parts(runner, data, reporter):
        for name, y in outputs.items():
            y[part.indices] = part.outputs[name]
        if part.labels is not None:
            if labels is None:
                labels = np.empty((len(data), *part.labels.shape[1:]), part.labels.dtype)
            labels[part.indices] = part.labels
    return outputs, labels


def _parts(runner: Runner, data: Dataset, reporter: Reporter) -> Iterator[Played]:
    graph, start = runner.graph, 0
    if graph.state:
        yield from play(runner, data, lambda batch: inputs_for(graph, batch.x))
        return
    for x, y in batches(data, graph, reporter, "running"):
        x = inputs_for(graph, x)
        indices = start + np.arange(len(next(iter(x.values()))))
        yield Played(indices, x, runner.run(x), y)
        start += len(indices)
