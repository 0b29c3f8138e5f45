"""The base of the vector kernels: from a tile of accumulators to stored results."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import chain, islice, product
from typing import Any, NamedTuple

import numpy as np

from qir_backends.c.buffers import Buffer
from qir_backends.c.code import Code
from qir_backends.c.kernel import Tile, first_fit
from qir_backends.c.portable.elementwise import ScalarKernel
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Layer
from qir_backends.c.vector.epilogue import Epilogue, Pointer
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.simd import Operation, Simd, Vector, Wide
from qir_backends.c.vector.words import WordEpilogue


class Slot(NamedTuple):
    """Where a vector's first lane lies in its tile."""

    y: int
    x: int
    c: int


class VectorKernel(ScalarKernel):
    """A layer with no head. Subclasses compute one in `heads`."""

    streams = packs = False

    def __init__(self, layer: Layer, isa: Isa, *, head_bits: int = 0) -> None:
        super().__init__(layer)
        self.isa = isa
        self.overread_bytes = 8 * isa.bytes
        # Without one, the heads go through memory to the portable code for one element.
        options: dict[str, Any] = {
            "isa": isa,
            "head_bits": head_bits,
            "flips": not isa.narrows_top_bytes,
            "clamps": True,
        }
        kinds = (partial(kind, **options) for kind in (WordEpilogue, Epilogue))
        self.epilogue: Epilogue | None = first_fit(layer, *kinds)
        vectors = min(-(-self.extent.c // isa.lanes), isa.elementwise_vectors)
        self.tile = Tile(1, min(4 if vectors > 1 else 8, self.extent.x), vectors * isa.lanes)
        self.order = "ycx"

    @property
    def fills_groups(self) -> bool:  # type: ignore[override]
        return self.epilogue is not None

    def suits_width(self, columns: int) -> bool:
        """Whether tiles of so many columns store whole groups of interleaved pixels."""
        whole = columns < self.extent.x and columns % self.layer.output.interleave == 0
        return whole or columns == self.extent.x

    def slots(self, tile: Tile) -> list[Slot]:
        places = product(range(tile.y), range(tile.x), range(0, tile.c, self.isa.lanes))
        return [Slot(*place) for place in places]

    def compute(self, code: Code, tile: Tile) -> None:
        simd = self.isa.simd(code)
        # Compilers may step addresses from pixel to pixel, but would keep one for every constant.
        y, x = (code.variable("long", axis) for axis in "yx")
        at = Position(self.at.shape, y, x, simd.opaque("c", "long"))
        self.compute_at(simd, tile, at)

    def compute_at(self, simd: Simd, tile: Tile, at: Position) -> None:
        self.finish_tile(simd, tile, self.heads(simd, tile, at), at)

    def heads(self, simd: Simd, tile: Tile, at: Position) -> Mapping[Slot, Vector]:
        """Compute the head's values, after the pool if there is one, for the tile at `at`."""
        return dict.fromkeys(self.slots(tile), "")

    def finish_tile(
        self, simd: Simd, tile: Tile, heads: Mapping[Slot, Vector], at: Position
    ) -> None:
        """Run the chain, and store the results."""
        if not self.epilogue:
            self._finish_by_element(simd, tile, heads, at)
            return
        output, pointer, epilogue = self.layer.output, _pointers(simd, at, heads), self.epilogue
        # The slots of a group are narrowed into one vector.
        slots, together = sorted(heads), 4 // output.dtype.itemsize
        if output.interleave == 1:
            groups = [slots[i : i + together] for i in range(0, len(slots), together)]
        else:
            firsts = (slot for slot in slots if slot.x % together == 0)
            columns = ((slot, range(slot.x, min(slot.x + together, tile.x))) for slot in firsts)
            groups = [[slot._replace(x=x) for x in xs] for slot, xs in columns]
        if isinstance(epilogue, WordEpilogue):
            vectors = self._in_pairs(simd, epilogue, groups, heads, at, pointer)
        else:
            results = self._in_lanes(simd, epilogue, heads, at, pointer)
            vectors = (self._narrowed(simd, epilogue, [results[s] for s in g]) for g in groups)
        target = simd.opaque(f"(uint8_t *){output.pointer(at)}", "uint8_t *")
        for group, packed in zip(groups, vectors, strict=True):
            if epilogue.result is not self.layer.result:
                packed = simd.op("xor", packed, simd.splat(0x80808080))
            if output.interleave == 1:
                self._store(simd, packed, group, tile, target)
                continue
            y, x, c = group[0]
            packed = self._with_padding(simd, packed, len(group), at.moved(y, x, c))
            place = y * output.row_bytes + (x // together * output.pitch + c) * 4
            simd.store(f"{target} + {place}", packed)

    def _in_lanes(
        self,
        simd: Simd,
        epilogue: Epilogue,
        heads: Mapping[Slot, Vector],
        at: Position,
        pointer: Pointer,
    ) -> dict[Slot, str]:
        """Run the chain a vector of channels at a time, so that few constants are live."""
        results: dict[Slot, str] = {}
        for c in sorted({slot.c for slot in heads}):
            slots = [slot for slot in heads if slot.c == c]
            places, values = [at.moved(*slot) for slot in slots], [heads[slot] for slot in slots]
            results.update(zip(slots, epilogue.run(simd, places, values, pointer), strict=True))
        return results

    def _in_pairs(
        self,
        simd: Simd,
        epilogue: WordEpilogue,
        groups: list[list[Slot]],
        heads: Mapping[Slot, Vector],
        at: Position,
        pointer: Pointer,
    ) -> Iterator[str]:
        """Run the chain on a few groups at a time, and narrow each."""
        dtype = epilogue.result.type.dtype.storage
        size, interleaved = dtype.itemsize, self.layer.output.interleave > 1
        together = 4 // size
        count = self.isa.paired_vectors // together
        for some in (groups[i : i + count] for i in range(0, len(groups), count)):
            # A pair never spans two groups of narrow results.
            paired = [g + g[-1:] * (len(g) % 2) if size < 4 else g for g in some]
            slots = list(chain(*paired))
            places, values = [at.moved(*slot) for slot in slots], [heads[slot] for slot in slots]
            results, bits = epilogue.packed(simd, places, [s.c for s in slots], values, pointer)
            left = iter(results)
            for vectors in (list(islice(left, len(group) * bits // 32)) for group in paired):
                if bits == 32:
                    yield self._narrowed(simd, epilogue, vectors)
                    continue
                packed = vectors[0] if size == 2 else simd.pack_bytes(vectors, dtype)
                yield simd.put_in_order(packed, size, interleaved=interleaved)

    def _narrowed(self, simd: Simd, epilogue: Epilogue, vectors: list[str]) -> str:
        dtype, interleaved = epilogue.result.type.dtype.storage, self.layer.output.interleave > 1
        if dtype.itemsize == 4:
            return vectors[0]
        if epilogue.in_top_bytes:
            return simd.narrow_top_bytes(vectors, interleaved=interleaved)
        lo, hi = epilogue.late_limits
        if lo == 0 and hi is not None:  # narrowing to an unsigned type then does one of the two
            dtype, lo = np.dtype(f"u{dtype.itemsize}"), None
        packed = simd.narrow(vectors, dtype, interleaved=interleaved, bits=epilogue.result_bits)
        signed: tuple[Operation, ...] = ("max", "min")
        operations = ("max_unsigned", "min_unsigned") if dtype.kind == "u" else signed
        for operation, limit in zip(operations, (lo, hi), strict=True):
            if limit is not None:
                limits = simd.pattern(np.array([limit], dtype))
                packed = simd.op(operation, packed, limits, 8 * dtype.itemsize)
        return packed

    def _with_padding(self, simd: Simd, packed: str, pixels: int, at: Position) -> str:
        """Give the zero point to the pixels of an interleaved group that lie past the row's end."""
        output = self.layer.output
        if pixels == output.interleave:
            return packed
        zero = output.node.type.zero % 2**output.bits
        padding = sum(zero << i * output.bits for i in range(pixels, output.interleave))
        kept = simd.op("and", packed, simd.splat(2 ** (pixels * output.bits) - 1))
        return simd.op("or", kept, simd.elements(padding, at)) if zero.any() else kept

    def _store(self, simd: Simd, packed: str, slots: list[Slot], tile: Tile, target: str) -> None:
        """One store for each run of slots that are neighbours in memory."""
        output, lanes = self.layer.output, self.isa.lanes
        runs: list[list[int]] = []  # where each goes, its first lane, and how many lanes
        following = None
        for i, slot in enumerate(slots):
            place = slot.y * output.row_elements + slot.x * output.pitch + slot.c
            count = lanes if output.spare else min(lanes, tile.c - slot.c)
            if place == following:
                runs[-1][2] += count
            else:
                runs.append([place, i * lanes, count])
            following = place + count if count == lanes else None
        for run in runs:
            place, start, size = (elements * output.dtype.itemsize for elements in run)
            simd.store_part(f"({target} + {place})", packed, start, size)

    def _finish_by_element(
        self, simd: Simd, tile: Tile, heads: Mapping[Slot, Vector], at: Position
    ) -> None:
        code, lanes = simd.code, self.isa.lanes
        is_wide = isinstance(next(iter(heads.values())), Wide)
        width = -(-tile.c // lanes) * lanes
        code.line(f"int{64 if is_wide else 32}_t acc[{tile.y}][{tile.x}][{width}];")
        for slot, head in heads.items():
            for half, vector in enumerate(head if isinstance(head, Wide) else [head]):
                simd.store(f"&acc[{slot.y}][{slot.x}][{slot.c + half * lanes // 2}]", vector)
        lane = (
            f"(j & -{lanes}) + (j & 1) * {lanes // 2} + (j & {lanes - 1}) / 2" if is_wide else "j"
        )
        with code.loop("ty", tile.y), code.loop("tx", tile.x), code.loop("j", tile.c):
            steps = zip((at.y, at.x, at.c), ("ty", "tx", "j"), strict=True)
            place = Position(at.shape, *(linear((start, 1), (step, 1)) for start, step in steps))
            self.finish(code, place, f"acc[ty][tx][{lane}]")


def _pointers(simd: Simd, first: Position, slots: Iterable[Slot]) -> Pointer:
    """Reaches a tile's operands at fixed distances from one pointer each."""
    slot_at = {first.moved(*slot): slot for slot in slots}
    origin = cache(lambda buffer: simd.opaque(f"(const uint8_t *){buffer.pointer(first)}"))

    def pointer(buffer: Buffer, at: Position) -> str:
        if not (slot := slot_at.get(at)):  # the operand is broadcast
            return buffer.pointer(at)
        elements = slot.y * buffer.row_elements + slot.x * buffer.pitch + slot.c
        return f"{origin(buffer)} + {elements * buffer.dtype.itemsize}"

    return pointer
