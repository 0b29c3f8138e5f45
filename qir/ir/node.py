"""Nodes, and the base class of the ops that they apply."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeAlias, get_type_hints

import numpy as np
from typing_extensions import TypeVar

from qir.errors import GraphError
from qir.ir.arrays import Array, Bools, Floats, Ints, frozen
from qir.ir.bounds import Bounds
from qir.ir.traits import Role, Trait
from qir.ir.types import F32, TensorType

if TYPE_CHECKING:
    from qir.ir.graph import Graph

Kernel: TypeAlias = Callable[..., Array]
Lowering = TypeVar("Lowering", bound=Callable[..., Any])


class Form(Enum):
    """How an op relates to number types. A float op reads the reals that its operands mean."""

    SOURCE = auto()  # an input or a constant
    REAL = auto()  # always float
    EXACT = auto()  # float, or exact on integer operands if given an integer type
    SELECT = auto()  # only moves or picks elements, so its type follows its operands'
    QUANTIZER = auto()  # from reals to the integer type that it is given
    INTEGER = auto()  # from integers to the integer type that it is given


_CONVERSIONS: dict[Any, Callable[[Any], Any]] = {
    Ints: lambda value: frozen(value, np.int64),
    Floats: lambda value: frozen(value, np.float64),
    Bools: lambda value: frozen(value, np.bool_),
    tuple[Ints, ...]: lambda values: tuple(frozen(value, np.int64) for value in values),
    tuple[int, ...]: lambda values: tuple(int(value) for value in values),
    int: int,
    float: float,
}


@cache
def _conversions(op: type) -> list[tuple[str, Callable[[Any], Any]]]:
    hints = get_type_hints(op)
    return [
        (f.name, _CONVERSIONS[hints[f.name]]) for f in fields(op) if hints[f.name] in _CONVERSIONS
    ]


def default(value: Any) -> Any:
    """The default of an array attribute."""
    return field(default_factory=lambda: value)


@dataclass(frozen=True, eq=False)
class Op:
    """An operation. A subclass is a frozen dataclass whose fields are its attributes.

    Every array that an op computes on has a leading batch axis, of length one for a constant.
    """

    name: ClassVar[str]
    operands: ClassVar[str] = "x"  # their order, for the op's help
    letter: ClassVar[str] = "X"  # for layer patterns; empty for a change of layout
    form: ClassVar[Form] = Form.REAL
    traits: ClassVar[Trait] = Trait.NONE
    can_be_bipolar: ClassVar[bool] = False
    has_own_grid: ClassVar[bool] = False  # its integer form fixes its step, even as an output
    # What the op means to each consumer, such as "integer", "c", "onnx" or "torch". See `lowers`.
    lowerings: ClassVar[Mapping[str, Callable[..., Any]]] = {}

    def __post_init__(self) -> None:
        for name, convert in _conversions(type(self)):  # type: ignore[arg-type]
            object.__setattr__(self, name, convert(getattr(self, name)))

    def attributes(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.init}

    def letter_of(self, node: Node) -> str:
        return self.letter

    def traits_of(self, node: Node) -> Trait:
        """`traits`, and any that depend on the attributes or on which operands are constant."""
        return self.traits

    def affine(self, node: Node) -> tuple[Floats, Floats]:
        """The scale and the shift of an `AFFINE` node. Both broadcast to its shape."""
        raise NotImplementedError(f"op {self.name!r} is affine, but defines no `affine`")

    def mixed_axes(self, node: Node) -> tuple[int, ...]:
        """The axes of the first operand along which the op adds or compares elements.

        Integers can only be added or compared if they share a step, so an operand's step may vary
        along the other axes alone.
        """
        if node.has(Trait.ELEMENTWISE | Trait.MOVES):
            return ()
        return tuple(range(len(node.inputs[0].shape)))

    def operand_bits(self, node: Node) -> tuple[int | None, ...]:
        """For each operand, the width of a quantizer that this op wants for itself, with one step
        and no zero point. None leaves the choice to the pass, and 0 asks for no quantizer."""
        return (None,) * len(node.inputs)

    def keeps_channels(self, node: Node) -> bool:
        """Whether each channel of the result depends on the same channel of the operands alone."""
        last = len(node.inputs[0].shape) - 1
        alike = all(x.type.channels == node.type.channels for x in node.variables)
        return alike and not node.has(Trait.MOVES) and last not in self.mixed_axes(node)

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith("qir.")

    @classmethod
    def lowering(cls, consumer: str) -> Callable[..., Any] | None:
        """What this op, or else its nearest base class, means to `consumer`."""
        for base in cls.__mro__:
            if function := vars(base).get("lowerings", {}).get(consumer):
                return function  # type: ignore[no-any-return]
        return None

    def infer(self, *operands: TensorType) -> TensorType:
        """Check the operands and give the result's type, which is float unless the op selects."""
        require(len(operands) == 1, f"it takes one operand, not {len(operands)}")
        return TensorType(F32, operands[0].shape)

    def compute(self, *operands: Array) -> Array:
        """The op's meaning, in the precision of its operands."""
        raise NotImplementedError(f"op {self.name!r} defines no `compute`")

    def kernel(self, node: Node) -> Kernel:
        """The function that gives the values of `node`, which has an integer type."""
        if self.form is Form.SELECT:
            return self.compute
        # Of a plugin's op, nothing says that its partial results stay within its bounds.
        reach = (node.bounds, *(operand.bounds for operand in node.inputs))
        wide = working_type(*reach) if self.is_built_in() else np.int64
        return lambda *operands: self.compute(*(x.astype(wide, copy=False) for x in operands))

    def bounds(self, node: Node) -> Bounds:
        """The range of an integer `node`, whatever its operands are within their own `bounds`.

        By default it is all that the type can store. That is true only of an op that copies or
        saturates, so the verifier refuses it for one that does arithmetic.
        """
        zero = node.type.zero.astype(object)
        return Bounds(np.asarray(node.type.dtype.lo - zero), np.asarray(node.type.dtype.hi - zero))

    def working_bounds(self, node: Node) -> Bounds:
        """The range that the type of an integer `node` must hold, partial results included."""
        return node.bounds

    def check(self, node: Node) -> None:
        """Raise `GraphError` if `node` breaks a rule that `infer` cannot see."""

    def decompose(self, graph: Graph, node: Node) -> Node | None:
        """Add simpler ops that compute `node` to `graph` and return the last, if there are any."""
        return None


