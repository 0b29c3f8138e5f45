"""Refuses samples that would make an embedding look outside its table. A device takes the nearest
row there, which is safe, but is no answer to give a caller who can be told."""

from collections.abc import Mapping

import numpy as np

from qir.errors import DataError
from qir.ir import Array, Evaluator, Graph, Node, Trait, ancestry
from qir.ops import Embedding, Input


def checked_lookups(graph: Graph) -> list[Node]:
    """The embeddings whose indices come from the data. What a network itself predicts is left
    out, since only running it would tell."""
    lookups = [x for x in graph.live_nodes if isinstance(x.op, Embedding) and not x.is_constant]
    given = set(graph.data_inputs)

    def is_cheap(node: Node) -> bool:
        return node in given if isinstance(node.op, Input) else not node.has(Trait.WEIGHTED)

    return [x for x in lookups if all(map(is_cheap, ancestry(x.inputs[:1])))]


def check_indices(
    lookups: list[Node], inputs: Mapping[str, Array], first: int = 0, origin: str = "the data"
) -> None:
    """`inputs` are a batch, whose first sample has the number `first`."""
    for lookup in lookups:
        indices, table = lookup.inputs
        nodes = ancestry([indices])
        given = {x: _values(x, inputs[x.name]) for x in nodes if isinstance(x.op, Input)}
        places = indices.type.real(Evaluator(nodes).run(given, [indices])[0])
        for place in np.argwhere((places < -0.5) | (places >= table.shape[0] - 0.5))[:1]:
            names = " and ".join(repr(x.name) for x in given)
            raise DataError(
                f"sample {first + place[0]} of {origin} gives {lookup} the index "
                f"{places[tuple(place)]:.0f}, from input {names}, but its table has rows 0 to "
                f"{table.shape[0] - 1}; check that the tokenizer is the model's own"
            )


def _values(node: Node, reals: Array) -> Array:
    """Not saturated, which could bring an index back within the table."""
    if node.is_float:
        return reals
    return np.asarray(np.rint(reals / node.type.step).clip(-(2.0**62), 2.0**62), np.int64)
