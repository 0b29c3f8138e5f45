"""How a constant's elements lie in its buffer: packed into bits, sparse, or scaled by blocks."""

import math
from dataclasses import dataclass

import numpy as np

from qir.errors import ModelError
from qir.ir import Array, DType, Shape

FLOAT_BITS = {"BFLOAT16": 16, "FLOAT16": 16, "FLOAT32": 32, "FLOAT64": 64}
INTEGER_TYPES = {
    **{f"INT{bits}": DType.integer(bits, signed=True) for bits in (2, 4, 8, 16, 32, 64)},
    **{f"UINT{bits}": DType.integer(bits, signed=False) for bits in (4, 8, 16, 32)},
    "BOOL": DType.integer(1, signed=False),
}


def elements(data: Array, kind: str, count: int) -> Array:
    """The `count` numbers of type `kind` that the bytes `data` hold."""
    dtype = INTEGER_TYPES.get(kind)
    bits = 8 if kind == "BOOL" else dtype.bits if dtype else FLOAT_BITS[kind]
    if data.size != (count * bits + 7) // 8:
        raise ModelError(f"it has {data.size} bytes for {count} elements")
    if kind == "BOOL":
        return data.astype(bool)
    if kind == "BFLOAT16":  # the high half of a float32
        return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
    if dtype is None or bits >= 8:
        return data.view(kind.lower())
    # The first element is in the low bits. Shifting up and back down extends the sign.
    packed = data.view(dtype.storage)
    parts = [packed << up >> (8 - bits) for up in range(8 - bits, -1, -bits)]
    return np.stack(parts, -1).ravel()[:count]


@dataclass(frozen=True)
class Level:
    """One loop over a sparse tensor: of `size` turns, or else in compressed sparse row form."""

    size: int
    segments: Array | None = None
    indices: Array | None = None


@dataclass(frozen=True)
class Sparsity:
    """Nested loops that visit the stored elements. `order` gives each loop's axis; axes past the
    tensor's own run within blocks, along the axes `block_map`."""

    order: list[int]
    block_map: list[int]
    levels: list[Level]

    def places(self, shape: Shape) -> Array:
        """Where each stored element belongs in the flattened tensor."""
        rank = len(shape)
        if sorted(self.order) != list(range(rank + len(self.block_map))):
            raise ModelError("its sparse layout does not visit each axis once")
        by_axis = dict(zip(self.order, self.levels, strict=True))
        lengths = [*shape, *(by_axis[rank + i].size for i in range(len(self.block_map)))]
        strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
        for block, axis in zip(lengths[rank:], self.block_map, strict=True):
            strides.append(strides[axis])
            lengths[axis], strides[axis] = lengths[axis] // block, strides[axis] * block
        places = np.zeros(1, np.int64)
        for axis, level in by_axis.items():
            if level.segments is None or level.indices is None:
                places = (places[:, None] + np.arange(lengths[axis]) * strides[axis]).ravel()
                continue
            counts, indices = np.diff(level.segments), level.indices
            fits = len(counts) == len(places) and counts.sum() == len(indices)
            if not fits or not ((indices >= 0) & (indices < lengths[axis])).all():
                raise ModelError("its sparse indices do not fit its shape")
            places = np.repeat(places, counts) + indices * strides[axis]
            if len(places) > math.prod(
                lengths[i] for i in self.order[: self.order.index(axis) + 1]
            ):
                raise ModelError("its sparse indices repeat")
        return places


def per_element(per_block: Array, block: Shape, shape: Shape) -> Array:
    """Spread a number for each block of a tensor of `shape` over the block's elements."""
    counts = [-(-length // size) for length, size in zip(shape, block, strict=True)]
    if per_block.size != math.prod(counts):
        raise ModelError(f"it has {math.prod(counts)} blocks, but scales for {per_block.size}")
    owners = (np.arange(length) // size for length, size in zip(shape, block, strict=True))
    return np.asarray(per_block.reshape(counts)[np.ix_(*owners)])