def lowers(*ops: type[Op], to: str) -> Callable[[Lowering], Lowering]:
    """Register the decorated function as what `ops` and their subclasses mean to a consumer.

    Every consumer calls it as `function(node, out, *operands)`: `out` is what the consumer is
    building, and `operands` are the node's operands as that consumer represents them.
    """

    def register(function: Lowering) -> Lowering:
        for op in ops:
            op.lowerings = {**vars(op).get("lowerings", {}), to: function}
        return function

    return register


OpType = TypeVar("OpType", bound=Op, default=Op, covariant=True)


@dataclass(eq=False, slots=True)
class Node(Generic[OpType]):
    """One op applied to its operands, and the one tensor that results.

    Read it freely, but change it only through the methods of its graph. Its name is only a label:
    `origin` and `role` say what it stands for.
    """

    name: str
    op: OpType
    inputs: tuple[Node, ...]
    type: TensorType
    is_constant: bool
    known_bounds: Bounds | None = None
    role: Role = Role.LAYER
    derived_from: str | None = None  # the origin, if the node is not its own

    @property
    def origin(self) -> str:
        """The name of the source model's value that this node holds, or helps to compute."""
        return self.derived_from or self.name

    def has(self, traits: Trait) -> bool:
        """Whether the node has any of `traits`."""
        # Passes ask this of every node, and an enum's own `&` takes ten times as long.
        return bool(self.op.traits_of(self)._value_ & traits._value_)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def is_float(self) -> bool:
        return self.type.is_float

    @property
    def letter(self) -> str:
        return "" if self.is_constant else self.op.letter_of(self)

    @property
    def variables(self) -> tuple[Node, ...]:
        """The operands that depend on the graph's inputs."""
        return tuple([operand for operand in self.inputs if not operand.is_constant])

    @property
    def bounds(self) -> Bounds:
        """Range analysis: the values that this integer tensor can take, whatever the input."""
        pending: list[Node] = [self]
        while self.known_bounds is None:
            node = pending[-1]
            if missing := [x for x in node.inputs if not x.is_float and x.known_bounds is None]:
                pending.extend(missing)
            elif pending.pop().known_bounds is None:
                try:
                    node.known_bounds = node.op.bounds(node).per_channel()
                except GraphError as error:
                    raise GraphError(f"{node}: {error}") from None
        return self.known_bounds

    def __repr__(self) -> str:
        return f"{self.op.name} {self.name!r}"


def require(condition: object, message: str) -> None:
    """A type rule's assertion; the graph adds the node's name to `message`."""
    if not condition:
        raise GraphError(message)


def working_type(*bounds: Bounds) -> type[np.signedinteger[Any]]:
    """The narrowest NumPy type in which arithmetic within `bounds` is exact."""
    bits = max(b.signed_bits for b in bounds)
    return np.int16 if bits <= 16 else np.int32 if bits <= 32 else np.int64
