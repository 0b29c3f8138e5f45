"""The C with which a board answers `qir board` over a stream of bytes.

A request is `START`, a command, a tag, and for `SAMPLE` the inputs. Within it, `START` and `ESCAPE`
are sent as `ESCAPE` and the byte with bit 5 flipped, so a board always finds the next request.

A reply is `MAGIC`, the command, the tag and a hash of the request. Then `HELLO` has the length and
the text of the firmware's identity, and `SAMPLE` has the outputs and, for each layer, its cycles
and a checksum of its result. Last comes a hash of the reply. Numbers are 32-bit and little-endian.
"""

from __future__ import annotations

import numpy as np

import qir
from qir.ir import Array, Graph
from qir_backends.c.buffers import Buffer
from qir_backends.c.code import Code, string
from qir_backends.c.component.entry_points import opened
from qir_backends.c.component.header import Origin
from qir_backends.c.component.ports import Interface
from qir_backends.c.identity import digest
from qir_backends.c.kernel import Kernel
from qir_backends.c.loops import Loop
from qir_backends.c.position import Position
from qir_backends.c.program import Program

START, ESCAPE, FLIP = 0x7E, 0x7D, 0x20
HELLO, RESET, SAMPLE = b"HRS"
MAGIC = b"qir"
_BASIS, _PRIME = 2166136261, 16777619  # of the hash FNV-1a
_SPREAD, _MIX = 0x9E3779B1, 0x85EBCA6B  # odd, with well-mixed bits, as in MurmurHash

_HELPERS = f"""\
typedef struct {{
    int (*read_byte)(void);
    void (*write_byte)(uint8_t);
    uint32_t hash; /* of the bytes so far */
}} QirLink;

/* Returns 0 if another request starts first. */
static int qir_receive(QirLink *link, void *data, uint32_t count)
{{
    for (uint8_t *to = data, flip = 0; count;) {{
        const int byte = link->read_byte();
        if (byte == {START}) return 0;
        if (byte == {ESCAPE}) {{
            flip = {FLIP};
        }} else if (byte >= 0) {{
            *to = (uint8_t)(byte ^ flip);
            link->hash = (link->hash ^ *to++) * {_PRIME}u;
            flip = 0;
            count--;
        }}
    }}
    return 1;
}}

static void qir_send(QirLink *link, const void *data, uint32_t count)
{{
    for (const uint8_t *from = data; count; count--) {{
        link->write_byte(*from);
        link->hash = (link->hash ^ *from++) * {_PRIME}u;
    }}
}}

/* What an element adds to a checksum, which does not depend on the order of the additions. */
static uint32_t qir_mix(uint32_t index, int64_t stored)
{{
    uint32_t mixed = (uint32_t)stored + ((uint32_t)((uint64_t)stored >> 32) + index) * {_SPREAD}u;
    mixed = (mixed ^ mixed >> 15) * {_MIX}u;
    return mixed ^ mixed >> 13;
}}"""


def fnv(data: bytes) -> int:
    state = _BASIS
    for byte in data:
        state = (state ^ byte) * _PRIME % 2**32
    return state


def checksum(stored: Array) -> int:
    low, high = stored.astype("<i8").reshape(-1, 1).view("<u4").T
    mixed = low + (high + np.arange(stored.size, dtype=np.uint32)) * np.uint32(_SPREAD)
    mixed = (mixed ^ mixed >> 15) * np.uint32(_MIX)
    return int((mixed ^ mixed >> 13).sum(dtype=np.uint32))


def checked_results(program: Program, reference: Graph) -> list[Buffer | None]:
    """For each layer, the result that the `lowered` graph `reference` has too, under the layer's
    result's name. There is none for a layer that only copies, as into a ring."""
    found = []
    for kernel in program.plan.kernels:
        node, buffer = kernel.layer.result, kernel.layer.output
        twin, op = reference.named.get(node.name), node.op
        if isinstance(op, Loop):  # its first result
            views = program.schedule.buffers.values()
            buffer, op = next(x for x in views if x.owner is buffer and not x.offset), op.scan
        type = buffer.node.type
        is_alike = twin and isinstance(twin.op, op.__class__) and twin.type.size == type.size
        is_alike = twin and is_alike and np.array_equal(twin.type.zero.ravel(), type.zero.ravel())
        found.append(buffer if is_alike else None)
    return found


