"""The integer STFT: one frame at a time, by an FFT in place."""

from dataclasses import replace

import numpy as np

from qir import lowers, ops
from qir.ir import Node
from qir_backends.c.code import Code, narrowed
from qir_backends.c.kernel import Tile
from qir_backends.c.portable.transformers import Rows
from qir_backends.c.position import Position
from qir_backends.c.schedule import Layer

_BITS = ops.IntStft.TWIDDLE_BITS


def _rounded(total: str, shift: int) -> str:
    return f"(({total} + ((int64_t){1 << shift >> 1})) >> {shift})"


@lowers(ops.IntStft, to="c")
class ShortTimeFourier(Rows):
    """The scratch holds a frame's complex values `z`, and then its powers if bands sum them."""

    head: Node[ops.IntStft]
    streams = False

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        self.op = op = self.head.op
        self.size, self.half = len(op.window), len(op.window) // 2
        used = np.flatnonzero(op.bands.any(0)) if op.bands.any() else [0, op.bins - 1]
        self.bins = range(int(used[0]), int(used[-1]) + 1)  # those that anything reads
        self.scratch_bytes = 4 * self.size + 8 * op.bins * bool(op.bands.size)

    def compute(self, code: Code, tile: Tile) -> None:
        op = self.op
        # Stages of two turn by half a circle at most.
        count = self.half + 1 if set(op.radices) == {2} else self.size
        code.line(
            f"const int32_t *const w = {code.constant(op.twiddles[:count].astype(np.int32))};"
        )
        code.line("int32_t *const z = (void *)scratch;")
        self._load(code)
        # After the odd stages, which come first, one loop serves all the stages of two.
        done = 1
        for radix in op.radices:
            if radix > 2:
                self._odd_stage(code, radix, done)
                done *= radix
        self._stages_of_two(code, done)
        self._unpair(code)
        if op.bands.size:
            self._bands(code)

    def _load(self, code: Code) -> None:
        """Window the frame, and put each pair of samples where the first stage wants it."""
        op, (source,) = self.op, self.head.inputs
        window, order = code.constant(narrowed(op.window)), code.constant(narrowed(op.order))
        largest = source.bounds.magnitude * int(np.abs(op.window).max()) + (1 << op.shift)
        type = "int32_t" if largest < 2**31 else "int64_t"
        with code.loop("i", self.half):
            code.line(f"const int t = 2 * {order}[i];")
            for part in (0, 1):
                at = Position(source.shape, "0", "y", f"(x * {op.hop} + t + {part})")
                sample = f"({type})(int32_t){self.value(code, source, at)}"
                total = f"{sample} * (int32_t){window}[t + {part}] + {1 << op.shift >> 1}"
                code.line(f"z[2 * i + {part}] = (int32_t)(({total}) >> {op.shift});")

    def _odd_stage(self, code: Code, radix: int, done: int) -> None:
        turn = self.size // (done * radix)
        with code.loop("start", self.half, 0, done * radix), code.loop("k", done):
            code.line(f"int32_t *const p = z + 2 * (start + k), in[{2 * radix}];")
            with code.loop("j", radix):
                code.line(f"in[2 * j] = p[{2 * done} * j], in[2 * j + 1] = p[{2 * done} * j + 1];")
            with code.loop("q", radix):
                code.line(f"const int32_t leap = (k + q * {done}) * {turn};")
                code.line("int64_t re = 0, im = 0;")
                code.line("int32_t at = 0;")
                with code.loop("j", radix, 1):
                    code.line(f"at += leap, at -= at >= {self.size} ? {self.size} : 0;")
                    code.line("const int32_t wr = w[2 * at], wi = w[2 * at + 1];")
                    code.line("re += (int64_t)wr * in[2 * j] - (int64_t)wi * in[2 * j + 1];")
                    code.line("im += (int64_t)wr * in[2 * j + 1] + (int64_t)wi * in[2 * j];")
                code.line(f"p[{2 * done} * q] = in[0] + (int32_t){_rounded('re', _BITS)};")
                code.line(f"p[{2 * done} * q + 1] = in[1] + (int32_t){_rounded('im', _BITS)};")

    def _stages_of_two(self, code: Code, done: int) -> None:
        """Values have 30 bits, so four times one still fits, and a product's high word is then the
        product less its 30 fraction bits: one instruction on 32-bit processors."""

        def butterflies(real: str, imaginary: str) -> None:
            with code.block(f"for (int32_t *a = z + 2 * k; a < z + {self.size}; a += 4 * done)"):
                code.line("int32_t *const b = a + 2 * done;")
                code.line(f"const int32_t re = {real}, im = {imaginary};")
                code.line("b[0] = a[0] - re, b[1] = a[1] - im, a[0] += re, a[1] += im;")

        with code.block(f"for (int done = {done}; done < {self.half}; done *= 2)"):
            with code.block(""):  # the first factor is one
                code.line("const int k = 0;")
                butterflies("b[0]", "b[1]")
            with code.loop("k", "done", 1):
                code.line(f"const int32_t *const factor = w + k * ({self.size} / done);")
                code.line("const int32_t wr = factor[0], wi = factor[1], minus_wi = -wi;")
                real = _rounded("(int64_t)wr * (b[0] * 4) + (int64_t)minus_wi * (b[1] * 4)", 32)
                imaginary = _rounded("(int64_t)wr * (b[1] * 4) + (int64_t)wi * (b[0] * 4)", 32)
                butterflies(f"(int32_t){real}", f"(int32_t){imaginary}")

    def _unpair(self, code: Code) -> None:
        """From the transform of the pairs to that of the samples, and on to the features."""
        op, half = self.op, self.half
        if op.bands.size:
            code.line(f"int64_t *const powers = (void *)(z + {self.size});")
        with code.loop("k", self.bins.stop, self.bins.start):
            code.line(f"const int32_t *const a = z + (k < {half} ? 2 * k : 0);")
            code.line(f"const int32_t *const b = z + (k ? 2 * ({half} - k) : 0);")
            code.line("const int32_t wr = w[2 * k], wi = w[2 * k + 1];")
            code.line("const int32_t dr = a[0] - b[0], di = a[1] + b[1];")
            for name, mean, turned in (
                ("re", "a[0] + b[0]", "(int64_t)wr * di + (int64_t)wi * dr"),
                ("im", "a[1] - b[1]", "(int64_t)wi * di + (int64_t)-wr * dr"),
            ):
                total = _rounded(f"(int64_t)({mean}) * {1 << _BITS} + {turned}", _BITS + 1)
                code.line(f"const int32_t {name} = (int32_t){total};")
            power = _rounded("(int64_t)re * re + (int64_t)im * im", op.power_shift)
            if op.bands.size:
                code.line(f"powers[k] = {power};")
            elif op.power:
                self.finish(code, replace(self.at, c="k"), power)
            else:
                with code.loop("part", 2):
                    self.finish(code, replace(self.at, c="(2 * k + part)"), "part ? im : re")

    def _bands(self, code: Code) -> None:
        """Only the weights from each band's first to its last are kept."""
        spans = [np.flatnonzero(row) if row.any() else [self.bins.start] for row in self.op.bands]
        rows = [row[x[0] : x[-1] + 1] for row, x in zip(self.op.bands, spans, strict=True)]
        weights = code.constant(narrowed(np.concatenate(rows)), weights=True)
        firsts = code.constant(narrowed([x[0] for x in spans]))
        ends = code.constant(narrowed(np.cumsum([0, *map(len, rows)])))
        with code.loop("c", len(rows)):
            code.line(f"const int64_t *power = powers + {firsts}[c];")
            code.line("int64_t total = 0;")
            with code.loop("i", f"{ends}[c + 1]", f"{ends}[c]", type="int32_t"):
                code.line(f"total += *power++ * {weights}[i];")
            self.finish(code, self.at, "total")
