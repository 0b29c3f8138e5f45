"""C functions that copy runs of elements, so that tiles meet neither packing nor edges."""

from __future__ import annotations

from qir.ir import BIPOLAR
from qir_backends.c.buffers import Buffer
from qir_backends.c.code import Code, c_type, content_name
from qir_backends.c.position import linear

_COPY = """(void *to, const void *row, int first, int count)
{
    memcpy(to, (const uint8_t *)row + first, (size_t)count);
}"""
_UNPACK = """(void *to, const uint8_t *row, int first, int count)
{{
    {type} *out = to, *const end = out + count;
    row += first / {per_byte};
    if (first % {per_byte})
        for (int i = first % {per_byte}, byte = *row++; i < {per_byte} && out < end; i++)
            *out++ = ({type}){field};
    for (int n = (int)(end - out) / {per_byte}; n; n--, out += {per_byte}) {{
        const int byte = *row++;
        {fields}
    }}
    for (int i = 0; out < end; i++) {{
        const int byte = *row;
        *out++ = ({type}){field};
    }}
}}"""
_PACK = """(uint8_t *row, const void *from, int first, int count)
{{
    const {type} *in = from, *const end = in + count;
    row += first / {per_byte};
    for (int i = first % {per_byte}; in < end;) {{
        if (!i)
            for (int n = (int)(end - in) / {per_byte}; n; n--, in += {per_byte})
                *row++ = (uint8_t)({codes});
        if (in == end) break;
        *row = (uint8_t)((*row & ~({mask} << i * {bits})) | {code} << i * {bits});
        in++;
        if (++i == {per_byte}) i = 0, row++;
    }}
}}"""
_PADDED = """(uint8_t *patch, const void *row, const void *padding, int start, int span, int width)
{{
    const int first = start >= 0 ? 0 : -start < span ? -start : span;
    const int stop = width - start >= span ? span : width - start > first ? width - start : first;
    if (first) memcpy(patch, padding, (size_t)first);
    if (stop > first) {read}(patch + first, row, start + first, stop - first);
    if (stop < span) memcpy(patch + stop, padding, (size_t)(span - stop));
}}"""


def shared_function(code: Code, stem: str, text: str) -> str:
    """Define a function once for all the layers that ask for the same `text`, and name it."""
    name = content_name(stem, [text])
    code.helper(f"QIR_LAYER {name}{text}")
    return name


def reader(code: Code, buffer: Buffer) -> str:
    """`f(to, row, first, count)`, where `first` and `count` are in bytes of unpacked elements."""
    if not buffer.packed:
        return shared_function(code, "copy", _COPY)
    bits, dtype, type = buffer.bits, buffer.node.type.dtype, c_type(buffer.dtype)

    def field(index: str) -> str:
        value = f"(byte >> {linear((index, bits))} & {2**bits - 1})"
        return linear((value, 2 if dtype == BIPOLAR else 1), offset=dtype.lo)

    fields = " ".join(f"out[{i}] = ({type}){field(str(i))};" for i in range(8 // bits))
    text = _UNPACK.format(type=type, per_byte=8 // bits, field=field("i"), fields=fields)
    return shared_function(code, "unpack", text)


def padded_reader(code: Code, buffer: Buffer) -> str:
    """`f(to, row, padding, start, span, width)`: as `reader`, of a run that may leave its row."""
    return shared_function(code, "pad", _PADDED.format(read=reader(code, buffer)))


def packer(code: Code, buffer: Buffer) -> str:
    """`f(row, from, first, count)`, for results of a rescale, which are never bipolar."""
    bits, least = buffer.bits, buffer.node.type.dtype.lo
    codes = [linear((f"in[{i}]", 1), offset=-least) for i in range(8 // bits)]
    text = _PACK.format(
        type=c_type(buffer.dtype),
        per_byte=8 // bits,
        bits=bits,
        mask=2**bits - 1,
        code=codes[0],
        codes=" | ".join(f"{x} << {i * bits}" for i, x in enumerate(codes)),
    )
    return shared_function(code, "pack", text)