def layout_digest(program: Program, checked: list[Buffer | None]) -> str:
    """Of all that both ends must agree on to read a reply."""
    names = [kernel.layer.result.name for kernel in program.plan.kernels]
    return digest(names, [x is None for x in checked])[:16]


def harness(interface: Interface, origin: Origin, reference: Graph) -> list[str]:
    """The definitions that follow the public functions."""
    program, checked = interface.program, checked_results(interface.program, reference)
    checks = {
        step: _check(program, step, kernel, result)
        for step, (kernel, result) in enumerate(zip(program.plan.kernels, checked, strict=True))
        if result
    }
    identity = "\n".join(
        [qir.__version__, origin.model, origin.target, layout_digest(program, checked)]
    )
    code = opened(interface)
    code.line("QirLink link = {read_byte, write_byte, 0};")
    code.line("(void)read_cycles, (void)qir_mix;")
    with code.block("for (int started = 0;;)"):
        code.line(f"while (!started) started = read_byte() == {START};")
        code.line("uint8_t request[2];")
        code.line(f"link.hash = {_BASIS}u;")
        code.line("if (!qir_receive(&link, request, 2)) continue;")
        for _, _, x in interface.inputs:
            received = f"qir_receive(&link, {x.row('0')}, {x.bytes})"
            code.line(f"if (request[0] == {SAMPLE} && !{received}) continue;")
        code.line("started = 0;")
        code.line("uint32_t number = link.hash;")
        code.line(f"link.hash = {_BASIS}u;")
        for data, count in ((string(MAGIC.decode()), len(MAGIC)), ("request", 2), ("&number", 4)):
            code.line(f"qir_send(&link, {data}, {count});")
        with code.block(f"if (request[0] == {HELLO})"):
            code.line(f"number = {len(identity.encode())};")
            code.line("qir_send(&link, &number, 4);")
            code.line(f"qir_send(&link, {string(identity)}, number);")
        if interface.has_state:
            code.line(f"if (request[0] == {RESET}) {interface.prefix}_reset(state);")
        with code.block(f"if (request[0] == {SAMPLE})"):
            _run(code, interface, set(checks))
        code.line("number = link.hash;")
        code.line("qir_send(&link, &number, 4);")
    return [_HELPERS, *checks.values(), code.function(interface.signatures["serve"])]


def _check(program: Program, step: int, kernel: Kernel, result: Buffer) -> str:
    """A function like the layer's, which adds what a call of that has stored to `scratch`."""
    code, at = Code(program.unit), Position(result.node.shape)
    code.line(f"(void)arena, (void)begin, (void)end{', (void)state' * bool(program.state.bytes)};")
    add = f"*(uint32_t *)(void *)scratch += qir_mix((uint32_t){at.flat}, {result.load(at)});"
    if result is kernel.layer.output:
        with kernel.own_part(code, "yxc"):
            code.line(add)
    else:
        rows, columns, channels = result.grid
        with code.loop("y", rows), code.loop("x", columns), code.loop("c", channels):
            code.line(add)
    return code.function(f"QIR_LAYER check{step}{program.parameters}")


def _run(code: Code, interface: Interface, checked: set[int]) -> None:
    program, state = interface.program, ", state" * interface.has_state
    functions = program.functions
    code.line(f"uint32_t layers[{max(len(functions), 1)}][2] = {{{{0}}}};")

    def write_call(step: int, scratch: int, span: str) -> None:
        code.line(f"QIR_BEFORE_LAYER({step});")
        code.line("number = read_cycles();")
        code.line(f"{functions[step]}(arena, arena + {scratch}, {span}{state});")
        code.line(f"layers[{step}][0] += read_cycles() - number;")
        if step in checked:
            code.line(f"check{step}(arena, (uint8_t *)&layers[{step}][1], {span}{state});")

    program.plan.write_calls(code, write_call)
    for _, _, x in interface.outputs:
        code.line(f"qir_send(&link, {x.row('0')}, {x.bytes});")
    code.line(f"qir_send(&link, layers, {8 * len(functions)});")
