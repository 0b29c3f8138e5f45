"""What a pass can ask of the `torch` backend, which it may not import."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Protocol, cast

from qir.ir import Array, Graph, Node

if TYPE_CHECKING:
    import torch
    from numpy.typing import ArrayLike

    from qir.pipeline.context import Context


class Differentiable(Protocol):
    """A graph as a differentiable function. Every tensor holds reals, in the IR's layout.

    Rounding and thresholds compute as they do in the graph, and pass gradients straight through
    where they do not saturate.
    """

    graph: Graph  # its own copy, with the ops that torch lacks decomposed
    device: torch.device
    # The reals of each constant, by node name. To train one, call `requires_grad_()` on it and
    # hand it to an optimizer: the graph itself never changes. An integer constant is rounded to
    # its type wherever it is read.
    parameters: Mapping[str, torch.Tensor]

    def tensor(self, array: ArrayLike) -> torch.Tensor:
        """`array` on the device, in the precision that the graph is computed in."""
        ...

    def apply(self, node: Node, *operands: torch.Tensor) -> torch.Tensor:
        """The reals of a node of `graph`, from those of its operands or, for a source, its own."""
        ...

    def forward(
        self,
        inputs: Mapping[str, Array | torch.Tensor],
        wanted: Iterable[str | Node] | None = None,
        *,
        guided: bool = False,
    ) -> dict[str, torch.Tensor]:
        """The batches of the `wanted` nodes and outputs, by default of the outputs.

        A name means the output, if a node has it too. A node may be that of another copy.
        `torch.autograd.grad` can differentiate any of them by any that it depends on. With
        `guided`, rectifiers let only positive gradients back (guided backpropagation).
        """
        ...


def differentiable(
    graph: Graph, context: Context, threads: int = 1, device: str = "auto"
) -> Differentiable:
    """`graph` in torch: by default on a GPU, if there is one."""
    return cast(Differentiable, context.build(graph, f"torch(device={device})", threads))
