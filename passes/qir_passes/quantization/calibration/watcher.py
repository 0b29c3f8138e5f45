"""Runs a float graph over the calibration data, and gathers statistics of its tensors."""

import hashlib
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from qir import Context, Runner
from qir.data import Dataset
from qir.errors import DataError
from qir.ir import Array, Floats, Graph, Node
from qir_passes.quantization.calibration.statistics import Statistics, count_into

_BATCH_ELEMENTS = 1 << 20  # over all the tensors watched: the batch stays near the cache


class Binning(NamedTuple):
    name: str  # of the tensor
    per_channel: bool
    bins: int
    gain: tuple[float, ...] | None  # what an element of each channel counts for, if not one


@dataclass
class _Findings:
    graph: bytes  # its digest
    statistics: dict[str, Statistics] = field(default_factory=dict)
    histograms: dict[Binning, Floats] = field(default_factory=dict)


# A search over widths calibrates one graph many times, so each data set keeps its last findings.
_LAST_FINDINGS: WeakKeyDictionary[Dataset, _Findings] = WeakKeyDictionary()


def batch_size(tensors: Iterable[Node]) -> int:
    return max(1, _BATCH_ELEMENTS // sum(x.type.size for x in tensors))


class Watcher:
    """Shows the tensors of `graph` that are named. The graph must not change meanwhile."""

    def __init__(self, graph: Graph, names: Sequence[str], data: Dataset, context: Context) -> None:
        self._tensors = {name: graph.named[name] for name in names}
        self._graph, self._data, self._context = graph, data, context

    @cached_property
    def _runner(self) -> Runner:
        graph = self._graph.copy()
        # Numbered, since the name of an output can hide that of a node.
        graph.set_outputs(
            {f"watched {i}": graph.named[name] for i, name in enumerate(self._tensors)}
        )
        graph.remove_dead()
        return self._context.simulator(graph)

    @cached_property
    def _findings(self) -> _Findings:
        digest = hashlib.sha256()
        for node in self._graph.nodes:
            operands = [x.name for x in node.inputs]
            facts = node.name, node.op.name, node.op.attributes(), operands, node.type
            digest.update(pickle.dumps(facts))
        last = _LAST_FINDINGS.get(self._data)
        if last is None or last.graph != digest.digest():
            last = _LAST_FINDINGS[self._data] = _Findings(digest.digest())
        return last

    def batches(self, description: str) -> Iterator[dict[str, Array]]:
        size, progress = batch_size(self._tensors.values()), self._context.reporter.progress
        for batch in progress(self._data.batches(size), description, -(-len(self._data) // size)):
            found = self._runner.run(batch.x)
            yield {name: found[f"watched {i}"] for i, name in enumerate(self._tensors)}

    def statistics(self) -> dict[str, Statistics]:
        known = self._findings.statistics
        new = {name: Statistics(x.shape) for name, x in self._tensors.items() if name not in known}
        novel, done = self._data.novel, 0
        for batch in self.batches("calibrating") if new else ():
            here = novel[done : (done := done + len(next(iter(batch.values()))))]
            for name, statistics in new.items():
                if (sample := statistics.add(batch[name], here)) is not None:
                    sample = self._data.number(sample)
                    raise DataError(
                        f"calibration sample {sample} makes {name!r} infinite or NaN; expected "
                        "samples like those that the model was trained on, so check their scaling"
                    )
        known.update(new)
        return {name: known[name] for name in self._tensors}

    def histograms(self, wanted: Iterable[Binning]) -> dict[Binning, Floats]:
        """As `Observed.histogram` describes them."""
        statistics, known = self.statistics(), self._findings.histograms
        reach = {b: statistics[b.name].magnitude(b.per_channel) for b in wanted if b not in known}
        counts = {b: np.zeros((len(magnitude), b.bins + 1)) for b, magnitude in reach.items()}
        gains = {b: np.array(b.gain) for b in counts if b.gain}
        for batch in self.batches("collecting histograms") if counts else ():
            for binning, total in counts.items():
                count_into(total, batch[binning.name], reach[binning], gains.get(binning))
        known.update({binning: total[:, :-1].T for binning, total in counts.items()})
        return known
