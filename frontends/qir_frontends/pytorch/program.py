"""An exported program as plain data, whether it came from a module or from a file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from qir.errors import UnsupportedError
from qir.ir import F32, DType
from qir_frontends.builder import Const, SourceInput

# Blocks such as `torch.no_grad()`: at inference they are just their bodies.
WRAPPERS = ("higher_order.wrap_with_set_grad_enabled", "higher_order.wrap_with_autocast")

TYPES = {
    **dict.fromkeys(("float16", "bfloat16", "float32", "float64"), F32),
    **{f"int{bits}": DType("i", bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": DType("u", bits) for bits in (8, 16, 32)},
    "bool": DType("u", 1),
}


def element_type(name: str) -> DType:
    if name not in TYPES:
        raise UnsupportedError(f"elements of type {name} are not covered")
    return TYPES[name]


@dataclass(frozen=True)
class Ref:
    """An argument that is a value of the program."""

    name: str


@dataclass(frozen=True)
class Call:
    name: str
    op: str  # as "aten.conv2d", with no overload
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: Sequence[str]  # empty for one that nothing reads
    modules: Sequence[str] = ()  # the paths of the modules that it is in, outermost first

    @property
    def reads(self) -> Iterator[str]:
        for argument in (*self.args, *self.kwargs.values()):
            items = argument if isinstance(argument, list) else [argument]
            yield from (item.name for item in items if isinstance(item, Ref))

    @property
    def in_place(self) -> bool:
        return (self.op.endswith("_") and not self.op.endswith("__")) or ".__i" in self.op


@dataclass
class Program:
    inputs: list[SourceInput] = field(default_factory=list)
    dynamic: set[str] = field(default_factory=set)  # as "x.2": sizes taken from the example
    constants: dict[str, Const] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    outputs: dict[str, str] = field(default_factory=dict)
    types: dict[str, str] = field(default_factory=dict)  # each tensor's, as "float32"

    def add(self, call: Call) -> None:
        if out := call.kwargs.pop("out", None):  # compute, then copy in place
            result = f"{call.name}.result"
            self.calls.append(replace(call, name=result, results=[result]))
            call = replace(call, op="aten.copy_", args=[out, Ref(result)], kwargs={})
        self.calls.append(call)

    def end_with(self, updates: Mapping[str, Ref]) -> None:
        """Write these values to stored tensors, all at once, after the outputs are taken."""
        if not updates:
            return
        for name in dict.fromkeys([*self.outputs.values(), *(x.name for x in updates.values())]):
            self.calls.append(Call(f"{name}.kept", "aten.clone", [Ref(name)], {}, [f"{name}.kept"]))
        self.outputs = {key: f"{name}.kept" for key, name in self.outputs.items()}
        for name, value in updates.items():
            operands = [Ref(name), Ref(f"{value.name}.kept")]
            self.calls.append(Call(f"{name}.update", "aten.copy_", operands, {}, [""]))

    def alias(self, names: Sequence[str], values: Sequence[Any]) -> None:
        """Bind `names`, as on entering or leaving a block."""
        for name, value in zip(names, values, strict=True):
            self.calls.append(Call(name, "aten.alias", [value], {}, [name]))

    def name_outputs(self, values: Sequence[str | None], keys: Sequence[object]) -> None:
        """By the keys of a returned dict if there are any, and otherwise by position."""
        if len(keys) != len(values):
            keys = [f"output_{i}" for i in range(len(values))] if len(values) > 1 else ["output"]
        self.outputs = {str(key): x for key, x in zip(keys, values, strict=False) if x}
