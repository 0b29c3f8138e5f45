"""A short training that only ranks layers: the model keeps its weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from qir import Override, Runner, Search
from qir.accuracy import as_returned, operations, task_of
from qir.data import Batch, Dataset
from qir.differentiable import Differentiable, differentiable
from qir.errors import DataError
from qir.ir import Array, Graph, Node, Stage, constant_reals
from qir.quantization import original, spread
from qir_passes.mixed.judge import are_probabilities, logits_of
from qir_passes.mixed.requantize import with_float_weights

if TYPE_CHECKING:
    from torch import Tensor

_WORK = 2e10  # operations of one cycle's forward passes
_FEWEST_SAMPLES, _MOST_SAMPLES = 32, 256
_BATCH_ELEMENTS, _LARGEST_BATCH = 1 << 26, 32  # every tensor is kept for the backward pass
_STEP = 1e-3  # no batch moves a layer by more than this share of its weights' norm
_LEAST_PROBABILITY = 1e-4  # an integer softmax gives exact zeros

Loss = Callable[[Differentiable, Batch], "Tensor"]


class _Trained:
    """One layer's weights. They descend as those of the source would, before any folding."""

    def __init__(self, source: Node, layer: Node, model: Differentiable) -> None:
        self.tensor = model.parameters[original(layer.inputs[1]).name].requires_grad_()
        self.moved = self.tensor.new_zeros(self.tensor.shape)
        self._scale = self.tensor.new_tensor(_folded_scale(source, layer))
        self.start = constant_reals(source.inputs[1])
        self._norm = float(np.linalg.norm(self.start)) or np.inf

    def speed(self, slope: Tensor) -> float:
        """The share of the weights' norm that a rate of 1 would move them by."""
        return float((slope * self._scale).square().sum().sqrt()) / self._norm

    def descend(self, slope: Tensor, rate: float) -> None:
        step = rate * slope * self._scale
        self.moved -= step
        self.tensor.data -= step * self._scale


def movement_in_training(
    search: Search, cycles: int, measure: Callable[[Array, Array], float]
) -> dict[str, float]:
    """For each layer, the mean over cycles of `measure(movement, initial weights)`."""
    source = with_float_weights(search.source, search.widest)
    graph, data, loss = _lesson(search, source)
    for name in search.widest:
        _own_weights(graph, graph.named[name])
    model = differentiable(graph, search.context)
    import torch

    layers = [_Trained(source.named[name], graph.named[name], model) for name in search.widest]
    tensors, schedule = [layer.tensor for layer in layers], _schedule(source, data, cycles)
    totals, rate = np.zeros(len(layers)), np.inf
    for samples, ends_cycle in search.context.reporter.progress(
        schedule, "training", len(schedule)
    ):
        value = loss(model, data.read(samples))
        slopes = torch.autograd.grad(value, tensors, materialize_grads=True)
        fastest = np.max([*map(_Trained.speed, layers, slopes)])
        if not np.isfinite(fastest):
            raise DataError("training gives gradients that are not finite; check the data and loss")
        if fastest:
            # Plain descent, at one rate for all layers: Adam would move every layer alike.
            rate = min(rate, _STEP / fastest)
            for layer, slope in zip(layers, slopes, strict=True):
                layer.descend(slope, rate)
        if ends_cycle:
            totals += [measure(layer.moved.cpu().numpy(), layer.start) for layer in layers]
    return dict(zip(search.widest, (totals / cycles).tolist(), strict=True))


def _own_weights(graph: Graph, layer: Node) -> None:
    """Give `layer` a constant of its own, since layers may share one, or compute theirs."""
    weights = original(layer.inputs[1])
    reader = layer if layer.inputs[1] is weights else layer.inputs[1]
    own = graph.constant(constant_reals(weights), f"{layer.name}.trained")
    graph.update(reader, inputs=[own if x is weights else x for x in reader.inputs])


def _folded_scale(source: Node, trained: Node) -> Array:
    """What folding a batch norm has multiplied each filter by, up to its sign."""
    before, after = (constant_reals(original(x.inputs[1])) for x in (source, trained))
    axes = tuple(range(1, before.ndim))
    energy, folded = (np.square(w).sum(axes, keepdims=True) for w in (before, after))
    return np.asarray(np.sqrt(np.divide(folded, energy, np.ones_like(energy), where=energy > 0)))


def _schedule(graph: Graph, data: Dataset, cycles: int) -> list[tuple[Array, bool]]:
    """The samples of each batch, and whether it ends a cycle."""
    nodes = [node for node in graph.live_nodes if not node.is_constant]
    count = np.clip(_WORK / sum(map(operations, nodes)), _FEWEST_SAMPLES, _MOST_SAMPLES)
    size = np.clip(_BATCH_ELEMENTS // sum(node.type.size for node in nodes), 1, _LARGEST_BATCH)
    samples, rng, schedule = spread(len(data), int(count)), np.random.default_rng(0), []
    for _ in range(cycles):
        parts = np.array_split(rng.permutation(samples), -(-len(samples) // size))
        schedule += [(np.sort(part), part is parts[-1]) for part in parts]
    return schedule


def _lesson(search: Search, source: Graph) -> tuple[Graph, Dataset, Loss]:
    """The network to train, its data and its loss."""
    context = search.context
    calib = context.calibration("mixed(by=drift)", search.source)
    teacher = context.simulator(search.source)
    if data := next((each for each in (calib, context.eval) if each and each.labelled), None):
        if context.loss:
            return source.copy(), data, partial(_own_loss, context.loss)
        some = data.read(spread(len(data), _LARGEST_BATCH))
        outputs = teacher.run(some.x)
        if (task := task_of(search.source, outputs, some.y)) and task.classifies:
            output, scores = source.outputs[task.output], outputs[task.output]
            logits = logits_of(output)
            take_log = not logits and are_probabilities(scores.reshape(len(scores), -1))
            return source.copy(), data, partial(_cross_entropy, (logits or output).name, take_log)
    # A fixed-point network at 8 bits would match itself, and have nothing to learn.
    bits = 8 if search.source.stage is Stage.FLOAT else search.low
    overrides = tuple(Override({"weights": bits}, name) for name in search.widest)
    student = replace(context, overrides=overrides, findings={}).run(source, "calibrate")
    return student, calib, partial(_mismatch, teacher, context.loss)


def _own_loss(loss: Callable[..., Tensor], model: Differentiable, batch: Batch) -> Tensor:
    import torch

    outputs = as_returned(list(model.forward(batch.x).values()))
    return loss(outputs, torch.tensor(batch.y, device=model.device))


def _cross_entropy(scores: str, take_log: bool, model: Differentiable, batch: Batch) -> Tensor:
    import torch

    y = model.forward(batch.x, [scores])[scores].flatten(1)
    logits = (y + _LEAST_PROBABILITY).log() if take_log else y
    return torch.nn.functional.cross_entropy(logits, torch.tensor(batch.y, device=model.device))


def _mismatch(
    teacher: Runner, loss: Callable[..., Tensor] | None, model: Differentiable, batch: Batch
) -> Tensor:
    outputs = list(model.forward(batch.x).values())
    wanted = [outputs[0].new_tensor(y) for y in teacher.run(batch.x).values()]
    if loss:
        return loss(as_returned(outputs), as_returned(wanted))
    first, *others = ((y - w).square().sum() for y, w in zip(outputs, wanted, strict=True))
    return sum(others, first) / len(wanted[0])
