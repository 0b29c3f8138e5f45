"""The header's conversions between real numbers and the elements of a tensor.

They are `static inline`, so firmware that does not call them links no floating-point code.
"""

from __future__ import annotations

from qir import ops
from qir.ir import BIPOLAR
from qir_backends.c.code import literal
from qir_backends.c.component.ports import Interface, Port

# Whether a quotient goes up from `whole`, its floor, when `rest` is what lies above that.
_ROUNDS_UP = {
    "half_even": "rest > {half} || (rest >= {half} && (whole & 1))",
    "half_up": "rest >= {half}",
    "half_away": "rest > {half} || (rest >= {half} && whole >= 0)",
    "half_zero": "rest > {half} || (rest >= {half} && whole < 0)",
    "floor": "0",
    "ceil": "rest > 0",
    "zero": "rest > 0 && whole < 0",
    "away": "rest > 0 && whole >= 0",
}
_FLOAT_BITS = 22  # of a value whose halves a `float` still holds exactly
_FURTHEST = 2**62  # a quotient that is safe to convert


def from_real(interface: Interface, port: Port) -> str:
    node, element = port.buffer.node, f"{interface.prefix}_{port.name}_t"
    assert isinstance(node.op, ops.Input)
    is_narrow = node.bounds.signed_bits <= _FLOAT_BITS
    real, whole, half = ("float", "int32_t", "0.5f") if is_narrow else ("double", "int64_t", "0.5")
    lines = ["(void)index;", f"return ({element})(real >= 0 ? 1 : -1);"]
    if node.type.dtype != BIPOLAR:
        lo, hi = (
            f"({real})({literal(max(min(end, _FURTHEST), -_FURTHEST))} - ({whole})zero)"
            for end in (node.type.dtype.lo, node.type.dtype.hi)
        )
        rounds_up = _ROUNDS_UP[node.op.rounding].format(half=half)
        lines = [
            *_grid(interface, port, whole),
            f"const {real} lo = {lo}, hi = {hi}, quotient = ({real})real / ({real})step;",
            f"const {real} within = quotient > lo ? quotient < hi ? quotient : hi : lo;",
            f"const {whole} whole = ({whole})within - (within < ({real})({whole})within);",
            f"const {real} rest = within - ({real})whole;",
            "(void)rest;",
            f"return ({element})(whole + zero + ({rounds_up}));",
        ]
    signature = f"{element} {interface.prefix}_{port.name}_from_real(float real, int index)"
    return _inline(
        "The element at `index` that means `real`, rounded and clamped.", signature, lines
    )


def to_real(interface: Interface, port: Port) -> str:
    type = port.buffer.node.type
    whole = (
        "int32_t" if max(port.buffer.node.bounds.signed_bits, type.dtype.bits) < 31 else "int64_t"
    )
    lines = [*_grid(interface, port, whole), f"return (float)(({whole})element - zero) * step;"]
    name = f"{interface.prefix}_{port.name}"
    signature = f"float {name}_to_real({name}_t element, int index)"
    return _inline("The real number that the element at `index` means.", signature, lines)


def _grid(interface: Interface, port: Port, whole: str) -> list[str]:
    """Declare the `step` and the `zero` point of the element at `index`."""
    type, lines = port.buffer.node.type, ["(void)index;"]
    for kind, name, macro, array in (
        ("float", "step", "STEP", type.step),
        (whole, "zero", "ZERO_POINT", type.zero),
    ):
        value = interface.macro(macro, port)
        if array.size > 1:
            lines.append(f"static const {kind} {name}s[] = {value}S;")
            value = f"{name}s[(unsigned)index % (sizeof {name}s / sizeof *{name}s)]"
        lines.append(f"const {kind} {name} = {value};")
    return lines


def _inline(purpose: str, signature: str, lines: list[str]) -> str:
    body = "".join(f"    {line}\n" for line in lines)
    return f"/* {purpose} */\nstatic inline {signature}\n{{\n{body}}}"
