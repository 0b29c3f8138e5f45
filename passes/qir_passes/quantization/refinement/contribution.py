"""How much each channel of each layer contributes to the network's result."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from qir import Context
from qir.data import Dataset
from qir.differentiable import differentiable
from qir.ir import Array, Floats, Graph, Node, Trait, constant_reals
from qir.ops import AvgPool, Mean, Reshape, Softmax
from qir_passes.quantization.calibration.watcher import Watcher, batch_size

Source: TypeAlias = Literal["activation", "cam", "gradcam", "guided", "guided-gradcam", "uniform"]
Maps: TypeAlias = Iterator[tuple[Node, Array]]  # a tensor, and a score for each of its elements


def contributions(
    graph: Graph, layers: Sequence[Node], source: Source, data: Dataset, context: Context
) -> dict[str, Floats]:
    """By layer name, shares that sum to one: of each channel's peak score, over the samples."""
    tensors = {layer.name: _activated(graph, layer) for layer in layers}
    totals = {x: np.zeros(x.type.channels) for x in tensors.values()}
    if source != "uniform" and totals:
        maps = _forward_maps if source in ("activation", "cam") else _gradient_maps
        for x, scores in maps(graph, list(totals), source, data, context):
            totals[x] += np.abs(scores).reshape(len(scores), -1, x.type.channels).max(1).sum(0)
    shares = {x: total if total.any() else np.ones_like(total) for x, total in totals.items()}
    return {name: shares[x] / shares[x].sum() for name, x in tensors.items()}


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
    return reader if per_class and reader in map(_logits, graph.outputs.values()) else None


def _logits(output: Node) -> Node:
    while isinstance(output.op, Softmax | Reshape):
        output = output.inputs[0]
    return output


def _gradient_maps(
    graph: Graph, tensors: list[Node], source: Source, data: Dataset, context: Context
) -> Maps:
    """Scores from the gradient of each sample's greatest logit."""
    model = differentiable(graph, context)
    import torch

    names = [x.name for x in tensors]
    logits = [_logits(x).name for x in graph.outputs.values() if not x.is_constant]

    def gradients(inputs: dict[str, Array], guided: bool) -> tuple[list[Array], list[Array]]:
        given = {
            k: torch.tensor(v, device=model.device, requires_grad=True) for k, v in inputs.items()
        }
        found = model.forward(given, [*names, *logits], guided=guided)
        score: Any = sum(found[name].reshape(len(found[name]), -1).amax(1).sum() for name in logits)
        values = [found[name] for name in names]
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
        if source != "gradcam":
            _, guided = gradients(batch.x, guided=True)
        if source == "guided":
            yield from zip(tensors, guided, strict=True)
            continue
        for i, (values, slopes) in enumerate(zip(*gradients(batch.x, guided=False), strict=True)):
            scores = values * slopes.mean(1, keepdims=True)
            if source == "guided-gradcam":
                scores = guided[i] * np.maximum(scores.sum(2, keepdims=True), 0)
            yield tensors[i], scores
