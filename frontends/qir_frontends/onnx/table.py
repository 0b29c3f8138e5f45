"""The table of ONNX ops. A rule's signature declares all that it covers: its positional
parameters are the op's inputs, its keyword parameters are the attributes, and a `Literal` lists
the values that an attribute may take."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar, get_args, get_origin

from qir.errors import UnsupportedError
from qir.ir import DType
from qir_frontends.builder import Builder, Value
from qir_frontends.builder.layers import Window

STANDARD, MICROSOFT, QONNX = "ai.onnx", "com.microsoft", "qonnx.custom_op.general"
CHANNELS_LAST = "qonnx.custom_op.channels_last"

_DOMAINS = {
    "": STANDARD,
    "onnx.brevitas": QONNX,
    "finn.custom_op.general": QONNX,
    "finn.custom_op.channels_last": CHANNELS_LAST,
}


@dataclass(frozen=True)
class Site:
    """What a rule may need to know of its node, besides inputs and attributes."""

    b: Builder
    opset: int
    outputs: int
    inputs: Sequence[Value | None]
    types: Sequence[DType | None]  # of the inputs; None for a float

    def type_of(self, value: Value) -> DType | None:
        return self.types[self.inputs.index(value)]

    def at_opset(self, opset: int) -> "Site":
        return replace(self, opset=opset or self.opset)


Choices = dict[str, tuple[Any, ...]]  # the values that each attribute may take; empty for any


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Value | Sequence[Value]]
    attributes: Choices
    keeps_codes: bool  # whether its inputs may be a quantizer's integers, as they are stored

    def check(self, attributes: Mapping[str, Any]) -> None:
        """Needs no operand, so it also finds faults that come after an unsupported node."""
        faults = [
            f"{name}={value!r}" if name in self.attributes else f"attribute {name!r}"
            for name, value in attributes.items()
            if name not in self.attributes
            or (self.attributes[name] and value not in self.attributes[name])
        ]
        if faults:
            raise UnsupportedError(f"{' and '.join(faults)} not covered")
        if size := attributes.get("kernel_shape"):
            Window(size)


def _choices(function: Callable[..., Any]) -> Choices:
    return {
        p.name: get_args(p.annotation) if get_origin(p.annotation) is Literal else ()
        for p in inspect.signature(function).parameters.values()
        if p.kind is p.KEYWORD_ONLY
    }


RULES: dict[tuple[str, str], Rule] = {}

Function = TypeVar("Function", bound=Callable[..., Any])


def rule(
    *names: str,
    domain: str = STANDARD,
    keeps_codes: bool = False,
    attributes: Choices | None = None,
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        entry = Rule(function, _choices(function) | (attributes or {}), keeps_codes)
        RULES.update({(domain, name): entry for name in names})
        return function

    return register


def find_rule(domain: str, name: str) -> Rule:
    domain = _DOMAINS.get(domain, domain)
    if found := RULES.get((domain, name)):
        return found
    raise UnsupportedError("no such op is covered" + (f" in {domain}" * (domain != STANDARD)))
