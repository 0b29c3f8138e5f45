"""Gradient descent on a whole quantized network, towards the float one's outputs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qir import Target
from qir.data import Batch
from qir.ir import Graph, Node, constant_reals
from qir.quantization import has_placed_weights, is_placed, original
from qir.training import FEW_BITS, Activations, Reals, Trainable, Weights
from qir_passes.quantization.bias import shift_bias
from qir_passes.quantization.distillation.teacher import Teacher

# Adam moves a parameter by about its rate, and that jitter must stay under the noise that is to be
# removed. So these rates are shares of the outputs' relative error.
_FILTER_RATE = 0.003  # for the logarithm of a step, and for a bias in standard deviations
_ACTIVATION_RATE = 0.05
_ROUNDING_RATE = 0.007  # in steps of a weight
_WARMING_TURNS = 20


class _Filters(NamedTuple):
    """A layer's biases and steps. A step scales the result about its mean, or else the two would
    pull against each other."""

    bias: Tensor
    log_gain: Tensor
    mean: Tensor  # of the sums of products
    spread: Tensor
    shift: Tensor  # what is learned of the bias, in spreads
    first_bias: Tensor


class Tuner:
    """Learns biases and the steps of weights and narrow activations. With `rounds`, narrow weights
    also cross to other integers, unless the target limits them."""

    def __init__(
        self, graph: Graph, teacher: Teacher, target: Target, some: Batch, *, rounds: bool
    ) -> None:
        self._teacher, self._outputs = teacher, {k: x.name for k, x in graph.outputs.items()}
        student = graph.copy()
        judged = {f"{x.name} judged": student.named[x.name] for x in teacher.ends.values()}
        student.set_outputs({**judged, **student.outputs})
        self._module = module = Trainable(student, teacher.runner(student))
        layers = [x for x in module.graph.live_nodes if has_placed_weights(x) and x.variables]
        with torch.no_grad():
            results = teacher.model.forward(some.x, layers)
        self._filters = [self._of(x, results[x.name]) for x in layers if x.inputs[2:]]
        narrow = {x: part for x, part in module.parts.items() if x.type.dtype.bits < FEW_BITS}
        free = [narrow.get(x.inputs[1]) for x in layers if rounds and not target.weight_limit(x)]
        self._rounded = [part for part in free if isinstance(part, Weights)]
        placed = (part for x, part in narrow.items() if is_placed(x))
        self._activations: list[Tensor] = [x.log_gain for x in placed if isinstance(x, Activations)]

    def _of(self, layer: Node, y: Tensor) -> _Filters:
        weights, bias = (self._module.parts[x] for x in layer.inputs[1:])
        assert isinstance(weights, Weights) and isinstance(bias, Reals)
        y = y.reshape(-1, layer.type.channels)
        mean = y.mean(0) - y.new_tensor(constant_reals(original(layer.inputs[2])).copy())
        spread = y.std(0, correction=0)
        shift = torch.zeros_like(mean, requires_grad=True)
        return _Filters(
            bias.reals, weights.log_gain, mean, spread, shift, bias.reals.detach().clone()
        )

    def run(self, batches: Iterable[Batch], turns: int, error: float) -> Iterator[int]:
        """Learn from `turns` batches, and yield the number done after each."""
        filters = [x for each in self._filters for x in (each.log_gain, each.shift)]
        groups: list[tuple[list[Tensor], float]] = [
            (filters, _FILTER_RATE * error),
            (self._activations, _ACTIVATION_RATE * error),
        ]
        groups += (([x.latent], _ROUNDING_RATE / x.reach) for x in self._rounded)
        groups = [([x for x in own if x.requires_grad], rate) for own, rate in groups]
        used = {x for own, _ in groups for x in own} | {x.bias for x in self._filters}
        for parameter in self._module.parameters():
            parameter.requires_grad_(parameter in used)
        if not used:
            return
        optimizer = torch.optim.Adam(
            [{"params": own, "lr": rate} for own, rate in groups], betas=(0.9, 0.99), eps=1e-15
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer,
            lambda n: min((n + 1) / _WARMING_TURNS, 1) * (1 + math.cos(math.pi * n / turns)) / 2,
        )
        for turn, batch in enumerate(batches, 1):
            self._module.zero_grad()
            self._differentiate(batch)
            optimizer.step()
            schedule.step()
            with torch.no_grad():
                for x in self._filters:
                    grown = x.mean * x.log_gain.ravel().expm1()
                    x.bias.copy_(x.first_bias + x.shift * x.spread - grown)
            yield turn

    def _differentiate(self, batch: Batch) -> None:
        teacher, module = self._teacher, self._module
        wanted = teacher.answers([batch])
        # A GPU would otherwise convolve with 10-bit mantissas, and in any order.
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            given = module(*(teacher.model.tensor(batch.x[x.name]) for x in module.graph.inputs))
            actual = dict(zip(wanted, given, strict=False))  # the graph's own outputs come after
            # The logarithm keeps one bad batch from counting for many.
            (teacher.losses(actual, wanted).mean() + 1e-30).log().backward()  # type: ignore[no-untyped-call]
        for x in self._filters:
            if x.bias.grad is None:
                continue
            x.shift.grad = x.bias.grad * x.spread
            if x.log_gain.grad is not None:
                pull = (x.bias.grad * x.mean).reshape(x.log_gain.numel(), -1).sum(1)
                x.log_gain.grad -= pull.view_as(x.log_gain)

    def graph(self) -> Graph | None:
        """What has been learned, unless it has diverged."""
        if not all(x.isfinite().all() for x in self._module.parameters()):
            return None
        graph = self._module.to_graph()
        graph.set_outputs({name: graph.named[x] for name, x in self._outputs.items()})
        for layer in filter(has_placed_weights, graph.nodes):
            shift_bias(graph, layer, np.zeros(()))
        return graph
