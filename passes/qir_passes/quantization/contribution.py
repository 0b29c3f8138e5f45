"""How much each channel and each place of a layer contributes to the network's result."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from qir import Context
from qir.data import Dataset
from qir.differentiable import differentiable
from qir.ir import Array, Floats, Graph, Node, Trait, constant_reals
from qir.ops import AvgPool, Mean, Reshape, Softmax
from qir_passes.quantization.calibration.watcher import Watcher, batch_size
from qir_passes.quantization.scheme import Source

Maps: TypeAlias = Iterator[tuple[Node, Array]]  # a tensor, and a score for each of its elements

# Of the mean weight, added to each: what did not count in calibration may on other samples.
_FLOOR = 0.25


def contributions(
    graph: Graph, layers: Sequence[Node], source: Source, data: Dataset, context: Context
) -> dict[str, Floats]:
    """By layer name, shares that sum to one: of each channel's peak score, over the samples."""
    totals = {x.name: np.zeros(x.type.channels) for x in layers}
    for name, scores in _scores(graph, layers, source, data, context):
        totals[name] += (scores.sum(1) if source == "fisher" else scores.max(1)).sum(0)
    shares = {x: total if total.any() else np.ones_like(total) for x, total in totals.items()}
    return {name: share / share.sum() for name, share in shares.items()}


def channel_weights(
    graph: Graph, tensors: Sequence[Node], source: Source, data: Dataset, context: Context
) -> dict[str, Floats]:
    """By name, how much each channel's error counts. The mean is one."""
    shares = contributions(graph, tensors, source, data, context)
    return {name: _with_floor(share) for name, share in shares.items()}


def place_weights(
    graph: Graph, layers: Sequence[Node], source: Source, data: Dataset, context: Context
) -> dict[str, Floats]:
    """By name, how much the error counts at each place, [samples, places]. The mean is one."""
    parts = defaultdict(list)
    for name, scores in _scores(graph, layers, source, data, context):
        parts[name].append(scores.mean(2))
    return {name: _with_floor(np.concatenate(each)) for name, each in parts.items()}


def _with_floor(scores: Array) -> Floats:
    mean = scores.mean(dtype=float)
    return np.asarray((scores / mean + _FLOOR) / (1 + _FLOOR) if mean else np.ones(scores.shape))


def _scores(
    graph: Graph, layers: Sequence[Node], source: Source, data: Dataset, context: Context
) -> Iterator[tuple[str, Array]]:
    """Batch by batch, a layer's name and its scores, [samples, places, channels], from 0 up."""
    if source == "uniform" or not layers:
        return
    scored = defaultdict(list)
    for x in {x.name: x for x in layers}.values():
        # A gradient passes back through the activation function by itself.
        is_judged_later = x.has(Trait.WEIGHTED) and source != "fisher"
        scored[_activated(graph, x) if is_judged_later else x].append(x.name)
    maps = _forward_maps if source in ("activation", "cam") else _gradient_maps
    for x, scores in maps(graph, list(scored), source, data, context):
        yield from ((name, np.abs(scores)) for name in scored[x])


def _activated(graph: Graph, layer: Node) -> Node:
    """The layer's result after its residual add and activation function."""
    node = layer
    while (reader := graph.sole_reader(node)) and reader.has(Trait.ELEMENTWISE):
        if reader.shape != layer.shape or node.has(Trait.ACTIVATION):
            break
        node = reader
    return node


def _forward_maps(
    graph: Graph, tensors: list[Node], source: Source, data: Dataset, context: Context
) -> Maps:
    """Activations. For `cam`, those that a pooled classifier reads are weighted by its winner's
    weights; the method says nothing of earlier layers."""
    heads = {x: head for x in tensors if source == "cam" and (head := _classifier(graph, x))}
    watcher = Watcher(graph, [x.name for x in (*tensors, *heads.values())], data, context)
    for batch in watcher.batches("measuring contributions"):
        for x in tensors:
            scores = batch[x.name].reshape(-1, x.type.size // x.type.channels, x.type.channels)
            if head := heads.get(x):
                winners = batch[head.name].reshape(len(scores), -1).argmax(1)
                scores = scores * constant_reals(head.inputs[1])[winners].reshape(
                    len(scores), 1, -1
                )
            yield x, scores


def _classifier(graph: Graph, x: Node) -> Node | None:
    """The last layer, if it reads `x` through nothing but averaging."""
    reader = graph.sole_reader(x)
    while reader and isinstance(reader.op, Mean | AvgPool | Reshape):
        reader = graph.sole_reader(reader)
    if not (reader and reader.has(Trait.WEIGHTED)):
        return None
    per_class = reader.inputs[1].type.size == reader.type.size * x.type.channels
    return reader if per_class and reader in map(before_softmax, graph.outputs.values()) else None


def before_softmax(output: Node) -> Node:
    while isinstance(output.op, Softmax | Reshape):
        output = output.inputs[0]
    return output


def _gradient_maps(
    graph: Graph, tensors: list[Node], source: Source, data: Dataset, context: Context
) -> Maps:
    """Scores from the gradient of each sample's greatest logit.

    `fisher` squares that of the logits summed with random signs, whose mean is the power that noise
    in an element has at the logits: the diagonal of the Fisher matrix of their squared error.
    """
    model = differentiable(graph, context)
    import torch

    logits = [before_softmax(x) for x in graph.outputs.values() if not x.is_constant]

    random = np.random.default_rng(0)

    def objective(y: Any) -> Any:
        if source != "fisher":
            return y.amax(1).sum()
        return (y * y.new_tensor(random.choice([-1, 1], y.shape))).sum()

    def gradients(inputs: dict[str, Array], guided: bool) -> tuple[list[Array], list[Array]]:
        given = {
            k: torch.tensor(v, device=model.device, requires_grad=True) for k, v in inputs.items()
        }
        found = model.forward(given, [*tensors, *logits], guided=guided)
        score: Any = sum(objective(found[x.name].reshape(len(found[x.name]), -1)) for x in logits)
        values = [found[x.name] for x in tensors]
        slopes = torch.autograd.grad(score, values, materialize_grads=True)
        return flattened(values), flattened(slopes)

    def flattened(batches: Sequence[Any]) -> list[Array]:
        pairs = zip(tensors, batches, strict=True)
        return [t.detach().cpu().numpy().reshape(len(t), -1, x.type.channels) for x, t in pairs]

    size = batch_size(tensors)
    batches = context.reporter.progress(
        data.batches(size), "measuring contributions", -(-len(data) // size)
    )
    for batch in batches:
        if source == "fisher":
            _, slopes = gradients(batch.x, guided=False)
            yield from zip(tensors, map(np.square, slopes), strict=True)
            continue
        if source != "gradcam":
            _, guided = gradients(batch.x, guided=True)
        if source == "guided":
            yield from zip(tensors, guided, strict=True)
            continue
        for i, (values, slope) in enumerate(zip(*gradients(batch.x, guided=False), strict=True)):
            scores = values * slope.mean(1, keepdims=True)
            if source == "guided-gradcam":
                scores = guided[i] * np.maximum(scores.sum(2, keepdims=True), 0)
            yield tensors[i], scores
