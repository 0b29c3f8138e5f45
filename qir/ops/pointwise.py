"""Functions of one real number. One rule, a lookup table, gives them all an integer form."""

import math
from dataclasses import dataclass, field

import numpy as np

from qir.ir import Array, Floats, Node, Op, TensorType, Trait
from qir.ir.arrays import broadcasts_to
from qir.ir.node import default, require
from qir.ops.arithmetic import Mul


@dataclass(frozen=True, eq=False)
class Pointwise(Op):
    """A function of each element. A subclass defines `function`, and says if it is monotone."""

    letter = "A"
    traits = Trait.ELEMENTWISE | Trait.ACTIVATION

    def traits_of(self, node: Node) -> Trait:
        return self.traits | Trait.MONOTONE if self.monotone else self.traits

    @property
    def monotone(self) -> bool:
        """Whether the function never falls or never rises, over all reals."""
        return False

    def function(self, x: Array) -> Array:
        raise NotImplementedError

    def compute(self, *operands: Array) -> Array:
        (x,) = operands
        return np.asarray(self.function(x), x.dtype)


@dataclass(frozen=True, eq=False)
class Rising(Pointwise):
    @property
    def monotone(self) -> bool:
        return True


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


def _normal_tail(x: Array) -> Array:
    """`x * erfc(x / sqrt(2)) / 2` for `x` from 0 up, to float32's precision and far faster than
    `_erf`. It is formula 7.1.26 of Abramowitz and Stegun."""
    x = np.minimum(x, 12)  # past which the result is under 1e-31, and soon a slow denormal
    t = 1 / (1 + 0.3275911 / math.sqrt(2) * x)
    series = 1.061405429 * t
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series += coefficient
        series *= t
    return np.asarray(series * np.exp(-0.5 * x * x) * (0.5 * x))


@dataclass(frozen=True, eq=False)
class Clip(Rising):
    """`min(max(x, lo), hi)`."""

    name = "clip"

    lo: float = -math.inf
    hi: float = math.inf

    def function(self, x: Array) -> Array:
        return np.clip(x, self.lo, self.hi)


@dataclass(frozen=True, eq=False)
class Relu(Clip):
    """`max(x, 0)`."""

    name = "relu"

    lo: float = field(default=0.0, init=False)
    hi: float = field(default=math.inf, init=False)


@dataclass(frozen=True, eq=False)
class LeakyRelu(Pointwise):
    """`x`, times `slope` where it is negative. With a slope per channel, this is PReLU."""

    name = "leaky_relu"

    slope: Floats = default(0.01)

    @property
    def monotone(self) -> bool:
        return bool((self.slope >= 0).all())

    def infer(self, *operands: TensorType) -> TensorType:
        result = super().infer(*operands)
        require(broadcasts_to(self.slope.shape, result.shape), f"slope does not fit {result}")
        return result

    def function(self, x: Array) -> Array:
        return np.where(x < 0, x * self.slope.astype(x.dtype), x)


@dataclass(frozen=True, eq=False)
class Elu(Pointwise):
    """`x`, or `alpha * (exp(x) - 1)` where it is negative."""

    name = "elu"

    alpha: float = 1.0

    @property
    def monotone(self) -> bool:
        return self.alpha >= 0

    def function(self, x: Array) -> Array:
        return np.where(x < 0, self.alpha * np.expm1(x), x)


@dataclass(frozen=True, eq=False)
class HardSwish(Pointwise):
    """`x * clip(x / 6 + 1 / 2, 0, 1)`."""

    name = "hard_swish"

    def function(self, x: Array) -> Array:
        return np.asarray(x * np.clip(x / 6 + 0.5, 0, 1))


@dataclass(frozen=True, eq=False)
class Sigmoid(Rising):
    """`1 / (1 + exp(-x))`."""

    name = "sigmoid"

    def function(self, x: Array) -> Array:
        return _sigmoid(x)


@dataclass(frozen=True, eq=False)
class Silu(Pointwise):
    """`x * sigmoid(x)`."""

    name = "silu"

    def function(self, x: Array) -> Array:
        return np.asarray(x * _sigmoid(x))


@dataclass(frozen=True, eq=False)
class Gelu(Pointwise):
    """The Gaussian error linear unit, or its tanh form if `approximate`."""

    name = "gelu"

    approximate: bool = False

    def function(self, x: Array) -> Array:
        if self.approximate:
            return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
        if x.dtype == np.float32:
            return np.asarray(np.maximum(x, 0) - _normal_tail(np.abs(x)))
        return np.asarray(x / 2 * (1 + _erf(x / math.sqrt(2))))


@dataclass(frozen=True, eq=False)
class Softplus(Rising):
    """`log(1 + exp(x))`."""

    name = "softplus"

    def function(self, x: Array) -> Array:
        return np.asarray(np.logaddexp(x, 0))


@dataclass(frozen=True, eq=False)
class Power(Pointwise):
    """`x ** exponent`: squares, roots and reciprocals."""

    name = "power"

    exponent: float

    def function(self, x: Array) -> Array:
        return x**self.exponent


def squared(node: Node) -> Node | None:
    """What `node` is the square of, whether that is spelled `x ** 2` or `x * x`."""
    is_power = isinstance(node.op, Power) and node.op.exponent == 2
    is_product = isinstance(node.op, Mul) and node.inputs[0] is node.inputs[1]
    return node.inputs[0] if is_power or is_product else None


def _plain(name: str, function: object, base: type[Pointwise]) -> type[Pointwise]:
    """An op that is one NumPy function, with no attributes."""
    body = {"name": name, "function": staticmethod(function), "__doc__": f"`{name}(x)`."}  # type: ignore[arg-type]
    return type(name.title(), (base,), body)


Tanh = _plain("tanh", np.tanh, Rising)
Erf = _plain("erf", _erf, Rising)
Exp = _plain("exp", np.exp, Rising)
Floor = _plain("floor", np.floor, Rising)
Ceil = _plain("ceil", np.ceil, Rising)
Round = _plain("round", np.rint, Rising)
Log = _plain("log", np.log, Pointwise)
Abs = _plain("abs", np.abs, Pointwise)
Sin = _plain("sin", np.sin, Pointwise)
Cos = _plain("cos", np.cos, Pointwise)

FUNCTIONS: dict[str, type[Pointwise]] = {
    vars(op)["name"]: op for op in globals().values() if isinstance(op, type) and "name" in vars(op)
}
