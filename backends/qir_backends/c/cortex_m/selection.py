"""Which kernels compute a layer on a Cortex-M with the DSP instructions.

A tile can finish its sums with one rescale, at a quarter of what the same costs in C. So a layer
that goes on after that is cut in two, and the planner streams the rows between the parts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

from qir import Trait
from qir_backends.c.buffers import Buffer
from qir_backends.c.cortex_m.chain import Chain
from qir_backends.c.cortex_m.depthwise import SlidingDepthwise, TapsDepthwise
from qir_backends.c.cortex_m.dot import Dot
from qir_backends.c.cortex_m.helium.depthwise import VectorDepthwise
from qir_backends.c.cortex_m.helium.dot import VectorDot
from qir_backends.c.cortex_m.helium.finish import VectorChain
from qir_backends.c.cortex_m.layers import LinearKernel
from qir_backends.c.cortex_m.lookup import Lookup
from qir_backends.c.cortex_m.pools import WordMaxPool, WordReduction
from qir_backends.c.cortex_m.winograd import Winograd
from qir_backends.c.kernel import Kernel, first_fit
from qir_backends.c.portable import portable_kernel
from qir_backends.c.schedule import Layer

Favor = Literal["size", "balance", "speed"]


class Tuning(NamedTuple):
    unroll: int  # about the most steps in the body of a loop
    weighted: tuple[type[LinearKernel], ...] = (Lookup, SlidingDepthwise, TapsDepthwise, Dot)
    others: tuple[type[Kernel], ...] = (WordMaxPool, WordReduction)

    def with_helium(self) -> Tuning:
        """What Helium's kernels decline, such as few-bit layers, goes to the DSP instructions."""
        scalar = (kernel for kernel in self.weighted if kernel is not Winograd)
        return Tuning(
            self.unroll, (VectorDepthwise, VectorDot, *scalar), (VectorChain, *self.others)
        )


TUNINGS: dict[Favor, Tuning] = {
    "size": Tuning(6),
    "balance": Tuning(24),
    "speed": Tuning(96, (Lookup, SlidingDepthwise, TapsDepthwise, Winograd, Dot)),
}


def kernels_for(layer: Layer, tuning: Tuning) -> list[Kernel]:
    others: Sequence[Callable[[Layer], Kernel]]
    others = *tuning.others, partial(Chain, unroll=tuning.unroll)
    if other := first_fit(layer, *others):
        return [other]
    weighted = [partial(kernel, unroll=tuning.unroll) for kernel in tuning.weighted]
    whole = first_fit(layer, *weighted)
    if whole and (whole.finishes or isinstance(whole, Lookup)):
        return [whole]
    for front, rest in _cuts(layer, bare=not whole):
        layer.buffers[front.result] = Buffer(front.result)
        if (kernel := first_fit(front, *weighted)) and kernel.finishes:
            return [kernel, first_fit(rest, *others) or portable_kernel(rest)]
        del layer.buffers[front.result]
    return [whole or portable_kernel(layer)]


def _cuts(layer: Layer, bare: bool) -> Iterator[tuple[Layer, Layer]]:
    """Cut after the rescale that alone reads the sums and then, if `bare`, after the sums."""
    head, buffers, chain = layer.head, layer.buffers, layer.chain
    if not head or not head.has(Trait.WEIGHTED) or head is layer.result:
        return
    readers = [node for node in chain[:-1] if head in node.inputs]
    if len(readers) == 1 and head not in layer.result.inputs:
        (first,) = readers
        if all(x is head or x in buffers for x in first.inputs) and first.type.dtype.bits <= 16:
            others = [node for node in chain if node is not first]
            yield Layer(buffers, head, chain=[first]), Layer(buffers, chain=others)
    if bare:
        yield Layer(buffers, head), Layer(buffers, layer.pool, chain=chain)
