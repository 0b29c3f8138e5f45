"""A short training that only ranks layers: the model keeps its weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from qir.compiler import fastest_runner
from qir.data import Batch, Dataset
from qir.differentiable import Differentiable, differentiable
from qir.errors import DataError
from qir.evaluation import checked_labels
from qir.ir import Array, Graph, Node, Stage
from qir.ir.evaluate import constant_reals
from qir.pipeline.context import Override
from qir.summary import operations
from qir_passes.mixed.judge import are_probabilities, as_returned, logits_of
from qir_passes.mixed.requantize import with_float_weights
from qir_passes.mixed.search import Search
from qir_passes.quantization.calibration.sampling import spread
from qir_passes.quantization.marks import original

if TYPE_CHECKING:
    from torch import Tensor

_WORK = 2e10  # operations of one cycle's forward passes
_FEWEST_SAMPLES, _MOST_SAMPLES = 32, 256
_BATCH_ELEMENTS, _LARGEST_BATCH = 1 << 26, 32  # every tensor is kept for the backward pass
_STEP = 1e-3  # no batch moves a layer by more than this share of its weights' norm

Loss = Callable[[Differentiable, Batch], "Tensor"]


def movement_in_training(search: Search, cycles: int) -> dict[str, float]:
    """For each layer, the mean square of how far its weights are from the start after a cycle."""
    context, names = search.context, list(search.widest)
    source = with_float_weights(search.source, set(names))
    trainee, data, loss = _lesson(search, source)
    layers = {node.name: node for node in trainee.nodes}
    originals = {node.name: node for node in source.nodes}
    for name in names:  # a tensor of its own, since layers may share one or compute theirs
        weights = original(layers[name].inputs[1])
        own = trainee.constant(constant_reals(weights), f"{name}.trained")
        trainee.replace(
            weights,
            own,
            [layers[name] if layers[name].inputs[1] is weights else layers[name].inputs[1]],
        )
    model = differentiable(trainee, context)
    import torch

    tensors = [model.parameters[original(layers[name].inputs[1]).name] for name in names]
    scales = [
        torch.as_tensor(_folded_scale(originals[name], layers[name])).to(tensor)
        for name, tensor in zip(names, tensors, strict=True)
    ]
    norms = [float(np.linalg.norm(constant_reals(originals[name].inputs[1]))) for name in names]
    moved = [torch.zeros_like(tensor.requires_grad_()) for tensor in tensors]
    totals, rate, schedule = np.zeros(len(names)), np.inf, _schedule(source, data, cycles)
    for indices, ends_cycle in context.reporter.progress(schedule, "training", len(schedule)):
        slopes = torch.autograd.grad(loss(model, data.read(indices)), tensors, allow_unused=True)
        # Plain gradient descent on the source's weights: Adam would move every layer alike.
        steps = [
            0 * w.detach() if g is None else g * s
            for w, g, s in zip(tensors, slopes, scales, strict=True)
        ]
        fastest = np.max(
            [float(g.norm()) / (n or np.inf) for g, n in zip(steps, norms, strict=True)]
        )
        if not np.isfinite(fastest):
            raise DataError("training gives gradients that are not finite; check the data and loss")
        if fastest:
            rate = min(rate, _STEP / fastest)
            for tensor, scale, distance, step in zip(tensors, scales, moved, steps, strict=True):
                distance -= rate * step
                tensor.data -= rate * step * scale
        if ends_cycle:
            totals += [float(distance.double().square().mean()) for distance in moved]
    return dict(zip(names, (totals / cycles).tolist(), strict=True))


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
    calib = context.calibration("mixed(by=drift)")
    data = next((each for each in (calib, context.eval) if each and each.labelled), calib)
    teacher = fastest_runner(search.source, context, len(data))
    first = data.read(spread(len(data), _LARGEST_BATCH))
    scores = next(iter(teacher.run(first.x).values()))
    output = next(iter(source.outputs.values()))

    def tensor(array: Array, model: Differentiable) -> Tensor:
        import torch

        return torch.tensor(array, device=model.device)

    def supervised(model: Differentiable, batch: Batch) -> Tensor:
        from torch.nn.functional import cross_entropy

        assert batch.y is not None
        if context.loss:
            outputs = as_returned(list(model.forward(batch.x).values()))
            return context.loss(outputs, tensor(batch.y, model))  # type: ignore[no-any-return]
        logits = logits_of(output)
        (y,) = model.forward(batch.x, [(logits or output).name]).values()
        y = y.flatten(1)
        y = (
            (y + 1e-4).log()
            if not logits and are_probabilities(scores.reshape(len(scores), -1))
            else y
        )
        checked_labels(batch.y, scores)
        return cross_entropy(y, tensor(batch.y, model).long())

    def matching(model: Differentiable, batch: Batch) -> Tensor:
        outputs: Sequence[Tensor] = list(model.forward(batch.x).values())
        wanted = [tensor(y, model) for y in teacher.run(batch.x).values()]
        if context.loss:
            return context.loss(as_returned(outputs), as_returned(wanted))  # type: ignore[no-any-return]
        first, *others = ((y - w).square().sum() for y, w in zip(outputs, wanted, strict=True))
        return sum(others, first) / len(wanted[0])

    if data.labelled and (context.loss or checked_labels(first.y, scores) is not None):
        return source.copy(), data, supervised
    # A fixed-point network at 8 bits would match itself, and have nothing to learn.
    bits = 8 if search.source.stage is Stage.FLOAT else search.low
    overrides = tuple(Override({"weights": bits}, name) for name in search.widest)
    return replace(context, overrides=overrides).run(source, "calibrate"), calib, matching
