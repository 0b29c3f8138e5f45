"""`bit_length` and `shift`."""

from qir import lowers, ops
from qir.ir import Node
from qir_backends.c.code import arithmetic_type, literal
from qir_backends.c.portable.elementwise import Element

# `long` has at least 32 bits everywhere, and `int` does not.
_BIT_LENGTH = """static inline int qir_bit_length{bits}(int{bits}_t x) {{
    if (x <= 0) return 0;
#ifdef __GNUC__
    return (int)sizeof({type}) * 8 - __builtin_clz{suffix}((unsigned {type})x);
#else
    int length = 1;
    for (int leap = {bits} / 2; leap; leap >>= 1)
        if (x >> leap) x >>= leap, length += leap;
    return length;
#endif
}}"""


@lowers(ops.BitLength, to="c")
def _bit_length(node: Node, out: Element, x: str) -> str:
    is_short = node.inputs[0].bounds.signed_bits <= 32
    bits, type, suffix = (32, "long", "l") if is_short else (64, "long long", "ll")
    out.code.helper(_BIT_LENGTH.format(bits=bits, type=type, suffix=suffix))
    return f"qir_bit_length{bits}({x})"


@lowers(ops.Shift, to="c")
def _shift(node: Node, out: Element, x: str, n: str) -> str:
    code, (values, amounts) = out.code, (operand.bounds for operand in node.inputs)
    # No value passes its proven bounds, so these clamp as the type does, and may be narrower.
    reach = node.bounds.with_zero()
    lo, hi = literal(reach.least), literal(reach.greatest)
    type = arithmetic_type(values, reach, -reach)
    y = code.variable(type, x)
    # C leaves longer shifts undefined. They move every bit out, as these do.
    longest = 31 if type == "int32_t" else 63
    if amounts.least < 0:
        with code.block(f"if ({n} < 0)"):
            code.line(f"{y} >>= -{n} <= {longest} ? -{n} - 1 : {longest};")
            code.line(f"{y} = ({y} >> 1) + ({y} & 1);")
    left = code.variable("int", f"{n} < 0 ? 0 : {n} < {longest} ? (int){n} : {longest}")
    raised = f"({type})((u{type}){y} << {left})"
    above, below = f"({type}){hi} >> {left}", f"-(-({type}){lo} >> {left})"
    return f"{y} > ({above}) ? {hi} : {y} < {below} ? {lo} : {raised}"
