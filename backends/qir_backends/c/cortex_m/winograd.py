"""Convolutions three columns wide at half the multiplications, and four times the weights' flash.

Four neighbouring pixels are a *quad*. Each of its six terms is a convolution one column wide, which
the SMLAD tile computes as if quads were pixels.
"""

from __future__ import annotations

import numpy as np

from qir.ir import Array
from qir_backends.c.code import Code, round_up
from qir_backends.c.cortex_m.assembly import MAX_OFFSET, Element
from qir_backends.c.cortex_m.dot import Dot
from qir_backends.c.cortex_m.dot_tile import MAX_PIXELS, DotTile
from qir_backends.c.cortex_m.layers import call, element_of, in_blocks
from qir_backends.c.cortex_m.weight_formats import Bytes, Format
from qir_backends.c.cortex_m.winograd_tiles import (
    OUTPUTS,
    SCALE,
    TERMS,
    WEIGHT_TERMS,
    input_transform,
    output_transform,
)
from qir_backends.c.kernel import Declined, Tile, demand
from qir_backends.c.schedule import Layer

_FEWEST_CHANNELS = 12  # of the input and of the result, that repay the transforms


class Winograd(Dot):
    def __init__(self, layer: Layer, unroll: int) -> None:
        super().__init__(layer, unroll)
        filters, height, width, channels = self.weights.shape
        self.element = element_of(self.source)
        demand((width, self.window.strides[1], self.window.dilations[1]) == (3, 1, 1))
        demand(
            self.groups == 1
            and self.sum.size == 4
            and isinstance(self.format, Bytes)
            and self.element.size == 1
        )
        demand(min(filters, channels) >= _FEWEST_CHANNELS and self.extent.x % OUTPUTS == 0)
        reach = MAX_OFFSET // (TERMS - 1)  # of a term's place from the first one's
        self.quads = min(MAX_PIXELS, self.extent.x // OUTPUTS, reach // (4 * filters))
        demand(self.quads and channels <= reach)
        self.sums = self.sums_of(128 * self.element.signed)
        scaling = self.scaling(np.arange(filters), SCALE)
        if not scaling:
            raise Declined
        self.last, self.finishes = scaling, True
        self.tile = Tile(1, OUTPUTS * self.quads, filters)
        self.pixels, self.steps = self.tile.x, height * round_up(channels, 4) // 2
        demand(4 * self.quads * self.steps < 2**16)
        self.dot = DotTile(self.steps, filters, filters, Format(), unroll, Element(4, True))

    @property
    def panel_bytes(self) -> int:
        return TERMS * self.quads * 4 * (self.steps + self.filters)  # with the terms' sums

    def stream(self) -> tuple[Array, int]:
        filters, _, _, channels = self.weights.shape
        order = in_blocks(channels, 4)
        repeated = np.ones(len(order), bool)
        repeated[np.unique(order, return_index=True)[1]] = False
        terms = np.einsum("tk,fykc->tfyc", WEIGHT_TERMS, self.weights)[..., order] * ~repeated
        # UXTB16 takes the even bytes of a word, and then the odd ones.
        steps = terms.reshape(TERMS, filters, -1, 2, 2).swapaxes(3, 4)
        pairs = steps[:, self.paired].reshape(-1, 2, self.steps, 2)
        words = np.ascontiguousarray(self.dot.format.pack(pairs), "<u2").view("<u4").ravel()
        return np.concatenate([words, self.last.records.ravel()]), words.nbytes

    def compute_finished(self, code: Code, pixels: int, out: str, other: str) -> None:
        filters, height, _, channels = self.weights.shape
        quads, words = pixels // OUTPUTS, len(self.paired) * self.steps
        panel, sums = 4 * quads * self.steps, 4 * quads * filters  # bytes for each term
        with self.window_rows(code, "y", "x", pixels), code.loop("i", quads):
            spread = input_transform(channels, self.element.signed, quads, panel)
            to = f"scratch + ky * {panel // height} + i * 4"
            call(code, spread, to, f"(const uint8_t *)row + i * {OUTPUTS * channels}")
        first = f"scratch + {TERMS * panel}"
        with code.loop("i", TERMS):
            operands = f"scratch + i * {panel}", f"{self.constants} + i * {words}"
            call(code, self.dot.routine(quads), *operands, f"{first} + i * {sums}", "0")
        residual = element_of(self.other) if self.other else None
        gather = output_transform(filters, sums, self.last, element_of(self.layer.output), residual)
        with code.loop("i", quads):
            step = f" + i * {OUTPUTS * filters}"
            operands = f"{first} + i * {4 * filters}", f"{self.constants} + {TERMS * words}"
            call(code, gather, *operands, out + step, other + step * bool(self.other))
