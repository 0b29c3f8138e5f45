"""What the refining passes share."""

from dataclasses import dataclass
from typing import ClassVar

from qir.data import Dataset
from qir.errors import PipelineError
from qir.ir import Graph, Stage
from qir.pipeline.context import Context
from qir.plugins.components import Pass
from qir_passes.quantization.calibration.sampling import some_samples
from qir_passes.quantization.marks import RECIPE, float_network
from qir_passes.quantization.quantize import Calibrate
from qir_passes.quantization.recipe import record, recorded, replay
from qir_passes.quantization.scheme import option
from qir_passes.quantization.weights import has_placed_weights

_SAMPLES = 128
_MOST_ELEMENTS = 1 << 27  # of one tensor over all the samples: half a gigabyte
_FEW_BITS = 5  # weights this narrow gain most from more samples
_FEW_BIT_ELEMENTS = 1 << 27  # what they may then take: activations, over all layers and samples


@dataclass(frozen=True)
class Refinement(Pass):
    """Adjusts what `calibrate` placed. On a float graph it first calibrates with the defaults."""

    needs = Calibrate.needs
    leaves = Stage.QUANTIZED

    first: ClassVar[bool] = False  # whether it would undo the other refinements, so goes before

    samples: int | None = option(None, "how many samples to use: by default 128, or more if cheap")

    def __post_init__(self) -> None:
        if self.samples is not None and self.samples < 1:
            raise PipelineError(f"samples must be at least 1, not {self.samples}")

    def run(self, graph: Graph, context: Context) -> Graph:
        data = context.calibration(self.name, graph)
        if RECIPE not in graph.meta:
            graph = Calibrate().run(graph, context)
        if RECIPE not in graph.meta:  # the model brought all its own quantizers
            return graph
        if self.first:
            calibrate, *others = recorded(graph, context)
            if later := [step for step in others if step.name != self.name]:
                return replay(float_network(graph), [calibrate, self, *later], context)
        sizes = [node.type.size for node in graph.nodes if not node.is_constant]
        weights = [node.inputs[1] for node in graph.nodes if has_placed_weights(node)]
        narrow = any(x.type.dtype.bits <= _FEW_BITS for x in weights)
        count = self.samples or max(_SAMPLES, narrow * _FEW_BIT_ELEMENTS // sum(sizes))
        count = min(count, max(_MOST_ELEMENTS // max(sizes), 1))
        self.refine(graph, some_samples(graph, data, count), context)
        record(graph, self)
        return graph

    def refine(self, graph: Graph, data: Dataset, context: Context) -> None:
        raise NotImplementedError
