"""The base of every kernel, and the one loop nest that they share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple, TypeVar

from qir.ir import Node, constant_values
from qir_backends.c.code import Code
from qir_backends.c.position import Position, grid
from qir_backends.c.schedule import Layer

K = TypeVar("K")


class Declined(Exception):
    """Raised by a kernel's constructor for a layer that it cannot compute."""


def demand(condition: object) -> None:
    if not condition:
        raise Declined


def first_fit(layer: Layer, *kernels: Callable[[Layer], K]) -> K | None:
    """The first of `kernels` that does not decline `layer`."""
    for kernel in kernels:
        with suppress(Declined):
            return kernel(layer)
    return None


class Tile(NamedTuple):
    """A block of the result, whose first element is at the C variables `y`, `x` and `c`."""

    y: int
    x: int
    c: int


class Kernel:
    """How a target computes one layer.

    It writes the body of `void f(uint8_t *arena, uint8_t *scratch, int begin, int end)`, which
    computes tiles `begin` to `end` along the axis `split`: by default, rows of the result. Calls
    are independent, so threads can share a layer, and a planner can interleave layers.

    If the program has state, `uint8_t *state` follows.

    The constructor only decides, and may decline: buffers have no place until `write` is called.
    """

    tile = Tile(1, 1, 1)
    order = "yxc"  # of the loops, from the outermost
    split = "y"
    fuses = False  # it computes the elementwise nodes after its head too
    is_tapped = True  # its result is a tensor of the graph
    scratch_bytes = 0  # private to one call
    overread_bytes = 0  # how far past the end of a buffer it may read, to no effect
    streams = False  # it reaches rows one by one through `Buffer.row`, so rings are allowed
    fills_groups = False  # it pads the last group of an interleaved row with the zero point
    packs = False  # it uses only `Buffer.load` and `Buffer.store`, or minds `Buffer.packed`

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.extent = Tile(*grid(layer.result.shape))
        self.at = Position(layer.result.shape)

    @classmethod
    def of(cls, layer: Layer) -> Kernel:
        """The kernel for a layer whose op is lowered by this class, which may pick a subclass."""
        return cls(layer)

    @property
    def parts(self) -> int:
        """The `end` of a call that computes the whole layer."""
        return int(-(-getattr(self.extent, self.split) // getattr(self.tile, self.split)))

    def describe(self) -> dict[str, str]:
        """The start of the layer's row in a table of measurements."""
        ops = " ".join(node.op.name for node in self.layer.nodes)
        return {"name": self.layer.name, "ops": ops, "kernel": type(self).__name__}

    def write(self, code: Code) -> None:
        self._nest(code, self.order, self.tile)

    def enter(self, code: Code, axis: str, tile: Tile) -> None:
        """Write what comes first in the loop over `axis`, such as gathering inputs."""

    def compute(self, code: Code, tile: Tile) -> None:
        """Write the code for one tile, which is smaller than `self.tile` at the far edges."""
        raise NotImplementedError

    @contextmanager
    def own_part(self, code: Code, axes: str) -> Iterator[None]:
        """Loop along `axes` over the elements of the result that a call computes."""
        with ExitStack() as loops:
            for axis in axes:
                length, size = getattr(self.extent, axis), getattr(self.tile, axis)
                start, stop = "0", str(length)
                if axis == self.split:
                    start, stop = f"begin * {size}", f"end * {size} && {axis} < {length}"
                loops.enter_context(code.loop(axis, stop, start))
            yield

    def stored(self, code: Code, node: Node, at: Position) -> str:
        """The stored integer at `at` of an operand that is in a buffer or is constant."""
        if node.is_constant:
            return code.element(node.type.stored(constant_values(node)), at)
        return self.layer.buffers[node].load(at)

    def value(self, code: Code, node: Node, at: Position) -> str:
        """As `stored`, less the zero point."""
        if node.is_constant:
            return code.element(constant_values(node), at)
        stored = self.stored(code, node, at)
        if node.type.zero.any() and node.bounds.signed_bits > 32:
            stored = f"(int64_t){stored}"
        return code.plus(stored, -node.type.zero, at)

    def _nest(self, code: Code, axes: str, tile: Tile) -> None:
        if not axes:
            self.compute(code, tile)
            return
        for size in self._loops(code, axes[0]):
            inner = tile._replace(**{axes[0]: size})
            self.enter(code, axes[0], inner)
            self._nest(code, axes[1:], inner)

    def _loops(self, code: Code, axis: str) -> Iterator[int]:
        """Open the loop over whole tiles, then the block for the rest, and yield their sizes."""
        length, size = getattr(self.extent, axis), getattr(self.tile, axis)
        whole, rest = length - length % size, length % size
        shared = axis == self.split and self.parts > 1
        if whole and shared:
            start, stop = (f"{end} * {size}" if size > 1 else end for end in ("begin", "end"))
            with code.loop(axis, f"{stop} && {axis} < {whole}" if rest else stop, start, size):
                yield size
        elif whole:
            with code.loop(axis, whole, 0, size):
                yield size
        if rest:
            with code.block(f"if (end == {self.parts})" if shared else ""):
                code.line(f"const int {axis} = {whole}; (void){axis};")
                yield rest
