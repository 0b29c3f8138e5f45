"""The table of PyTorch ops. A rule takes the builder, then the op's own arguments."""

from collections.abc import Callable
from typing import Any, TypeVar

RULES: dict[str, Callable[..., Any]] = {}

Function = TypeVar("Function", bound=Callable[..., Any])


def rule(*names: str, namespace: str = "aten") -> Callable[[Function], Function]:
    """One rule serves an op's overloads and its in-place form."""

    def register(function: Function) -> Function:
        RULES.update({f"{namespace}.{name}": function for name in names})
        return function

    return register
