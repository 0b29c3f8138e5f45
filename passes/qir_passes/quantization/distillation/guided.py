"""Error feedback on the errors that reach the outputs.

Noise `e` in a layer's result adds `E (g . e)^2` to the loss, where `g` is the gradient of the
outputs summed with random signs. That is the Fisher matrix, which is taken as a Kronecker product,
as in K-FAC and Shampoo. One factor says how errors at different places add up, as they do on their
way into a pool. The other says how those of different filters do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import torch

from qir.data import Dataset
from qir.ir import Array, Graph, Ints, Node
from qir.quantization import has_placed_weights, spread
from qir_passes.quantization.distillation.teacher import Teacher
from qir_passes.quantization.refinement.rows import Rows, input_rows, output_rows
from qir_passes.quantization.refinement.sweep import Sweep

_HELD_SLOPES = 1 << 28  # elements: a gigabyte
_BAND = 256  # the most places, next to each other, that one row blends
_CHUNK_ELEMENTS = 1 << 21
# Few samples give a noisy Fisher matrix, so this share of it is replaced by plain squared error.
_PLAIN_SHARE = 0.5


class Slopes:
    """Gives each layer its `Blends`. One pass back serves as many layers as memory allows."""

    def __init__(self, graph: Graph, teacher: Teacher, data: Dataset) -> None:
        self._teacher, self._data = teacher, data
        self._layers = [x for x in graph.nodes if has_placed_weights(x)]
        self._random = np.random.default_rng(0)
        self._held: dict[str, Array] = {}

    def rows(self, layer: Node, sweep: Sweep, count: int) -> Rows:
        samples = sweep.samples
        if len(self._held.get(layer.name, ())) != len(samples):
            self._held.clear()
            self._measure(self._layers[self._layers.index(layer) :], samples)
        return Blends(layer, self._held.pop(layer.name), sweep, count)

    def _measure(self, layers: list[Node], samples: Ints) -> None:
        teacher = self._teacher
        sizes = np.cumsum([x.type.size for x in layers]) * len(samples)
        layers = layers[: max(int(np.searchsorted(sizes, _HELD_SLOPES)), 1)]
        for x in layers:
            self._held[x.name] = np.empty((len(samples), *x.shape), np.float32)
        for start in range(0, len(samples), teacher.batch):
            part = slice(start, start + teacher.batch)
            inputs = self._data.read(samples[part]).x
            found = teacher.model.forward(inputs, [*layers, *teacher.ends])
            score = torch.stack([self._probe(x.name, found[x.name]) for x in teacher.ends]).sum()
            results = [found[name] for name in self._held]
            slopes = torch.autograd.grad(score, results, materialize_grads=True)
            for held, slope in zip(self._held.values(), slopes, strict=True):
                held[part] = slope.cpu().numpy()

    def _probe(self, name: str, y: torch.Tensor) -> torch.Tensor:
        signs = self._teacher.model.tensor(_signs(self._random, y.shape))
        return (y * signs * self._teacher.weights[name].sqrt()).sum()


class Blends(Rows):
    """Each row is a sum over a band of places, weighted by the gradient of some filters.

    Rows come in the order of the samples, so that the halves that `pose` compares share no views.
    """

    def __init__(self, layer: Node, slopes: Array, sweep: Sweep, count: int) -> None:
        self._layer, self._groups = layer, getattr(layer.op, "groups", 1)
        places = layer.type.size // layer.type.channels
        self._width = max(n for n in range(1, min(places, _BAND) + 1) if places % n == 0)
        bands = places // self._width
        self._bands = spread(len(slopes) * bands, count)
        self._depth = min(-(-count // len(self._bands)), self._width)  # rows for each band
        self._order = np.argsort(sweep.samples[self._bands // bands], kind="stable")
        self.places = (self._bands[:, None] * self._width + np.arange(self._width)).ravel()

        self._counted = sweep.counted(layer).ravel().astype(np.float32)
        slopes = slopes.reshape(len(slopes), places, self._groups, -1)
        slopes *= self._counted.reshape(-1, places, 1, 1)
        slopes /= np.abs(slopes).max() or 1
        power = np.einsum("spgf,spgf->sg", slopes, slopes)
        # A few doubtful samples would otherwise be all that counts.
        total = power.sum(1, keepdims=True)
        tempered = (total + 1e-3 * total.mean() + 1e-30) ** -0.5
        usual = (power * tempered).mean(0) / bands
        slopes *= np.sqrt(tempered / (usual + 1e-6 * usual.mean() + 1e-30))[:, None, :, None]
        self._slopes = slopes.reshape(-1, self._width, *slopes.shape[2:])
        if self._groups == 1:
            flat = slopes.reshape(-1, layer.type.channels)
            self.coupling = flat.T @ flat

    def inputs(self, x: Array) -> Array:
        return self._blended(lambda places: input_rows(self._layer, x, places))

    def results(self, y: Array) -> Array:
        return self._blended(lambda places: output_rows(self._layer, y, places))

    def _blended(self, rows_at: Callable[[Ints], Array]) -> Array:
        """About their mean, which the bias takes care of."""
        sums, blends, totals = [], [], []
        for places, weights in self._weights():
            rows = rows_at(places)
            sums.append(self._counted[places][None] @ rows)
            blends.append(weights @ rows.reshape(*weights.shape[:2], self._width, -1))
            totals.append(weights.sum(3, keepdims=True))
        mean = np.sum(sums, 0)[:, None] / max(self._counted[self.places].sum(), 1)
        centred = np.concatenate(blends, 1)
        centred -= np.concatenate(totals, 1) * mean
        return np.asarray(centred[:, self._order].reshape(len(mean), -1, mean.shape[-1]))

    def _weights(self) -> Iterator[tuple[Ints, Array]]:
        """Some bands' places and their [groups, bands, rows, places], the same on every call."""
        random, weights = np.random.default_rng(0), self._layer.inputs[1].type
        size = self._groups * max(weights.size // weights.shape[0], self._depth)
        count = max(_CHUNK_ELEMENTS // (self._width * size), 1)
        for start in range(0, len(self._bands), count):
            slopes = self._slopes[self._bands[start : start + count]].transpose(2, 0, 3, 1)
            guided = _signs(random, (self._depth, slopes.shape[2])) @ slopes
            plain = _signs(random, guided.shape[1:]) * (_PLAIN_SHARE / self._width) ** 0.5
            places = self.places[start * self._width : (start + count) * self._width]
            plain *= self._counted[places].reshape(-1, 1, self._width)
            yield places, guided * (1 - _PLAIN_SHARE) ** 0.5 + plain


def _signs(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return random.integers(2, size=shape, dtype=np.int8) * np.float32(2) - 1
