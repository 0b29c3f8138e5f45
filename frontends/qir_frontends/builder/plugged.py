"""Hand a source op to the `SourceOp` that a plugin registered for it."""

from collections.abc import Mapping, Sequence
from typing import Any

from qir import Node, SourceOp
from qir.errors import UnsupportedError
from qir_frontends.builder import codes
from qir_frontends.builder.core import Builder
from qir_frontends.builder.movement import leader
from qir_frontends.builder.values import BatchLost, Const, Tensor, Value


def translate(
    b: Builder, source_op: SourceOp, operands: Sequence[Any], attributes: Mapping[str, Any]
) -> list[Value]:
    """The plugin sees nodes in the source's layout, without the batch axis, and NumPy arrays."""
    tensors: list[Tensor] = []

    def plain(operand: Any) -> Any:
        if isinstance(operand, list):
            return [plain(item) for item in operand]
        if not isinstance(operand, Tensor):
            return operand.array if isinstance(operand, Const) else operand
        tensors.append(x := b.tensor(codes.as_numbers(b, operand)))
        if x.batch > 1 and x.shape[0] != x.batch:
            raise BatchLost
        return b.shaped(x, b.without_batch(x))

    args, named = plain(list(operands)), {key: plain(value) for key, value in attributes.items()}
    with b.adopting():
        result = source_op.translate(b.graph, *args, **named)
    nodes = result if isinstance(result, Sequence) else [result]
    if not all(isinstance(node, Node) and node in b.graph for node in nodes):
        raise UnsupportedError("its plugin must return nodes of the graph from `translate`")
    first = leader(tensors)
    batch_axes = first.rank - len(b.without_batch(first))
    return [first.laid_out(node, tuple(range(batch_axes + len(node.shape)))) for node in nodes]
