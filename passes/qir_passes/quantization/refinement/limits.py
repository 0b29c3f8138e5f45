"""Rounding weights so that they keep to a `WeightLimit`, and choosing which limits are worth it.

A target may wish for limits that make a layer faster. Each coarsens the layer's steps, so a wish
is granted only if the noise that it adds is small for the time that it saves.
"""

import math
from typing import NamedTuple

import numpy as np

from qir import Target, WeightLimit
from qir.ir import Array, Bools, Floats, Graph, Ints, Node
from qir.quantization import float_network, has_placed_weights
from qir_passes.pruning.channels import channel_spaces
from qir_passes.quantization.grids import rounded
from qir_passes.quantization.refinement.least_squares import Problem
from qir_passes.quantization.sensitivity import noise_gains
from qir_passes.quantization.weights import absorbed_weights, filter_steps, has_free_steps, run_sums

# To save a share s of the time of all products, the layers' noise may grow by shares that sum to
# s times the first of these, plus the second for each layer: noise fades on its way through a
# network, so a deep one can take more. On image and audio classifiers outputs then lose 0.3 dB.
_NOISE_FOR_TIME, _NOISE_FOR_A_LAYER = 0.3, 0.075
_COARSENINGS = np.linspace(0.64, 1, 7)  # of the step at which no run would be clipped


class Runs(NamedTuple):
    """The run of each element of a filter. The last has a total of 0, for what must be zero."""

    of_elements: Ints
    totals: Ints

    @staticmethod
    def of(limit: WeightLimit, used: Bools) -> "Runs":
        """For a filter that will be left with only its `used` elements."""
        runs = limit.runs(len(used), used)
        of_elements = np.where(used, runs, runs.max() + 1)
        return Runs(of_elements, np.append(np.full(runs.max() + 1, limit.total), 0))


class Budget:
    """What each run may still spend on negative weights and on positive ones."""

    def __init__(self, runs: Runs, layer: Node) -> None:
        shape = (groups := getattr(layer.op, "groups", 1)), layer.type.channels // groups
        self._runs = runs.of_elements
        self._up = np.multiply.outer(runs.totals, np.ones(shape), dtype=np.float32)
        self._down = -self._up

    def spend(self, elements: Ints, index: int, column: Array) -> None:
        """Clamp each filter's weight at `elements[index]`, in place, to what its run has left."""
        run = self._runs[elements[index]]
        rounded(column, self._down[run], self._up[run])
        self._down[run] -= np.minimum(column, 0)
        self._up[run] -= np.maximum(column, 0)


def _best_steps(runs: Runs, weights: Array, steps: Floats) -> tuple[Floats, Floats]:
    """Steps no finer than `steps`, and the mean square error of a weight with them.

    A few runs are better clipped, which the other weights partly make up for, than allowed to set
    the step of them all.
    """
    used, total = runs.totals[runs.of_elements] > 0, runs.totals[0]
    sums = run_sums(runs.of_elements[used], weights[:, used])
    tried = np.maximum(np.outer(_COARSENINGS, sums.max(1) / total), steps)
    clipped = [np.square((sums - np.float32(total * x[:, None])).clip(0)).sum(1) for x in tried]
    errors = tried**2 / 12 + np.array(clipped) / weights.shape[1]
    best = errors.argmin(0), np.arange(len(steps))
    return tried[best], errors[best]


class Limits:
    """Those that a target demands of the layers of a graph, and those that it wishes for."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self._layers = {x.name: x for x in graph.nodes if has_placed_weights(x)}
        signed = [x for x in self._layers.values() if x.inputs[1].type.dtype.signed]
        self._demands = {x: limit for x in signed if (limit := target.weight_limit(x))}
        wishes = {x: target.weight_wishes(x) for x in signed}
        self._wishes = {x: own for x, own in wishes.items() if own and has_free_steps(x)}
        if self._wishes:
            # Layers without wishes are mostly those that Winograd's method makes thrice as fast.
            own, every = (sum(map(_products, x)) for x in (self._wishes, self._layers.values()))
            self._products = own + (every - own) / 3
            self._price = 1 / (_NOISE_FOR_TIME + _NOISE_FOR_A_LAYER * len(self._wishes))
            self._gains = noise_gains(graph)
            spaces = channel_spaces(float_network(graph))
            self._spaces = {x.name: s for s in spaces if not s.is_fixed for x in s.readers}

    def concern(self, layer: Node) -> bool:
        return layer in self._demands or layer in self._wishes

    def choose(
        self, layer: Node, problem: Problem, errors: Array, steady: Bools
    ) -> tuple[Budget, Floats] | None:
        """The budget that `layer` is to be rounded within, and its steps.

        `errors` are those of its result before its weights are rounded, as `pose` leaves them.
        `steady` are the filter's elements whose input never changed.
        """
        if layer in self._wishes and (granted := self._grant(layer, problem, errors, steady)):
            return Budget(granted[0], layer), granted[1]
        if not (limit := self._demands.get(layer)):
            return None
        return Budget(Runs.of(limit, np.ones_like(steady)), layer), filter_steps(layer)

    def _grant(
        self, layer: Node, problem: Problem, errors: Array, steady: Bools
    ) -> tuple[Runs, Floats] | None:
        weights, steps = absorbed_weights(layer), filter_steps(layer)
        used, live = ~self._idle(layer, steady), ~_dead_filters(layer)
        if not (used.any() and live.any()):
            return None
        # A weight's error meets only the part of its input that later inputs cannot predict.
        growth = np.square(np.einsum("gii->gi", problem.factor)).mean() * weights.shape[1]
        gains, rounding = self._gains[layer] * live, steps**2 / 12
        noise = gains @ (np.einsum("grf,grf->gf", errors, errors).ravel() + growth * rounding)
        best, most = None, 0.0
        for limit, saving in self._wishes[layer].items():
            runs = Runs.of(limit, used)
            coarser, squares = _best_steps(runs, weights, steps)
            added = growth * gains @ (squares - rounding) / max(noise, 1e-300)
            worth = saving * _products(layer) / self._products - added * self._price
            if worth <= most:
                break
            best, most = (runs, np.where(live, coarser, steps)), worth
        return best

    def _idle(self, layer: Node, steady: Bools) -> Bools:
        """The elements whose channels `prune` will take out, which moves those after them. A wrong
        guess costs the layer its faster kernel, and nothing else."""
        channels = layer.inputs[0].type.channels
        if not (space := self._spaces.get(layer.name)):
            return np.zeros_like(steady)
        readers = [self._layers.get(x.name) for x in space.readers]
        idle = np.full(channels, all(readers))
        for reader in filter(None, readers):
            vanishes = np.abs(absorbed_weights(reader)) <= filter_steps(reader)[:, None] / 2
            idle &= vanishes.reshape(-1, channels).all(0)
        # A channel that a dead filter writes is provably constant, unless another is mixed in.
        if all(len(x.variables) == 1 for x in space.members):
            for writer in filter(None, (self._layers.get(x.name) for x in space.members)):
                idle |= _dead_filters(writer) & steady.reshape(-1, channels).all(0)
        return np.resize(idle, len(steady))


def _products(layer: Node) -> int:
    return layer.type.size * math.prod(layer.inputs[1].shape[1:])


def _dead_filters(layer: Node) -> Bools:
    return np.asarray(np.abs(absorbed_weights(layer)).max(1) <= filter_steps(layer) / 2)
