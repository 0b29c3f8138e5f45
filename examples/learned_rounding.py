"""A plugin: rounding that is learned from the calibration data, by signed gradient descent.

    qir compile model.onnx --calib samples.npz --plugin learned_rounding.py -o model.c \
        -p 'calibrate(weights=3),learnround,lower,prune'
"""

from dataclasses import dataclass

import numpy as np

import qir
from qir.differentiable import differentiable
from qir.quantization import float_network, has_placed_weights, original, set_weights


@dataclass(frozen=True)
class LearnRound(qir.Refinement):
    """Move each weight across its rounding boundaries until the outputs are the float ones."""

    name = "learnround"

    turns: int = 50
    rate: float = 0.003  # how far a weight moves in the first turn, in steps of its quantizer

    def refine(self, graph: qir.Graph, data: qir.Dataset, context: qir.Context) -> None:
        import torch

        x = data.read(np.arange(len(data))).x
        with torch.no_grad():
            wanted = differentiable(float_network(graph), context).forward(x)
        model = differentiable(graph, context)  # its quantizers pass gradients straight through
        layers = [node for node in graph.nodes if has_placed_weights(node)]
        weights = [model.parameters[original(y.inputs[1]).name].requires_grad_() for y in layers]
        for turn in context.reporter.progress(range(self.turns), "learning to round"):
            actual = model.forward(x)
            loss = sum((actual[name] - y).square().mean() for name, y in wanted.items())
            slopes, rate = torch.autograd.grad(loss, weights), self.rate * (1 - turn / self.turns)
            for layer, w, slope in zip(layers, weights, slopes, strict=True):
                w.data -= rate * w.new_tensor(layer.inputs[1].type.step) * slope.sign()
        for layer, w in zip(layers, weights, strict=True):
            set_weights(graph, layer, w.detach().cpu().numpy())


@qir.hookimpl
def qir_passes():
    return [LearnRound]
