"""The tokens that only pad a sequence to its length.

No token attends to them, so training left them free to do anything. Their errors can be far larger
than those of real tokens, and a fit that counted them would pass those on to the real ones.
"""

from functools import cache

import numpy as np

from qir.data import Dataset
from qir.ir import Bools, Evaluator, Graph, Ints, Trait, ancestry, input_values
from qir.ops import Attention, MaskedSoftmax


def real_tokens(graph: Graph, data: Dataset, samples: Ints) -> dict[int, Bools]:
    """For each length of sequence that has a padding mask: [samples, tokens], whether any query
    sees the token."""
    found: dict[int, Bools] = {}
    batch = cache(lambda: data.read(samples).x)
    for node in graph.live_nodes:
        if isinstance(node.op, Attention):
            masks, tokens = node.inputs[3:], node.inputs[1].shape[0]
        elif isinstance(node.op, MaskedSoftmax) and node.op.axis == len(node.shape) - 1:
            masks, tokens = node.inputs[1:], node.shape[-1]
        else:
            continue
        for mask in (x for x in masks if not x.is_constant and x.shape[-1:] == (tokens,)):
            nodes = ancestry([mask])
            if not any(x.has(Trait.WEIGHTED) for x in nodes):
                (values,) = Evaluator(nodes).run(input_values(nodes, batch()), [mask])
                seen = (mask.type.real(values) >= 0.5).reshape(len(values), -1, tokens).any(1)
                found[tokens] = np.asarray(seen | found.get(tokens, np.False_))
    return found
