"""Convolutions and dense layers of any width."""

from __future__ import annotations

import numpy as np

from qir import lowers, ops
from qir.ir import Array, DType, Node, constant_values
from qir_backends.c.code import Code, c_type, round_up
from qir_backends.c.kernel import Tile
from qir_backends.c.portable.pooling import Accumulating, window_taps
from qir_backends.c.portable.weights import Coding
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Layer

_UNROLLED = 16  # small cores need it, and compilers still vectorise it
_FILTERS_A_TILE = 16


def is_depthwise(node: Node) -> bool:
    op = node.op
    return isinstance(op, ops.Conv) and op.groups == node.shape[-1] == node.inputs[0].shape[-1] > 1


def filters_of(node: Node) -> Array:
    """The weights' values, as [outputs, height, width, inputs] for a dense layer too."""
    weights = np.asarray(constant_values(node.inputs[1]))
    return weights if weights.ndim == 4 else weights[:, None, None, :]


@lowers(ops.Conv, ops.Dense, to="c")
class _Linear(Accumulating):
    @classmethod
    def of(cls, layer: Layer) -> _Linear:
        return Depthwise(layer) if is_depthwise(layer.nodes[0]) else Filters(layer)

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        assert isinstance(self.head.op, ops.Linear)
        self.op = self.head.op
        self.weights = filters_of(self.head)
        self.coding = Coding.of(self.head.inputs[1])
        if self.op.product_shift:
            self.type = "int64_t"

    def product(self, x: str, weight: str) -> str:
        product, shift = f"({self.type}){x} * ({self.type}){weight}", self.op.product_shift
        return f"(({product} >> {shift - 1}) + 1) >> 1" if shift else product


class Depthwise(_Linear):
    def accumulate(self, code: Code, at: Position, count: int) -> None:
        channels, height, width, _ = self.weights.shape
        bias = code.element(self.op.bias(self.head), at)
        code.line(f"for (int j = 0; j < {count}; j++) acc[j] = {bias};")
        with window_taps(code, self.head, (height, width), at) as inside:
            code.line(f"if (!({inside})) continue;")
            with code.loop("j", count):
                x = self.value(code, self.source, Position(self.source.shape, "iy", "ix", at.c))
                index = linear(("ky", width * channels), ("kx", channels), (at.c, 1))
                weight = self.coding.element(code, self.weights.transpose(1, 2, 3, 0), index)
                code.line(f"acc[j] += {self.product(x, weight)};")


