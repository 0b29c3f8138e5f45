"""Pools and reductions, and the frame that they share with convolutions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from qir import lowers, ops
from qir.ir import Node, Shape
from qir_backends.c.code import Code, arithmetic_type, literal
from qir_backends.c.kernel import Tile
from qir_backends.c.portable.elementwise import ScalarKernel, tap
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Layer


@contextmanager
def window_taps(code: Code, node: Node, window: Shape, at: Position) -> Iterator[str]:
    """Loop `ky` and `kx` over the window at `at`, with `iy` and `ix` their place in the input.

    Yields the condition for that place to lie in the image.
    """
    op, source = node.op, node.inputs[0]
    assert isinstance(op, ops.Conv | ops.Pool)
    inside = []
    with ExitStack() as loops:
        for i, (axis, start) in enumerate((("y", at.y), ("x", at.x))):
            loops.enter_context(code.loop(f"k{axis}", window[i]))
            terms = (start, op.strides[i]), (f"k{axis}", op.dilations[i])
            code.line(f"const int i{axis} = (int){linear(*terms, offset=-op.pads[i])};")
            if op.pads[i] or op.pads[i + 2]:
                inside.append(f"(unsigned)i{axis} < {source.shape[i]}")
        if inside:  # GCC 12 can vectorise conditional loads wrongly, so only inner loops may be
            code.line("QIR_SCALAR_LOOP;")
        yield " && ".join(inside) or "1"


class Accumulating(ScalarKernel):
    """Gathers a block of neighbouring channels in the array `acc`, which compilers vectorise."""

    tile = Tile(1, 1, 32)

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        assert layer.head
        self.head, self.source = layer.head, layer.head.inputs[0]
        self.type = arithmetic_type(self.head.op.working_bounds(self.head), self.source.bounds)

    def accumulate(self, code: Code, at: Position, count: int) -> None:
        """Set `acc[j]` to the head's value at `at`, whose channel is `c + j`, for `count` of j."""
        raise NotImplementedError

    def compute(self, code: Code, tile: Tile) -> None:
        at = replace(self.at, c="(c + j)")
        code.line(f"{self.type} acc[{tile.c}];")
        if not self.layer.pool:
            self.accumulate(code, at, tile.c)
        else:
            rows, columns = self.layer.pool_window
            code.line(f"{self.type} best[{tile.c}] = {{0}};")
            with code.loop("py", rows), code.loop("px", columns):
                y, x = linear(("y", rows), ("py", 1)), linear(("x", columns), ("px", 1))
                inner = Position(self.head.shape, y, x, at.c)
                self.accumulate(code, inner, tile.c)
                with code.loop("j", tile.c):
                    tap(code, self.head, inner, "acc[j]")
                    code.line("best[j] = py + px == 0 || acc[j] > best[j] ? acc[j] : best[j];")
        with code.loop("j", tile.c):
            self.finish(code, at, "best[j]" if self.layer.pool else "acc[j]")

    def start(self, code: Code, count: int) -> None:
        """Make `acc` ready for `fold`."""
        first = self.source.bounds.least if self._selects else 0
        code.line(f"for (int j = 0; j < {count}; j++) acc[j] = {literal(first)};")

    def fold(self, code: Code, source: Position, count: int) -> None:
        """Add the source's values at `source` to `acc`, or keep the greater."""
        with code.loop("j", count):
            x = code.variable(self.type, self.value(code, self.source, source))
            code.line(
                f"acc[j] = {x} > acc[j] ? {x} : acc[j];" if self._selects else f"acc[j] += {x};"
            )

    @property
    def _selects(self) -> bool:
        return isinstance(self.head.op, ops.MaxPool | ops.Max)


@lowers(ops.MaxPool, ops.SumPool, to="c")
class Pooling(Accumulating):
    def accumulate(self, code: Code, at: Position, count: int) -> None:
        assert isinstance(self.head.op, ops.Pool)
        self.start(code, count)
        with window_taps(code, self.head, self.head.op.window, at) as inside:
            code.line(f"if (!({inside})) continue;")
            self.fold(code, Position(self.source.shape, "iy", "ix", at.c), count)


@lowers(ops.Max, ops.Sum, to="c")
class Reduction(Accumulating):
    def accumulate(self, code: Code, at: Position, count: int) -> None:
        assert isinstance(self.head.op, ops.Reduce)
        self.start(code, count)
        coordinates = at.coordinates
        with ExitStack() as loops:
            for axis in sorted(self.head.op.axes):
                coordinates[axis] = f"r{axis}"
                loops.enter_context(code.loop(f"r{axis}", self.source.shape[axis]))
            self.fold(code, Position.of(self.source.shape, coordinates), count)
