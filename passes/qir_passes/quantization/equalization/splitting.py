"""Channels of very different ranges, which no scaling can equalize, go into tensors of their own.

Scales do not pass through a function such as hard-swish. But between a convolution and a
depthwise one the channels never meet, so that stretch can be computed in a few parts.
"""

from dataclasses import replace
from itertools import combinations

import numpy as np

from qir.ir import Floats, Graph, Ints, Node, constant_reals
from qir.ops import Clip, Concat, Conv, LeakyRelu, Pointwise, Take
from qir_passes.quantization.batch_norm import bias_of, has_float_weights

_PARTS = 4
_WORTHWHILE = 30.0  # how many times less noise the parts must have, to be worth their layers
_MOST_CUTS = 24  # places tried


def splittable_chains(graph: Graph) -> list[list[Node]]:
    """Each convolution, function and depthwise convolution in a row, with any clip after them."""
    found = []
    for first in graph.nodes:
        if not (has_float_weights(first) and isinstance(first.op, Conv) and first.op.groups == 1):
            continue
        function = graph.sole_reader(first)
        last = function and graph.sole_reader(function)
        if not (function and last and isinstance(function.op, Pointwise)):
            continue
        is_depthwise = getattr(last.op, "groups", 1) == last.type.channels == first.type.channels
        if (
            is_depthwise
            and has_float_weights(last)
            and not isinstance(function.op, Clip | LeakyRelu)
        ):
            clip = graph.sole_reader(last)
            found.append(
                [first, function, last, *([clip] if clip and isinstance(clip.op, Clip) else [])]
            )
    return found


def parts_of(spans: Floats, gain: Floats) -> list[Ints]:
    """The channels of each part, for the least noise; one part unless that gains a great deal."""
    order = np.argsort(spans, kind="stable")
    costs, gains = spans[order] ** 2, np.concatenate([[0], np.cumsum(gain[order])])

    def noise(cuts: tuple[int, ...]) -> float:
        ends = np.array([0, *cuts, len(order)])
        return float(np.diff(gains[ends]) @ costs[ends[1:] - 1])

    places = np.unique(np.linspace(1, len(order) - 1, _MOST_CUTS).astype(int))
    best = min(combinations(places, min(_PARTS, len(order)) - 1), key=noise)
    return np.split(order, best if noise(best) * _WORTHWHILE < noise(()) else [])


def split(graph: Graph, chain: list[Node], parts: list[Ints]) -> None:
    ends = []
    for channels in parts:
        x = chain[0].inputs[0]
        for node in chain:
            op, parameters = node.op, []
            if isinstance(op, Conv):
                op = op if node is chain[0] else replace(op, groups=len(channels))
                arrays = {"weights": constant_reals(node.inputs[1]), "bias": bias_of(node)}
                parameters = [
                    graph.constant(a[channels], f"{node.name}.{k}") for k, a in arrays.items()
                ]
            x = graph.add(op, x, *parameters, name=f"{node.name}.part")
        ends.append(x)
    joined = graph.add(Concat(2), *ends, name=f"{chain[-1].name}.parts")
    ordered = graph.add(Take(2, np.argsort(np.concatenate(parts))), joined)
    graph.replace(chain[-1], ordered)
    graph.rename(ordered, chain[-1].name)
