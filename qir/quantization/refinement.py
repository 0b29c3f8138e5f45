"""The base of passes that refine placed quantizers, and what lets them come in any order."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

from qir.data import Dataset
from qir.errors import PipelineError
from qir.ir import Graph, Stage
from qir.pipeline.components import Pass
from qir.pipeline.context import Context
from qir.quantization.marks import float_network, has_placed_weights, is_placed
from qir.quantization.sampling import some_samples
from qir.state import loop_data, loops, set_body

_SAMPLES = 128
_MOST_ELEMENTS = 1 << 27  # of one tensor over all the samples: half a gigabyte
_FEW_BITS = 5  # weights this narrow gain most from more samples
_FEW_BIT_ELEMENTS = 1 << 27  # what they may then take: activations, over all layers and samples
_RESTARTING = ("calibrate", "equalize")  # these need the float network, and then call `replay`


@dataclass(frozen=True)
class Refinement(Pass):
    """Adjusts what `calibrate` placed. On a float graph it first calibrates with the defaults."""

    needs = (Stage.FLOAT, Stage.QUANTIZED)
    leaves = Stage.QUANTIZED

    first: ClassVar[bool] = False  # whether it would undo the other refinements, so goes before

    samples: int | None = field(
        default=None, metadata={"help": "how many samples to use: by default 128, or more if cheap"}
    )

    def __post_init__(self) -> None:
        if self.samples is not None and self.samples < 1:
            raise PipelineError(f"samples must be at least 1, not {self.samples}")

    def run(self, graph: Graph, context: Context) -> Graph:
        data = context.calibration(self.name, graph)
        if not any(map(is_placed, graph.nodes)):
            graph = replay(graph, context)
        elif self.first and any(x.name not in (*_RESTARTING, self.name) for x in context.history):
            return replay(float_network(graph), context, self)
        if not any(map(is_placed, graph.nodes)):  # the model brought all its own quantizers
            return graph
        sizes = [node.type.size for node in graph.nodes if not node.is_constant]
        weights = [node.inputs[1] for node in graph.nodes if has_placed_weights(node)]
        narrow = any(x.type.dtype.bits <= _FEW_BITS for x in weights)
        count = self.samples or max(_SAMPLES, narrow * _FEW_BIT_ELEMENTS // sum(sizes))
        count = min(count, max(_MOST_ELEMENTS // max(sizes), 1))
        graph = self.refine(graph, some_samples(graph, data, count), context) or graph
        steps = loop_data(graph, data)
        for loop in loops(graph):
            if any(map(is_placed, (body := loop[0].op.body).nodes)):
                inner = replace(context, calib=steps[loop[0]], history=())
                set_body(graph, loop, self.run(body.copy(), inner))
        return graph

    def refine(self, graph: Graph, data: Dataset, context: Context) -> Graph | None:
        """Edit the steps of placed quantizers, or give layers other weights with `set_weights`.
        A graph that is returned takes the place of `graph`."""
        raise NotImplementedError


def calibration_of(context: Context) -> Pass:
    """The pipeline's last `calibrate`, or the default one that a refinement starts with."""
    given = [action for action in context.history if action.name == "calibrate"]
    return given[-1] if given else context.registry.create("pass", "calibrate")


def replay(graph: Graph, context: Context, *new: Pass) -> Graph:
    """Quantize a float network as the pipeline has so far, with `new` passes in their places."""
    context = replace(context, history=(*context.history, *new))
    others = [action for action in context.history if action.name not in _RESTARTING]
    first = {action.name: action for action in others if getattr(action, "first", False)}
    later = [action for action in others if action.name not in first]
    for action in (calibration_of(context), *first.values(), *later):
        graph = action.run(graph, replace(context, history=())) or graph
    return graph
