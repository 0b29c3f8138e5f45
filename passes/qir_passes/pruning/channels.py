"""Channels that no later layer weighs, or whose value never changes.

Tensors joined by per-channel layers share their channels, and form a *space*. Layers with full
weight matrices write into spaces and read from them. A space that anything else touches stays.
"""

from dataclasses import dataclass, field, replace

import networkx as nx
import numpy as np

from qir import ops
from qir.ir import Array, Bools, Graph, Node, Op, Trait, constant_values


@dataclass
class Space:
    members: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)
    is_fixed: bool = False


def without_idle_channels(graph: Graph) -> Graph:
    kept: dict[Node, Bools] = {}
    # Last first: a filter that goes can leave a channel in front of it with no weight.
    for space in reversed(channel_spaces(graph)):
        if space.is_fixed:
            continue
        keep: Bools = np.logical_or.reduce(
            [_needed(reader, kept.get(reader)) for reader in space.readers]
        )
        keep[0] |= not keep.any()
        if not keep.all():
            kept.update(dict.fromkeys(space.members, keep))
    return _rebuilt(graph, kept) if kept else graph


def _has_plain_constants(node: Node) -> bool:
    return all(isinstance(x.op, ops.Constant) for x in node.inputs if x.is_constant)


def _mixes_channels(node: Node) -> bool:
    return (
        isinstance(node.op, ops.Linear) and node.op.group_count == 1 and _has_plain_constants(node)
    )


def _keeps_channels(node: Node) -> bool:
    """Whether each channel of the result comes from the same channel of the variable operands."""
    op = node.op
    if not (_has_plain_constants(node) and op.keeps_channels(node)):
        return False
    if node.has(Trait.ELEMENTWISE | Trait.POOLS):
        # `_cut_op` cannot know what the arrays among a plugin's attributes mean.
        has_arrays = any(isinstance(x, np.ndarray) for x in op.attributes().values())
        return type(op) in ops.BUILT_IN or not has_arrays
    return isinstance(op, ops.Conv | ops.Reshape)


def channel_spaces(graph: Graph) -> list[Space]:
    layers = [node for node in graph.nodes if not node.is_constant]
    per_channel = {node for node in layers if node.inputs and _keeps_channels(node)}
    joined = nx.utils.UnionFind(layers)
    for node in per_channel:
        joined.union(node, *node.variables)
    spaces: dict[Node, Space] = {}
    for node in layers:
        space = spaces.setdefault(joined[node], Space())
        space.members.append(node)
        mixes = _mixes_channels(node)
        space.is_fixed |= graph.is_output(node) or not (mixes or node in per_channel)
        if mixes:
            spaces[joined[node.inputs[0]]].readers.append(node)
        elif node not in per_channel:
            for operand in node.variables:
                spaces[joined[operand]].is_fixed = True
    return [space for space in spaces.values() if space.readers]


def _needed(layer: Node, filters: Bools | None) -> Bools:
    """The input channels that the kept `filters` of `layer` cannot do without."""
    weights = constant_values(layer.inputs[1])
    weighed = (
        (weights if filters is None else weights[filters]).reshape(-1, weights.shape[-1]).any(0)
    )
    x, op = layer.inputs[0], layer.op
    if layer.is_float or not isinstance(op, ops.Linear):
        return np.asarray(weighed)
    # A channel that never changes adds the same to every sum, so a bias can do its work.
    reach = op.operand_bounds(layer)
    steady = (reach.lo == reach.hi) & ((reach.lo == 0) | (op.product_shift == 0))
    return np.asarray(weighed & ~np.broadcast_to(steady, x.type.channels))


def _cut(array: Array, keep: Bools | None, axis: int = -1, rank: int = 1) -> Array:
    """Select along `axis`, unless `array` is of less than `rank` or broadcasts there."""
    if keep is None or array.ndim < rank or array.shape[axis] != len(keep):
        return array
    return array.compress(keep, axis)


