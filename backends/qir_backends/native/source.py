"""The files from which the shared library of a program is built."""

from __future__ import annotations

from importlib.resources import files

from qir_backends.c.code import Code, Unit, c_type, round_up
from qir_backends.c.kernel import Kernel
from qir_backends.c.program import Program, layer_operations
from qir_backends.native.edges import give_outputs, take_inputs
from qir_backends.native.stacking import STACK

_WORK_FOR_A_THREAD = 400_000  # operations that repay handing a share to another core
_WORK_OF_AN_ELEMENT = 12  # rescaling and storing one, in multiply-accumulates


def library_files(program: Program, *, stored: bool, stack: int = 0) -> dict[str, bytes]:
    """`model.c`, and its constants as bytes, which build far faster than text."""
    reset = Code(program.unit)
    program.state.write_reset(reset)
    edges = [take_inputs(program), give_outputs(program, stored=stored)]
    edges.append(reset.function("static void reset(uint8_t *state)"))
    declarations, blob = _constants(program.unit)
    schedule, plan = program.schedule, program.plan
    ports = [*schedule.inputs.values(), *schedule.outputs.values()]
    samples = (x.node.shape[bool(stack) :] for x in ports)
    shapes = (", ".join(map(str, (len(shape), *shape))) for shape in samples)
    layers = (
        f"{{{name}, {kernel.parts}, {_useful_threads(kernel)}, {scratch}}},\n"
        for name, kernel, scratch in zip(
            program.functions, plan.kernels, plan.scratch_offsets, strict=True
        )
    )
    parts = [
        "#include <math.h>",
        program.layers_text(declarations),
        *edges,
        f"#define ARENA_BYTES {plan.arena_bytes}",
        f"#define STATE_BYTES {program.state.bytes}",
        f"#define AND_STATE(team) {', (team)->state' * bool(program.state.bytes)}",
        f"#define OBJECT_BYTES {object.__basicsize__}",
        f"#define WORK {sum(map(_work, plan.kernels))}.0",
        f"#define SMALL_BATCH {STACK}",
        f"#define SAMPLES_A_RUN {stack or 1}",
        f"#define INPUTS {len(schedule.inputs)}",
        f"#define OUTPUTS {len(schedule.outputs)}",
        f"#define LAYERS {len(plan.kernels)}",
        f"typedef void Function{program.parameters};",
        "typedef struct { Function *run; int parts, threads; long scratch; } Layer;",
        f"static const Layer layers[] = {{\n{''.join(layers)}{{0}}}};",
        f"static const intptr_t ports[][17] = {{{', '.join(f'{{{s}}}' for s in shapes)}}};",
        *(files(__package__).joinpath(name).read_text() for name in ("team.c", "binding.c")),
    ]
    return {"model.c": "\n".join(parts).encode(), "constants.bin": blob}


def _work(kernel: Kernel) -> int:
    layer = kernel.layer
    return layer_operations(layer) + _WORK_OF_AN_ELEMENT * layer.result.type.size


def _useful_threads(kernel: Kernel) -> int:
    return max(1, min(kernel.parts, _work(kernel) // _WORK_FOR_A_THREAD))


def _constants(unit: Unit) -> tuple[str, bytes]:
    """Small arrays stay visible to the compiler; the others are included as they are."""
    lines, symbols, blob = [], [], bytearray()
    for name, array in unit.constants.items():
        declaration = f"const {c_type(array.dtype)} {name}[{array.size}]"
        if array.size == 1 and abs(float(array[0])) < 2**53:
            value = float(array[0]).hex() if array.dtype.kind == "f" else array[0]
            lines.append(f"static {declaration} = {{{value}}};")
            continue
        lines.append(f'extern {declaration} __asm__("{name}") QIR_ALIGNED HIDDEN;')
        symbols.append(f'"{name} = constants + {len(blob)}\\n"')
        blob += array.tobytes().ljust(round_up(array.nbytes, 64), b"\0")
    head = [
        '#define HIDDEN __attribute__((visibility("hidden")))',
        "#ifdef __APPLE__",
        '#define READ_ONLY ".const"',
        "#else",
        '#define READ_ONLY ".section .rodata"',
        "#endif",
        '__asm__(READ_ONLY "\\n.balign 64\\nconstants: .incbin \\"constants.bin\\"\\n"',
    ]
    return "\n".join([*head, *symbols, '".text");', *lines]), bytes(blob)
