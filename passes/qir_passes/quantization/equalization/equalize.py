"""The pass `equalize`."""

from dataclasses import dataclass

import networkx as nx
import numpy as np

from qir import Context, Pass
from qir.errors import PipelineError
from qir.ir import Floats, Graph, Node, Trait, constant_reals
from qir.ops import Add, Clip, LeakyRelu, Mul, Pad, Reshape, Slice, Sub
from qir.quantization import float_network, is_placed, replay
from qir_passes.accumulators import per_weight
from qir_passes.quantization.batch_norm import (
    bias_of,
    fold_batch_norms,
    has_float_weights,
    set_parameters,
)
from qir_passes.quantization.calibration.calibrators import Holdout
from qir_passes.quantization.calibration.statistics import Statistics
from qir_passes.quantization.calibration.watcher import Watcher
from qir_passes.quantization.equalization.splitting import parts_of, split, splittable_chains
from qir_passes.quantization.quantize import Calibrate
from qir_passes.quantization.scheme import option
from qir_passes.quantization.sensitivity import noise_gains

_MOST_SCALE = 64.0


@dataclass(frozen=True)
class Equalize(Pass):
    """Scale channels up to a common range, and the next layer's weights down to match, so that
    one step serves a whole tensor. The float network computes what it did."""

    name = "equalize"
    needs = Calibrate.needs

    strength: float = option(1.0, "from 0, which changes nothing, to 1, for equal ranges")
    split: bool = option(True, "compute in parts a layer whose channels stay far apart in range")

    def __post_init__(self) -> None:
        if not 0 <= self.strength <= 1:
            raise PipelineError(f"strength must be 0 to 1, not {self.strength}")

    def run(self, graph: Graph, context: Context) -> Graph:
        data = context.calibration(self.name, graph)
        is_calibrated = any(map(is_placed, graph.nodes))
        if is_calibrated and not context.history:
            context.reporter.warn("equalize keeps the steps of an earlier run, so changes nothing")
            return graph
        graph = float_network(graph)
        graph.remove_dead()
        fold_batch_norms(graph)
        spaces = _spaces(graph)
        chains = splittable_chains(graph) if self.split else []
        stored = [x.name for space in spaces for x in space if _is_stored(graph, x)]
        if stored := stored + [chain[1].name for chain in chains]:
            statistics = Watcher(graph, stored, data, context).statistics()
            gains = noise_gains(graph)
            for space in spaces:
                room = [
                    _room(x, statistics[x.name], gains[x]) for x in space if x.name in statistics
                ]
                _scale(graph, space, np.min(room, 0) ** self.strength)
            graph.meta["scaled_channels"] = 1  # which the report then does not count as error
            for chain in chains:  # scaling has changed neither these ranges nor these gains
                seen = statistics[chain[1].name].observed(True, gains[chain[1]])
                if len(parts := parts_of(seen.hi - seen.lo, seen.gain)) > 1:
                    split(graph, chain, parts)
        return replay(graph, context) if is_calibrated else graph


def _scaled_operands(node: Node) -> tuple[Node, ...]:
    """The operands in which scaling a channel, in all at once, scales that channel of `node`."""
    if not node.is_float or any(x.type.channels != node.type.channels for x in node.inputs):
        return ()
    match op := node.op:
        case Mul() if len(set(node.variables)) == 2:  # a gate: the larger operand passes through
            return (max(node.inputs, key=lambda x: x.type.size),)
        case Clip():  # the upper limit stays, and `_room` keeps channels clear of it
            commutes = op.lo == 0 < op.hi
        case Add() | Sub():
            commutes = len(node.variables) == 2
        case Pad():
            commutes = op.value == 0
        case _:
            scales = node.has(Trait.POOLS) or isinstance(op, LeakyRelu | Reshape | Slice)
            commutes = scales and op.keeps_channels(node)
    return node.inputs if commutes else ()


def _spaces(graph: Graph) -> list[list[Node]]:
    """Sets of tensors that must be scaled alike, and that only layers write and read."""
    scaled = {node: _scaled_operands(node) for node in graph.nodes if not node.is_constant}
    joined = nx.utils.UnionFind(scaled)
    for node, operands in scaled.items():
        joined.union(node, *operands)
    spaces: dict[Node, list[Node]] = {}
    for node in scaled:
        spaces.setdefault(joined[node], []).append(node)

    def is_free(node: Node) -> bool:
        if graph.is_output(node) or not (scaled[node] or has_float_weights(node)):
            return False
        return all(has_float_weights(x) or node in scaled[x] for x in graph.readers(node))

    return [space for space in spaces.values() if all(map(is_free, space))]


def _is_stored(graph: Graph, node: Node) -> bool:
    reader = graph.sole_reader(node)
    return not (reader and isinstance(reader.op, Clip))


def _room(node: Node, statistics: Statistics, gain: Floats) -> Floats:
    """How many times each channel fits the range of the whole tensor."""
    extents = np.abs(Holdout().range(statistics.observed(True, gain), 256))
    whole = np.minimum(extents.max(1, keepdims=True), getattr(node.op, "hi", np.inf))
    room = np.divide(whole, extents, out=np.full_like(extents, np.inf), where=extents > 0).min(0)
    return np.asarray(np.clip(np.where(np.isfinite(room), room, 1), 1, _MOST_SCALE))


def _scale(graph: Graph, space: list[Node], scale: Floats) -> None:
    for node in space:
        if has_float_weights(node):
            weights = (constant_reals(node.inputs[1]).T * scale).T
            set_parameters(graph, node, weights, bias_of(node) * scale)
        for reader in filter(has_float_weights, graph.readers(node)):
            weights = constant_reals(reader.inputs[1]) / per_weight(reader, scale)
            set_parameters(graph, reader, weights, bias_of(reader))