def _cut_op(op: Op, keep: Bools) -> Op:
    match op:
        case ops.Conv() if op.groups > 1:
            return replace(op, groups=int(keep.sum()))
        case ops.Reshape():
            return ops.Reshape((*op.shape[:-1], int(keep.sum())))
        case ops.LeakyRelu():
            return replace(op, slope=_cut(op.slope, keep))
        case ops.Rescale():
            multipliers = tuple(_cut(m, keep) for m in op.multipliers)
            shift, bias = _cut(op.shift, keep), _cut(op.bias, keep)
            return replace(op, multipliers=multipliers, shift=shift, bias=bias)
        case ops.Table():
            return replace(op, entries=_cut(op.entries, keep, 0, rank=2))
        case ops.SpacedThreshold():
            gamma, delta = _cut(op.gamma, keep), _cut(op.delta, keep)
            return replace(op, gamma=gamma, delta=delta, sign=_cut(op.sign, keep))
        case ops.IntThreshold():
            return replace(op, at=_cut(op.at, keep, 0, rank=2), sign=_cut(op.sign, keep))
        case ops.Threshold():
            at, strict = (_cut(a, keep, 0, rank=2) for a in (op.at, op.strict))
            return replace(op, at=at, strict=strict, sign=_cut(op.sign, keep))
    return op


def _rebuilt(graph: Graph, kept: dict[Node, Bools]) -> Graph:
    result = Graph(graph.name)
    result.meta = dict(graph.meta)
    twins: dict[Node, Node] = {}

    def constant(node: Node, channels: Bools | None, filters: Bools | None = None) -> Node:
        if (channels is None and filters is None) or not isinstance(node.op, ops.Constant):
            return twins[node]
        stored, step, zero = (
            _cut(_cut(array, channels), filters, 0, len(node.shape))
            for array in (node.op.stored, node.type.step, node.type.zero)
        )
        renamed.append(
            (cut := result.constant(stored, node.name, node.type.dtype, step, zero), node.name)
        )
        return cut

    renamed: list[tuple[Node, str]] = []
    for node in graph.nodes:
        keep = kept.get(node)
        if isinstance(node.op, ops.Linear) and _has_plain_constants(node):
            x, weights, *bias = node.inputs
            columns = kept.get(x) if _mixes_channels(node) else None
            operands = [
                twins[x],
                constant(weights, columns, keep),
                *(constant(b, keep) for b in bias),
            ]
            if columns is not None and not node.is_float:
                operands[2:] = _bias_with_steady(result, node, columns, keep) or operands[2:]
        else:
            operands = [constant(x, keep) if x.is_constant else twins[x] for x in node.inputs]
        twins[node] = result.add(
            node.op if keep is None else _cut_op(node.op, keep),
            *operands,
            name=node.name,
            dtype=node.type.dtype,
            step=_cut(node.type.step, keep),
            zero=_cut(node.type.zero, keep),
        )
        result.mark(twins[node], node.derived_from, node.role)
    result.set_outputs({name: twins[node] for name, node in graph.outputs.items()})
    result.remove_dead()
    for node, name in renamed:
        if node in result:
            result.rename(node, name)
    return result


def _bias_with_steady(result: Graph, layer: Node, columns: Bools, keep: Bools | None) -> list[Node]:
    """A new bias for `layer`, if the channels that it loses add anything to its sums."""
    assert isinstance(layer.op, ops.Linear)
    weights = constant_values(layer.inputs[1]).compress(~columns, -1).astype(np.int64)
    steady = np.broadcast_to(layer.op.operand_bounds(layer).lo, len(columns))[~columns]
    share = _cut((weights * steady).reshape(len(weights), -1).sum(1), keep)
    if not share.any():
        return []
    bias, step = _cut(layer.op.bias(layer), keep) + share, _cut(layer.type.step, keep)
    return [result.constant(bias, f"{layer.name}.bias", layer.type.dtype, step)]
