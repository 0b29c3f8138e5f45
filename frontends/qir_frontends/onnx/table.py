"""The table of ONNX ops. A rule's signature declares all that it covers: its positional
parameters are the op's inputs, its keyword parameters are the attributes, and a `Literal` lists
the values that an attribute may take."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar, get_args, get_origin

from qir.errors import UnsupportedError
from qir_frontends.builder import Builder, Value

STANDARD, MICROSOFT, QONNX = "ai.onnx", "com.microsoft", "qonnx"

_DOMAINS = {"": STANDARD, "onnx.brevitas": QONNX, "finn.custom_op.general": QONNX}


@dataclass(frozen=True)
class Site:
    """What a rule may need to know of its node, besides inputs and attributes."""

    b: Builder
    opset: int
    outputs: int
    element_types: Sequence[int]  # of the inputs: ONNX's number, or 0 where that is float


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Value | Sequence[Value]]
    # Whether the op's first input may be a quantizer's integers, as they are stored.
    keeps_codes: bool = field(default=False)

    @cached_property
    def attributes(self) -> dict[str, tuple[Any, ...]]:
        parameters = inspect.signature(self.function).parameters.values()
        return {
            p.name: get_args(p.annotation) if get_origin(p.annotation) is Literal else ()
            for p in parameters
            if p.kind is p.KEYWORD_ONLY
        }

    def check(self, attributes: Mapping[str, Any]) -> None:
        faults = [
            f"{name}={value!r}" if name in self.attributes else f"attribute {name!r}"
            for name, value in attributes.items()
            if name not in self.attributes or value not in (self.attributes[name] or [value])
        ]
        if faults:
            raise UnsupportedError(f"{' and '.join(faults)} not covered")


RULES: dict[tuple[str, str], Rule] = {}

Function = TypeVar("Function", bound=Callable[..., Any])


def rule(
    *names: str, domain: str = STANDARD, keeps_codes: bool = False
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        RULES.update({(domain, name): Rule(function, keeps_codes) for name in names})
        return function

    return register


def find_rule(domain: str, name: str) -> Rule:
    domain = QONNX if domain.startswith("qonnx.") else _DOMAINS.get(domain, domain)
    if found := RULES.get((domain, name)):
        return found
    raise UnsupportedError("no such op is covered" + (f" in {domain}" * (domain != STANDARD)))
