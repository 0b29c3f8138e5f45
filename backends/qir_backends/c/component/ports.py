"""The inputs and outputs of a program as C names them, and the functions that take them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from qir_backends.c.buffers import Buffer
from qir_backends.c.code import c_type
from qir_backends.c.program import Program

LINK = "int (*read_byte)(void), void (*write_byte)(uint8_t), uint32_t (*read_cycles)(void)"


class Port(NamedTuple):
    name: str  # in C
    title: str  # in the model
    buffer: Buffer


@dataclass(frozen=True)
class Interface:
    program: Program
    prefix: str
    self_test: bool = False
    harness: bool = False

    @cached_property
    def inputs(self) -> list[Port]:
        return _ports("input", self.program.schedule.inputs)

    @cached_property
    def outputs(self) -> list[Port]:
        return _ports("output", self.program.schedule.outputs)

    @property
    def has_state(self) -> bool:
        return bool(self.program.state.bytes)

    @property
    def memories(self) -> str:
        """The last arguments of a call."""
        return "state, " * self.has_state + "arena"

    def macro(self, name: str, port: Port | None = None) -> str:
        return "_".join([self.prefix, *([port.name] if port else []), name]).upper()

    @property
    def signatures(self) -> dict[str, str]:
        ports = [f"const {c_type(x.buffer.dtype)} *{x.name}, " for x in self.inputs]
        ports += [f"{c_type(x.buffer.dtype)} *{x.name}, " for x in self.outputs]
        memories = "void *stream, " * self.has_state + "void *memory"
        functions = [
            ("void", "reset", "void *stream", self.has_state),
            ("void", "run", "".join(ports) + memories, True),
            ("void", "invoke", memories, True),
            ("int", "self_test", memories, self.self_test),
            ("void", "serve", f"{memories},\n    {LINK}", self.harness),
        ]
        return {
            name: f"{result} {self.prefix}_{name}({parameters})"
            for result, name, parameters, is_wanted in functions
            if is_wanted
        }


def _ports(kind: str, buffers: dict[str, Buffer]) -> list[Port]:
    return [
        Port(f"{kind}{i if len(buffers) > 1 else ''}", title, buffer)
        for i, (title, buffer) in enumerate(buffers.items())
    ]