class Filters(_Linear):
    """Copies a pixel's inputs to `patch`, as values, and takes its dot product with each filter."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.groups = self.op.group_count
        self.group_filters = len(self.weights) // self.groups
        self.depth = self.weights[0].size
        self.padded_depth = round_up(self.depth, self.coding.run)
        self.patch_type = DType("i", max(self.source.bounds.signed_bits, 16)).storage
        rows, columns = layer.pool_window
        self.patch_size = self.groups * self.padded_depth
        self.scratch_bytes = rows * columns * self.patch_size * self.patch_type.itemsize
        self.tile = Tile(1, 1, _FILTERS_A_TILE)
        # Small cores load unsigned bytes faster, so weights are lifted where the sums allow.
        weights, bias = self.head.inputs[1].bounds, int(abs(self.op.bias(self.head)).max())
        signed_bytes = self.coding.run == 1 and weights.least < 0 and weights.signed_bits <= 8
        plain = self.groups == 1 and not (layer.pool or self.op.product_shift)
        roomy = 512 * self.depth * self.source.bounds.magnitude + bias < 2**31
        self.lift = 128 * (signed_bytes and plain and roomy)

    def enter(self, code: Code, axis: str, tile: Tile) -> None:
        if axis != "x":
            return
        code.line(f"{c_type(self.patch_type)} *const patch = (void *)scratch;")
        rows, columns = self.layer.pool_window
        with code.loop("py", rows), code.loop("px", columns), code.loop("g", self.groups):
            y, x = linear(("y", rows), ("py", 1)), linear(("x", columns), ("px", 1))
            to = code.variable(f"{c_type(self.patch_type)} *", self._patch("g"))
            self._gather(code, Position(self.head.shape, y, x), to)
            if spare := self.padded_depth - self.depth:
                code.line(f"for (int i = 0; i < {spare}; i++) {to}[i] = 0;")
        if self.lift:
            code.line("int32_t surplus = 0;")
            code.line(f"for (int i = 0; i < {self.depth}; i++) surplus += patch[i];")
            code.line(f"surplus *= {self.lift};")

    def _patch(self, group: str) -> str:
        terms = [(group, self.padded_depth)]
        if self.layer.pool:
            terms += [("py", self.layer.pool_window[1] * self.patch_size), ("px", self.patch_size)]
        return f"patch + {linear(*terms)}"

    def _gather(self, code: Code, at: Position, to: str) -> None:
        _, height, width, channels = self.weights.shape
        channel = linear(("g", channels), ("i", 1))
        each = f"for (int i = 0; i < {channels}; i++) {to}[i] = ({c_type(self.patch_type)})"
        if isinstance(self.op, ops.Dense):
            source = Position(self.source.shape, "y", "x", channel)
            code.line(f"{each}{self.value(code, self.source, source)};")
            code.line(f"{to} += {channels};")
            return
        with window_taps(code, self.head, (height, width), at) as inside:
            source = Position(self.source.shape, "iy", "ix", channel)
            with code.block(f"if ({inside})"):
                code.line(f"{each}{self.value(code, self.source, source)};")
            with code.block("else"):
                code.line(f"{each}0;")
            code.line(f"{to} += {channels};")

    def accumulate(self, code: Code, at: Position, count: int) -> None:
        pairs = count % 2 == 0 and (self.groups == 1 or self.group_filters % 2 == 0)
        together = 2 if pairs and self.coding.run == 1 else 1  # a pair shares each load
        rows = self.weights.reshape(len(self.weights), -1)
        filters = self.coding.filters(rows.astype(np.int16) + self.lift if self.lift else rows)
        pitch, steps = filters[0].size, self.padded_depth // self.coding.run
        name, bias = code.constant(filters, weights=True), self.op.bias(self.head)
        with code.loop("j", count, step=together):
            group = f"({at.c} / {self.group_filters})" if self.groups > 1 else "0"
            code.line(f"const {c_type(self.patch_type)} *in = {self._patch(group)};")
            sums = {}
            for f in range(together):
                code.line(
                    f"const {c_type(filters.dtype)} *w{f} = {name} + ({at.c} + {f}) * {pitch};"
                )
                start = code.element(bias, at.moved(channels=f)) + " - surplus" * bool(self.lift)
                sums[f"w{f}"] = code.variable(self.type, start)
            # Compilers vectorise the plain loop, and small cores run the unrolled one faster.
            code.line("#if QIR_VECTORS")
            for k in range(self.coding.run):
                with code.loop("i", steps):
                    self._products(code, sums, [("i", k)])
            code.line("#else")
            block = _UNROLLED if self.coding.run == 1 else 1
            if steps >= block:
                with code.block(
                    f"for (const void *stop = in + {steps // block * block}; in != stop;)"
                ):
                    self._products(code, sums, self._places(block))
                    code.line(", ".join(f"{pointer} += {block}" for pointer in ("in", *sums)) + ";")
            self._products(code, sums, self._places(steps % block))
            code.line("#endif")
            for f, total in enumerate(sums.values()):
                code.line(f"acc[j + {f}] = {total};")

    def _places(self, runs: int) -> list[tuple[str, int]]:
        return [(str(i), k) for i in range(runs) for k in range(self.coding.run)]

    def _products(self, code: Code, sums: dict[str, str], places: list[tuple[str, int]]) -> None:
        """Add to the sum of each filter, by the name of its pointer, weight `k` of each run `i`."""
        steps = self.padded_depth // self.coding.run
        narrow = "(int16_t)" * (self.coding.run > 1)  # vector units multiply 16 bits best
        for i, k in places:
            x = f"in[{linear((i, 1), offset=k * steps)}]"
            for pointer, total in sums.items():
                weight = self.coding.run_at(pointer, i, steps)[k]
                code.line(f"{total} += {self.product(x, narrow + weight)};")
