"""Wrap a function as a module, and check an imported module against PyTorch."""

import copy

import numpy as np
import torch
from torch import nn

import qir


class Function(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def checked(module, x, source=None, tolerance=1e-4, batch=1):
    """The graph of `module`, or of `source`, after checking it on the whole of `x`."""
    graph = qir.load(source) if source else qir.load(module, x[:batch])
    with torch.no_grad():
        expected = copy.deepcopy(module).eval()(x.clone())
    expected = expected if isinstance(expected, tuple | list) else [expected]
    results = qir.build(graph).run({graph.inputs[0].name: x.numpy()}).values()
    for i, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert result.shape == wanted.shape, i
        np.testing.assert_allclose(result, wanted.float(), tolerance, tolerance, err_msg=f"{i}")
    return graph
