"""`Trainable`, and the way back from it to a graph."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qir.differentiable import Differentiable
from qir.ir import BIPOLAR, DType, Form, Graph, Node, Role, Trait, constant_reals
from qir.ops import Concat, Input, Quantize
from qir.quantization import corrected, is_placed, original
from qir.training.quantizers import Activations, Reals, Weights

FEW_BITS = 8  # below this, a tensor is one that the user chose to make narrow


class Trainable(nn.Module):
    """A float or quantized graph whose weights, biases and steps are parameters.

    It takes and gives real tensors in the source model's layout, with a batch axis, and computes
    what the graph does, rounding included. `qir.load` turns it back into a graph.
    """

    def __init__(
        self,
        graph: Graph,
        backend: Differentiable,
        *,
        binary_weights: bool = False,
        binary_activations: bool = False,
    ) -> None:
        super().__init__()
        self._source, self._backend, self.graph = graph.copy(), backend, backend.graph
        self.parts: dict[Node, Weights | Activations | Reals] = {}
        for node in self.graph.live_nodes:
            if node.has(Trait.WEIGHTED) and not node.is_constant and node.is_float:
                weights = node.inputs[1]
                self.parts |= {x: Reals(constant_reals(x)) for x in node.inputs[1:] if x.is_float}
                if not weights.is_float and (
                    isinstance(weights.op, Quantize) or not weights.inputs
                ):
                    binary = binary_weights and weights.type.dtype.bits < FEW_BITS
                    self.parts[weights] = Weights(weights, binary=binary)
            elif _is_activation_quantizer(node):
                binary = binary_activations and node.type.dtype.bits < FEW_BITS
                learns = _has_own_step(self.graph, node)
                self.parts[node] = Activations(node, binary=binary, learns=learns)
        self.learned = nn.ModuleList(self.parts.values())
        self._layers = [node for node in self.graph.live_nodes if node.variables]
        operands = (x for node in self._layers for x in node.inputs)
        self._fixed = {
            x: backend.tensor(constant_reals(x))[None]
            for x in (*operands, *self.graph.outputs.values())
            if x.is_constant and x not in self.parts
        }
        self.register_buffer("_anchor", torch.zeros(()))  # says which device the module is on
        self.to(backend.device)

    def forward(self, *inputs: Tensor) -> Any:
        """One tensor for each input, in order. Several outputs come as a tuple."""
        device = self._backend.device = self.get_buffer("_anchor").device
        live = {
            node: self._backend.apply(node, torch.as_tensor(x, dtype=torch.float32, device=device))
            for node, x in zip(self.graph.inputs, inputs, strict=True)
        }

        def value(node: Node) -> Tensor:
            return self._constant(node) if node.is_constant else live[node]

        for node in self._layers:
            operands = map(value, node.inputs)
            part = self.parts.get(node)
            live[node] = part(*operands) if part else self._backend.apply(node, *operands)
        outputs = tuple(map(value, self.graph.outputs.values()))
        return outputs[0] if len(outputs) == 1 else outputs

    def _constant(self, node: Node) -> Tensor:
        if node in self.parts:
            reals: Tensor = self.parts[node]()
            return reals[None]
        return self._fixed[node].to(self._backend.device)

    def to_graph(self) -> Graph:
        """The graph with what has been learned."""
        graph = self._source.copy()
        with torch.no_grad():
            for twin, part in self.parts.items():
                if node := graph.named.get(twin.name):
                    _store(graph, node, part)
        return graph


def _is_activation_quantizer(node: Node) -> bool:
    is_nearest = isinstance(node.op, Quantize) and node.op.rounding in ("half_up", "half_even")
    return is_nearest and not node.is_constant


def _has_own_step(graph: Graph, quantizer: Node) -> bool:
    """Whether the step can change: it is not the input's, and no other is tied to it."""
    source = quantizer.inputs[0]
    while source.has(Trait.LAYOUT):
        source = source.inputs[0]
    pending = graph.readers(quantizer)
    while pending:
        reader = pending.pop()
        if isinstance(reader.op, Concat) or reader.op.form is Form.INTEGER:
            return False
        if not reader.is_float and reader.op.form is Form.SELECT:
            pending += graph.readers(reader)
    return not isinstance(source.op, Input)


def _store(graph: Graph, node: Node, part: Weights | Activations | Reals) -> None:
    if isinstance(part, Activations):
        if part.binary:
            graph.update(
                node, Quantize(part.rounding), dtype=DType.integer(1, signed=False), zero=0
            )
        graph.update(node, step=part.learned_step())
    elif isinstance(part, Reals):
        graph.replace(node, _as_change(graph, node, part().detach().cpu().numpy()))
    else:
        levels, step, kind = part.levels().cpu().numpy(), part.learned_step(), node.type
        if is_placed(node) and not part.binary:
            graph.update(node, inputs=[_as_change(graph, node, levels * step)], step=step)
        else:
            dtype, zero = (BIPOLAR, 0) if part.binary else (kind.dtype, kind.zero)
            stored = levels.astype(np.int64) + zero
            graph.substitute(node, graph.constant(stored, node.name, dtype, step, zero))
            graph.mark(graph.named[node.name], role=Role.LAYER)


def _as_change(graph: Graph, node: Node, reals: Any) -> Node:
    """A node for `reals` in the place of a constant. What calibration added stays removable."""
    if original(node) is node and not any(map(is_placed, graph.nodes)):
        return graph.constant(reals, node.name)
    return corrected(graph, node, reals - constant_reals(original(node), np.float32))
