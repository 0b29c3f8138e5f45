"""The float network, as the measure of a quantized one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

from qir import Context
from qir.accuracy import Quantities
from qir.data import Batch, Dataset
from qir.differentiable import Differentiable, differentiable
from qir.ir import Graph
from qir.quantization import float_network, original
from qir_passes.quantization.contribution import before_softmax

_BATCH_ELEMENTS, _LARGEST_BATCH = 1 << 26, 32  # activations over all layers; samples


class Teacher:
    """The loss is the noise in each output over its variance, with logits for a softmax: the few
    doubtful samples that move a probability say too little."""

    def __init__(self, graph: Graph, data: Dataset, context: Context) -> None:
        self._context = context
        ends = (before_softmax(x) for x in graph.outputs.values() if not x.is_constant)
        # The nodes that are judged: in the float network, and in a quantized graph.
        self.ends = {original(x): x for x in ends}
        self.model = self.runner(reference := float_network(graph))
        elements = sum(x.type.size for x in graph.nodes if not x.is_constant)
        self.batch = int(np.clip(_BATCH_ELEMENTS // elements, 1, _LARGEST_BATCH))
        reference.set_outputs({x.name: reference.named[x.name] for x in self.ends})
        answers = self.answers(data.batches(self.batch))
        quantities = Quantities(reference, {k: y.cpu().numpy() for k, y in answers.items()}, None)
        self.weights = {x: self.model.tensor(quantities.weights(x)) for x in reference.outputs}

    def runner(self, graph: Graph) -> Differentiable:
        return differentiable(graph, self._context, torch.get_num_threads())

    def answers(
        self, batches: Iterable[Batch], model: Differentiable | None = None
    ) -> dict[str, Tensor]:
        """What the float network, or a quantized `model`, gives at the `ends`."""
        nodes = {x.name: twin if model else x for x, twin in self.ends.items()}
        with torch.no_grad():
            parts = [(model or self.model).forward(batch.x, nodes.values()) for batch in batches]
        return {name: torch.cat([y[x.name] for y in parts]) for name, x in nodes.items()}

    def losses(self, actual: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> Tensor:
        """One for each sample."""
        squares = [(actual[k] - y).square() * self.weights[k] for k, y in wanted.items()]
        return torch.cat([x.reshape(len(x), -1) for x in squares], 1).sum(1)
