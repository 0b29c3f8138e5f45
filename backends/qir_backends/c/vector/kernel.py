"""The base of the vector kernels: from a tile of accumulators to stored results."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache, partial
from itertools import product
from typing import NamedTuple

from qir_backends.c.buffers import Buffer
from qir_backends.c.code import Code
from qir_backends.c.kernel import Tile, first_fit
from qir_backends.c.portable.elementwise import ScalarKernel
from qir_backends.c.position import Position, linear
from qir_backends.c.schedule import Layer
from qir_backends.c.vector.epilogue import Epilogue, Pointer
from qir_backends.c.vector.isa import Isa
from qir_backends.c.vector.simd import Simd, Vector, Wide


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
        self.epilogue = first_fit(
            layer, partial(Epilogue, isa=isa, head_bits=head_bits, flips=not isa.narrows_top_bytes)
        )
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
        at = Position(self.at.shape, *(simd.opaque(axis, "long") for axis in "yxc"))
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
        results: dict[Slot, str] = {}
        pointer = _pointers(simd, at, heads)
        for c in range(0, tile.c, self.isa.lanes):  # so that few constants are live at once
            slots = [slot for slot in heads if slot.c == c]
            places, values = [at.moved(*slot) for slot in slots], [heads[slot] for slot in slots]
            results.update(
                zip(slots, self.epilogue.run(simd, places, values, pointer), strict=True)
            )
        output = self.layer.output
        target = simd.opaque(f"(uint8_t *){output.pointer(at)}", "uint8_t *")
        slots, together = sorted(results), 4 // output.dtype.itemsize
        if output.interleave == 1:
            for group in (slots[i : i + together] for i in range(0, len(slots), together)):
                packed = self._packed(simd, [results[slot] for slot in group])
                self._store(simd, packed, group, tile, target)
            return
        for slot in (slot for slot in slots if slot.x % together == 0):
            vectors = [results.get(slot._replace(x=slot.x + i), "") for i in range(together)]
            if not all(vectors):
                zero = self.epilogue.result.type.zero << 24 * self.epilogue.in_top_bytes
                padding = simd.elements(zero, at.moved(*slot))
                vectors = [vector or padding for vector in vectors]
            place = slot.y * output.row_bytes + (slot.x // together * output.pitch + slot.c) * 4
            simd.store(f"{target} + {place}", self._packed(simd, vectors))

    def _packed(self, simd: Simd, vectors: list[str]) -> str:
        epilogue, interleaved = self.epilogue, self.layer.output.interleave > 1
        assert epilogue
        dtype = epilogue.result.type.dtype.storage
        if dtype.itemsize == 4:
            return vectors[0]
        if epilogue.in_top_bytes:
            return simd.narrow_top_bytes(vectors, interleaved=interleaved)
        packed = simd.narrow(vectors, dtype, interleaved=interleaved, bits=epilogue.result_bits)
        if epilogue.result is self.layer.result:
            return packed
        return simd.op("xor", packed, simd.splat(0x80808080))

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
