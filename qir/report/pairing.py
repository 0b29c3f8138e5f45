"""Finds, for each tensor that a program stores, the tensor of the source that it stands for.

Passes fuse and rename layers and prune channels, so a tensor's name only says where to look, and
its values decide. A pass that scales channels, and undoes that further on, says so by setting
`graph.meta["scaled_channels"]`; a channel's gain is then no error.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from qir.ir import Array, Graph, Ints, Node
from qir.ops import Linear

_FUSED_LAYERS = 8  # how far past its namesake a tensor's counterpart can be
_ROWS = 4096  # positions enough to tell channels apart


class Twin(NamedTuple):
    node: Node
    channels: Ints | None  # those that the program kept, if not all
    gain: Array | float = 1.0  # by which a pass has scaled each of them

    def kept(self, x: Array) -> Array:
        """Of a tensor of the source, what the program has too."""
        return np.asarray((x if self.channels is None else x[..., self.channels]) * self.gain)

    def filled(self, x: Array, others: Array) -> Array:
        """A tensor of the program, with the channels that it lacks taken from `others`."""
        if self.channels is None:
            return x / self.gain
        whole = others.copy()
        whole[..., self.channels] = x / self.gain
        return whole


def pair(
    program: Graph, stored: Mapping[Node, Array], source: Graph, truth: Mapping[Node, Array]
) -> dict[Node, Twin]:
    """The twin of each of the `stored` tensors that has one among those of `truth`."""
    named = {node.name: node for node in truth}
    outputs = {node: source.outputs.get(name) for name, node in program.outputs.items()}
    claims: dict[Node, tuple[Node, Twin]] = {}
    for node, x in stored.items():
        scaled = bool(program.meta.get("scaled_channels")) and node not in outputs
        twins = [
            _twin(each, truth[each], x, scaled)
            for each in (outputs.get(node), *_near(node.name, named, source))
            if each and each in truth and _could_be(node, each)
        ]
        if twins:
            twin = min(twins, key=lambda twin: power(twin.kept(truth[twin.node]) - x))
            # Of two tensors that stand for one, the later holds the error of both.
            claims[twin.node] = node, twin
    return dict(claims.values())


def power(x: Array) -> float:
    return float(np.nan_to_num(np.square(x, dtype=np.float64).sum(), nan=1e300, posinf=1e300))


def _could_be(node: Node, twin: Node) -> bool:
    same_places = len(node.shape) == len(twin.shape) and node.shape[:-1] == twin.shape[:-1]
    return same_places and node.type.channels <= twin.type.channels


def _near(name: str, named: Mapping[str, Node], source: Graph) -> Iterator[Node]:
    """The source's layer that `name` derives from, and those that can have been fused into it."""
    while name and name not in named:
        name = name.rpartition(".")[0]
    node = named.get(name)
    for _ in range(_FUSED_LAYERS):
        if node is None:
            return
        yield node
        reader = source.sole_reader(node)
        node = None if reader is None or isinstance(reader.op, Linear) else reader


def _twin(node: Node, truth: Array, x: Array, scaled: bool) -> Twin:
    twin = Twin(node, _kept_channels(x, truth))
    if not scaled or not node.shape:
        return twin
    kept, others = twin.kept(truth).astype(np.float64), tuple(range(x.ndim - 1))
    gain = (kept * x).sum(others) / np.maximum(np.square(kept).sum(others), 1e-300)
    return twin._replace(gain=np.where(gain > 0, gain, 1).astype(np.float32))


def _kept_channels(part: Array, whole: Array) -> Ints | None:
    """The channels of `whole`, in rising order, that are most like those of `part`."""
    if part.shape == whole.shape:
        return None
    a, b = (x.reshape(-1, x.shape[-1]) for x in (part, whole))
    a, b = (x[:: -(-len(x) // _ROWS)].astype(np.float64) for x in (a, b))
    distance = -(a.T @ b) / np.maximum(np.linalg.norm(b, axis=0), 1e-300)  # whatever their gains
    # totals[j][k] is the least distance up to channel j, if k channels are gone by then.
    gone = b.shape[1] - a.shape[1]
    totals = [np.zeros(gone + 1)]
    for j, row in enumerate(distance):
        totals.append(row[j : j + gone + 1] + np.minimum.accumulate(totals[-1]))
    channels = np.arange(a.shape[1])
    for j in reversed(range(len(channels))):
        gone = int(totals[j + 1][: gone + 1].argmin())
        channels[j] += gone
    return channels
