"""The public face of a program: its header, and the entry points that the header declares."""

from __future__ import annotations

from qir_backends.c.buffers import Buffer
from qir_backends.c.code import Code, c_type, comment
from qir_backends.c.program import Program


def _ports(program: Program) -> list[tuple[str, str, Buffer]]:
    """The C name, the model's name and the buffer of each input and output."""
    kinds = ("input", program.schedule.inputs), ("output", program.schedule.outputs)
    return [
        (f"{kind}{i if len(buffers) > 1 else ''}", name, buffer)
        for kind, buffers in kinds
        for i, (name, buffer) in enumerate(buffers.items())
    ]


def _signatures(program: Program, prefix: str) -> tuple[str, str]:
    ports = "".join(
        f"{'const ' * port.startswith('input')}{c_type(buffer.dtype)} *{port}, "
        for port, _, buffer in _ports(program)
    )
    return f"void {prefix}_invoke(void *memory)", f"void {prefix}_run({ports}void *memory)"


def header(program: Program, prefix: str) -> str:
    upper = prefix.upper()
    lines = [f"#ifndef {upper}_QIR_H", f"#define {upper}_QIR_H", "", "#include <stdint.h>", ""]
    lines.append(f"#define {upper}_ARENA_BYTES {program.plan.arena_bytes}")
    lines.append(f"#define {upper}_ARENA_ALIGNMENT {program.target.alignment}")
    for port, name, buffer in _ports(program):
        macro = f"#define {upper}_{port.upper()}"
        lines += ["", comment(f"{name}: {buffer.node.type}")]
        lines.append(f"{macro}_SIZE {buffer.node.type.size}")
        lines.append(f"{macro}_OFFSET {(buffer.owner or buffer).offset}")
    invoke, run = _signatures(program, prefix)
    lines += ["", "/* Run on inputs and outputs that lie in the arena. */", f"{invoke};"]
    lines += ["/* Copy the inputs in, run, and copy the outputs out. */", f"{run};", "", "#endif"]
    return "\n".join(lines) + "\n"


def entry_points(program: Program, prefix: str) -> str:
    invoke, run = Code(program.unit), Code(program.unit)
    for code in (invoke, run):
        code.line("uint8_t *const arena = memory;")
    invoke.line("(void)arena;")
    program.plan.write_calls(invoke, program.functions)
    ports = _ports(program)
    count = len(program.schedule.inputs)
    for port, _, buffer in ports[:count]:
        run.line(f"memcpy({buffer.row('0')}, {port}, {buffer.bytes});")
    run.line(f"{prefix}_invoke(arena);")
    for port, _, buffer in ports[count:]:
        run.line(f"memcpy({port}, {buffer.row('0')}, {buffer.bytes});")
    signatures = _signatures(program, prefix)
    return "\n\n".join(map(Code.function, (invoke, run), signatures)) + "\n"
