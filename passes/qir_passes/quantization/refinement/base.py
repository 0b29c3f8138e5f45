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

_MOST_ELEMENTS = 1 << 27  # of one tensor over all the samples: half a gigabyte


@dataclass(frozen=True)
class Refinement(Pass):
    """Adjusts what `calibrate` placed. On a float graph it first calibrates with the defaults."""

    needs = Calibrate.needs
    leaves = Stage.QUANTIZED

    first: ClassVar[bool] = False  # whether it would undo the other refinements, so goes before

    samples: int = option(128, "how many samples to use; a tiny model uses more")

    def __post_init__(self) -> None:
        if self.samples < 1:
            raise PipelineError(f"samples must be at least 1, not {self.samples}")

    def run(self, graph: Graph, context: Context) -> Graph:
        data = context.calibration(self.name)
        if RECIPE not in graph.meta:
            graph = Calibrate().run(graph, context)
        if RECIPE not in graph.meta:  # the model brought all its own quantizers
            return graph
        if self.first:
            calibrate, *others = recorded(graph, context)
            if later := [step for step in others if step.name != self.name]:
                return replay(float_network(graph), [calibrate, self, *later], context)
        largest = max(node.type.size for node in graph.nodes if not node.is_constant)
        count = min(self.samples, max(_MOST_ELEMENTS // largest, 1))
        self.refine(graph, some_samples(graph, data, count), context)
        record(graph, self)
        return graph

    def refine(self, graph: Graph, data: Dataset, context: Context) -> None:
        raise NotImplementedError
