"""What passes and backends may ask of any node, so that they need not know its op."""

from enum import Flag, StrEnum, auto


class Trait(Flag):
    """A property that an op declares. An op with none is treated with the most caution."""

    NONE = 0
    # Each element of the result depends only on the operands' elements at the same place.
    ELEMENTWISE = auto()
    # Elementwise in one variable operand, and for each element never falling or never rising.
    MONOTONE = auto()
    # `x * scale + shift`, with the constants that `Op.affine` gives.
    AFFINE = auto()
    # A nonlinear function of one variable operand, such as ReLU or a maximum with a constant.
    ACTIVATION = auto()
    # Its two operands can change places.
    COMMUTATIVE = auto()
    # `op(x, weights, bias?)`: sums of products, with one constant filter per output channel.
    WEIGHTED = auto()
    # Combines the elements of windows or of whole axes, with no weights.
    POOLS = auto()
    # Each element of the result is a copy of an operand's element, or padding.
    MOVES = auto()
    # Moves every element of one operand exactly once: a reshape or a transposition.
    LAYOUT = auto()


class Role(StrEnum):
    """Why a node is in the graph."""

    LAYER = "layer"  # it computes the value of its origin
    PART = "part"  # an intermediate result on the way to that value
    PLACED = "placed"  # a quantizer that calibration added, and may remove or move
    CORRECTION = "correction"  # a change that a refinement added to weights or to a bias
