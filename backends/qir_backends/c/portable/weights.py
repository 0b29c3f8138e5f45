"""Weights in as many bits as their type has."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qir.ir import BIPOLAR, Array, Node
from qir_backends.c.code import Code, narrowed, round_up
from qir_backends.c.position import linear


@dataclass(frozen=True)
class Coding:
    """Below 8 bits, a weight is kept as a code of `bits` bits: it is `code * scale + least`."""

    bits: int
    scale: int = 1
    least: int = 0

    @staticmethod
    def of(weights: Node) -> Coding:
        dtype, zero = weights.type.dtype, weights.type.zero
        if dtype == BIPOLAR:
            return Coding(1, 2, -1)
        least = dtype.lo - int(zero.max())
        bits = (dtype.hi - int(zero.min()) - least).bit_length()
        return Coding(bits, 1, least) if bits < 8 else Coding(8)

    @property
    def run(self) -> int:
        """How many weights fill whole bytes together."""
        return 8 // int(np.gcd(self.bits, 8))

    def filters(self, rows: Array) -> Array:
        """Pack each row so that a loop over its runs reads consecutive bytes.

        Of a row with `n` runs, run `i` holds weights `i`, `i + n`, ..., in bytes `i`, `i + n`, ...
        """
        if self.run == 1:
            return narrowed(rows)
        codes = np.zeros((len(rows), round_up(rows.shape[1], self.run)), np.uint8)
        codes[:, : rows.shape[1]] = self._codes(rows)
        return self._pack(codes.reshape(len(rows), self.run, -1))

    def run_at(self, pointer: str, index: str, runs: int) -> list[str]:
        """The weights of run `index` in a row of `runs` runs that `filters` packed."""
        if self.run == 1:
            return [f"{pointer}[{index}]"]
        weights = []
        for first in range(0, self.run * self.bits, self.bits):
            byte, shift = divmod(first, 8)
            low, high = (
                f"{pointer}[{linear((index, 1), offset=(byte + i) * runs)}]" for i in (0, 1)
            )
            weights.append(
                self._decode(
                    f"({low} | (unsigned){high} << 8)" if shift + self.bits > 8 else low, shift
                )
            )
        return weights

    def element(self, code: Code, weights: Array, index: str) -> str:
        """Weight `index` of `weights`, flattened and kept as one stream of bits."""
        if self.run == 1:
            return f"{code.constant(narrowed(weights), weights=True)}[{index}]"
        codes = np.zeros(round_up(weights.size, self.run), np.uint8)
        codes[: weights.size] = self._codes(weights).ravel()
        name = code.constant(self._pack(codes.reshape(-1, self.run, 1)), weights=True)
        code.unit.longest = max(code.unit.longest, weights.size * self.bits)
        bit = linear((index, self.bits))
        field = f"{name}[{bit} >> 3]"
        if 8 % self.bits:
            field = f"({field} | (unsigned){name}[({bit} + {self.bits - 1}) >> 3] << 8)"
        return self._decode(field, f"({bit} & 7)")

    def _codes(self, weights: Array) -> Array:
        return np.asarray((weights.astype(np.int64) - self.least) // self.scale, np.uint8)

    def _pack(self, codes: Array) -> Array:
        """Join the runs that lie along the middle axis."""
        packed = np.zeros((len(codes), self.run * self.bits // 8, codes.shape[2]), np.uint8)
        for k in range(self.run):
            byte, shift = divmod(k * self.bits, 8)
            packed[:, byte] |= codes[:, k] << shift
            if shift + self.bits > 8:
                packed[:, byte + 1] |= codes[:, k] >> 8 - shift
        return packed

    def _decode(self, field: str, shift: int | str) -> str:
        code = f"(int)({field} >> {shift} & {2**self.bits - 1})"
        return linear((code, self.scale), offset=self.least)
