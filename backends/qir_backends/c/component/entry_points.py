"""The `.c` file: a program's layers, and the public functions that call them."""

from __future__ import annotations

from collections.abc import Sequence

from qir_backends.c.code import Code
from qir_backends.c.component.ports import Interface
from qir_backends.c.program import Program, array_definition
from qir_backends.c.vectors import Vector

_BEFORE_LAYER = """\
/* Define QIR_BEFORE_LAYER(index) to time the layers, or to feed a watchdog. */
#ifndef QIR_BEFORE_LAYER
#define QIR_BEFORE_LAYER(index) (void)0
#endif"""


def source_file(program: Program, prefix: str, vector: Vector | None = None) -> str:
    """A file that needs no header, with a self-test if there is a `vector`."""
    interface = Interface(program, prefix, self_test=vector is not None)
    prototypes = "".join(f"{text};\n" for text in interface.signatures.values())
    return source(interface, f"#include <stdint.h>\n{prototypes}", vector)


def source(interface: Interface, head: str, vector: Vector | None, more: Sequence[str] = ()) -> str:
    """`head` declares the public functions, and `more` follows them."""
    program, signatures = interface.program, interface.signatures
    parts = [_BEFORE_LAYER]
    if interface.has_state:
        code = Code(program.unit, "reset")
        code.line("uint8_t *const state = stream;")
        program.state.write_reset(code)
        parts.append(code.function(signatures["reset"]))

    code = opened(interface)
    program.write_calls(code, program.functions)
    parts.append(code.function(signatures["invoke"]))

    _feed(code := opened(interface), interface, "")
    for name, _, buffer in interface.outputs:
        code.line(f"memcpy({name}, {buffer.row('0')}, {buffer.bytes});")
    parts.append(code.function(signatures["run"]))

    parts += _self_test(interface, vector) if vector else []
    return "\n".join([head, program.layers_text(), "\n\n".join([*parts, *more]), ""])


def opened(interface: Interface) -> Code:
    """The start of a public function that takes the memories."""
    code = Code(interface.program.unit)
    if interface.has_state:
        code.line("uint8_t *const state = stream;")
    code.line("uint8_t *const arena = memory;")
    code.line("(void)arena;")
    return code


def _feed(code: Code, interface: Interface, sources: str, step: int = 0) -> None:
    for name, _, buffer in interface.inputs:
        start = f" + {step * buffer.node.type.size}" * bool(step)
        code.line(f"memcpy({buffer.row('0')}, {sources}{name}{start}, {buffer.bytes});")
    code.line(f"{interface.prefix}_invoke({interface.memories});")


def _self_test(interface: Interface, vector: Vector) -> list[str]:
    """It feeds every step of `vector`, and checks the last."""
    code, outputs = opened(interface), interface.outputs
    samples = {x.name: vector.inputs[x.title] for x in interface.inputs}
    samples |= {x.name: vector.outputs[x.title][-1] for x in outputs}
    if interface.has_state:
        code.line(f"{interface.prefix}_reset(state);")
    for step in range(vector.steps):
        _feed(code, interface, "sample_", step)
    if interface.has_state:
        code.line(f"{interface.prefix}_reset(state);")
    tests = (f"!memcmp({x.row('0')}, sample_{name}, {x.bytes})" for name, _, x in outputs)
    code.line(f"return {' && '.join(tests)};")
    arrays = (array_definition(f"sample_{name}", x.ravel()) for name, x in samples.items())
    return [*arrays, code.function(interface.signatures["self_test"])]
